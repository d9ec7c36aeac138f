"""What the fuzzer has found, each at its smallest."""

import itertools
import operator
import warnings

import numpy as np
import pytest

import quadrants as qd
from quadrants import _session
from tests.fuzz.compare import started

Array = qd.types.ndarray()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16])
def test_a_narrow_atomic_on_an_array_without_axes(backend, dtype):
    @qd.kernel
    def total(x: Array, out: Array):
        for i in x:
            out[None] += x[i]

    x, memory = np.arange(12, dtype=dtype), np.ones(4, dtype)
    total(x, memory[1, ...])
    assert memory.tolist() == [1, 1 + x.sum(), 1, 1]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_compaction_of_floats_with_mask_registers(dtype):
    @qd.kernel
    def keep(x: Array, count: Array, out: Array):
        for i in x:
            value = x[i]
            if value > 0:
                out[qd.atomic_add(count[0], 1)] = value

    x = np.sin(np.arange(100)).astype(dtype)
    count, out = np.zeros(1, np.int32), np.zeros_like(x)
    with started("cpu-avx512"):
        keep(x, count, out)
    assert sorted(out[: count[0]]) == sorted(x[x > 0])


@pytest.mark.parametrize(("rounds", "expected"), [(0, [0, 5]), (2, [0, 6])])
def test_a_cell_that_is_used_in_and_after_an_inner_loop_that_may_never_start(backend, rounds, expected):
    @qd.kernel
    def settle(x: Array, k: qd.i32):
        while x[0] > 0:
            while x[k] > 3:
                x[k] -= 1
            x[k] += 3
            x[0] -= 1

    x = np.array([rounds, 5], np.int32)
    settle(x, 1)
    assert x.tolist() == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_constant_zero_does_not_swallow_nan(backend, dtype):
    @qd.kernel
    def run(x: Array, out: Array):
        for i in x:
            zero = qd.zero(x[i])
            out[0, i], out[1, i], out[2, i], out[3, i] = zero / x[i], zero * x[i], x[i] / zero, x[i] / -zero

    x = np.array([0, np.nan, np.inf, 2], dtype)
    run(x, out := np.ones((4, 4), dtype))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, [0 / x, 0 * x, x / 0, x / -0.0])


@qd.func
def swap_if_positive(i, source: qd.template(), goal: qd.template(), sign: qd.template(), out: qd.template()):
    x = out[i]
    if sign[i] > 0:
        goal[i], x = x, source[i]
    out[i] = x


@qd.kernel
def swap_in_order(cells: Array, sign: Array, out: Array):
    qd.loop_config(serialize=True)
    for i in range(out.shape[0]):
        swap_if_positive(i, cells, cells, sign, out)


