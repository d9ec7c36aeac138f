"""The decompositions, on matrices that are singular, tiny or huge, or have repeated values."""

import numpy as np
import pytest

import quadrants as qd
from tests.maths.kernels import apply
from tests.maths.matrices import hard_matrices, orthogonal

EACH = {"cpu": 300, "vulkan": 100, "python": 2, "cuda": 2}
TYPES = {np.float32: qd.f32, np.float64: qd.f64}


class Sample:
    """Matrices, and checks whose tolerance is relative to the largest entry of each."""

    def __init__(self, backend, size, dtype, symmetric=False, each=None):
        self.given = hard_matrices(size, dtype, each or EACH[backend], symmetric)
        self.scales = abs(self.given).max((1, 2)).astype(float)
        self.scales[self.scales == 0] = 1
        self.unit = self.scaled(self.given)
        self.tolerance = 8 * size * np.finfo(dtype).eps

    def scaled(self, array):
        return (array.T / self.scales).T

    def close(self, found, wanted):
        np.testing.assert_allclose(found, np.broadcast_to(wanted, found.shape), rtol=0, atol=self.tolerance)

    def orthonormal(self, matrices):
        self.close(matrices.mT @ matrices, np.eye(matrices.shape[-1]))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [2, 3])
def test_svd_and_polar_decompose(backend, size, dtype):
    sample = Sample(backend, size, dtype)
    U, S, V, R, P = apply(lambda A: qd.svd(A, TYPES[dtype]) + qd.polar_decompose(A, dt=TYPES[dtype]), sample.given)
    assert {result.dtype for result in (U, S, V, R, P)} == {np.dtype(dtype)}
    S, P = sample.scaled(S), sample.scaled(P)
    values = S.diagonal(0, 1, 2)
    assert (values[:, None] * np.eye(size) == S).all() and (P.mT == P).all()
    assert (values[:, :-1] >= abs(values[:, 1:])).all()
    sample.close(U @ S @ V.mT, sample.unit)
    sample.close(R @ P, sample.unit)
    sample.close(np.linalg.eigvalsh(P)[:, ::-1], values)
    for matrices in (U, V, R):
        sample.orthonormal(matrices)
    for rotations in (U, V, R) if size == 3 else (V,):
        sample.close(np.linalg.det(rotations), 1)
    assert size == 3 or (values >= 0).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_eig(backend, dtype):
    sample = Sample(backend, 2, dtype)
    pairs, columns = apply(lambda A: qd.eig(A, TYPES[dtype]), sample.given)
    values, vectors = sample.scaled(pairs) @ [1, 1j], columns[:, ::2] + 1j * columns[:, 1::2]
    sample.close(sample.unit @ vectors, vectors * values[:, None])
    sample.close(np.linalg.norm(vectors, axis=1), 1)
    sample.close(values.sum(1), np.trace(sample.unit, 0, 1, 2))
    assert (values[:, 0].real >= values[:, 1].real - sample.tolerance).all() and (values[:, 0].imag >= 0).all()


def check_symmetric(sample, dtype):
    values, vectors, nearest = apply(lambda A: [*qd.sym_eig(A, dtype), qd.make_spd(A, dtype)], sample.given)
    wanted, basis = np.linalg.eigh(sample.unit)
    values = sample.scaled(values)
    assert (np.diff(values) >= 0).all()
    sample.close(values, wanted)
    sample.orthonormal(vectors)
    sample.close(vectors * values[:, None] @ vectors.mT, sample.unit)
    sample.close(sample.scaled(nearest), basis * np.maximum(wanted, 0)[:, None] @ basis.mT)


@pytest.mark.parametrize(("size", "dtype"), [(2, np.float32), (3, np.float64), (5, np.float32)])
def test_sym_eig_and_make_spd(backend, size, dtype):
    check_symmetric(Sample(backend, size, dtype, symmetric=True), TYPES[dtype])


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(("size", "dtype"), [(4, np.float32), (12, np.float64)])
def test_sym_eig_and_make_spd_at_their_limits(backend, size, dtype):
    check_symmetric(Sample(backend, size, dtype, symmetric=True, each=30), TYPES[dtype])


@pytest.mark.backends("cpu")
def test_nan_spreads_and_the_sweeps_end(backend):
    given = np.tile(np.eye(3, dtype=np.float32), (2, 1, 1))
    given[:, 0, 1] = given[:, 1, 0] = np.nan, np.inf
    for result in apply(lambda A: [qd.svd(A)[1], qd.sym_eig(A)[0]], given):
        assert np.isnan(result).reshape(2, -1).any(1).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [2, 4, 12])
def test_cholesky_and_solve(backend, size, dtype):
    rng = np.random.default_rng(size)
    roots = orthogonal(rng, 4, size) * rng.uniform(0.5, 2, (4, 1, size))
    given, b = (roots @ roots.mT).astype(dtype), rng.normal(size=(4, size)).astype(dtype)
    given[-1, 0, 0] *= -1
    L, x = apply(lambda A, full, b: [qd.cholesky(A), qd.solve(full, b)], np.tril(given), given, b)
    assert L.dtype == x.dtype == dtype
    tolerance = 100 * size * np.finfo(dtype).eps
    np.testing.assert_allclose(L[:-1], np.linalg.cholesky(given[:-1].astype(float)), atol=tolerance)
    np.testing.assert_allclose((given @ x[..., None])[..., 0], b, atol=tolerance)
    assert np.isnan(L[-1, -1, -1])


