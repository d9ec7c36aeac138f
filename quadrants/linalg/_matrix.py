"""Sparse matrices, which are kept on the host in SciPy's compressed formats."""

import numbers
import operator
import os
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsRuntimeTypeError
from quadrants._lang.dtypes import DataType, f32, f64
from quadrants._lang.values import describe
from quadrants._storage.ndarray import CLASS_BY_RANK
from quadrants._storage.tensor import unwrap
from quadrants.linalg._arguments import (
    BadDtype,
    BadShape,
    BadValue,
    checked_count,
    checked_dtype,
    checked_format,
    read_vector,
    result_like,
)
from quadrants.linalg._pattern import Assembler, BadIndex, Pattern
from quadrants.linalg._scipy import scipy


class SparseMatrix:
    """A sparse matrix of `n` rows and `m` columns, which starts as zeros, or as a copy of the SciPy matrix `sm`.

    It supports `+`, `-`, `*` (by a number, or entry by entry), `@` (by a matrix or a vector), and `A[i, j]`.
    """

    __module__ = "quadrants.linalg"  # Pickles name the class by this path.
    __array_ufunc__ = None  # NumPy's scalars then leave `2 * A` to `__rmul__`.

    _pattern: Pattern
    _values: NDArray[Any]

    def __init__(
        self, n: Any = None, m: Any = None, sm: Any = None, dtype: Any = f32, storage_format: str = "col_major"
    ) -> None:
        sparse, format = scipy("sparse"), checked_format(storage_format)
        dtype = checked_dtype(dtype, "a SparseMatrix")
        if sm is None:
            sm = checked_count(n, "n"), checked_count(n if m is None else m, "m")
        elif not sparse.issparse(sm) or sm.ndim != 2:
            raise QuadrantsRuntimeTypeError(f"This needs a 2-D array or matrix of scipy.sparse, not {describe(sm)}.")
        elif sm.dtype.kind not in "biuf":
            raise BadDtype(f"A SparseMatrix holds real numbers, not {sm.dtype}.")
        array = getattr(sparse, f"{format}_array")(sm, dtype=dtype._type.dtype, copy=True)
        self._pattern, self._values = Pattern(array), array.data

    @classmethod
    def _of(cls, pattern: Pattern, values: NDArray[Any]) -> "SparseMatrix":
        """Returns the matrix with this pattern and these values, without copying either."""
        made = cls.__new__(cls)
        made._pattern, made._values = pattern, values
        return made

    @classmethod
    def _holding(cls, array: Any) -> "SparseMatrix":
        """Returns a matrix that takes over a SciPy array, without copying it."""
        return cls._of(Pattern(array), array.data)

    @property
    def _array(self) -> Any:
        """A SciPy array that shares this matrix's memory."""
        return self._pattern.filled(self._values)

    @classmethod
    def from_scipy(cls, matrix: Any, dtype: Any = None, storage_format: str | None = None) -> "SparseMatrix":
        """Returns a copy of an array or matrix of `scipy.sparse`.

        By default, float32 becomes f32 and any other type f64; CSR becomes row-major and any other format column-major.
        """
        dtype = dtype or (f32 if getattr(matrix, "dtype", None) == np.float32 else f64)
        storage_format = storage_format or ("row_major" if getattr(matrix, "format", None) == "csr" else "col_major")
        return cls(sm=matrix, dtype=dtype, storage_format=storage_format)

    def to_scipy(self) -> Any:
        """Returns a copy as a `scipy.sparse.csc_array`, or as a `csr_array` if this matrix is row-major."""
        return self._array.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseMatrix.from_scipy, (self._array,)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self._pattern.shape

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.shape[0]

    @property
    def m(self) -> int:
        """The number of columns."""
        return self.shape[1]

    @property
    def dtype(self) -> DataType:
        """The type of the entries: `qd.f32` or `qd.f64`."""
        return f32 if self._values.itemsize == 4 else f64

    def build_from_ndarray(self, ndarray: Any) -> None:
        """Replaces the entries by those in a qd.ndarray, which holds a row, a column and a value for each triplet.

        The values of triplets at one position are summed.
        """
        if not isinstance(unwrap(ndarray), CLASS_BY_RANK):
            raise QuadrantsRuntimeTypeError(
                f"A sparse matrix is built from a qd.ndarray of scalars, vectors or matrices, not {describe(ndarray)}."
            )
        scalars = ndarray.to_numpy(copy=None)
        if scalars.size % 3:
            raise BadShape(f"The number of scalars in the ndarray must be divisible by 3, but is {scalars.size}.")
        rows, columns, values = scalars.reshape(-1, 3).T
        if not ((rows == np.floor(rows)) & (columns == np.floor(columns))).all():
            raise BadValue("The row and the column of each triplet must be whole numbers.")
        assembler = Assembler(self.shape, self._pattern.format)
        self._pattern, self._values = assembler.assemble(rows, columns, values.astype(self._values.dtype))

    def mmwrite(self, filename: str | os.PathLike[str]) -> None:
        """Writes the matrix to a file in the Matrix Market format."""
        with open(filename, "wb") as file:  # Given a name, SciPy may add a suffix to it.
            scipy("io").mmwrite(file, self._array, symmetry="general")

    def __repr__(self) -> str:
        rows = [[f"{value:.4g}" for value in row] for row in self._array.toarray().tolist()]
        width = max((len(text) for row in rows for text in row), default=0)
        return "\n".join(f"[{', '.join(text.rjust(width) for text in row)}]" for row in rows)

    # ------------------------------------------------------------ one entry

    def __getitem__(self, indices: Any) -> float:
        index = self._pattern.find(*self._checked_index(indices))
        return 0.0 if index is None else float(self._values[index])

    def __setitem__(self, indices: Any, value: float) -> None:
        position = self._checked_index(indices)
        if (index := self._pattern.find(*position)) is not None:
            self._values[index] = float(value)
            return
        array = self._array
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", scipy("sparse").SparseEfficiencyWarning)
            array[position] = float(value)
        if array.nnz != self._pattern.size:  # For a new position, SciPy has made new arrays.
            self._pattern, self._values = Pattern(array), array.data

    def _checked_index(self, indices: Any) -> tuple[int, int]:
        try:
            row, column = map(operator.index, indices)
        except (TypeError, ValueError):
            raise QuadrantsRuntimeTypeError(f"A SparseMatrix is indexed with two integers, not {indices!r}.") from None
        if not (0 <= row < self.n and 0 <= column < self.m):
            raise BadIndex(f"Index ({row}, {column}) is out of bounds for a sparse matrix of shape {self.shape}.")
        return row, column

    # ------------------------------------------------------------ arithmetic

    def transpose(self) -> "SparseMatrix":
        """Returns the transpose, as a new matrix of the same storage format."""
        return self._holding(self._array.T.asformat(self._pattern.format))

    def __add__(self, other: Any) -> Any:
        return self._plus(1, other)

    def __sub__(self, other: Any) -> Any:
        return self._plus(-1, other)

    def _plus(self, sign: int, other: Any) -> Any:
        if not isinstance(other, SparseMatrix):
            return NotImplemented
        self._check_operand(other, fits=self.shape == other.shape)
        if other._pattern.format != self._pattern.format:
            other = self._holding(other._array.asformat(self._pattern.format))
        return self._of(*self._pattern.add(self._values, other._pattern, sign * other._values))

    def __iadd__(self, other: Any) -> "SparseMatrix":
        vars(self).update(vars(self + other))
        return self

    def __isub__(self, other: Any) -> "SparseMatrix":
        vars(self).update(vars(self - other))
        return self

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, SparseMatrix):
            self._check_operand(other, fits=self.shape == other.shape)
            return self._holding(self._array * other._array)
        if isinstance(other, numbers.Real):
            return self._of(self._pattern, self._values * float(other))
        return NotImplemented

    __rmul__ = __mul__

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, SparseMatrix):
            return result_like(other, self._array @ read_vector(other, self), self.dtype)
        self._check_operand(other, fits=self.m == other.n)
        return self._holding(self._array @ other._array)

    def _check_operand(self, other: "SparseMatrix", fits: bool) -> None:
        if not fits:
            raise BadShape(f"Dimension mismatch between sparse matrices {self.shape} and {other.shape}.")
        if self.dtype != other.dtype:
            raise BadDtype(f"Sparse matrices of {self.dtype} and of {other.dtype} cannot be combined.")


def checked_square(matrix: Any, solver: str) -> SparseMatrix:
    if not isinstance(matrix, SparseMatrix):
        raise QuadrantsRuntimeTypeError(
            f"{solver} needs a SparseMatrix, not {describe(matrix)}. A builder's build() makes one, and so does "
            "SparseMatrix.from_scipy."
        )
    if matrix.n != matrix.m:
        raise BadShape(f"{solver} needs a square matrix, not one of shape {matrix.shape}.")
    return matrix
