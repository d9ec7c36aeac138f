"""Inputs for the tests of sparse matrices, made from NumPy arrays."""

import numpy as np
import pytest
import scipy.sparse

import quadrants as qd

NUMPY = {qd.f32: np.float32, qd.f64: np.float64}
each_dtype = pytest.mark.parametrize("dtype", list(NUMPY), ids=str)
each_format = pytest.mark.parametrize("storage_format", ["col_major", "row_major"])


def random_array(shape, seed=0, density=0.3):
    """Mostly zeros, and otherwise small whole numbers, on which arithmetic is exact."""
    rng = np.random.default_rng(seed)
    return rng.integers(-9, 10, shape) * (rng.random(shape) < density) + 0.0


def sparse(array, dtype=qd.f64, storage_format="col_major"):
    return qd.linalg.SparseMatrix.from_scipy(scipy.sparse.coo_array(np.asarray(array)), dtype, storage_format)


def dense(matrix):
    return matrix.to_scipy().toarray()


def stored(make, values, dtype):
    """`make` is `qd.field`, `qd.ndarray` or `qd.tensor`."""
    made = make(dtype, np.shape(values))
    made.from_numpy(np.asarray(values))
    return made
