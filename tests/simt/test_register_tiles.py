"""`qd.simt.Tile16x16` and `Tile32x32`, against NumPy. Lavapipe's subgroups are narrower than either."""

import numpy as np
import pytest

import quadrants as qd
from quadrants.simt import Tile16x16, Tile32x32, block

Array = qd.types.ndarray()
RANDOM = np.random.default_rng(0)


def positive_definite(count, n, dtype=np.float32):
    a = RANDOM.standard_normal((count, n, n))
    return (a @ a.swapaxes(1, 2) / n + np.eye(n)).astype(dtype)


@pytest.mark.parametrize(
    ("Tile", "dtype", "n", "tolerance"), [(Tile16x16, np.float64, 21, 1e-12), (Tile32x32, np.float32, 35, 1e-5)]
)
def test_a_blocked_cholesky_factorisation(backend, Tile, dtype, n, tolerance):
    """It uses every operation, on whole tiles and on partial ones, with two 16x16 tiles in each block."""

    @qd.kernel
    def factor(a: Array, T: qd.template()):
        qd.loop_config(block_dim=32)
        for thread in range(a.shape[0] * T.SIZE):
            m = thread // T.SIZE
            for k in range(0, n, T.SIZE):
                diagonal = T.eye(dtype=a.dtype)
                diagonal[:] = a[m, k : k + T.SIZE, k : k + T.SIZE]
                for j in range(k):
                    v = a[m, k:n, j]
                    diagonal -= qd.outer(v, v)
                diagonal.cholesky_(1e-20)
                a[m, k:n, k:n] = diagonal
                for i in range(k + T.SIZE, n, T.SIZE):
                    below = T.zeros(dtype=a.dtype)
                    below[:] = a[m, i:n, k:n]
                    diagonal.solve_triangular_(below)
                    a[m, i:n, k:n] = below

    a = positive_definite(32 // Tile.SIZE, n, dtype)
    expected = np.linalg.cholesky(a.astype(np.float64))
    factor(a, Tile)
    np.testing.assert_allclose(np.tril(a), expected, atol=tolerance)


def test_each_lane_floors_its_own_pivot_and_the_upper_triangle_stays(backend):
    @qd.kernel
    def factor(a: Array, floors: Array):
        qd.loop_config(block_dim=16)
        for lane in range(16):
            t = Tile16x16.zeros()
            t[:] = a[0:16, 0:16]
            t.cholesky_(floors[lane])
            a[0:16, 0:16] = t

    a, floors = positive_definite(1, 16)[0], np.linspace(0.5, 4, 16, dtype=np.float32)
    a[0, 0] = -1
    a[np.triu_indices(16, 1)] = np.nan
    expected = a.astype(np.float64)
    for k in range(16):
        expected[k:, k] -= expected[k:, :k] @ expected[k, :k]
        expected[k, k] = np.sqrt(max(expected[k, k], floors[k]))
        expected[k + 1 :, k] /= expected[k, k]
    factor(a, floors)
    np.testing.assert_allclose(a, expected, atol=1e-5)


@pytest.mark.options(debug=True)
def test_loads_and_stores_are_clipped_to_the_slice_and_to_the_array(backend):
    @qd.kernel
    def move(a: Array, held: Array, out: Array, r0: int, r1: int, c0: int, c1: qd.u32):
        qd.loop_config(block_dim=16)
        for lane in range(16):
            t = Tile16x16.eye(qd.i32)
            t[:] = a[r0:r1, c0:c1]
            for j in range(16):
                held[lane, j] = t.r[j]
            out[r0:r1, c0:c1] = t

    a = np.arange(2, 2 + 20 * 19, dtype=np.int32).reshape(20, 19)
    for r0, r1, c0, c1 in [
        (1, 4, 2, 7),
        (0, 20, 0, 19),
        (10, 40, 12, 40),
        (5, 2, 0, 9),
        (-3, 4, -2, 5),
        (25, 30, 0, 4),
    ]:
        held, out = np.zeros((16, 16), np.int32), np.zeros_like(a)
        move(a, held, out, r0, r1, c0, c1)
        expected_held, expected_out = np.eye(16), np.zeros_like(a)
        for i, j in np.ndindex(a.shape):
            if r0 <= i < min(r1, r0 + 16) and c0 <= j < min(c1, c0 + 16):
                expected_held[i - r0, j - c0] = expected_out[i, j] = a[i, j]
        np.testing.assert_array_equal(held, expected_held)
        np.testing.assert_array_equal(out, expected_out)


def test_fields_shared_arrays_and_outer_products(backend):
    x, out = qd.field(qd.f32, (12, 12), offset=(2, -4)), qd.tensor(qd.f32, (16, 16))

    @qd.func
    def column(array: qd.template(), j):
        return array[2:9, j]

    @qd.kernel
    def update(out: qd.Tensor):
        qd.loop_config(block_dim=16)
        for lane in range(16):
            shared = block.SharedArray((16, 17), qd.f32)
            t = Tile16x16.zeros()
            t[:] = x[2:18, 0:16]
            shared[0:16, 0:16] = t
            t.eye_()
            v = column(x, 0)
            v = column(x, 1)
            t -= qd.outer(lane, v)
            product = qd.outer(shared[0:16, 3], 2)
            t -= product
            out[0:16, 0:16] = t

    a = RANDOM.integers(1, 9, (12, 12)).astype(np.float32)
    x.from_numpy(a)
    update(out)
    v, w = np.pad(a[:7, 5], (0, 9)), np.pad(a[:, 7], (0, 4))
    np.testing.assert_array_equal(out.to_numpy(), np.eye(16) - np.outer(range(16), v) - np.outer(w, [2] * 16))


def test_a_tile_is_a_value(backend):
    @qd.func
    def mark(t: qd.template()):
        t.r[1] += 5

    @qd.func
    def marked_copy(t, keeps):
        if keeps:
            return t
        t.r[2] = 7
        return t

    @qd.kernel
    def run(out: Array):
        qd.loop_config(block_dim=16)
        for thread in range(32):
            t = Tile16x16.eye()
            copy = t
            mark(t)
            out[0, thread // 16, 0:16, 0:16] = marked_copy(t, thread < 16)
            out[1, thread // 16, 0:16, 0:16] = t if thread < 16 else copy

    out = np.zeros((2, 2, 16, 16), np.float32)
    run(out)
    marked = np.eye(16) + 5 * (np.arange(16) == 1)
    np.testing.assert_array_equal(out, [[marked, np.where(np.arange(16) == 2, 7, marked)], [marked, np.eye(16)]])


@pytest.mark.backends("python")
def test_both_modes_of_differentiation_agree_with_differences(backend):
    """The other backends take tens of seconds to compile these derivatives."""
    n = 5
    a, b, out, loss = (qd.field(qd.f64, shape, needs_grad=True, needs_dual=True) for shape in [(n, n)] * 3 + [()])

    @qd.kernel
    def solve():
        qd.loop_config(block_dim=16)
        for _ in range(16):
            factor, x = Tile16x16.eye(qd.f64), Tile16x16.zeros(qd.f64)
            factor[:] = a[0:n, 0:n]
            x[:] = b[0:n, 0:n]
            factor.cholesky_(1e-12)
            x -= qd.outer(b[0:n, 0], b[0:n, 1])
            factor.solve_triangular_(x)
            out[0:n, 0:n] = x
        for i, j in out:
            loss[None] += out[i, j] * (i - 2 * j)

    def in_numpy(step):
        first, second = point + step * direction
        x = np.linalg.solve(np.linalg.cholesky(first), (second - np.outer(second[:, 0], second[:, 1])).T).T
        return (x * (np.arange(n)[:, None] - 2 * np.arange(n))).sum()

    point, direction = positive_definite(2, n, np.float64), RANDOM.standard_normal((2, n, n))
    slope = (in_numpy(1e-6) - in_numpy(-1e-6)) / 2e-6
    a.from_numpy(point[0])
    b.from_numpy(point[1])
    with qd.ad.Tape(loss):
        solve()
    assert (direction * [a.grad.to_numpy(), b.grad.to_numpy()]).sum() == pytest.approx(slope, rel=1e-6)
    with qd.ad.FwdMode(loss, a, seed=direction[0].ravel().tolist()):
        solve()
    assert loss.dual[None] == pytest.approx((direction[0] * a.grad.to_numpy()).sum(), rel=1e-9)


MISTAKES = [
    ("t += qd.outer(x, x)", "only arithmetic on a whole tile"),
    ("t -= 1", "only arithmetic on a whole tile"),
    ("t = t - qd.outer(x, x)", "only arithmetic on a whole tile"),
    ("x = t == t", "cannot be done with a Tile16x16 of f32"),
    ("print(t)", r"row is the vector t\.r"),
    ("x -= qd.outer(x, x)", "a register tile's outer product"),
    ("t -= 2 * qd.outer(x, x)", "can only be subtracted from a register tile"),
    ("t -= qd.outer(a[0:4, 0:4], x)", "two scalars or columns"),
    ("t -= qd.outer(-a[0:4, 0], x)", "cannot be sliced"),
    ("x = a[0:4, 0]", "cannot be given a slice of `a`"),
    ("x = a[0:4, 0] == 1", "cannot be sliced"),
    ("x = a[0:4, 0].sum()", "cannot be sliced"),
    ("print(a[0:4, 0])", "cannot be sliced"),
    ("print(f'{a[0:4, 0]}')", "cannot be sliced"),
    ("a[0:4, 0:4] = 0", "cannot be sliced"),
    ("a[0:4, 0:4] += 1", "cannot be sliced"),
    ("v = a[0:4, 0]; v = a[0:4, 0:4]", "another of the same form"),
    ("t[:] = a[:4, 0:4]", "missing or negative"),
    ("t[:] = a[0:4, 0:-1]", "missing or negative"),
    ("t[:] = a[0:4:2, 0:4]", "no step"),
    ("t[:] = a[0, 0:4]", "cannot be sliced"),
    ("t[:] = a[0, 0:4, 0:4]", "cannot be sliced"),
    ("t[:] = vectors[0:4, 0:4]", "array of scalars"),
    ("t[:] = a[0:x, 0:4]", "must be an integer"),
    ("t[:] = a[0:4, 0]", "not the slice of one column"),
    ("a[0:4, 0] = t", "not the slice of one column"),
    ("t[:] = 0", "A tile is loaded from"),
    ("t[0, 0] = 1", r"An entry is t\.r\[j\]"),
    ("t.r[16] = 1", "16"),
    ("t = T.zeros(qd.f64)", "holds a Tile16x16 of f32, not a Tile16x16 of f64"),
    ("t.solve_triangular_(t, lower=False)", "`lower` must be True"),
    ("t.solve_triangular_(a[0:4, 0:4])", "needs a Tile16x16 of f32, not a slice"),
    ("t.solve_triangular_(T.eye())", "must be in a variable"),
    ("T.eye().cholesky_(0.1)", "must be in a variable"),
    ("t.cholesky_(t)", "one number as eps"),
    ("u = T.eye(qd.i32); u.cholesky_(1)", "needs a tile of floats"),
    ("u = qd.simt.Tile32x32.eye()", "multiple of 32, but this loop's is 16"),
]


@pytest.mark.backends("python")
@pytest.mark.parametrize(("statement", "text"), MISTAKES)
def test_mistakes(backend, define, statement, text):
    module = define(f"""
T, a, vectors = qd.simt.Tile16x16, qd.field(qd.f32, (4, 4)), qd.Vector.field(2, qd.f32, (4, 4))
@qd.kernel
def run():
    qd.loop_config(block_dim=16)
    for lane in range(16):
        t, x = T.zeros(), 1.0
        {statement}
""")
    with pytest.raises(qd.QuadrantsCompilationError, match=text):
        module.run()


@pytest.mark.backends("python")
def test_serial_code_has_no_tiles(backend):
    @qd.kernel
    def run():
        Tile16x16.zeros()

    with pytest.raises(qd.QuadrantsSyntaxError, match="this code is serial"):
        run()
    with pytest.raises(qd.QuadrantsSyntaxError, match=r"can only be used inside a @qd\.kernel"):
        Tile16x16.zeros()
