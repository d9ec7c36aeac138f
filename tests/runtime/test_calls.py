"""Arguments and specialisation. On the CPU, each check is also made once the native launcher has taken over."""

import dataclasses
import gc
import math
import sys
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quadrants as qd
from quadrants._runtime.specialisation import Specialisation

Ints = qd.types.NDArray[qd.i32, 1]
on_cpu = pytest.mark.backends("cpu")


@pytest.fixture
def warm(monkeypatch):
    """Repeats a call until it no longer goes through Python."""
    launch, slow = Specialisation.launch, []
    monkeypatch.setattr(Specialisation, "launch", lambda *args: slow.append(1) or launch(*args))

    def warm(kernel, *args):
        for _ in range(40):
            slow.clear()
            kernel(*args)
        assert not slow

    return warm


@qd.kernel
def add(target: Ints, source: Ints, amount: qd.i32 = 0):
    qd.loop_config(serialize=True)
    for i in range(target.shape[0]):
        target[i] = source[i] + amount


def test_scalars_keep_their_width(backend):
    names = ("u1", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "f32", "f64")
    Row = qd.types.struct(**{name: getattr(qd, name) for name in names})

    @qd.kernel
    def echo(row: Row) -> Row:
        return row

    values = (1, -128, 255, -(2**15), 2**16 - 1, -(2**31), 2**32 - 1, -(2**63), 2**64 - 1, -0.5, 2.0**-140, math.pi)
    assert tuple(echo(Row(*values))) == values


@on_cpu
def test_scalar_arguments_are_checked(backend, warm):
    @qd.kernel
    def echo(flag: bool, small: qd.u8, big: qd.i64, x: qd.f32, y: qd.f64) -> tuple[int, int, qd.i64, qd.f32, qd.f64]:
        return flag, small, big, x, y

    for is_warm in (False, True):
        assert echo(7, -1, -1, -1.0, 0.1) == (1, 255, -1, -1.0, 0.1)
        assert echo(0, 255, 2**64 - 2, 1e39, -1.0) == (0, 255, -2, math.inf, -1.0)
        assert echo(np.True_, np.int64(3), True, 2, np.float32(0.5)) == (1, 3, 1, 2.0, 0.5)
        for bad in (256, -129, 2**70, 1.0, "1", None, np.array(1), [1]):
            with pytest.raises(qd.QuadrantsRuntimeTypeError, match="`small`"):
                echo(1, bad, 0, 0.0, 0.0)
        with pytest.raises(qd.QuadrantsRuntimeTypeError, match="`x`"):
            echo(1, 0, 0, 10**400, 0.0)
        if not is_warm:
            warm(echo, 1, 2, 3, 4.0, 5.0)
            warm(echo, 1, 2, 3, 4, 5.0)


@on_cpu
def test_vector_arguments_are_checked(backend, warm):
    @qd.kernel
    def total(v: qd.types.vector(2, qd.i32)) -> int:
        return 10 * v[0] + v[1]

    warm(total, qd.Vector([0, 0]))
    assert [total(v) for v in (qd.Vector([1, 2]), [1, 2], (1, 2), np.array([1, 2]))] == [12] * 4
    for bad in (qd.Vector([1, 2, 3]), qd.Vector([1.5, 2]), qd.Matrix([[1, 2]]), 1):
        with pytest.raises(qd.QuadrantsRuntimeTypeError, match="`v`"):
            total(bad)


@on_cpu
def test_keywords_and_defaults(backend):
    a, b = np.zeros(2, np.int32), np.ones(2, np.int32)
    add(a, b)
    add(amount=5, source=a, target=b)
    assert b.tolist() == [6, 6]
    for args, kwargs, message in [((a,), {}, "missing"), ((a, b, 1, 2), {}, "too many"), ((a, b), {"x": 1}, "'x'")]:
        with pytest.raises(qd.QuadrantsSyntaxError, match=message):
            add(*args, **kwargs)