@qd.kernel
def swap_in_an_inner_loop(cells: Array, sign: Array, out: Array):
    for half in range(2):
        for i in range(half * (out.shape[0] // 2), (half + 1) * (out.shape[0] // 2)):
            swap_if_positive(i, cells, cells, sign, out)


@qd.kernel
def swap_in_lanes(cells: Array, sign: Array, out: Array, count: Array, order: Array):
    for i in out:
        swap_if_positive(i, cells, cells, sign, out)
        order[qd.atomic_add(count[0], 1)] = i  # This adds a scalar loop, so that LLVM runs all of its passes.


@qd.kernel
def swap_through_two_names(source: Array, goal: Array, sign: Array, out: Array):
    for i in out:
        swap_if_positive(i, source, goal, sign, out)


SWAPS = {
    "in order": swap_in_order,
    "in an inner loop": swap_in_an_inner_loop,
    "in lanes": lambda *arrays: swap_in_lanes(*arrays, np.zeros(1, np.int32), np.zeros(300, np.int32)),
    "through two names": lambda cells, *others: swap_through_two_names(cells, cells, *others),
}


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
@pytest.mark.parametrize("runner", ["cpu", "cpu-avx2", "cpu-avx512"])
@pytest.mark.parametrize("way", SWAPS)
def test_a_load_under_a_branch_stays_before_the_store(way, runner, dtype):
    before, sign, offered = np.random.default_rng(0).integers(-50, 50, (3, 300)).astype(dtype)
    cells, out = before.copy(), offered.copy()
    with started(runner):
        SWAPS[way](cells, sign, out)
    np.testing.assert_array_equal(out, np.where(sign > 0, before, offered))
    np.testing.assert_array_equal(cells, np.where(sign > 0, offered, before))


@qd.kernel
def keep_large(x: Array, weights: Array, out: Array, count: Array, length: qd.template()):
    for i in range(length):
        if weights[i] * weights[i] + weights[i] > 30:
            out[qd.atomic_add(count[0], 1)] = x[i]


@pytest.mark.parametrize("runner", ["cpu-avx2", "cpu-avx512", "cpu-neon"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float16, np.float32, np.int64])
def test_cells_of_every_size_are_queued_at_every_width(runner, dtype):
    with started(runner):
        for length, weight in itertools.product([4, 8, 100], [np.float32, np.float64]):
            x, weights = np.arange(length).astype(dtype), (np.arange(length) * 3 % 10).astype(weight)
            out, count = np.zeros_like(x), np.zeros(1, np.int32)
            keep_large(x, weights, out, count, length)
            np.testing.assert_array_equal(np.sort(out[: count[0]]), x[weights > 5])


def test_a_cell_is_read_both_in_a_counted_inner_loop_and_after_it(backend):
    """lavapipe would take the second address from the loop, where no lane has computed it."""

    @qd.kernel
    def powers(x: Array, out: Array):
        for i in out:
            for k in range(3):
                for _ in range(x[1] ** (x[i % 2] & 3) % 3, x[k] % 4):
                    out[i] += 1
            if i <= x[1]:
                continue
            out[i] += 10

    x, out = np.array([3, 2, 7], np.int32), np.zeros(30, np.int32)
    powers(x, out)
    trips = [sum(max(0, x[k] % 4 - x[1] ** (x[i % 2] & 3) % 3) for k in range(3)) for i in range(30)]
    np.testing.assert_array_equal(out, trips + 10 * (np.arange(30) > 2))


@pytest.mark.options(debug=True, unrolling_limit=0)
def test_a_hundred_exits_in_a_row(backend):
    """lavapipe would nest them, beyond the depth that it can run."""

    @qd.kernel
    def sift(x: Array, out: Array):
        for i in x:
            value = x[i]
            for k in qd.static(range(100)):
                assert value != -1 - k
            for k in qd.static(range(100)):
                if value == 2 * k:
                    continue
                out[i] += 1

    x, out = np.array([0, 7, 180, 198, 200], np.int32), np.zeros(5, np.int32)
    sift(x, out)
    assert out.tolist() == [99, 100, 99, 99, 100]


@pytest.mark.backends("vulkan")
def test_a_depth_of_branches_that_lavapipe_cannot_run_gets_a_warning(backend):
    @qd.func
    def descend(x: qd.template(), depth: qd.template()):
        if qd.static(depth > 0):
            if x[0] > depth:
                descend(x, depth - 1)
                x[1] += 1

    @qd.kernel
    def nest(x: Array, depth: qd.template()):
        descend(x, depth)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nest(x := np.array([100, 0], np.int32), 60)
        assert x[1] == 60 and not caught
        nest(x, 90)
    assert any("nests 9" in str(each.message) for each in caught) == _session.current().device.target.is_lavapipe


def test_a_widened_integer_is_compared_with_constants(backend):
    """Mesa 22.3 folded these comparisons, for AMD's GPUs as well as for lavapipe."""
    relations, constants = (operator.lt, operator.le, operator.gt, operator.ge), (-(2**40), -7, 0, 1, 2**31, 2**63 - 1)

    @qd.kernel
    def compare(x: Array, out: Array):
        for i in x:
            for j, relation in qd.static(enumerate(relations)):
                for k, constant in qd.static(enumerate(constants)):
                    out[i, j, k] = relation(qd.i64(x[i]), qd.i64(constant))

    x = [-(2**31), -8, -7, 0, 1, 2, 2**31 - 1]
    out = np.zeros((len(x), len(relations), len(constants)), np.int32)
    compare(np.array(x, np.int32), out)
    assert out.tolist() == [[[relation(value, c) for c in constants] for relation in relations] for value in x]
