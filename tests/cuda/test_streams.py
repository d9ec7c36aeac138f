"""Which stream each launch goes to, and what waits for what.

Each test repeats its launches, since a kernel's first goes through Python and its later ones are native.
"""

from types import SimpleNamespace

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


@qd.kernel
def increase(x: Integers, value: int):
    for i in x:
        x[i] += value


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


class OtherLibrary:
    """Its stream is not ordered with the default one, as PyTorch's are not."""

    def __init__(self):
        self.context = qd._session.current().device.context
        self.stream, self.seen = int(self.context("cuStreamCreate", 1)), np.zeros(3, np.int32)

    def clear(self, array):
        self.context("cuMemsetD8Async", array._array.memory.address, 0, self.seen.nbytes, self.stream)

    def start_reading(self, array):
        address = array._array.memory.address
        self.context("cuMemcpyDtoHAsync", self.seen.ctypes.data, address, self.seen.nbytes, self.stream)

    def result(self):
        self.context("cuStreamSynchronize", self.stream)
        return self.seen.tolist()


@pytest.fixture
def other(backend):
    yield (library := OtherLibrary())
    library.context("cuStreamDestroy", library.stream)


def test_a_consumer_of_dlpack_waits_on_its_own_stream(simulator, other):
    (x,), ours = arrays(1), qd.create_stream()
    fill(x, 7, qd_stream=ours)
    waits = simulator.counters["cuStreamSynchronize"]
    x.__dlpack__(stream=other.stream)
    assert simulator.counters["cuStreamSynchronize"] == waits
    other.start_reading(x)
    assert other.result() == [7] * 3


def test_lent_memory_outlasts_the_consumers_queued_work(other):
    (x,) = arrays(1)
    fill(x, 7)
    x.__dlpack__(stream=other.stream)
    other.start_reading(x)
    del x
    qd.sync()
    assert other.result() == [7] * 3


def test_a_launch_does_not_overtake_the_copy_that_to_torch_has_queued(other, monkeypatch):
    torch, (x,) = pytest.importorskip("torch"), arrays(1)

    def view_of(array):
        array.__dlpack__(stream=other.stream)
        return SimpleNamespace(device=torch.device("cuda"), to=lambda *_, **options: other.start_reading(array))

    monkeypatch.setattr(torch, "from_dlpack", view_of)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=other.stream))
    fill(x, 7)
    x.to_torch("cuda")
    fill(x, 8)
    qd.sync()
    assert other.result() == [7] * 3


def test_destroying_a_stream_waits_for_it(other):
    (x,) = arrays(1)
    with qd.create_stream() as stream:
        fill(x, 7, qd_stream=stream)
    other.start_reading(x)
    assert other.result() == [7] * 3


def test_a_launch_on_another_librarys_stream_takes_its_place_there(simulator, other):
    (x, out), stream = arrays(2), qd.Stream(other.stream)
    for value in (1, 2, 3):
        qd.sync()
        other.clear(x)
        waits = simulator.counters["cuStreamSynchronize"]
        increase(x, value, qd_stream=stream)
        assert value == 1 or simulator.counters["cuStreamSynchronize"] == waits
        other.start_reading(x)
        assert other.result() == [value] * 3
    copy(x, out, qd_stream=stream)
    del x
    assert out.to_numpy().tolist() == [3] * 3


@pytest.mark.parametrize("is_field", [False, True])
def test_atomics_stay_atomic_where_another_stream_may_update_their_cells(simulator, is_field):
    """The simulator runs one kernel at a time and so loses no update, but it counts the atomics."""
    field, (x,), stream = qd.field(qd.i32, 3), arrays(1), qd.create_stream()

    @qd.kernel
    def count(given: qd.Template):
        given[0] += 1
        for i in given:
            given[i] += 1

    for chosen in (stream, None, stream, None, None, stream):
        before = simulator.counters["global atomics"]
        count(field, qd_stream=chosen) if is_field else increase(x, 1, qd_stream=chosen)
        qd.sync()
        assert simulator.counters["global atomics"] - before == (3 + is_field if chosen else 0)
    assert (field if is_field else x).to_numpy().tolist() == [12 if is_field else 6, 6, 6]


def test_data_that_another_stream_publishes_is_not_read_through_the_read_only_cache():
    @qd.kernel
    def receive(flag: Integers, data: Integers, out: Integers, fences: qd.Template):
        for i in out:
            if qd.volatile_load(flag[0]):
                if qd.static(fences):
                    qd.simt.grid.mem_fence()
                out[i] = data[i]

    assert ["ld.global.nc" in receive.lower(*arrays(3), fences).modules[0] for fences in (False, True)] == [True, False]


def test_the_rate_of_the_clock_is_in_hertz(simulator):
    assert qd.clock_freq_hz() == 1000 * simulator.attributes["CLOCK_RATE"]