@on_cpu
def test_array_arguments_are_checked(backend, warm):
    a, b = np.zeros(8, np.int32), np.arange(16, dtype=np.int32)
    warm(add, a, b, 1)
    warm(add, qd.ndarray(qd.i32, 8), qd.tensor(qd.i32, 8), 1)
    refusals = [
        (np.zeros(8, np.uint32), ValueError, "must hold i32, but this array holds u32"),
        (qd.ndarray(qd.f32, 8), ValueError, "must hold i32"),
        (qd.Vector.ndarray(2, qd.i32, 8), ValueError, "holds vector"),
        (np.zeros((2, 4), np.int32), ValueError, "must have 1 dimensions"),
        (np.zeros(8, complex), TypeError, "complex"),
        (np.frombuffer(bytes(32), np.int32), qd.QuadrantsRuntimeError, "read-only"),
        (qd.field(qd.i32, 8), qd.QuadrantsRuntimeTypeError, "qd.template"),
        ([1, 2], qd.QuadrantsRuntimeTypeError, "not a list"),
    ]
    for bad, error, message in refusals:
        for source in (b, qd.tensor(qd.i32, 8)):
            with pytest.raises(error, match=message):
                add(bad, source, 1)
    for source in (b[::2], b.astype(">i4")[::2].copy()):
        add(a, source, 1)
        assert a.tolist() == list(range(1, 17, 2))


@on_cpu
def test_overlap_is_noticed_at_every_launch(backend, warm):
    a, b = np.zeros(200, np.int32), np.zeros(200, np.int32)
    warm(add, a, b, 1)
    add(b[1:], b[:-1], 1)
    assert b.tolist() == list(range(200))
    warm(add, b, b, 0)
    add(a, b, 2)
    assert a.tolist() == list(range(2, 202))


@on_cpu
def test_strides_are_checked_at_every_launch(backend, warm):
    a, b = np.zeros(40, np.int32), np.arange(40, dtype=np.int32)
    warm(add, a[::-2], b[::2], 0)
    for target, source in [(np.s_[-2::-2], np.s_[1::2]), (np.s_[::2], np.s_[::2]), (np.s_[9::-2], np.s_[::3])]:
        expected = a.copy()
        expected[target] = b[source][: len(expected[target])] + 7
        add(a[target], b[source], 7)
        assert a.tolist() == expected.tolist()
    add(b[-2::-2], b[::2], 100)  # The second half reads what the first has written.
    assert b[::2].tolist() == [*range(200, 220, 2), *range(118, 98, -2)]


@on_cpu
def test_a_failure_and_a_result_come_back_natively(backend, warm):
    @qd.kernel
    def half(n: int) -> int:
        assert n % 2 == 0, f"{n} is odd"
        return n // 2

    warm(half, 4)
    with pytest.raises(qd.QuadrantsAssertionError, match="7 is odd"):
        half(7)
    assert half(-10) == -5


@on_cpu
def test_members_are_followed_at_every_launch(backend, warm):
    @dataclasses.dataclass
    class State:
        values: Ints
        step: int
        scale: typing.Final[int]

    @qd.kernel
    def advance(state: State):
        state.values[0] += state.step * qd.static(state.scale)

    state = State(qd.ndarray(qd.i32, 1), 0, 1000)
    warm(advance, state)
    state.values, state.step = qd.ndarray(qd.i32, 5), 2
    references = sys.getrefcount(state.values)
    advance(state)
    after = sys.getrefcount(state.values)
    state.scale = 30
    advance(state)
    assert (state.values[0], after) == (2060, references)


@on_cpu
@pytest.mark.parametrize("launches", [1, 40])
def test_constant_members_count_by_their_contents(backend, launches):
    @dataclasses.dataclass
    class Settings:
        weights: object

    @qd.kernel
    def last(settings: Settings, n: qd.template()) -> float:
        return 1 / qd.f32(settings.weights[0][len(settings.weights[0]) - 1] * n)

    for inner in ([2.0], qd.Vector([2.0])):
        settings = Settings((inner,))
        assert {last(settings, np.int64(1)) for _ in range(launches)} == {0.5}
        inner[0] = 4.0
        assert last(settings, np.int64(1)) == 0.25
    settings = Settings([[0.0]])
    assert {last(settings, 1) for _ in range(launches)} == {math.inf}
    settings.weights[0].append(8.0)
    assert last(settings, 1) == 0.125
    assert last(Settings([[-0.0]]), 1) == -math.inf


