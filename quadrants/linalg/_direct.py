"""Direct sparse solvers, which use SciPy's SuperLU.

SciPy has no sparse Cholesky factorisation, so LLT and LDLT use LU as well. An LU factorisation of a symmetric matrix
that pivots on the diagonal is an LDLT factorisation, with D on the diagonal of U. The matrix is positive definite if
all of D is positive.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsRuntimeError
from quadrants._lang.dtypes import f32
from quadrants.linalg._arguments import BadDtype, BadValue, checked_dtype, read_vector, result_like
from quadrants.linalg._matrix import SparseMatrix, checked_square
from quadrants.linalg._pattern import Pattern
from quadrants.linalg._scipy import scipy

_ORDERINGS = {"AMD": "MMD_AT_PLUS_A", "COLAMD": "COLAMD"}  # SuperLU's nearest equivalents.
_FAILURES = {
    "LLT": "the matrix is not positive definite. For another symmetric matrix use solver_type='LDLT', or else 'LU'",
    "LDLT": "a pivot is zero. Unless the matrix is singular, solver_type='LU' can solve it",
    "LU": "the matrix is singular",
}
_SYMMETRIC = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}


class SparseSolver:
    """Solves `A @ x = b` by factorising A.

    `solver_type` is "LLT" for a symmetric positive definite matrix, "LDLT" for a symmetric one, or "LU" for any. The
    first two read only the lower triangle. `ordering`, "AMD" or "COLAMD", is the method that keeps the factors sparse.
    """

    def __init__(self, dtype: Any = f32, solver_type: str = "LLT", ordering: str = "AMD") -> None:
        if solver_type not in _FAILURES or ordering not in _ORDERINGS:
            raise BadValue(
                f"The solver type {solver_type} with {ordering} is not supported. The types are {list(_FAILURES)}, "
                f"and the orderings are {list(_ORDERINGS)}."
            )
        self.dtype = checked_dtype(dtype, "a SparseSolver")
        self.matrix: SparseMatrix | None = None
        self._type, self._ordering = solver_type, ordering
        self._is_symmetric = solver_type != "LU"
        self._pattern: Pattern | None = None
        self._factors: _Factors | None = None
        self._failure: str | None = None

    def compute(self, sparse_matrix: SparseMatrix) -> None:
        """Prepares to solve systems with this matrix, as `analyze_pattern` followed by `factorize` would."""
        self.factorize(sparse_matrix)

    def analyze_pattern(self, sparse_matrix: SparseMatrix) -> None:
        """Begins a series of matrices that store the same positions as this one.

        The next `factorize` finds the ordering, and those after it reuse that ordering.
        """
        self.matrix = self._checked(sparse_matrix)
        self._pattern = sparse_matrix._pattern.or_equal(self._pattern)
        self._factors = self._failure = None

    def factorize(self, sparse_matrix: SparseMatrix) -> None:
        """Factorises a matrix, after analysing its pattern if that is new. `info()` then says whether it succeeded."""
        self.analyze_pattern(sparse_matrix)
        assert self._pattern
        self._failure = self._factorise(self._pattern, sparse_matrix._values)

    def _factorise(self, pattern: Pattern, values: NDArray[Any]) -> str | None:
        """Sets `_factors` and returns None, or returns the reason why the factorisation failed."""
        key = self._is_symmetric, self._ordering
        # The cached analysis is None at first, an ordering after one factorisation, and an `_Arrangement` after two.
        known = pattern.analyses.get(key)
        arrangement = known if isinstance(known, _Arrangement) else _Arrangement(pattern, known, self._is_symmetric)
        array = arrangement.apply(values)
        if not np.isfinite(array.data).all():
            return "the matrix holds an infinity or a NaN"
        if arrangement.is_always_singular:  # SuperLU corrupts memory when a column has no candidate for its pivot.
            return _FAILURES[self._type]
        ordering = _ORDERINGS[self._ordering] if known is None else "NATURAL"
        try:
            # On matrices from grids and meshes, narrow panels without padding take a quarter less time.
            lu = scipy("sparse.linalg").splu(
                array, ordering, relax=1, panel_size=4, **(_SYMMETRIC if self._is_symmetric else {})
            )
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            return _FAILURES[self._type]
        # SciPy finds an ordering only while it factorises.
        pattern.analyses[key] = np.argsort(lu.perm_c) if known is None else arrangement
        # SuperLU pivots off the diagonal only to avoid a zero pivot.
        has_left_diagonal = self._is_symmetric and (lu.perm_r != lu.perm_c).any()
        if has_left_diagonal or (self._type == "LLT" and not _is_positive(array, lu)):
            return _FAILURES[self._type]
        self._factors = _Factors(lu, arrangement.order)
        return None

    def info(self) -> bool:
        """Returns whether the last factorisation succeeded."""
        return self._factors is not None

    def solve(self, b: Any) -> Any:
        """Returns the `x` for which `A @ x = b`.

        The result is a qd.ndarray if `b` is one, and a NumPy array if `b` is an array or a field.
        """
        if self._failure:
            raise QuadrantsRuntimeError(f"The {self._type} factorisation failed, since {self._failure}.")
        if self._factors is None:
            raise QuadrantsRuntimeError("Please call compute() before calling solve(), or call factorize().")
        values, (lu, order) = read_vector(b, self.matrix), self._factors
        # The transposed system is the same, and SuperLU solves it faster.
        transposition = "T" if self._is_symmetric else "N"
        if order is None:
            solution = lu.solve(values, transposition)
        else:
            solution = np.empty(len(values), values.dtype)
            solution[order] = lu.solve(values[order], transposition)
        return result_like(b, solution, self.dtype)

    def _checked(self, matrix: Any) -> SparseMatrix:
        square = checked_square(matrix, "SparseSolver")
        if square.dtype != self.dtype:
            raise BadDtype(
                f"The SparseSolver's dtype {self.dtype} is not consistent with the SparseMatrix's dtype {square.dtype}."
            )
        return square


class _Factors(NamedTuple):
    """The result of a successful factorisation."""

    lu: Any  # SuperLU's object.
    order: NDArray[Any] | None  # The order in which SuperLU was given the unknowns, or None if unpermuted.


class _Arrangement:
    """A precomputed gather that turns the values of any matrix with one pattern into the matrix that SuperLU is given.

    SuperLU's matrix is column-major, and has its rows and columns permuted by `order`. With `mirrors`, its upper
    triangle is the mirror image of the lower one.
    """

    def __init__(self, pattern: Pattern, order: NDArray[Any] | None, mirrors: bool) -> None:
        rows, columns = pattern.positions()
        sources = np.arange(len(rows))
        if mirrors:
            lower, below = sources[rows >= columns], sources[rows > columns]
            sources = np.concatenate([lower, below])
            rows, columns = np.concatenate([rows[lower], columns[below]]), np.concatenate([columns[lower], rows[below]])
        if order is not None:
            places = np.argsort(order)
            rows, columns = places[rows], places[columns]
        positions = rows.astype(np.int32), columns.astype(np.int32)
        array = scipy("sparse").coo_array((sources, positions), pattern.shape).tocsc()
        self.order, self._pattern, self._sources = order, Pattern(array), array.data
        size = pattern.shape[0]
        has_diagonal = np.count_nonzero(rows == columns) == size
        self.is_always_singular = not has_diagonal and scipy("sparse.csgraph").structural_rank(array) < size

    def apply(self, values: NDArray[Any]) -> Any:
        return self._pattern.filled(values[self._sources])


def _is_positive(array: Any, lu: Any) -> bool:
    """Returns whether no pivot is negative by more than its rounding error.

    A Laplacian without a fixed boundary is only semidefinite, and rounding alone decides the sign of its last pivot.
    Programs do solve such systems with LLT, and either sign gives a solution.
    """
    pivots = lu.U.diagonal()[lu.perm_c]
    return bool((pivots > -len(pivots) * np.finfo(array.dtype).eps * array.diagonal()).all())
