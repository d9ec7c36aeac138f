"""Checks and conversions of the arguments that builders, matrices and solvers have in common."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError, QuadrantsTypeError, also
from quadrants._lang.dtypes import PUBLIC, DataType, f32, f64, scalar_type
from quadrants._lang.values import describe
from quadrants._storage.ndarray import Ndarray, ScalarNdarray
from quadrants._storage.tensor import unwrap

LARGEST_INDEX = 2**31 - 1
FORMATS = {"col_major": "csc", "row_major": "csr"}  # SciPy's name for each storage format.

# For each of these mistakes, upstream raises different classes in different functions. Each of ours derives from all of
# them, so that a program's `except` clauses keep working.
BadValue = also(QuadrantsRuntimeError, ValueError)
BadShape = also(QuadrantsRuntimeError, ValueError, AssertionError)
BadDtype = also(QuadrantsRuntimeTypeError, QuadrantsTypeError)


def checked_dtype(dtype: Any, owner: str) -> DataType:
    if (found := PUBLIC[scalar_type(dtype)]) not in (f32, f64):
        raise BadDtype(f"The dtype of {owner} must be f32 or f64, not {found}.")
    return found


def checked_count(count: Any, name: str) -> int:
    """Returns a size or a count as an int, after checking that it is not negative and fits an i32."""
    try:
        number = operator.index(count)
    except TypeError:
        raise QuadrantsRuntimeTypeError(f"`{name}` must be an integer, not {count!r}.") from None
    if not 0 <= number <= LARGEST_INDEX:
        raise BadValue(f"`{name}` must lie between 0 and {LARGEST_INDEX:,}, not {number}.")
    return number


def checked_format(storage_format: str) -> str:
    """Returns SciPy's name for a storage format."""
    if storage_format not in FORMATS:
        raise BadValue(f"storage_format must be 'col_major' or 'row_major', not {storage_format!r}.")
    return FORMATS[storage_format]


def read_vector(vector: Any, matrix: Any) -> NDArray[Any]:
    """Returns a vector as a NumPy array of the matrix's dtype, after checking that it has an entry for each column.

    The result may share the vector's memory.
    """
    values = vector.to_numpy() if hasattr(vector, "to_numpy") else vector
    if not isinstance(values, np.ndarray):
        raise QuadrantsRuntimeTypeError(
            f"A vector must be a NumPy array, a field or a qd.ndarray, not {describe(vector)}."
        )
    if values.shape != (matrix.m,):
        raise BadShape(f"Dimension mismatch between sparse matrix {matrix.shape} and vector {values.shape}.")
    if values.dtype.kind not in "biuf":
        raise BadDtype(f"A vector must hold real numbers, not {values.dtype}.")
    return np.asarray(values, matrix.dtype._type.dtype)


def result_like(vector: Any, values: NDArray[Any], dtype: DataType) -> Any:
    """Returns `values`, the result of an operation on `vector`, converted to a qd.ndarray if `vector` is one."""
    if not isinstance(unwrap(vector), Ndarray):
        return values
    if vector.dtype != dtype:
        raise BadDtype(f"The sparse matrix holds {dtype}, but this qd.ndarray holds {vector.dtype}.")
    result = ScalarNdarray(dtype, values.shape)
    result.from_numpy(values)
    return result