@on_cpu
def test_a_warm_kernel_is_still_refused_inside_another(backend, warm):
    def helper():
        add(a, a, 1)

    @qd.kernel
    def outer():
        helper()

    warm(add, a := np.zeros(1, np.int32), a, 1)
    with pytest.raises(qd.QuadrantsSyntaxError, match="cannot call the kernel `add`"):
        outer()


@pytest.mark.backends("python")
def test_what_compiles_again(backend):
    compiled = []

    @qd.kernel
    def run(t: qd.template(), a: qd.types.ndarray()):
        qd.static(compiled.append(t))

    x, small, large = qd.field(qd.i32, 1), np.zeros(1), np.zeros(9)
    distinct = [1, 1.0, True, 0.0, -0.0, "1", (1, 2), (1, 2.0), None, qd.f32, x, (x,)]
    for template in [*distinct, *distinct, np.int64(1), (1, 2)]:
        run(template, small)
        run(template, large)
    assert repr(compiled) == repr(distinct)
    run(1, np.zeros((1, 1)))
    run(1, np.zeros(1, np.float32))
    assert len(compiled) == len(distinct) + 2
    for bad in ([1], small, qd.ndarray(qd.i32, 1)):
        with pytest.raises(TypeError, match="is a template"):
            run(bad, small)


@on_cpu
def test_a_kernel_keeps_no_argument_alive(backend, warm):
    @qd.kernel
    def touch(x: qd.template(), a: Ints):
        x[0] = a[0]

    x, a = qd.field(qd.i32, 4), np.zeros(1, np.int32)
    warm(touch, x, a)
    alive = [weakref.ref(thing) for thing in (x, x.to_numpy(copy=False).base, a)]
    del x, a
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3


@pytest.mark.backends("python")
def test_globals_are_read_at_the_first_call_of_a_session(backend):
    @qd.kernel
    def read() -> int:
        return setting

    setting = 1
    assert read() == 1
    setting = 2
    assert read() == 1
    qd.init(arch=qd.python)
    assert read() == 2


@pytest.mark.parametrize(("arch", "marker"), [(qd.cpu, "define "), (qd.cuda, ".entry"), (qd.vulkan, "OpEntryPoint")])
def test_lower_needs_no_session_and_runs_nothing(arch, marker):
    qd.reset()
    lowered = add.lower(a := np.zeros(3, np.int32), a.copy(), amount=4, arch=arch)
    assert "@target" in lowered.ir and all(marker in module for module in lowered.modules) and lowered.modules
    assert not a.any()


@pytest.mark.backends("cpu")
def test_threads_share_a_plan_whose_order_and_variant_keep_changing(backend):
    """Only free-threaded Python can interleave these launches within the native executor."""

    @qd.kernel
    def add(out: qd.types.ndarray(), a: qd.types.ndarray(), b: qd.types.ndarray()):
        qd.loop_config(serialize=True)
        for i in range(out.shape[0]):
            out[i] = a[i] + b[i]

    def work(step):
        rows = np.tile(np.arange(4 * step, dtype=np.int32), (3, 1))
        views = list(rows[:, ::step])
        for turn in range(20_000):
            out, a, b = (views[(turn + offset) % 3] for offset in range(3))
            expected = (a + b).tolist()
            add(out, a, b)
            assert out.tolist() == expected

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1, 2)))


@pytest.mark.backends("cpu")
def test_launches_from_several_threads_never_share_a_seed(backend):
    """Only free-threaded Python could give two of them one. Two threads launch natively, and two in Python."""

    @qd.kernel
    def draw() -> qd.u64:
        return qd.random(qd.u64)

    def work(is_native):
        return [draw() if is_native else draw._launch((), draw._families.get(())) for _ in range(3000)]

    with ThreadPoolExecutor(4) as pool:
        numbers = [number for drawn in pool.map(work, (True, False) * 2) for number in drawn]
    assert len(set(numbers)) == len(numbers)