@pytest.mark.backends("cpu")
def test_an_f64_matrix_is_decomposed_in_f64(backend):
    given = np.array([[[2, 1 / 3], [1 / 3, 1]]])
    values, factors = np.linalg.eigvalsh(given), [qd.svd, qd.polar_decompose, qd.sym_eig, qd.eig]
    _, S, _, _, P, rising, _, falling, _, spd = apply(
        lambda A: [*(x for f in factors for x in f(A)), qd.make_spd(A)], given
    )
    for found in (S.diagonal(0, 1, 2)[:, ::-1], rising, falling[:, ::-1, 0]):
        np.testing.assert_allclose(found, values, rtol=1e-14)
    np.testing.assert_allclose([P, spd], [given] * 2, rtol=1e-14)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6])
def test_inverse_determinant_and_solve(backend, size):
    rng = np.random.default_rng(size)
    unit = orthogonal(rng, 12, size) * rng.uniform(0.5, 2, (12, 1, size))
    unit[:3] = [np.eye(size)[rng.permutation(size)] for _ in range(3)]  # Zeros where the pivots would be.
    scales = np.resize([1, 2.0**-90, 2.0**90], 12)
    given, b = (unit.T * scales).T.astype(np.float32), rng.normal(size=(12, size)).astype(np.float32)
    given[-1] = 3 if size > 1 else 0

    def operations(A, b):
        return [A.inverse(), A.determinant()] + ([qd.solve(A, b)] if size > 1 else [])

    inverse, determinant, *solutions = apply(operations, given, b)
    wanted = np.linalg.inv(unit[:-1])
    np.testing.assert_allclose((inverse.T * scales).T[:-1], wanted, atol=1e-5)
    np.testing.assert_allclose(determinant[::3], np.linalg.det(unit[::3]), rtol=1e-5)
    assert determinant[-1] == 0 and not np.isfinite(inverse[-1]).all()
    for x in solutions:
        np.testing.assert_allclose((x.T * scales).T[:-1], (wanted @ b[:-1, :, None])[..., 0], atol=1e-5)
        assert not np.isfinite(x[-1]).all()


@pytest.mark.parametrize("size", [2, 4, 6])
def test_inverse_and_determinant_in_python(size):
    given = np.random.default_rng(size).normal(size=(size, size))
    matrix = qd.Matrix(given.tolist())
    np.testing.assert_allclose(np.array(matrix.inverse()) @ given, np.eye(size), atol=1e-12)
    assert matrix.determinant() == pytest.approx(np.linalg.det(given))
    assert np.isnan(np.array((matrix * 0).inverse())).all()


@pytest.mark.backends("python")
def test_result_types_and_outer(backend):
    def operations(A):
        whole, u, v = A.cast(qd.i32), A[0, :], qd.Vector([1, 2, 3])
        return [qd.svd(A)[1], qd.sym_eig(whole, qd.f16)[0], whole.determinant(), whole.inverse(), qd.outer(u, v)]

    wanted = [np.diag([3, 1]), [1, 3], 3, np.array([[2, -1], [-1, 2]]) / 3, np.outer([2, 1], [1, 2, 3])]
    results = apply(operations, np.array([[[2.0, 1], [1, 2]]]))
    assert [result.dtype.name for result in results] == ["float64", "float16", "int32", "float32", "float64"]
    for result, value in zip(results, wanted):
        np.testing.assert_allclose(result[0], value, rtol=1e-6)


@pytest.mark.backends("cpu")
@pytest.mark.options(debug=True)
def test_a_singular_system_fails_under_debug(backend):
    with pytest.raises(qd.QuadrantsAssertionError, match="singular"):
        apply(qd.solve, np.ones((1, 3, 3)), np.ones((1, 3)))
    with pytest.raises(qd.QuadrantsAssertionError, match="not positive definite"):
        apply(qd.cholesky, np.ones((1, 3, 3)))


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        (qd.svd, (4, 4), "qd.svd needs a square matrix from 2x2 to 3x3"),
        (qd.polar_decompose, (2, 3), "qd.polar_decompose needs a square matrix"),
        (qd.eig, (3, 3), "qd.eig needs a 2x2 matrix"),
        (qd.sym_eig, (13, 13), "to 12x12"),
        (qd.make_spd, (), "not a runtime f64"),
        (lambda A: qd.solve(A, qd.Vector([1, 2, 3])), (2, 2), "needs a vector of 2"),
        (lambda A: qd.svd(A, qd.i32), (2, 2), "`dt` cannot be i32"),
        (lambda x: qd.outer(x, qd.Vector([x, x])), (), "needs two vectors"),
    ],
)
def test_mistakes(backend, call, shape, message):
    with pytest.raises(qd.QuadrantsCompilationError, match=message):
        apply(call, np.ones((1, *shape)))


def test_decompositions_need_a_kernel():
    with pytest.raises(qd.QuadrantsSyntaxError, match=r"qd\.svd can only be used inside"):
        qd.svd(qd.math.mat2(1))


@pytest.mark.backends("cpu")
def test_large_serial_kernels_share_one_decomposition(backend):
    @qd.kernel
    def largest(matrices: qd.types.ndarray(qd.types.matrix(3, 3, qd.f32)), found: qd.types.ndarray(), n: qd.template()):
        for k in qd.static(range(n)):
            found[k] = qd.svd(matrices[k])[1][0, 0]

    given = np.random.default_rng(0).normal(size=(24, 3, 3)).astype(np.float32)
    for count in (24, 23):
        largest(given, found := np.zeros(count, np.float32), count)
        np.testing.assert_allclose(found, np.linalg.svd(given[:count]).S[:, 0], rtol=1e-5)
    assert len(largest.lower(given, found, 23).modules) > 1
