"""Which stream each launch goes to, and what waits for what.

Each test repeats its launches, since a kernel's first goes through Python and its later ones are native.
"""

import numpy as np
import pytest

import quadrants as qd

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]
Integers = qd.types.ndarray(qd.i32, 1)
DEFAULT = 1


@qd.kernel
def fill(x: Integers, value: int):
    for i in x:
        x[i] = value


@qd.kernel
def copy(x: Integers, out: Integers):
    for i in x:
        out[i] = x[i]


def arrays(count):
    return [qd.ndarray(qd.i32, 3) for _ in range(count)]


@pytest.mark.parametrize("has_event", [False, True])
def test_only_an_event_orders_two_streams(launches, has_event):
    """Without the event the simulator gives the old value, so the other tests would notice a missing ordering."""
    (x, out), first, second, event = arrays(2), qd.create_stream(), qd.create_stream(), qd.create_event()
    for value in (1, 2, 3):  # Compiling and the first allocations go through the default stream, which orders all.
        fill(x, value, qd_stream=first)
        if has_event:
            event.record(first)
            event.wait(second)
        copy(x, out, qd_stream=second)
        seen = out[0]
    assert seen == (3 if has_event else 2)
    assert [stream for stream, *_ in launches] == [first.handle, second.handle] * 3


def test_waiting_for_a_stream_or_an_event_waits_for_no_more(simulator, monkeypatch):
    (x, y), first, second, event = arrays(2), qd.create_stream(), qd.create_stream(), qd.create_event()
    for stream in (first, second) * 2:
        fill(x, 0, qd_stream=stream)
    qd.sync()
    finished = []
    monkeypatch.setattr("tests.ptxsim.driver.launch", lambda *arguments: finished.append(arguments))
    fill(y, 1, qd_stream=second)
    fill(x, 2, qd_stream=first)
    event.record(first)
    fill(x, 3, qd_stream=first)
    for count, wait in enumerate([lambda: None, event.synchronize, first.synchronize, qd.sync]):
        wait()
        assert len(finished) == count


def test_an_array_and_a_stream_may_be_dropped_while_work_is_queued(simulator):
    (out,) = arrays(1)
    for value in (1, 2, 3):
        (x,), stream = arrays(1), qd.create_stream()
        fill(x, value, qd_stream=stream)
        copy(x, out, qd_stream=stream)
        destroyed = simulator.counters["cuStreamDestroy"]
        del stream
        del x
        assert simulator.counters["cuStreamDestroy"] == destroyed + 1
        assert out.to_numpy().tolist() == [value] * 3


def test_each_stream_has_its_own_scratch_memory(launches):
    @qd.kernel
    def spread(x: Integers):
        first = x[0]
        for i in x:
            x[i] = first + 1

    (x,), streams = arrays(1), (qd.create_stream(), qd.create_stream(), None)
    for stream in streams * 2:
        spread(x, qd_stream=stream)
        qd.sync()
    assert x.to_numpy().tolist() == [6] * 3
    words = {stream: {each[3] for each in launches if each[0] == stream} for stream, *_ in launches}
    assert len(words) == 3 and len(set().union(*words.values())) == sum(map(len, words.values()))


@pytest.mark.parametrize("has_stream", [False, True])
def test_blocks_fork_from_the_launchs_stream_and_join_it(simulator, launches, has_stream):
    @qd.kernel
    def both(source: Integers, x: Integers, y: Integers):
        with qd.stream_parallel():
            for i in x:
                x[i] = source[i]
            for i in x:
                x[i] *= 10
        with qd.stream_parallel():
            for i in y:
                y[i] = source[i] + 1

    @qd.kernel
    def add(x: Integers, y: Integers, out: Integers):
        for i in x:
            out[i] = x[i] + y[i]

    (source, x, y, out), stream = arrays(4), qd.create_stream() if has_stream else None
    for value in (1, 2, 3):
        fill(source, value, qd_stream=stream)
        launches.clear()
        waits = simulator.counters["cuStreamSynchronize"]
        both(source, x, y, qd_stream=stream)
        assert value == 1 or simulator.counters["cuStreamSynchronize"] == waits
        first, second, third = (each[0] for each in launches)
        assert first == second != third and {first, third}.isdisjoint([DEFAULT, stream and stream.handle])
        add(x, y, out, qd_stream=stream)
        assert out.to_numpy().tolist() == [11 * value + 1] * 3
    launches.clear()
    both(source, x, x)
    assert {each[0] for each in launches} == {DEFAULT}


def test_two_loops_that_each_need_the_whole_gpu_do_not_overlap(launches):
    @qd.kernel
    def watch(x: Integers, y: Integers):
        for array in qd.static((x, y)):
            with qd.stream_parallel():
                for _ in range(array[0]):
                    while qd.volatile_load(array[1]):
                        pass

    watch(*arrays(2))
    assert {each[0] for each in launches} == {DEFAULT}


@pytest.mark.parametrize("seed", range(4))
def test_random_blocks_give_the_result_of_running_in_order(launches, define, seed):
    random, names = np.random.default_rng(seed), "abcdefgh"
    blocks = [random.choice(list(names[:-1]), 2) for _ in range(5)]
    blocks.insert(random.integers(6), "hh")  # No other block uses this array, unless it is aliased.
    lines = ["@qd.kernel", f"def run({', '.join(f'{name}: qd.types.ndarray()' for name in names)}):"]
    for target, source in blocks:
        lines += ["  with qd.stream_parallel():", "    for i in range(3):", f"      {target}[i] += 3 * {source}[i] + 1"]
    run, given, expected = define("\n".join(lines)).run, arrays(8), np.zeros((8, 3), np.int32)
    aliased = random.integers(8, size=8)
    for choice in (range(8), range(8), aliased, aliased):
        run(*[given[number] for number in choice])
        for target, source in blocks:
            expected[choice[names.index(target)]] += 3 * expected[choice[names.index(source)]] + 1
        np.testing.assert_array_equal([array.to_numpy() for array in given], expected)
    assert len({each[0] for each in launches}) > 1


def test_more_blocks_than_streams(launches):
    fields = [qd.field(qd.i32, 2) for _ in range(11)]

    @qd.kernel
    def number():
        for n, field in qd.static(enumerate(fields)):
            with qd.stream_parallel():
                for i in field:
                    field[i] += n

    number()
    number()
    assert len({each[0] for each in launches}) == 8
    assert [field[1] for field in fields] == list(range(0, 22, 2))


def test_a_consumer_of_dlpack_waits_on_its_own_stream(simulator):
    cu, context = pytest.importorskip("cuda.bindings.driver"), qd._session.current().device.context
    (x,), ours, theirs = arrays(1), qd.create_stream(), int(context("cuStreamCreate", 1))
    fill(x, 7, qd_stream=ours)
    waits, seen = simulator.counters["cuStreamSynchronize"], np.zeros(3, np.int32)
    x.__dlpack__(stream=theirs)
    assert simulator.counters["cuStreamSynchronize"] == waits
    context("cuMemcpyDtoHAsync", seen.ctypes.data, x._array.memory.address, seen.nbytes, theirs)
    context("cuStreamSynchronize", cu.CUstream(theirs))
    assert seen.tolist() == [7] * 3
    context("cuStreamDestroy", theirs)


def test_the_rate_of_the_clock_is_in_hertz(simulator):
    assert qd.clock_freq_hz() == 1000 * simulator.attributes["CLOCK_RATE"]
