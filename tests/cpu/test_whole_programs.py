"""Rules that whole programs need: lanes within an iteration, scattered vectors, blocks, and cells that others read."""

import numpy as np
import pytest

import quadrants as qd
from tests.cpu.processors import PROCESSORS, running_as

Array = qd.types.ndarray()
on_each_processor = pytest.mark.parametrize("processor", PROCESSORS)
rng = np.random.default_rng(0)


def remarks_of(kernel, *arguments):
    return "\n".join(kernel.lower(*arguments).remarks)


@qd.kernel
def over_lists(starts: Array, points: qd.types.ndarray(qd.math.ivec3), sums: Array, least: Array):
    for i in sums:
        total, best = 7, 1000
        scratch = qd.Vector.zero(qd.i32, 2000)  # So large an array keeps the parallel loop scalar.
        scratch[i] = i
        for part in range(2):
            for j in range(starts[i + part], starts[i + part + 1]):
                d = points[j] - points[i]
                if d[0] == 0:
                    continue
                if d[1] > 0:
                    total -= d.dot(d)
                best = min(best, d[2])
        sums[i], least[i] = total + scratch[i + 1], best


@on_each_processor
def test_a_loop_over_a_list_gets_the_lanes(processor):
    starts = np.array([0, 0, 3, 11, 12, 40, 35, 52, 52], np.int32)  # One list is empty, and one ends before it begins.
    points = rng.integers(-3, 4, (52, 3), np.int32)
    sums, least = np.zeros((2, 7), np.int32)
    with running_as(processor):
        assert "the inner loop is vectorised" in remarks_of(over_lists, starts, points, sums, least)
        over_lists(starts, points, sums, least)
    for i in range(7):
        d = np.concatenate([points[starts[k] : starts[k + 1]] for k in (i, i + 1)]) - points[i]
        d = d[d[:, 0] != 0]
        assert (sums[i], least[i]) == (7 - (d[d[:, 1] > 0] ** 2).sum(), d[:, 2].min(initial=1000))


@pytest.mark.parametrize(
    ("statement", "step"),
    [
        ("total = total * 3 + x[j]", lambda total, x: total * 3 + x),
        ("total = x[j] - total", lambda total, x: x - total),
        ("total += x[j] if total < 9 else 0", lambda total, x: total + x * (total < 9)),
        ("total = max(total + x[j], 3)", lambda total, x: max(total + x, 3)),
        ("total = x[j] if x[j] > 1 else total", lambda total, x: x if x > 1 else total),
    ],
)
def test_a_recurrence_stays_serial(define, statement, step):
    kernel = define(f"""
@qd.kernel
def fold(x: qd.types.ndarray(), out: qd.types.ndarray()):
    for i in range(2):
        total = 1
        for j in range(x.shape[0]):
            {statement}
        out[i] = total
""").fold
    x, out, expected = rng.integers(0, 4, 13, np.int32), np.zeros(2, np.int32), 1
    for value in x.tolist():
        expected = step(expected, value)
    with running_as("avx2"):
        kernel(x, out)
    assert out.tolist() == [expected] * 2


def test_an_exact_sum_of_floats_keeps_its_order():
    @qd.kernel
    def total(x: Array, out: Array):
        for i in range(2):
            s = 0.0
            for j in range(x.shape[0]):
                s += x[j]
            out[i] = s

    x, out = np.float32([1e8, *[1] * 15, -1e8]), np.ones(2, np.float32)
    with running_as("avx2", fast_math=False):
        total(x, out)
    assert out.tolist() == [np.cumsum(x)[-1]] * 2


@on_each_processor
@pytest.mark.parametrize("size", [2, 3, 4, 9])
def test_vectors_are_gathered_through_an_index(processor, size):
    @qd.kernel
    def pick(index: Array, x: qd.types.ndarray(qd.types.vector(size, qd.i32)), out: Array):
        for i in index:
            if index[i] >= 0:
                out[i] = x[index[i]].dot(qd.Vector([k + 1 for k in range(size)]))

    index, x = rng.integers(-2, 5, 53, np.int32), rng.integers(0, 99, (5, size), np.int32)
    index[index < 0] = -(10**8)
    out = np.zeros(53, np.int32)
    with running_as(processor):
        pick(index, x, out)
    np.testing.assert_array_equal(out, (x @ np.arange(1, size + 1))[np.maximum(index, 0)] * (index >= 0))


