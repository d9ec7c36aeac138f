"""Sparse matrices do what NumPy's dense ones do."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import quadrants as qd
from quadrants.linalg import SparseMatrix
from tests.linalg.matrices import NUMPY, dense, each_dtype, each_format, random_array, sparse, stored

on_the_cpu = pytest.mark.backends("cpu")


@each_dtype
@each_format
@pytest.mark.parametrize("other_format", ["col_major", "row_major"])
def test_arithmetic(dtype, storage_format, other_format):
    a, b = random_array((5, 7), 1), random_array((5, 7), 2)
    A, B = sparse(a, dtype, storage_format), sparse(b, dtype, other_format)
    results = [A + B, A - B, A * B, A * 2, 0.5 * A, np.float64(3) * A, A * np.float32(4), A @ B.transpose(), A + A]
    for result, expected in zip(results, [a + b, a - b, a * b, a * 2, 0.5 * a, 3 * a, a * 4, a @ b.T, a + a]):
        assert (result.dtype, result.shape, result.to_scipy().format) == (dtype, expected.shape, A.to_scipy().format)
        assert dense(result).dtype == NUMPY[dtype] and (dense(result) == expected).all()
    assert (dense(A) == a).all() and (dense(B) == b).all()


@each_format
def test_random_programs_on_matrices_that_share_patterns(storage_format):
    rng = np.random.default_rng(0)
    arrays = [random_array((6, 6), seed, density) for seed, density in enumerate([0, 0.1, 0.2, 0.2, 0.5, 1])]
    pairs = [(sparse(array, qd.f64, storage_format), array) for array in arrays]
    for step in range(400):
        (A, a), (B, b) = (pairs[k] for k in rng.integers(0, min(len(pairs), 6 + step // 10), 2))
        if step % 5 == 4:
            index = tuple(rng.integers(0, 6, 2))
            A[index] = a[index] = step % 7
        else:
            pairs.append([(A + B, a + b), (A - B, a - b), (-2 * A, -2 * a), (A.transpose(), a.T.copy())][step % 5])
    assert all((dense(A) == a).all() for A, a in pairs)


def test_updates_in_place():
    a, b = random_array((4, 3), 1), random_array((4, 3), 2)
    A = alias = sparse(a)
    A += sparse(b)
    A -= sparse(3 * b)
    assert A is alias and (dense(A) == a - 2 * b).all()


def test_repeated_sums_keep_no_patterns_alive():
    base, patterns = sparse(np.eye(6)), []
    total = base
    for seed in range(20):
        other = sparse(random_array((6, 6), seed))
        total = base + (other + total) + base
        patterns += [weakref.ref(matrix._pattern) for matrix in (other, base + other)]
    del other, total
    gc.collect()
    assert {pattern() for pattern in patterns} <= {None, base._pattern}


@each_dtype
def test_products_with_vectors(backend, dtype):
    a, v = random_array((3, 5), density=0.7), np.arange(5)
    A = sparse(a, dtype)
    for vector in (v, v.astype(np.float32), stored(qd.field, v, qd.i32), stored(qd.field, v, dtype)):
        assert (A @ vector).dtype == NUMPY[dtype] and (A @ vector == a @ v).all()
    for make in (qd.ndarray, qd.tensor):
        product = A @ stored(make, v, dtype)
        assert isinstance(product, qd.ScalarNdarray) and product.dtype == dtype and (product.to_numpy() == a @ v).all()


@on_the_cpu
def test_a_product_with_a_quantised_field(backend):
    v, word = qd.field(qd.types.quant.int(5)), qd.BitpackedFields(32)
    word.place(v)
    qd.root.dense(qd.i, 2).place(word)
    v.fill(-3)
    assert (sparse([[1, 2]]) @ v).tolist() == [-9]


@each_format
def test_entries(storage_format, recwarn):
    A = SparseMatrix(n=2, m=3, storage_format=storage_format)
    A[1, 2] = 0.1
    A[0, 1] = 5
    A[0, 1] += 1
    assert (A.n, A.m, A[0, 0], A[0, 1], A[1, 2]) == (2, 3, 0, 6, float(np.float32(0.1)))
    assert type(A[0, 0]) is float and not recwarn
    for index in [(2, 0), (0, 3), (-1, 0)]:
        with pytest.raises(IndexError, match=r"out of bounds for a sparse matrix of shape \(2, 3\)"):
            A[index] = 1
    with pytest.raises(TypeError, match="two integers"):
        A[0, :]


@each_format
def test_every_entry_of_computed_matrices(storage_format):
    """SciPy leaves the positions of a product unsorted, and the search for an entry needs them sorted."""
    a, b = random_array((6, 9), 1), random_array((6, 9), 2)
    A, B = (sparse(array, qd.f32, storage_format) for array in (a, b))
    for M, m in [(A @ B.transpose(), a @ b.T), (A + B, a + b), (A * B, a * b), (A.transpose(), a.T)]:
        assert [M[index] for index in np.ndindex(m.shape)] == m.ravel().tolist()
        for index in np.ndindex(m.shape):
            M[index] += 1
        assert (dense(M) == m + 1).all()
    assert (dense(A) == a).all() and (dense(B) == b).all()


def test_text():
    assert str(sparse([[0, 1.5, -300], [1 / 3, 1e7, 0]])) == "[     0,    1.5,   -300]\n[0.3333,  1e+07,      0]"


def test_building_from_an_ndarray(backend):
    A, triplets = sparse(np.ones((2, 3))), qd.Vector.ndarray(3, qd.f32, 3)
    triplets.from_numpy(np.array([[0, 1, 2], [1, 2, 3], [0, 1, 5]]))
    A.build_from_ndarray(triplets)
    for scalars, message in [([0, 1], "divisible by 3"), ([0, 0.5, 1], "whole numbers"), ([0, 2**32, 1], "bounds")]:
        with pytest.raises(qd.QuadrantsRuntimeError, match=message):
            A.build_from_ndarray(stored(qd.ndarray, scalars, qd.f32))
    with pytest.raises(qd.QuadrantsRuntimeError, match=r"from a qd\.ndarray"):
        A.build_from_ndarray(np.zeros(3))
    assert A.dtype == qd.f64 and dense(A).tolist() == [[0, 7, 0], [0, 0, 3]]


def test_conversions_make_copies():
    unsorted = scipy.sparse.csr_matrix((np.float32([1, 2, 3]), [1, 0, 1], [0, 3, 3]), shape=(2, 2))
    A = SparseMatrix.from_scipy(unsorted)
    assert unsorted.indices.tolist() == [1, 0, 1] and (A.dtype, A.to_scipy().format) == (qd.f32, "csr")
    unsorted.data[:] = A.to_scipy().data[:] = 0
    for other in (copy.deepcopy(A), copy.copy(A), pickle.loads(pickle.dumps(A))):
        other[0, 0] = 9
        assert (other.dtype, other.to_scipy().format, dense(other).tolist()) == (qd.f32, "csr", [[9, 4], [0, 0]])
    assert dense(A).tolist() == [[2, 4], [0, 0]]
    assert SparseMatrix.from_scipy(scipy.sparse.eye_array(2, dtype=int)).dtype == qd.f64


@each_format
def test_matrix_market(tmp_path, storage_format):
    a = np.array([[1 / 3, 2], [2, 0]])
    sparse(a, qd.f64, storage_format).mmwrite(path := tmp_path / "matrix.txt")
    assert path.read_text().startswith("%%MatrixMarket matrix coordinate real general\n")
    assert (scipy.io.mmread(path).toarray() == a).all()


@on_the_cpu
def test_wrong_operands(backend):
    A = sparse(np.ones((2, 3)))
    for error, message, mistake in [
        (ValueError, r"matrices \(2, 3\) and \(3, 2\)", lambda: A + A.transpose()),
        (ValueError, r"matrices \(2, 3\) and \(3, 2\)", lambda: A * A.transpose()),
        (AssertionError, r"matrices \(2, 3\) and \(2, 3\)", lambda: A @ A),
        (qd.QuadrantsRuntimeError, r"matrix \(2, 3\) and vector \(2,\)", lambda: A @ qd.ndarray(qd.f64, 2)),
        (TypeError, "of f64 and of f32", lambda: A - sparse(np.ones((2, 3)), qd.f32)),
        (TypeError, "holds f64, but this qd.ndarray holds f32", lambda: A @ qd.ndarray(qd.f32, 3)),
        (TypeError, "real numbers, not complex128", lambda: A @ np.ones(3, complex)),
        (TypeError, "real numbers, not complex128", lambda: sparse([[1j]])),
        (TypeError, "not a list", lambda: A @ [1, 2, 3]),
        (TypeError, "unsupported operand", lambda: A + 1),
        (TypeError, "scipy.sparse", lambda: SparseMatrix.from_scipy(np.eye(2))),
        (TypeError, "f32 or f64, not f16", lambda: SparseMatrix(2, 2, dtype=qd.f16)),
    ]:
        with pytest.raises(error, match=message):
            mistake()
