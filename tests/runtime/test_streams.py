"""Streams, events and `qd.stream_parallel`, as every backend accepts them. `tests/cuda` checks what overlaps."""

import numpy as np
import pytest

import quadrants as qd

Integers = qd.types.ndarray(qd.i32, 1)
on_the_cpu = pytest.mark.backends("cpu")


@qd.kernel
def add(x: Integers, y: Integers, constant: int = 1):
    for i in x:
        x[i] += y[i] + constant


def test_events_order_two_streams(backend):
    a, b = qd.ndarray(qd.i32, 5), qd.ndarray(qd.i32, 5)
    x = y = 0
    with qd.create_stream() as first, qd.create_stream() as second, qd.create_event() as event:
        assert isinstance(first, qd.Stream) and isinstance(event, qd.Event)
        assert bool(first.handle) == bool(event.handle) == (backend == "cuda")
        for _ in range(3):
            add(a, b, qd_stream=first)
            event.record(first)
            event.wait(qd_stream=second)
            add(b, y=a, constant=2, qd_stream=second)
            event.record(qd_stream=second)
            event.wait(first)
            x += y + 1
            y += x + 2
        event.synchronize()
    assert first.handle == event.handle == 0
    assert (a.to_numpy().tolist(), b.to_numpy().tolist()) == ([x] * 5, [y] * 5)


def test_results_host_arrays_and_methods_on_a_stream(backend):
    @qd.data_oriented
    class Counter:
        @qd.kernel
        def total(self, x: Integers) -> int:
            result = 0
            for i in x:
                x[i] += 1
                result += x[i]
            return result

    stream, counter = qd.create_stream(), Counter()
    for x in (np.zeros(4, np.int32), qd.ndarray(qd.i32, 4)):
        assert [counter.total(x, qd_stream=each) for each in (stream, None, stream, stream)] == [4, 8, 12, 16]


def test_what_is_destroyed_or_has_outlived_its_session(backend):
    x, stream, event, kept = qd.ndarray(qd.i32, 2), qd.create_stream(), qd.create_event(), qd.create_stream()
    add(x, x, qd_stream=stream)
    for thing in (stream, stream, event, event):
        thing.destroy()
    add(x, x, qd_stream=stream)
    stream.synchronize()
    assert x.to_numpy().tolist() == [3, 3]
    with pytest.raises(qd.QuadrantsRuntimeError, match="Event has been destroyed"):
        event.wait()
    qd.reset()
    with pytest.raises(qd.QuadrantsRuntimeError, match=r"destroyed by qd\.reset"):
        kept.synchronize()
    with pytest.raises(qd.QuadrantsRuntimeError, match=r"call qd\.init"):
        qd.create_stream()
    kept.destroy()


def test_a_stream_or_an_event_is_made_from_a_handle(backend):
    x, stream, event = qd.ndarray(qd.i32, 2), qd.create_stream(), qd.create_event()
    for handle in (0, stream.handle):
        with qd.Stream(handle) as wrapper, qd.Event(event.handle) as mark:
            assert (wrapper.handle, mark.handle) == (handle, event.handle)
            add(x, x, qd_stream=wrapper)
            mark.record(wrapper)
            mark.synchronize()
    add(x, x, qd_stream=stream)  # The wrappers have destroyed nothing.
    event.record(stream)
    assert x.to_numpy().tolist() == [7, 7]
    for wrong in (-1, 2**64, 1.0, True, stream):
        for kind in (qd.Stream, qd.Event):
            with pytest.raises(qd.QuadrantsRuntimeTypeError, match="A handle must be an address"):
                kind(wrong)


@on_the_cpu
def test_where_a_stream_is_refused(backend):
    loss, stream = qd.field(qd.f32, (), needs_grad=True), qd.create_stream()

    def count():
        loss[None] += 1

    plain, graph, resumable = [qd.kernel(count, graph=n > 0, checkpoints=n > 1) for n in range(3)]
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match=r"must be a qd\.Stream or None"):
        plain(qd_stream=qd.create_event())
    with pytest.raises(RuntimeError, match="not compatible with autodiff"):
        plain.grad(qd_stream=stream)
    with pytest.raises(RuntimeError, match="not compatible with autograd Tape"), qd.ad.Tape(loss):
        plain(qd_stream=stream)
    for kernel in (graph, resumable):
        with pytest.raises(RuntimeError, match="not compatible with graph=True"):
            kernel(qd_stream=stream)
        kernel(qd_stream=None)
    assert loss[None] == 2


