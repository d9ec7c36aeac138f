"""Under `debug=True`, an integer that overflows gets a warning, and a hash that wraps on purpose gets none."""

import itertools
import operator
import textwrap
import warnings

import numpy as np
import pytest

import quadrants as qd

pytestmark = pytest.mark.options(debug=True)
Array = qd.types.ndarray()


def warnings_of(kernel, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel(*args)
    return caught


@qd.kernel
def squares(x: Array) -> int:
    total = 0
    for i in x:
        x[i] = x[i] * x[i]
        total += x[i]
    return total


def test_each_line_warns_once_and_the_result_still_wraps(backend):
    first = squares.__wrapped__.__code__.co_firstlineno
    for _ in range(3):  # The later launches are native.
        assert not warnings_of(squares, np.arange(40, dtype=np.int32))
    (warning,) = warnings_of(squares, np.full(40, 40_000, np.int32))
    assert (warning.category, warning.filename, warning.lineno) == (RuntimeWarning, __file__, first + 5)
    assert "this sum does not fit in i32" in str(warning.message)
    (warning,) = warnings_of(squares, x := np.full(40, 70_000, np.int32))
    assert warning.lineno == first + 4 and x[0] == 70_000**2 % 2**32
    assert not warnings_of(squares, np.full(40, 70_000, np.int32))


@pytest.mark.backends("python", "cpu")
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_exactly_the_results_that_do_not_fit(backend, define, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = sorted({low, low + 1, max(low, -1), 0, 1, 2, high // 2, high // 2 + 1, high})
    signs = {"+": operator.add, "-": operator.sub, "*": operator.mul}
    lines = "".join(f"\n    x[2] = x[0] {sign} x[1]" for sign in signs)
    run = define("@qd.kernel\ndef run(x: qd.types.ndarray()):" + lines).run
    for pair in itertools.product(values, values):
        warned = [warning.lineno - 4 for warning in warnings_of(run, np.array([*pair, 0], dtype))]
        assert warned == [k for k, exact in enumerate(signs.values()) if not low <= exact(*pair) <= high], pair
        run._match((np.zeros(3, dtype),), {})[0].kernel.warnings.given.clear()


@pytest.mark.backends("python", "cpu")
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_an_update_by_an_operand_that_its_target_cannot_hold(backend, define, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    updates = {
        "x[0] += -1": lambda old, n: old - 1,
        "x[1] += n": operator.add,
        "x[2] -= n": operator.sub,
        "x[3] *= n": operator.mul,
        "qd.atomic_add(x[4], 200)": lambda old, n: old + 200,
        "v = x[5]; v += n; x[5] = v": operator.add,
    }
    run = define("@qd.kernel\ndef run(x: qd.types.ndarray(), n: int):" + "".join(f"\n    {u}" for u in updates)).run
    for old, n in itertools.product({low, 0, 1, 55, high}, (-200, -1, 0, 200, 256)):
        x, exact = np.full(len(updates), old, dtype), [update(old, n) for update in updates.values()]
        warned = [warning.lineno - 4 for warning in warnings_of(run, x, n)]
        assert warned == [k for k, result in enumerate(exact) if not low <= result <= high], (old, n)
        assert x.tolist() == np.array(exact).astype(dtype).tolist()
        run._match((x, n), {})[0].kernel.warnings.given.clear()


PREAMBLE = """
@qd.func
def step(h, c):
    return h * 31 + c

@qd.kernel
def run(x: qd.types.ndarray(), pixels: qd.types.ndarray(), n: int):
"""


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("x[0] = n * 1000000", 1),
        ("x[0] = (n + n) >> 1", 1),
        ("x[0] = n * n % 1000", 1),
        ("x[0] = n**2", 1),
        ("x[0] = -(-n - n // 2 - 536870912)", 1),
        ("m = 3 * n + 1\nx[0] = m & 1", 1),
        ("x[0] = step(n, 1)", 1),
        ("x[0] = qd.Vector([n, 1]).norm_sqr()", 1),
        ("qd.atomic_add(x[0], n)\nqd.atomic_add(x[0], n)", 1),
        ("pixels[0] = pixels[0] + 300", 1),
        ("pixels[0] = qd.u8(n + 300)", 0),
        ("x[0] = (n * 73856093) ^ (n * 19349663)", 0),
        ("x[0] = (x[0] + n) * 1103515245 + n + n + n", 0),
        ("s = n * 214 + 2531011\nx[0] = (s >> 16) & 0x7FFF", 0),
        ("h = n\nfor k in range(3):\n    h = step(h, k)\nx[0] = h & 1023", 0),
        ("h = n ^ 5\nx[0] = h * 33", 0),
        ("h = qd.i16(1)\nh += n\nx[0] = h & 1023", 0),
        ("x[0] = qd.u32(n) * qd.u32(8) - qd.u32(n) * qd.u32(n)", 0),
        ("x[0] = qd.random(int) // 2 + (n << 4)", 0),
    ],
)
def test_which_wraps_are_taken_for_mistakes(backend, define, body, count):
    run = define(PREAMBLE + textwrap.indent(body, "    ")).run
    caught = warnings_of(run, np.zeros(1, np.int32), np.zeros(1, np.uint8), 1 << 30)
    assert sum("overflowed" in str(warning.message) for warning in caught) == count


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_a_native_launch_without_a_result_warns_too(backend):
    @qd.kernel
    def double(x: Array):
        x[0] *= 2

    x = qd.ndarray(qd.i32, 1)
    x[0] = 1 << 24
    assert [len(warnings_of(double, x)) for _ in range(7)] == [0] * 6 + [1]


@pytest.mark.backends("python", "cpu", "cuda")
def test_the_warning_comes_although_the_launch_fails(backend):
    @qd.kernel
    def look_up(x: Array, n: int):
        x[n * n] = 1

    with pytest.warns(RuntimeWarning, match="product"), pytest.raises(qd.QuadrantsAssertionError, match="Index"):
        look_up(np.zeros(4), 50_000)


@pytest.mark.backends("cpu")
@pytest.mark.options(debug=False)
def test_without_debug_there_is_no_check(backend):
    assert not warnings_of(squares, x := np.full(40, 70_000, np.int32))
    assert "overflowed" not in squares.lower(x).ir


@pytest.mark.backends("python", "cpu")
def test_a_side_that_is_not_chosen_gives_no_warning(backend):
    @qd.kernel
    def guarded(x: Array, n: int):
        for i in x:
            a = x[i]
            x[i] = (a * n if a < 100 else -1) + (a < 100 and a * n > 3)

    assert not warnings_of(guarded, x := np.array([5, 2**30], np.int32), 8)
    assert x.tolist() == [41, -1]
    assert len(warnings_of(guarded, np.array([5], np.int32), 2**30)) == 1


@pytest.mark.backends("python", "cpu")
def test_an_update_of_a_misaligned_member_is_checked(backend):
    @qd.kernel
    def count(a: Array):
        for i in a:
            a[i].n += 1

    a = np.zeros(3, [("flag", "i1"), ("n", "i4")])
    a["n"][1] = 2**31 - 2
    assert not warnings_of(count, a)
    (warning,) = warnings_of(count, a)
    assert "this sum does not fit" in str(warning.message) and a["n"].tolist() == [2, -(2**31), 2]
