"""The types of vectors and matrices."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError, also
from quadrants._lang.dtypes import PUBLIC, DataType, PackedType, ValueType, convert_scalar, scalar_type
from quadrants._lang.matrix import Matrix, checked_shape, make, to_matrix
from quadrants._lang.promotion import promote
from quadrants._lang.values import describe
from quadrants._services import Services
from quadrants_codegen.ir.types import Type


class MatrixType(ValueType):
    """The type of a vector or a matrix.

    Calling the type makes a value, from one scalar or from scalars, lists and vectors that hold all its entries. In the
    annotation of a func or of an array's elements, an extent or a dtype of None matches any.
    """

    def __init__(self, shape: tuple[Any, ...], dtype: Any) -> None:
        if dtype is not None:
            scalar_type(dtype)
        # `float` and `int` are resolved at each use, since `qd.init` may change them.
        self._shape, self._dtype = shape, dtype
        self.n, self.m, self.ndim = shape[0], (*shape, 1)[1], len(shape)

    @property
    def dtype(self) -> DataType | None:
        return None if self._dtype is None else PUBLIC[scalar_type(self._dtype)]

    def get_shape(self) -> tuple[Any, ...]:
        return self._shape

    def element_type(self) -> DataType | None:
        """Returns the type of each entry."""
        return self.dtype

    def shape(self) -> list[Any]:
        """Returns the extent of each axis."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"{'vector' if self.ndim == 1 else 'matrix'}({', '.join(map(str, self._shape))}, {self.dtype})"

    def to_string(self) -> str:
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatrixType) and (self._shape, self.dtype) == (other._shape, other.dtype)

    def __hash__(self) -> int:
        return hash(self._shape)

    def __call__(self, *args: Any) -> Matrix:
        if not args:
            raise QuadrantsSyntaxError(f"{self} needs an initial value, such as 0.")
        if None in self._shape:
            raise QuadrantsTypeError(f"{self} has no size, so it can only annotate.")
        entries, size = _flattened(args), math.prod(self._shape)
        if len(args) == 1 and not isinstance(args[0], _NESTED):
            entries *= size
        if len(entries) != size:
            raise QuadrantsSyntaxError(f"{self} needs {size} entries, but got {len(entries)}.")
        return self._convert(make(entries, self._shape))

    def _matches(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == self.ndim and all(wanted in (None, got) for wanted, got in zip(self._shape, shape))

    def _convert(self, value: Any) -> Matrix:
        entries = self._flatten(value)
        type = promote(*entries) if self._dtype is None else scalar_type(self._dtype)
        return make([convert_scalar(entry, type) for entry in entries], to_matrix(value).shape, type)

    def field(self, shape: Any = None, **kwargs: Any) -> Any:
        """Returns a field of this type. See `qd.field`."""
        return Services.field(self, shape, **kwargs)

    def ndarray(self, shape: Any, needs_grad: bool = False, needs_dual: bool = False) -> Any:
        """Returns an ndarray of this type. See `qd.ndarray`."""
        return Services.ndarray(self, shape, needs_grad, needs_dual)

    def _leaves(self) -> list[Type]:
        if self._dtype is None or None in self._shape:
            raise also(QuadrantsTypeError, ValueError)(f"{self} needs a size and a dtype here.")
        return [scalar_type(self._dtype)] * math.prod(checked_shape(self._shape))

    def _flatten(self, value: Any) -> list[Any]:
        if isinstance(value, _NESTED):
            value = to_matrix(value)
        if not isinstance(value, Matrix) or not self._matches(value.shape):
            raise QuadrantsTypeError(f"Expected {self}, but got {describe(value)}.")
        return value._entries

    def _assemble(self, leaves: Iterator[Any]) -> Matrix:
        return make(list(itertools.islice(leaves, math.prod(self._shape))), self._shape, scalar_type(self._dtype))


_NESTED = (list, tuple, np.ndarray, Matrix)


def _flattened(items: Any) -> list[Any]:
    return [entry for item in items for entry in (_flattened(item) if isinstance(item, _NESTED) else [item])]


def matrix_type(shape: tuple[Any, ...], dtype: Any) -> Any:
    """Returns a `MatrixType`, or a `PackedType` if the entries are quantised."""
    packed = next((entry for entry in _flattened([dtype]) if isinstance(entry, PackedType)), None)
    return packed._matrix(shape, dtype) if packed else MatrixType(shape, dtype)


def vector(n: int | None = None, dtype: Any = None, *, unpacked: bool = False) -> MatrixType:
    """Returns the type of vectors of `n` entries.

    `unpacked` has no effect: entries are always kept apart where they can be.
    """
    return matrix_type((n,), dtype)  # type: ignore[no-any-return]


def matrix(n: int | None = None, m: int | None = None, dtype: Any = None) -> MatrixType:
    """Returns the type of matrices of `n` rows and `m` columns."""
    return matrix_type((n, m), dtype)  # type: ignore[no-any-return]