@on_the_cpu
def test_a_parameter_may_have_the_name_of_the_keyword(backend):
    @qd.kernel
    def echo(qd_stream: int) -> int:
        return qd_stream

    assert echo(qd_stream=3) == 3


def test_blocks_give_the_result_of_running_in_order(backend):
    @qd.kernel
    def blocks(x: Integers, y: Integers, z: Integers):
        """A docstring may stand beside them."""
        with qd.stream_parallel():
            total = 0
            for i in x:
                total += x[i]
            for i in x:
                x[i] += total + 1
        with qd.stream_parallel():
            for i in y:
                y[i] = 2 * y[i] + 1
        with qd.stream_parallel():
            for i in z:
                z[i] += y[i]

    for order in ((0, 1, 2), (0, 0, 1), (0, 1, 0)) * 2:
        expected, arrays = np.arange(9, dtype=np.int32).reshape(3, 3), [qd.ndarray(qd.i32, 3) for _ in range(3)]
        for array, values in zip(arrays, expected):
            array.from_numpy(values)
        blocks(*[arrays[number] for number in order])
        x, y, z = (expected[number] for number in order)
        x += x.sum() + 1
        y += y + 1
        z += y
        np.testing.assert_array_equal([array.to_numpy() for array in arrays], expected)


def test_the_gradients_of_blocks_that_read_one_array_add_up(backend):
    x, y, z = (qd.field(qd.f32, 3, needs_grad=True) for _ in range(3))

    @qd.kernel
    def scale():
        for out, factor in qd.static(((y, 2), (z, 3))):
            with qd.stream_parallel():
                for i in x:
                    out[i] = factor * x[i]

    scale()
    y.grad.fill(1)
    z.grad.fill(10)
    scale.grad()
    assert x.grad.to_numpy().tolist() == [32] * 3


def test_a_block_in_a_runtime_loop_or_branch_is_plain_code(backend):
    @qd.kernel
    def nested(x: Integers, doubles: int):
        for i in x:
            with qd.stream_parallel():
                x[i] += i
        if doubles:
            with qd.stream_parallel():
                for i in range(x.shape[0]):
                    x[i] *= 2

    nested(x := np.ones(3, np.int32), 1)
    assert x.tolist() == [2, 4, 6]


BLOCK = "with qd.stream_parallel():"


@on_the_cpu
@pytest.mark.parametrize(
    ("options", "body", "cause"),
    [
        ("", f"{BLOCK};  pass;n = 1", "all top-level statements"),
        ("", f"n = 1;{BLOCK};  pass", "all top-level statements"),
        ("", f"{BLOCK};  {BLOCK};    pass", "cannot be nested"),
        ("", "with qd.stream_parallel:;  pass", "requires a call expression"),
        ("", "with open('x'):;  pass", "only supports qd.stream_parallel"),
        ("", "helper()", "not @qd.func"),
        ("", "with qd.stream_parallel() as stream:;  pass", "as"),
        ("", "with qd.stream_parallel(2):;  pass", "takes no arguments"),
        ("graph=True", f"{BLOCK};  pass", "not compatible with graph=True"),
    ],
)
def test_a_misplaced_block_is_explained(backend, define, options, body, cause):
    lines = "".join(f"\n    {line}" for line in body.split(";"))
    module = define(f"@qd.func\ndef helper():\n  {BLOCK}\n    pass\n@qd.kernel({options})\ndef wrong():{lines}")
    with pytest.raises(qd.QuadrantsSyntaxError, match=cause):
        module.wrong()


@pytest.mark.backends("cpu", "python", "vulkan")
def test_only_cuda_knows_the_rate_of_its_clock(backend):
    with pytest.raises(NotImplementedError, match="clock_freq_hz is not implemented"):
        qd.clock_freq_hz()
