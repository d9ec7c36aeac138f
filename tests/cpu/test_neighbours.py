"""Searches for neighbours: joined lists, queued work, and comparisons that skip a root or a test for NaN."""

import numpy as np
import pytest

import quadrants as qd
from tests.cpu.processors import PROCESSORS, running_as

Integers, Floats = qd.types.ndarray(qd.i32, 1), qd.types.ndarray(qd.f32, 1)


@qd.kernel
def attract(x: Integers, start: Integers, reach: qd.i32, pull: Integers):
    for cell in pull:
        total = 0
        for other in range(qd.max(cell - 1, 0), qd.min(cell + 2, pull.shape[0])):
            for j in range(start[other], start[other + 1]):
                gap = x[j] - cell
                if abs(gap) > reach:
                    continue
                total += (gap * gap * gap + 7 * gap) % 1013 // 3 + j % 11
        pull[cell] = total


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("longest", [2, 12, 700], ids=["short", "usual", "longer than the queue"])
def test_every_close_entry_of_the_lists_counts_once(processor, longest):
    rng = np.random.default_rng(longest)
    start = np.cumsum(rng.integers(0, longest + 1, 41), dtype=np.int32)
    start[20] = start[21] + 1  # One list ends before it begins, and its neighbours overlap.
    x, pull = rng.integers(0, 40, start.max(), np.int32), np.zeros(40, np.int32)
    with running_as(processor, always_vectorises=False):
        for reach in (3, 100):
            attract(x, start, reach, pull)
            for cell in range(40):
                j = np.concatenate([np.arange(*start[k : k + 2]) for k in range(max(cell - 1, 0), min(cell + 2, 40))])
                j = j[abs(x[j] - cell) <= reach]
                gap = x[j] - cell
                assert pull[cell] == ((gap**3 + 7 * gap) % 1013 // 3 + j % 11).sum()
        remarks = " ".join(attract.lower(x, start, 3, pull).remarks)
        assert "are walked as one" in remarks and "are queued" in remarks


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("limit", [1.0, 0.1, 2**0.5, 3e-7, 12345.678])
def test_a_root_is_compared_exactly_at_its_limit(dtype, limit):
    @qd.kernel
    def compare(x: qd.types.ndarray(), y: qd.types.ndarray(), answers: qd.types.ndarray()):
        for i in x:
            root = qd.sqrt(x[i] * x[i] + y[i] * y[i])
            answers[i, 0], answers[i, 1], answers[i, 2], answers[i, 3] = (
                root < limit,
                root <= limit,
                root > limit,
                root >= limit,
            )

    qd.init(arch=qd.cpu, fast_math=False, default_fp=qd.f32 if dtype is np.float32 else qd.f64)
    angles = np.linspace(0, 1.5, 500)
    x, y = (np.append(limit * leg(angles), [np.nan, np.inf, 0]).astype(dtype) for leg in (np.cos, np.sin))
    compare(x, y, answers := np.zeros((len(x), 4), np.int32))
    root = np.sqrt(x * x + y * y)
    expected = np.stack([root < dtype(limit), root <= dtype(limit), root > dtype(limit), root >= dtype(limit)], 1)
    np.testing.assert_array_equal(answers, expected)
    assert not any("llvm.sqrt" in module for module in compare.lower(x, y, answers).modules)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_chain_of_extremes_ignores_nan_wherever_it_stands(processor):
    @qd.kernel
    def clamp(a: Floats, b: Floats, c: Floats, out: Floats):
        for i in a:
            nearest = 4.0
            for k in range(i % 3):
                if k != 5:
                    nearest = qd.min(qd.min(a[i], c[i] + k), nearest)
            out[i] = qd.max(qd.max(a[i], b[i]), qd.max(-1.5, c[i])) * 16 + nearest

    a, b, c = np.array(np.meshgrid(*[[np.nan, -np.inf, -2, 1, 3, 7]] * 3), np.float32).reshape(3, -1)
    nearest = np.where(np.arange(len(a)) % 3, np.fmin(np.fmin(a, c), 4), 4)
    with running_as(processor):
        clamp(a, b, c, out := np.zeros_like(a))
    np.testing.assert_array_equal(out, np.fmax(np.fmax(a, b), np.fmax(c, -1.5)) * 16 + nearest)


def test_a_joined_list_within_the_loop_around_another():
    @qd.kernel
    def walk(inner: Integers, outer: Integers, visits: Integers, total: Integers):
        for i in total:
            found = 0
            for a in range(3):
                for c in range(30):
                    for j in range(inner[c], inner[c + 1]):
                        found += j * a
                for j in range(outer[a], outer[a + 1]):
                    visits[j] += 1
            total[i] = found

    qd.init(arch=qd.cpu)
    visits, total = np.zeros(40, np.int32), np.zeros(1, np.int32)
    walk(np.arange(31, dtype=np.int32), np.arange(4, dtype=np.int32), visits, total)
    assert visits.tolist() == [1] * 3 + [0] * 37 and total[0] == 3 * sum(range(30))


def test_the_root_of_sums_that_share_their_terms():
    @qd.kernel
    def is_near(x: Floats, near: Integers):
        for i in x:
            a, b = x[i] * x[i], 0.0
            for _ in qd.static(range(60)):
                a, b = b, a + b
            near[i] = qd.sqrt(b) < 1e6

    qd.init(arch=qd.cpu, unrolling_limit=0)
    near = np.zeros(2, np.int32)
    is_near(np.array([0.5, 1], np.float32), near)  # The 60th Fibonacci number is 1.5e12.
    assert near.tolist() == [1, 0]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_box_is_tested_in_all_three_axes_at_once(processor):
    @qd.kernel
    def enter(boxes: qd.types.ndarray(qd.math.vec3, 2), rays: qd.types.ndarray(qd.math.vec3, 1), spans: Floats):
        qd.loop_config(vectorize=False)
        for i in rays:
            near, far = (boxes[i, 0] - 1) / rays[i], (boxes[i, 1] - 1) / rays[i]
            spans[i] = qd.max(near, far).min() - qd.min(near, far).max()

    rng = np.random.default_rng(0)
    boxes, rays = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((99, 2, 3), (99, 3)))
    spans = np.zeros(99, np.float32)
    with running_as(processor, always_vectorises=False):
        enter(boxes, rays, spans)
        assert "computed side by side" in " ".join(enter.lower(boxes, rays, spans).remarks)
    with np.errstate(all="ignore"):  # A ray that is parallel to a face gives infinities and NaNs.
        near, far = (boxes.swapaxes(0, 1) - 1) / rays
        expected = np.fmin.reduce(np.fmax(near, far), 1) - np.fmax.reduce(np.fmin(near, far), 1)
    np.testing.assert_array_equal(spans, expected)


