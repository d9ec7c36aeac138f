"""The solvers for sparse matrices give NumPy's solutions."""

import numpy as np
import pytest
import scipy.sparse.linalg

import quadrants as qd
from quadrants.linalg import SparseCG, SparseSolver
from tests.linalg.matrices import NUMPY, each_dtype, each_format, random_array, sparse, stored

SIZE = 30
B = np.cos(np.arange(SIZE))
TOLERANCES = {qd.f32: 1e-5, qd.f64: 1e-13}


def system(solver_type, seed=0):
    """A well-conditioned matrix that this type solves, and the type before it does not."""
    a = random_array((SIZE, SIZE), seed, 0.08)
    a = a if solver_type == "LU" else a + a.T
    signs = np.ones(SIZE) if solver_type == "LLT" else (-1) ** np.arange(SIZE)
    a = a + np.diag(signs * (2 * np.abs(a).sum(1) + 9))
    return np.roll(a, 1, 0) if solver_type == "LU" else a


def assert_solves(x, a, dtype=qd.f64):
    expected = np.linalg.solve(a, B)
    assert x.dtype == NUMPY[dtype] and np.abs(x - expected).max() < TOLERANCES[dtype] * np.abs(expected).max()


@each_dtype
@each_format
@pytest.mark.parametrize("ordering", ["AMD", "COLAMD"])
@pytest.mark.parametrize("solver_type", ["LLT", "LDLT", "LU"])
def test_a_series_of_factorisations(dtype, storage_format, ordering, solver_type):
    a, other = system(solver_type), system(solver_type, seed=1)
    A, solver = sparse(a, dtype, storage_format), SparseSolver(dtype, solver_type, ordering)
    solver.analyze_pattern(A)
    afresh = [(sparse(array, dtype, storage_format), array) for array in (5 * a, other, 2 * other, a)]
    for matrix, array in [(A, a), (2 * A, 2 * a), (3 * A, 3 * a), *afresh]:
        solver.factorize(matrix)
        assert solver.info() is True
        assert_solves(solver.solve(B), array, dtype)


def test_the_ordering_is_found_once_for_a_pattern(monkeypatch):
    orderings, sizes, splu = [], set(), scipy.sparse.linalg.splu

    def spy(array, ordering, **options):
        orderings.append(ordering)
        factors = splu(array, ordering, **options)
        sizes.add(factors.nnz)
        return factors

    monkeypatch.setattr(scipy.sparse.linalg, "splu", spy)
    a, mass = system("LLT"), np.eye(SIZE, k=-1)
    K, M = sparse(a), sparse(mass)
    for step in (1, 2, 3):
        solver = SparseSolver(qd.f64)
        solver.compute(M + step * K)
        assert_solves(solver.solve(B), mass + mass.T + step * a)
    solver.factorize(sparse(mass + a))
    assert orderings == ["MMD_AT_PLUS_A", "NATURAL", "NATURAL", "NATURAL"] and len(sizes) == 1


@each_format
@pytest.mark.parametrize("solver_type", ["LLT", "LDLT"])
def test_only_the_lower_triangle_is_read(solver_type, storage_format):
    a, solver = system(solver_type), SparseSolver(qd.f64, solver_type)
    for upper in (0, np.triu(random_array(a.shape), 1), np.triu(np.full(a.shape, np.nan), 1)):
        solver.compute(sparse(np.tril(a) + upper, qd.f64, storage_format))
        assert_solves(solver.solve(B), a)


def test_kinds_of_vectors(backend):
    a, solver = system("LLT"), SparseSolver()
    solver.compute(A := sparse(a, qd.f32))
    field, ndarray = stored(qd.field, B, qd.f32), stored(qd.ndarray, B, qd.f32)
    assert_solves(solver.solve(field), a, qd.f32)
    assert_solves(solver.solve(ndarray).to_numpy(), a, qd.f32)
    for b in (field, ndarray):
        assert_solves(SparseCG(A, b, x0=b, atol=1e-8).solve()[0], a, qd.f32)
        assert (b.to_numpy() == np.float32(B)).all()


@pytest.mark.parametrize(
    ("solver_type", "array", "reason"),
    [
        ("LLT", [[1, 2], [2, 1]], "not positive definite"),
        ("LLT", [[-1, 0], [0, -1]], "not positive definite"),
        ("LLT", [[1e6, 0], [0, -1e-12]], "not positive definite"),
        ("LLT", [[0, 1], [1, 0]], "not positive definite"),
        ("LDLT", [[0, 1], [1, 0]], "a pivot is zero"),
        ("LDLT", [[1, 1], [1, 1]], "a pivot is zero"),
        ("LU", [[1, 2], [2, 4]], "singular"),
        ("LU", [[0, 0], [0, 0]], "singular"),
        ("LU", [[1, 0], [1, 0]], "singular"),
        ("LU", [[1, 0], [0, np.nan]], "NaN"),
        ("LLT", [[1, 0], [0, np.inf]], "infinity"),
    ],
)
def test_a_failed_factorisation(solver_type, array, reason):
    solver, good, bad = SparseSolver(qd.f64, solver_type), sparse(2 * np.eye(2)), sparse(array)
    for _ in range(2):
        solver.compute(good)
        assert solver.solve(np.ones(2)).tolist() == [0.5, 0.5]
        solver.compute(bad)
        assert solver.info() is False
        with pytest.raises(qd.QuadrantsRuntimeError, match=f"The {solver_type} factorisation failed, since .*{reason}"):
            solver.solve(np.ones(2))