@pytest.mark.parametrize(("blocks", "block"), [((3, 2), (4, 4)), ((2, 3), (3, 5))])
def test_a_stencil_on_fields_in_blocks(backend, blocks, block):
    x, y = qd.field(qd.i32), qd.field(qd.i32)
    for field in (x, y):
        qd.root.dense(qd.ij, blocks).dense(qd.ij, block).place(field)
    n, m = x.shape

    @qd.kernel
    def stencil():
        for i, j in y:
            y[i, j] += x[i, j]
            if i > 0 and j < m - 2:
                y[i, j] += 10 * x[i - 1, j] + 100 * x[i, j + 2]

    x.from_numpy(values := rng.integers(0, 9, (n, m), np.int32))
    stencil()
    expected = values.copy()
    expected[1:, :-2] += 10 * values[:-1, :-2] + 100 * values[1:, 2:]
    np.testing.assert_array_equal(y.to_numpy(), expected)
    assert backend != "cpu" or "stays atomic" not in remarks_of(stencil)


def test_a_division_whose_dividend_wraps_is_not_folded(backend):
    @qd.kernel
    def wrap(out: Array):
        for i in range(4):
            out[i] = (i * 2**30 + 1) // 4

    wrap(out := np.zeros(4, np.int32))
    np.testing.assert_array_equal(out, (np.arange(4, dtype=np.int32) * np.int32(2**30) + 1) // 4)


def test_a_cell_that_neighbours_only_read_needs_no_atomic(backend):
    @qd.kernel
    def relax(u: Array, colour: qd.i32):
        for i in range(1, u.shape[0] - 1):
            if i % 2 == colour:
                u[i] += u[i - 1] + u[i + 1]

    u = rng.integers(0, 9, 101, np.int32)
    expected = u.copy()
    expected[1::2] += u[:-1:2] + u[2::2]
    relax(u, 1)
    np.testing.assert_array_equal(u, expected)
    if backend == "cpu":
        remarks = remarks_of(relax, u, 1)
        assert "no other iteration writes the cell" in remarks and "loop is vectorised" in remarks


@pytest.mark.parametrize("choice", [True, False])
def test_loop_config_overrules_the_cost_model(choice):
    @qd.kernel
    def transpose(x: Array, order: Array, y: Array):
        qd.loop_config(vectorize=choice)
        for i in y:
            y[order[i]] = x[order[order[i]]]
        qd.loop_config(vectorize=choice)
        for i in y:
            y[i] *= 2

    x, order, y = np.arange(20, dtype=np.int32), rng.permutation(20).astype(np.int32), np.zeros(20, np.int32)
    with running_as("avx2", always_vectorises=False):
        remarks = remarks_of(transpose, x, order, y)
        transpose(x, order, y)
    assert remarks.count("loop is vectorised" if choice else "not vectorised: `loop_config` says so") == 2
    np.testing.assert_array_equal(y, 2 * x[order])


@qd.kernel
def through_tables(x: Array, count: qd.i32, out: Array):
    for i in x:
        shared, own = qd.Vector.zero(qd.i32, 40), qd.Vector.zero(qd.i32, 40)
        for k in range(count):
            shared[k] = k * k % 7
            if k < x[i]:
                own[k] = 1
        top = 0
        while shared[top] != 2:
            top += 1
        out[i] = 100 * top + 10 * shared[x[i]] + own[count - 5]


@on_each_processor
def test_lanes_share_a_local_array_whose_contents_do_not_vary(processor):
    x, out = rng.integers(0, 40, 101, np.int32), np.zeros(101, np.int32)
    with running_as(processor):
        assert remarks_of(through_tables, x, 30, out).count("runs in all lanes, in step") == 2
        through_tables(x, 30, out)
    np.testing.assert_array_equal(out, 300 + 10 * np.where(x < 30, x * x % 7, 0) + (x > 25))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_axes_are_reordered_only_where_nothing_shows_their_order(processor):
    Grid = qd.types.ndarray(qd.i32, 3)

    @qd.kernel
    def walk(x: Grid, y: Grid, turns: Grid, count: qd.types.ndarray(qd.i32, 1)):
        for k, j, i in qd.ndrange((1, x.shape[2]), x.shape[1], x.shape[0]):
            y[i, j, k] = x[i, j, k - 1] + 100 * i + 10 * j + k
        for k, j, i in qd.ndrange(x.shape[2], x.shape[1], x.shape[0]):
            turns[i, j, k] = qd.atomic_add(count[0], 1)

    x = np.random.default_rng(0).integers(0, 9, (3, 5, 21), np.int32)
    (y, turns), count = np.zeros((2, *x.shape), np.int32), np.zeros(1, np.int32)
    with running_as(processor, cpu_max_num_threads=1):
        walk(x, y, turns, count)
        assert " ".join(walk.lower(x, y, turns, count).remarks).count("the axes are reordered") == 1
    np.testing.assert_array_equal(y[..., 1:], x[..., :-1] + np.tensordot([100, 10, 1], np.indices(x.shape), 1)[..., 1:])
    np.testing.assert_array_equal(turns.T.ravel(), np.arange(x.size))


def test_rows_that_some_iterations_add_to_one_array_get_lanes_on_several_threads():
    @qd.kernel
    def fire(is_firing: qd.types.ndarray(), weights: qd.types.ndarray(), currents: qd.types.ndarray()):
        for i in is_firing:
            if is_firing[i]:
                for j in range(currents.shape[0]):
                    if weights[i, j] > 2:
                        currents[j] += weights[i, j]

    rng = np.random.default_rng(0)
    is_firing, weights = rng.integers(0, 2, 3000, np.int32), rng.integers(0, 9, (3000, 77), np.int32)
    currents = np.ones(77, np.int32)
    with running_as("avx2", always_vectorises=False, cpu_max_num_threads=2):
        fire(is_firing, weights, currents)
        assert "the inner loop is vectorised" in " ".join(fire.lower(is_firing, weights, currents).remarks)
    np.testing.assert_array_equal(currents, 1 + is_firing @ np.where(weights > 2, weights, 0))


def test_values_that_share_their_operands_compile_in_linear_time():
    """An analysis that followed each operand anew would take 2^40 steps."""

    @qd.kernel
    def count(rounds: qd.i32, x: qd.types.ndarray()):
        for i in x:
            bound, is_chosen = rounds, False
            for k in qd.static(range(40)):
                bound, is_chosen = bound ^ (bound >> 1), is_chosen or i == 3 * k
            for _ in range(bound & 3):
                x[i] += 1
            if is_chosen:
                x[i] = x[qd.max(i - 1, 0)] + 10

    bound, x = 77, np.zeros(50, np.int32)
    for _ in range(40):
        bound ^= bound >> 1
    with running_as("avx2", always_vectorises=False, cpu_max_num_threads=1, unrolling_limit=0):
        count(77, x)
    np.testing.assert_array_equal(x, (bound & 3) + 10 * (np.arange(50) % 3 == 0))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_each_component_bounces_off_its_own_walls(processor):
    Vectors = qd.types.ndarray(qd.math.vec3, 1)

    @qd.kernel
    def move(x: Vectors, v: Vectors):
        for i in x:
            x[i] += v[i] * 0.5
            for axis in qd.static(range(3)):
                if x[i][axis] < 0 or x[i][axis] > 4:
                    v[i][axis] = -v[i][axis]

    x, v = np.random.default_rng(0).integers(-3, 7, (2, 77, 3)).astype(np.float32)
    moved = x + v * 0.5
    bounced = np.where((moved < 0) | (moved > 4), -v, v)
    with running_as(processor):
        move(x, v)
    np.testing.assert_array_equal([x, v], [moved, bounced])


@pytest.mark.parametrize(("axes", "step"), [(2, 1), (3, 1), (3, 2), (4, 1)])
def test_the_columns_of_a_narrow_array_bounce_as_components_do(axes, step):
    """With a step of 2, the columns between those of the view must stay as they are."""

    @qd.kernel
    def move(x: qd.types.ndarray(), v: qd.types.ndarray()):
        for i in range(x.shape[0]):
            for axis in qd.static(range(axes)):
                x[i, axis] += v[i, axis] * 0.5
                if x[i, axis] < 0 or x[i, axis] > 4:
                    v[i, axis] = -v[i, axis]

    whole = np.random.default_rng(0).integers(-3, 7, (2, 301, axes * step)).astype(np.float32)
    expected = whole.copy()
    x, v = expected[..., ::step]
    x += v * 0.5
    v[(x < 0) | (x > 4)] *= -1
    with running_as("avx2", always_vectorises=False):
        move(*whole[..., ::step])
        assert step > 1 or "is vectorised" in move.lower(*whole).remarks[0]
    np.testing.assert_array_equal(whole, expected)
