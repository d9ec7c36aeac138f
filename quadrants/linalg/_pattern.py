"""Sparsity patterns: the positions that a sparse matrix stores, without their values.

A simulation builds matrices with the same patterns in every step. Those matrices share one `Pattern`, which caches the
symbolic work, such as orderings and unions with other patterns, so that a later step only moves values.
"""

import bisect
import copy
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsRuntimeError, also
from quadrants.linalg._scipy import scipy

BadIndex = also(QuadrantsRuntimeError, IndexError)


class Pattern:
    """The sparsity pattern of a SciPy `csc_array` or `csr_array`.

    The constructor first sorts the array's entries and sums its duplicates, in place.
    """

    def __init__(self, array: Any) -> None:
        array.sum_duplicates()
        self.shape: tuple[int, int] = array.shape
        self.format: str = array.format
        self.size = len(array.indices)
        self.analyses: dict[Any, Any] = {}  # The orderings that direct solvers have found, by the solvers' options.
        self._unions: weakref.WeakKeyDictionary[Pattern, _Union] = weakref.WeakKeyDictionary()
        self._template = copy.copy(array)
        self._template.data = None

    def filled(self, values: NDArray[Any]) -> Any:
        """Returns a SciPy array with these values, without SciPy's constructor, which would check the pattern again."""
        array = copy.copy(self._template)
        array.data = values
        return array

    def positions(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns two arrays, with the row and the column of each stored value."""
        counts, inner = np.diff(self._template.indptr), self._template.indices
        outer = np.repeat(np.arange(len(counts), dtype=inner.dtype), counts)
        return (inner, outer) if self.format == "csc" else (outer, inner)

    def find(self, row: int, column: int) -> int | None:
        """Returns the index of a position's value, or None if it is not stored. SciPy's own indexing is far slower."""
        outer, inner = (column, row) if self.format == "csc" else (row, column)
        starts, indices = self._template.indptr.data, self._template.indices.data  # Memoryviews give Python ints.
        end = starts[outer + 1]
        index = bisect.bisect_left(indices, inner, starts[outer], end)
        return index if index < end and indices[index] == inner else None

    def or_equal(self, known: "Pattern | None") -> "Pattern":
        """Returns `known` if it equals this pattern, so that its caches are reused, and otherwise this pattern."""
        if known is None or known is self or (known.shape, known.format) != (self.shape, self.format):
            return self
        ours, theirs = self._template, known._template
        is_equal = np.array_equal(ours.indptr, theirs.indptr) and np.array_equal(ours.indices, theirs.indices)
        return known if is_equal else self

    def add(self, values: NDArray[Any], other: "Pattern", others: NDArray[Any]) -> tuple["Pattern", NDArray[Any]]:
        """Returns the pattern and the values of the sum of two matrices that have the same shape and format."""
        if other is self:
            return self, values + others
        if other not in self._unions:
            self._unions[other] = self._union(other)
        union = self._unions[other]
        pattern = union.pattern or (self if union.is_left else other)
        total = np.zeros(pattern.size, values.dtype)
        total[union.left] = values
        total[union.right] += others
        return pattern, total

    def _union(self, other: "Pattern") -> "_Union":
        marked = self.filled(np.full(self.size, 1, np.int8)) + other.filled(np.full(other.size, 2, np.int8))
        left, right = (
            slice(None) if part.size == marked.nnz else np.flatnonzero(marked.data & mark)
            for part, mark in ((self, 1), (other, 2))
        )
        is_new = marked.nnz > max(self.size, other.size)
        return _Union(Pattern(marked) if is_new else None, self.size == marked.nnz, left, right)


class _Union(NamedTuple):
    """The union of two patterns, which the left one caches.

    It refers to neither pattern, since that would keep the cache's entry alive for ever.
    """

    pattern: Pattern | None  # This is None if one of the two patterns contains the other.
    is_left: bool  # Whether the left pattern contains the right one.
    left: NDArray[Any] | slice  # The index in the union of each value of the left pattern.
    right: NDArray[Any] | slice


class Assembler:
    """Sums triplets into matrices of one shape and format. It sorts them only if their positions have changed."""

    def __init__(self, shape: tuple[int, int], format: str) -> None:
        self._shape, self._format = shape, format
        self._pattern: Pattern | None = None
        self._rows = self._columns = np.empty(0, np.int32)  # The positions of the previous call's triplets.
        # The index in the matrix's values of each of those triplets. It is computed when they first repeat.
        self._slots: NDArray[Any] | None = None

    def assemble(self, rows: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]) -> tuple[Pattern, NDArray[Any]]:
        """Returns the pattern and the values of the matrix that is the sum of the triplets."""
        is_repeat = len(rows) and np.array_equal(rows, self._rows) and np.array_equal(columns, self._columns)
        if not (is_repeat and self._pattern):
            self._check(rows, columns)
            rows, columns = rows.astype(np.int32), columns.astype(np.int32)
            array = scipy("sparse").coo_array((values, (rows, columns)), self._shape).asformat(self._format)
            self._pattern = Pattern(array).or_equal(self._pattern)
            self._rows, self._columns, self._slots = rows, columns, None
            return self._pattern, array.data
        if self._slots is None:
            self._slots = self._pattern.filled(np.arange(self._pattern.size))[self._rows, self._columns]
        sums = np.zeros(self._pattern.size, values.dtype)
        np.add.at(sums, self._slots, values)
        return self._pattern, sums

    def _check(self, rows: NDArray[Any], columns: NDArray[Any]) -> None:
        is_outside = (rows < 0) | (rows >= self._shape[0]) | (columns < 0) | (columns >= self._shape[1])
        if is_outside.any():
            first = is_outside.argmax()
            raise BadIndex(
                f"A triplet has the index ({rows[first]:.0f}, {columns[first]:.0f}), which is out of bounds for a "
                f"sparse matrix of shape {self._shape}. If a kernel added it, qd.init(debug=True) shows the line."
            )