@pytest.mark.parametrize("solver_type", ["LLT", "LDLT", "LU"])
def test_patterns_that_make_any_matrix_singular(solver_type, monkeypatch):
    """Three columns have entries in only two rows. SuperLU may corrupt memory on these, so it must not see them."""
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda *args, **options: pytest.fail("SuperLU was called."))
    for seed in range(10):
        a = random_array((SIZE, SIZE), seed, 0.5)
        a += a.T
        a[2:, -3:] = a[-3:, 2:] = 0
        solver = SparseSolver(qd.f64, solver_type, "COLAMD" if seed % 2 else "AMD")
        solver.compute(sparse(a))
        assert solver.info() is False


def test_llt_lets_a_pivot_pass_that_is_negative_by_rounding():
    solver, eps = SparseSolver(qd.f64), np.finfo(float).eps
    solver.compute(sparse([[1, 1], [1, 1 - eps]]))
    assert solver.solve(np.ones(2)).sum() == 1
    solver.compute(sparse([[1, 1], [1, 1 - 4 * eps]]))
    assert not solver.info()


def test_a_laplacian_without_a_fixed_boundary():
    """It is singular, so rounding decides its last pivot. LLT may fail only if that is exactly zero, as LDLT does."""
    solved = 0
    for side in range(9, 17):
        differences = np.diff(np.eye(side), axis=0)
        line = differences.T @ differences
        a, expected = np.kron(line, np.eye(side)) + np.kron(np.eye(side), line), np.cos(np.arange(side * side))
        llt, ldlt = SparseSolver(), SparseSolver(solver_type="LDLT")
        for solver in (llt, ldlt):
            solver.compute(sparse(a, qd.f32))
        assert llt.info() == ldlt.info()
        if llt.info():
            x, solved = llt.solve(a @ expected), solved + 1
            assert np.allclose(x - x.mean(), expected - expected.mean(), atol=1e-3)
    assert solved


def test_wrong_uses():
    solver, A = SparseSolver(qd.f64), sparse(np.eye(2))
    assert solver.info() is False
    solver.compute(A)
    for message, mistake in [
        (r"call compute\(\) before", lambda: SparseSolver().solve(np.ones(2))),
        ("type QR with AMD is not supported", lambda: SparseSolver(solver_type="QR")),
        ("type LLT with RCM is not supported", lambda: SparseSolver(ordering="RCM")),
        ("f32 or f64, not i32", lambda: SparseSolver(qd.i32)),
        ("dtype f64 is not consistent with .* f32", lambda: solver.compute(sparse(np.eye(2), qd.f32))),
        (r"square matrix, not one of shape \(2, 3\)", lambda: solver.compute(sparse(np.ones((2, 3))))),
        ("needs a SparseMatrix", lambda: solver.analyze_pattern(np.eye(2))),
        (r"vector \(3,\)", lambda: solver.solve(np.ones(3))),
        (r"vector \(3,\)", lambda: SparseCG(A, np.ones(2), np.ones(3))),
        ("SparseCG needs a square", lambda: SparseCG(sparse(np.ones((2, 3))), np.ones(3))),
    ]:
        with pytest.raises(qd.QuadrantsRuntimeError, match=message):
            mistake()
    assert solver.solve(np.ones(2)).tolist() == [1, 1]


@each_dtype
@each_format
def test_conjugate_gradients(dtype, storage_format):
    a = system("LLT")
    for scale in (1, 2.0**-30):  # The tolerance is relative.
        x, converged = SparseCG(sparse(a, dtype, storage_format), scale * B, atol=TOLERANCES[dtype] / 20).solve()
        assert converged is True
        assert_solves(x / scale, a, dtype)


def test_when_conjugate_gradients_stop():
    a = system("LLT")
    A, direction = sparse(a), B / np.diag(a)
    x, converged = SparseCG(A, B, max_iter=1).solve()
    assert converged is False and np.allclose(x, direction * (B @ direction) / (direction @ a @ direction))
    assert SparseCG(A, B, max_iter=0).solve()[1] is False
    assert SparseCG(A, B, np.linalg.solve(a, B), max_iter=0).solve()[1] is True
    x, converged = SparseCG(A, 0 * B, x0=B).solve()
    assert converged and not x.any()
    for options in ({"max_iter": 1}, {"atol": 0}):  # One iteration solves this exactly.
        x, converged = SparseCG(sparse(2 * np.eye(SIZE)), B, **options).solve()
        assert converged and (x == B / 2).all()
