"""The thread pool: every iteration once, signals, threads, forks, and ranges and kernels of great size."""

import os
import platform
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quadrants as qd
from tests.optional import needs_posix
from tests.programs import printed_by

Array = qd.types.ndarray()


@pytest.fixture(autouse=True)
def threads():
    qd.init(arch=qd.cpu, cpu_max_num_threads=3)
    yield
    qd.reset()


@qd.kernel
def visit(counts: Array):
    for i, j, k in qd.ndrange(counts.shape[0], (-2, counts.shape[1] - 2), counts.shape[2]):
        counts[i, j + 2, k] += 1


def is_visited_once(*shape):
    visit(counts := np.zeros(shape, np.int32))
    return bool((counts == 1).all())


@pytest.mark.parametrize("shape", [(0, 5, 5), (5, 5, 0), (1, 1, 1), (1, 1, 300_001), (100_003, 3, 1), (37, 41, 131)])
def test_every_iteration_runs_once(shape):
    assert is_visited_once(*shape)


def test_threads_launch_at_the_same_time():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: is_visited_once(30, n, 70), range(50, 150)))


@needs_posix
def test_a_forked_child_has_threads_of_its_own():
    assert is_visited_once(100, 100, 100)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork once there are threads.
        child = os.fork()
    if not child:
        try:
            signal.alarm(20)
            os._exit(0 if all(is_visited_once(100, 100, 100) for _ in range(5)) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_ranges_past_2_to_the_31():
    @qd.kernel
    def count(begin: qd.i64, end: qd.i64, side: qd.i32, out: Array):
        for i in range(begin, end):
            out[0] += i
        for _, j in qd.ndrange(side, side):
            if j == side - 1:
                out[1] += 1
        for i in range(2**31 - 50, 2**31 - 1):
            out[2] += i

    out, begin, end = np.zeros(3, np.int64), 2**32 - 100_001, 2**32 + 100_000
    count(begin, end, 47_000, out)
    assert out.tolist() == [sum(range(begin, end)), 47_000, sum(range(2**31 - 50, 2**31 - 1))]


def test_offsets_past_2_to_the_32():
    @qd.kernel
    def last_row(a: Array):
        for j in range(1, a.shape[1]):
            a[a.shape[0] - 1, j] = a[0, j - 1] + a[0, j * j % 7]

    a = np.zeros((70_000, 70_000), np.uint8)  # Its pages are never touched.
    a[0], j = np.arange(70_000) % 100, np.arange(1, 70_000, dtype=np.int32)
    last_row(a)
    np.testing.assert_array_equal(a[-1, 1:], a[0, :-1] + a[0, j * j % 7])


@qd.kernel
def endless_serial(x: Array):
    while x[0] == 0:
        pass


@qd.kernel
def endless_in_one_lane(x: Array):
    for i in range(100_000):
        while i == 99_000 and x[0] == 0:
            pass


@qd.kernel
def long_parallel(x: Array):
    for i in range(1 << 60):
        x[i * i & 1] += 1


@qd.kernel
def long_inner(x: Array):
    for i in x:
        for k in range(1 << 60):
            x[i] = x[i] * 3 + qd.i32(k >> 3)


@pytest.mark.parametrize("kernel", [endless_serial, endless_in_one_lane, long_parallel, long_inner])
def test_ctrl_c_stops_a_kernel(kernel, request):
    """The suite's timeout fails a kernel that never stops."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    x, has_compiled = np.zeros(64, np.int32), threading.Event()

    def interrupt():
        has_compiled.wait(60)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)

    load = qd._session.active.device.load
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(qd._session.active.device, "load", lambda code: (load(code), has_compiled.set())[0])
        threading.Thread(target=interrupt).start()
        kernel(x)
    assert is_visited_once(100, 100, 100)


@qd.func
def stir(x: Array, trips, steps: qd.template()):
    for _ in range(trips):
        for k in qd.static(range(steps)):
            x[k] = qd.sqrt(x[k] * x[k + 1] + k) - x[k + 2] / 3


@pytest.mark.parametrize(("steps", "trips"), [(30, 2**30), (30, 1), (1, 2**22)])
def test_ctrl_c_stops_large_serial_code(steps, trips, request):
    """Without safepoints in its counted loops and its called functions, each case outlasts the suite's timeout."""

    @qd.kernel
    def large(x: Array, rounds: int, trips: int):
        qd.loop_config(serialize=True)
        for _ in range(rounds):
            for _ in qd.static(range(5)):
                stir(x, 1, 30)
                stir(x, trips, steps)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    large(x := np.ones(32, np.float32), 1, 1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        large(x, 2**31 - 1, trips)


def test_ctrl_c_stops_the_vector_version_of_a_serial_loop(request):
    """Without a safepoint in its inner loop, it outlasts the suite's timeout."""

    @qd.kernel
    def iterate(x: Array, trips: int):
        qd.loop_config(serialize=True)
        for i in range(x.shape[0]):
            value = x[i]
            for _ in range(trips):
                value = qd.sin(value) + 1
            x[i] = value

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    iterate(x := np.ones(512, np.float32), 1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        iterate(x, 2**31 - 1)


def test_vectors_survive_safepoints_and_a_signal_handler_that_returns():
    @qd.kernel
    def churn(x: Array, trips: qd.i32):
        for i in x:
            value = x[i]
            for k in range(trips):
                value ^= k  # Any four in a row cancel.
            x[i] = value

    x, handled = np.arange(32, dtype=np.int32), []
    churn(x, 0)
    previous = signal.signal(signal.SIGTERM, lambda *_: handled.append(np.sin(np.ones(100))))
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGTERM])
    timer.start()
    churn(x, 400_000_002)
    timer.join()
    signal.signal(signal.SIGTERM, previous)
    assert handled and x.tolist() == [i ^ 400_000_000 ^ 400_000_001 for i in range(32)]


def test_a_very_long_kernel():
    qd.init(arch=qd.cpu, unrolling_limit=0)

    @qd.kernel
    def long(x: Array):
        for i in x:
            for k in qd.static(range(900)):
                if x[i] & 1:
                    x[i] += k
                x[i] ^= x[i] >> 3

    x = np.arange(50, dtype=np.int32)
    expected = x.copy()
    long(x)
    for k in range(900):
        expected += (expected & 1) * k
        expected ^= expected >> 3
    np.testing.assert_array_equal(x, expected)


def test_a_stack_frame_of_several_pages():
    """Windows grows a stack one page at a time, so such a kernel calls the system's `__chkstk`."""

    @qd.kernel
    def reverse(x: Array, size: qd.i32):
        for row in range(x.shape[0] // size):
            kept = qd.tile.zeros((6000,), qd.i32)
            for i in range(size):
                kept[i] = x[row * size + i]
            for i in range(size):
                x[row * size + i] = kept[size - 1 - i]

    x = np.arange(64 * 6000, dtype=np.int32)
    expected = x.reshape(64, -1)[:, ::-1].ravel()
    reverse(x, 6000)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="other processors all convert f16 themselves")
def test_f16_is_converted_on_a_processor_without_instructions_for_it(tmp_path):
    """Every f16 is widened. What is narrowed is each f16, each midpoint between two, and the neighbours of those."""
    program = """
        import dataclasses
        from quadrants._devices.cpu import jit

        baseline = dataclasses.replace(jit.host(), name="x86-64", features="+sse2")
        jit.host = lambda: baseline
        qd.init(arch=qd.cpu, offline_cache=False)

        @qd.kernel
        def convert(source: qd.types.ndarray(), target: qd.types.ndarray(), dtype: qd.template()):
            for i in source:
                target[i] = qd.cast(source[i], dtype)

        halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        steps = np.arange(1 << 20, dtype=np.uint32) << 12
        singles = np.concatenate([steps - 1, steps, steps + 1]).view(np.float32)
        for source, dtype, name in ((halves, qd.f32, "float32"), (singles, qd.f16, "float16")):
            target = np.zeros(len(source), name)
            convert(source, target, dtype)
            with np.errstate(all="ignore"):
                expected = source.astype(name)
            np.testing.assert_array_equal(target, expected)
            assert (np.signbit(target) == np.signbit(expected)).all()
        print("__truncsfhf2" in jit.assembly(convert.lower(singles, target, qd.f16).modules[0]))
    """
    assert printed_by(tmp_path, program) == "True"