@qd.func
def add_until_negative(x: qd.template(), sums: qd.template(), i):
    for j in range(x.shape[0]):
        if x[j] < 0:
            return
        if x[j] > i:
            sums[i] += x[j]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_sums_in_cells_are_kept_in_registers_unless_the_loop_can_skip_their_end(processor):
    @qd.kernel
    def add_greater(x: Integers, whole: Integers, cut: Integers):
        for i in whole:
            for j in range(x.shape[0]):
                if x[j] > i:
                    whole[i] += x[j]
            add_until_negative(x, cut, i)

    x = np.random.default_rng(0).integers(0, 30, 50, np.int32)
    x[40] = -1
    whole, cut = np.ones((2, 37), np.int32)
    with running_as(processor):
        add_greater(x, whole, cut)
        assert "`whole` accumulates in registers during" in " ".join(add_greater.lower(x, whole, cut).remarks)
    terms = np.where(x > np.arange(37)[:, None], x, 0)
    np.testing.assert_array_equal([whole, cut], [1 + terms.sum(1), 1 + terms[:, :40].sum(1)])


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_sum_over_the_whole_loop_counts_short_and_long_lists(processor):
    @qd.kernel
    def add_lists(x: Integers, start: Integers, total: Integers, bins: Integers):
        for cell, half in qd.ndrange(start.shape[0] - 1, 2):
            for j in range(start[cell], start[cell + 1]):
                if x[j] > half:
                    total[0] += x[j] * x[j] % 7
            for j in range(start[cell], start[cell + 1]):
                total[1] += x[j]
                bins[j] += 1

    rng = np.random.default_rng(0)
    start = np.cumsum(rng.choice([0, 1, 2, 30], 200), dtype=np.int32)
    x, total, bins = rng.integers(0, 9, start[-1], np.int32), np.zeros(2, np.int32), np.zeros(start[-1], np.int32)
    with running_as(processor, always_vectorises=False, cpu_max_num_threads=2):
        add_lists(x, start, total, bins)
    listed = x[start[0] :]
    assert list(total) == [sum((listed[listed > half] ** 2 % 7).sum() for half in (0, 1)), 2 * listed.sum()]
    np.testing.assert_array_equal(bins, 2 * (np.arange(len(x)) >= start[0]))
