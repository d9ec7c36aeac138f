"""Vectors and matrices, as values (`Matrix` and `Vector`) and as places (`MatrixPlace`).

A matrix is a list of entries, which are runtime scalars in a kernel and plain numbers in Python. Each operation is
written with scalar operators, so it serves both, and matrices never reach the IR.
"""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants import _hooks
from quadrants._errors import (
    QuadrantsRuntimeError,
    QuadrantsSyntaxError,
    QuadrantsTypeError,
    QuadrantsUnsupportedError,
    also,
)
from quadrants._lang import arithmetic, functions, matrix_algebra
from quadrants._lang.dtypes import PUBLIC, DataType, PackedType, convert_scalar, scalar_type
from quadrants._lang.matrix_parts import Index, Part, Shape, describe_shape, indices_of, subscript, swizzle
from quadrants._lang.places import Cell
from quadrants._lang.promotion import entry_indices, promote, to_scalar, type_of
from quadrants._lang.trace import MAX_MATRIX_ENTRIES, check_changeable, current_region, state, tracing
from quadrants._lang.typing_forms import type_arguments
from quadrants._lang.values import Container, Place, Scalar, constant, describe
from quadrants._services import Services
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.types import Type

_LONGEST_SELECT_CHAIN = 8  # For up to this many entries, selects are a cheaper way to index than memory is.
_Mismatch = also(QuadrantsTypeError, ValueError)


class Matrix(Container):
    """A small matrix, made from a list of rows.

    `dt` is the type of its entries, which by default is their common type.
    """

    __slots__ = ("__weakref__", "_entries", "_place", "_region", "_shape", "_type")
    _entries: list[Any]  # Row by row.
    _shape: Shape
    _region: Any  # The region in which a kernel made the matrix. See `check_changeable`.
    _type: Type | None  # The declared type of the entries, if any. Plain numbers do not carry one.

    def __init__(self, arr: Any, dt: Any = None) -> None:
        entries, shape = _nested_entries(arr)
        # This is the fast path, for Python numbers of one kind outside a kernel.
        if dt is None and not state.trace and set(map(builtins.type, entries)) in ({float}, {int}):
            _initialise(self, entries, shape, None, None)
            return
        type = promote(*entries) if dt is None else scalar_type(dt)
        if state.trace or dt is not None or type.is_float:
            entries = [convert_scalar(entry, type) for entry in entries]
        _initialise(self, [*map(constant, entries)] if not state.trace else entries, shape, dt and type, None)

    def __class_getitem__(cls, item: Any) -> Any:
        """Makes `Matrix[qd.f32, Literal[2], Literal[3]]` mean `qd.types.matrix(2, 3, qd.f32)`, and so for `Vector`."""
        dtype, *extents = type_arguments(item)
        rank = 1 if issubclass(cls, Vector) else 2
        is_size = all(extent is None or isinstance(extent, (int, np.integer)) for extent in extents)
        if len(extents) > rank or not is_size or isinstance(dtype, int):
            example = f"qd.{cls.__name__}[qd.f32{', Literal[3]' * rank}]"
            raise QuadrantsTypeError(f"The brackets take a dtype and then the size, as in {example}, not {item!r}.")
        return Services.matrix_type((*extents, None, None)[:rank], dtype)

    # ------------------------------------------------------------ shape and entries

    @property
    def n(self) -> int:
        """The number of rows, or a vector's length."""
        return self._shape[0]

    @property
    def m(self) -> int:
        """The number of columns."""
        return (*self._shape, 1)[1]

    @property
    def ndim(self) -> int:
        """The number of axes: 1 for a vector, and 2 for a matrix."""
        return len(self._shape)

    @property
    def shape(self) -> Shape:
        """The extents: `(n,)` for a vector, and `(n, m)` for a matrix."""
        return self._shape

    def get_shape(self) -> Shape:
        return self._shape

    def element_type(self) -> DataType:
        """Returns the scalar type of the entries."""
        return PUBLIC[self._element_type()]

    def _element_type(self) -> Type:
        return self._type or promote(*self._entries)

    @property
    def _is_from_host(self) -> bool:
        return not isinstance(self._entries[0], Scalar)

    def _typed(self) -> "Matrix":
        return self.cast(self._type) if self._type and self._is_from_host else self

    def _describe(self) -> str:
        return describe_shape(self._shape)

    def to_list(self) -> list[Any]:
        """Returns the entries as a list, or as a list of rows for a matrix."""
        return self._rows() if self.ndim == 2 else list(self._entries)

    def to_numpy(self) -> NDArray[Any]:
        return np.array(self.to_list(), self._type.dtype if self._type else None)

    @property
    def entries(self) -> Any:
        """The entries, as a list in a kernel and as a NumPy array in Python."""
        return self.to_list() if state.trace else self.to_numpy()

    def _rows(self) -> list[list[Any]]:
        return [self._entries[start : start + self.m] for start in range(0, len(self._entries), self.m)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.asarray(self.to_numpy(), dtype)

    def __repr__(self) -> str:
        return f"<{self._describe()}>" if isinstance(self._entries[0], Scalar) else str(self.to_numpy())

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries if self.ndim == 1 else [make(row, (self.m,), self._type) for row in self._rows()])

    def __bool__(self) -> bool:
        """Returns whether all entries are true, in a kernel or for the result of a comparison.

        In Python, any other matrix is true.
        """
        return all(self._entries) if state.trace or type(self._entries[0]) is bool else True

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and len(self._shape) == 1 and 0 <= key < len(self._entries) and not _hooks.intercepting:
            return self._entries[key]
        return self._get(self._part(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._set(self._part(key), value)

    def _part(self, key: Any) -> Part:
        return subscript(self._shape, key, isinstance(self._place, MatrixPlace) and self._place.clamps)

    def __getattr__(self, name: str) -> Any:
        if name[0] != "_" and (part := swizzle(self._shape, name)):
            return self._get(part)
        raise AttributeError(f"vectors and matrices have no attribute `{name}`")

    def __setattr__(self, name: str, value: Any) -> None:
        if part := name[0] != "_" and swizzle(self._shape, name):
            if not state.trace and isinstance(value, _SEQUENCES) and (len(value),) != part.shape:
                raise also(QuadrantsRuntimeError, ValueError)(f"`.{name}` cannot be given {len(value)} values.")
            self._set(part, value)
        else:
            object.__setattr__(self, name, value)

    def _offset(self, index: Index) -> Any:
        return index[0] if len(index) == 1 else index[0] * self.m + index[1]

    def _get(self, part: Part) -> Any:
        """Returns the entry, or the smaller vector or matrix, that `part` names."""
        # This matrix is an array's element in Python, and a tape may have to see the read.
        if _hooks.intercepting and self._place and not state.trace:
            _hooks.before_read(self, part.indices)
        entries = [self._entry(part.locate(index)) for index in indices_of(part.shape)]
        if not part.shape:
            return entries[0]
        return make(entries, part.shape, self._type, self._place and _part_of(self._place, part))

    def _entry(self, index: Index) -> Any:
        """Returns one entry.

        A runtime index becomes a chain of selects, or a load from a copy if there are many entries.
        """
        offset = self._offset(index)
        if not isinstance(offset, Scalar):
            return self._entries[offset]
        if len(self._entries) > _LONGEST_SELECT_CHAIN:
            return Scalar(self._declare("table").at(index).load().node)
        chosen = to_scalar(self._entries[0], self._element_type())
        for number, entry in enumerate(self._entries[1:], 1):
            chosen = arithmetic.select(arithmetic.eq(offset, number), to_scalar(entry, chosen.node.type), chosen)
        return chosen

    def _set(self, part: Part, value: Any) -> None:
        """Assigns to the entries that `part` names.

        If the matrix was loaded from a place, the assignment goes to that place.
        """
        if self._place:
            place = _part_of(self._place, part)
            if _hooks.intercepting and not state.trace:
                _hooks.assign(self, part.indices, lambda: place.store(value))
            else:
                place.store(value)
            self._entries = self._place.load()._entries
            return
        check_changeable(self._region)
        entries = broadcast(value, part.shape)
        for index, entry in zip(indices_of(part.shape), entries):
            self._entries[self._offset(part.locate(index))] = self._as_entry(entry)

    def _as_entry(self, value: Any) -> Any:
        """Converts a scalar to the type of the entries."""
        type = self._element_type()
        if state.trace or self._type or not type.is_integer:
            return convert_scalar(value, type)
        # This raises unless the value is a number.
        type_of(value)
        return int(value)  # Without a dtype, Python's integers have no width.

    def fill(self, val: Any) -> None:
        """Sets every entry."""
        self._set(Part(self._shape, lambda index: index), val)

    def _map(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        for operand in operands:
            # A tile takes over, and broadcasts the matrix.
            if isinstance(operand, Container) and not isinstance(operand, Matrix):
                return operand._map(function, operands)
        columns = [broadcast(operand, self._shape) for operand in operands]
        try:
            return make([*map(function, *columns)], self._shape)
        except ZeroDivisionError:  # Outside kernels, follow NumPy.
            arrays = [np.array(column) for column in columns]
            return make([constant(function(*entries)) for entries in zip(*arrays)], self._shape)

    def _declare(self, name: str) -> "MatrixPlace":
        trace, type = tracing(), self._element_type()
        buffer, loop = Buffer(name, type, Space.LOCAL, self._shape), trace.parallel
        trace.variable_bytes += len(self._entries) * type.size
        place = MatrixPlace(self._shape, lambda index: Cell(buffer, entry_indices(index), loop))
        place.cells = [Cell(buffer, indices, loop) for indices in _constant_indices(self._shape)]
        place.variable = Cell(buffer, (), loop)
        place.store(self)
        return place

    # ------------------------------------------------------------ constructors

    @staticmethod
    def zero(dt: Any, n: int, m: int | None = None) -> "Matrix":
        """Returns a vector of `n` zeros, or an `n` by `m` matrix of zeros."""
        return filled(0, scalar_type(dt), (n,) if m is None else (n, m))

    @staticmethod
    def one(dt: Any, n: int, m: int | None = None) -> "Matrix":
        """Returns a vector of `n` ones, or an `n` by `m` matrix of ones."""
        return filled(1, scalar_type(dt), (n,) if m is None else (n, m))

    @staticmethod
    def unit(n: int, i: Any, dt: Any = None) -> "Matrix":
        """Returns the vector of `n` entries that has a one at index `i`, and zeros elsewhere."""
        # This checks the size and the index.
        subscript(checked_shape((n,)), i)
        return Vector([arithmetic.eq(i, k) for k in range(n)], dt or int)

    @staticmethod
    def identity(dt: Any, n: int) -> "Matrix":
        """Returns the `n` by `n` identity matrix."""
        return Matrix.diag(n, convert_scalar(1, scalar_type(dt)))

    @staticmethod
    def diag(dim: int, val: Any) -> "Matrix":
        """Returns the square matrix with `val` along its diagonal."""
        shape, zero = checked_shape((dim, dim)), convert_scalar(0, type_of(val))
        value = to_scalar(val) if state.trace else val
        return make([value if i == j else zero for i, j in indices_of(shape)], shape)

    @staticmethod
    def rows(rows: Sequence[Any]) -> "Matrix":
        """Returns the matrix whose rows are these vectors."""
        return Matrix([_vector(row, "rows")._entries for row in rows])

    @staticmethod
    def cols(cols: Sequence[Any]) -> "Matrix":
        """Returns the matrix whose columns are these vectors."""
        return Matrix.rows(cols).transpose()

    # ------------------------------------------------------------ methods

    def cast(self, dtype: Any) -> "Matrix":
        """Returns a copy whose entries are converted to `dtype`."""
        type = scalar_type(dtype)
        return make([convert_scalar(entry, type) for entry in self._entries], self._shape, type)

    def sum(self) -> Any:
        return functools.reduce(arithmetic.add, self._entries)

    def min(self) -> Any:
        return functools.reduce(arithmetic.minimum, self._entries)

    def max(self) -> Any:
        return functools.reduce(arithmetic.maximum, self._entries)

    def any(self) -> Any:
        """Returns whether any entry is not zero."""
        return functools.reduce(arithmetic.bit_or, arithmetic.ne(self, 0)._entries)

    def all(self) -> Any:
        """Returns whether no entry is zero."""
        return functools.reduce(arithmetic.bit_and, arithmetic.ne(self, 0)._entries)

    def norm_sqr(self) -> Any:
        """Returns the sum of the squares of the entries."""
        return (self * self).sum()

    def norm(self, eps: Any = 0) -> Any:
        """Returns `sqrt(norm_sqr() + eps)`."""
        return functions.sqrt(self._padded_norm_sqr(eps))

    def norm_inv(self, eps: Any = 0) -> Any:
        """Returns `1 / norm(eps)`."""
        return functions.rsqrt(self._padded_norm_sqr(eps))

    def _padded_norm_sqr(self, eps: Any) -> Any:
        return self.norm_sqr() if isinstance(eps, int) and eps == 0 else self.norm_sqr() + eps

    def normalized(self, eps: Any = 0) -> Any:
        """Returns this vector divided by `norm() + eps`."""
        length = _vector(self, "normalized").norm() + eps
        return self * (1 / length) if isinstance(length, Scalar) else self / length

    def dot(self, other: Any) -> Any:
        return (_vector(self, "dot") * _vector(other, "dot")).sum()

    def frobenius_inner(self, other: "Matrix") -> Any:
        """Returns the sum of the products of matching entries."""
        return (self * other).sum()

    def cross(self, other: Any) -> Any:
        """Returns the cross product, which is a vector for two vectors of 3, and a scalar for two vectors of 2."""
        a, b = _vector(self, "cross")._entries, _vector(other, "cross")._entries
        if len(a) != len(b) or len(a) not in (2, 3):
            raise QuadrantsTypeError(f"`cross` needs two vectors of 2 or two of 3, not of {len(a)} and {len(b)}.")
        if len(a) == 2:
            return a[0] * b[1] - a[1] * b[0]
        return make([a[j] * b[k] - a[k] * b[j] for j, k in ((1, 2), (2, 0), (0, 1))], (3,))

    def outer_product(self, other: Any) -> "Matrix":
        a, b = _vector(self, "outer_product")._entries, _vector(other, "outer_product")._entries
        return make([x * y for x in a for y in b], (len(a), len(b)))

    def transpose(self) -> "Matrix":
        if self.ndim == 1:
            raise QuadrantsTypeError("A vector has no transpose. For `a @ b.transpose()`, write a.outer_product(b).")
        return make([entry for column in zip(*self._rows()) for entry in column], (self.m, self.n), self._type)

    def trace(self) -> Any:
        return functools.reduce(arithmetic.add, [row[i] for i, row in enumerate(self._square("trace"))])

    def determinant(self) -> Any:
        return matrix_algebra.determinant(self._square("determinant"))

    def inverse(self) -> "Matrix":
        """Returns the inverse. A singular matrix gives infinities or NaN, and no error."""
        return make([entry for row in matrix_algebra.inverse(self._square("inverse")) for entry in row], self._shape)

    def _square(self, method: str) -> list[list[Any]]:
        """Returns the rows, or raises an error that names `method` if the matrix is not square."""
        if self.ndim != 2 or self.n != self.m:
            raise QuadrantsTypeError(f"`{method}` needs a square matrix, not {self._describe()}.")
        return self._rows()

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, _SEQUENCES) and hasattr(type(other), "__rmatmul__"):
            return NotImplemented
        other = to_matrix(other)
        if self._shape[-1] != other.n:
            raise QuadrantsTypeError(f"Cannot multiply {self._describe()} by {other._describe()}.")
        rows = self._rows() if self.ndim == 2 else [self._entries]
        columns = list(zip(*other._rows()))
        entries = [matrix_algebra.inner(row, column) for row in rows for column in columns]
        shape = self._shape[:-1] + other._shape[1:]
        return make(entries, shape) if shape else entries[0]

    def __rmatmul__(self, other: Any) -> Any:
        return to_matrix(other) @ self

    # ------------------------------------------------------------ storage

    @staticmethod
    def field(
        n: int,
        m: int,
        dtype: Any,
        shape: Any = None,
        order: str | None = None,
        name: str = "",
        offset: Any = None,
        needs_grad: bool = False,
        needs_dual: bool = False,
        layout: int = 0,  # `qd.Layout.AOS`.
        ndim: int | None = None,
    ) -> Any:
        """Returns a field of `n` by `m` matrices. See `qd.field`."""
        type = Services.matrix_type((n,) if ndim == 1 else (n, m), _one_dtype(dtype))
        return Services.field(type, shape, order, name, offset, needs_grad, needs_dual, layout)

    @staticmethod
    def ndarray(n: int, m: int, dtype: Any, shape: Any, **options: Any) -> Any:
        """Returns an ndarray of `n` by `m` matrices. See `qd.ndarray`."""
        return Services.ndarray(Services.matrix_type((n, m), dtype), shape, **options)

    @staticmethod
    def tensor(n: int, m: int, dtype: Any, shape: Any, **options: Any) -> Any:
        """Returns a tensor of `n` by `m` matrices. See `qd.tensor`."""
        return Services.tensor(Services.matrix_type((n, m), dtype), shape, **options)


class Vector(Matrix):
    """A small vector, made from a list of its entries."""

    __slots__ = ()

    @staticmethod
    def field(n: int, dtype: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Returns a field of vectors with `n` entries. See `qd.field`."""
        return Services.field(Services.matrix_type((n,), _one_dtype(dtype)), *args, **kwargs)

    @staticmethod
    def ndarray(n: int, dtype: Any, shape: Any, **options: Any) -> Any:  # type: ignore[override]
        """Returns an ndarray of vectors with `n` entries. See `qd.ndarray`."""
        return Services.ndarray(Services.matrix_type((n,), dtype), shape, **options)

    @staticmethod
    def tensor(n: int, dtype: Any, shape: Any, **options: Any) -> Any:  # type: ignore[override]
        """Returns a tensor of vectors with `n` entries. See `qd.tensor`."""
        return Services.tensor(Services.matrix_type((n,), dtype), shape, **options)


def _one_dtype(dtype: Any) -> Any:
    """Returns the dtype of a field's entries, which nested lists may give for each entry.

    Only quantised entries may differ.
    """
    if not isinstance(dtype, (list, tuple)) or any(isinstance(x, PackedType) for x in np.array(dtype, object).flat):
        return dtype
    if len(types := {scalar_type(_one_dtype(entry)) for entry in dtype}) != 1:
        raise QuadrantsRuntimeError("The entries of a vector or matrix have one type. To mix types, use a struct.")
    return types.pop()


def _initialise(matrix: Matrix, entries: list[Any], shape: Shape, type: Type | None, place: Place | None) -> None:
    assign = object.__setattr__  # This skips `Matrix.__setattr__`, which looks for swizzles.
    assign(matrix, "_entries", entries)
    assign(matrix, "_shape", shape)
    assign(matrix, "_type", type)
    assign(matrix, "_place", place)
    assign(matrix, "_region", None if place else current_region())


def make(entries: list[Any], shape: Shape, type: Type | None = None, place: Place | None = None) -> Matrix:
    """Returns a vector or matrix of entries that already have one type, without any check or conversion."""
    matrix = object.__new__(Vector if len(shape) == 1 else Matrix)
    _initialise(matrix, entries, shape, type, place)
    return matrix


def checked_shape(shape: Sequence[Any]) -> Shape:
    """Returns the shape as a tuple of ints, or raises if it has no entries or too many."""
    extents = tuple(map(operator.index, shape))
    if min(extents) < 1:
        raise QuadrantsTypeError(f"A vector or matrix needs at least one entry, so its shape cannot be {extents}.")
    if math.prod(extents) > MAX_MATRIX_ENTRIES:
        raise QuadrantsUnsupportedError(
            f"A matrix of shape {extents} exceeds the limit of {MAX_MATRIX_ENTRIES:,} entries. Use a field."
        )
    return extents


def filled(value: Any, type: Type, shape: Shape) -> Matrix:
    shape = checked_shape(shape)
    return make([convert_scalar(value, type)] * math.prod(shape), shape, type)


_SEQUENCES = (list, tuple, np.ndarray, range, Matrix)


def _nested_entries(rows: Any) -> tuple[list[Any], Shape]:
    """Returns the entries of a list, or of a list of rows, in one flat list, together with their shape."""
    if not isinstance(rows, _SEQUENCES):
        raise QuadrantsTypeError(f"A vector or matrix is made from a list, not from {describe(rows)}.")
    items: list[Any] = list(rows)
    if not items or not isinstance(items[0], _SEQUENCES):
        return items, checked_shape([len(items)])
    if any(not isinstance(row, _SEQUENCES) or len(row) != len(items[0]) for row in items):
        raise _Mismatch("The rows of a matrix must all have the same length.")
    return [entry for row in items for entry in row], checked_shape([len(items), len(items[0])])


def to_matrix(value: Any) -> Matrix:
    return value if isinstance(value, Matrix) else make(*_nested_entries(value))


def _vector(value: Any, method: str) -> Matrix:
    vector = to_matrix(value)
    if vector.m != 1:
        raise QuadrantsTypeError(f"`{method}` needs a vector, not {vector._describe()}.")
    return vector


def broadcast(value: Any, shape: Shape) -> list[Any]:
    """Returns the entries of `value`, which must have this shape. A scalar is repeated for every entry."""
    if not isinstance(value, _SEQUENCES):
        return [value] * math.prod(shape)
    matrix = to_matrix(value)
    if matrix._shape != shape:
        wanted = describe_shape(shape) if shape else "a scalar"
        raise _Mismatch(f"Shapes do not match: expected {wanted}, but got {matrix._describe()}.")
    return matrix._entries


@functools.lru_cache(maxsize=64)
def _constant_indices(shape: Shape) -> list[tuple[Node, ...]]:
    return list(map(entry_indices, indices_of(shape)))


class MatrixPlace(Place):
    """A place that holds a vector or a matrix. `at` returns the place of one entry.

    If `clamps`, an index that is out of range names the nearest entry. A place on the host needs a `type`, since
    Python's numbers have none.
    """

    __slots__ = ("at", "cells", "clamps", "shape", "type", "variable")

    def __init__(
        self, shape: Shape, at: Callable[[Index], Any], clamps: bool = False, type: Type | None = None
    ) -> None:
        self.shape, self.at, self.clamps, self.type = shape, at, clamps, type
        self.cells: list[Any] | None = None  # A variable keeps the place of each entry, since it is often used whole.
        self.variable: Cell | None = None  # If this is a whole variable, its buffer and its loop, without indices.

    def load(self) -> Matrix:
        cells = self.cells or map(self.at, indices_of(self.shape))
        return make([cell.load() for cell in cells], self.shape, self.type, self)

    def store(self, value: Any) -> None:
        if not state.trace:
            self.check(value)
        for cell, entry in zip(self.cells or map(self.at, indices_of(self.shape)), broadcast(value, self.shape)):
            cell.store(entry)

    def check(self, value: Any) -> None:
        for index, entry in zip(indices_of(self.shape), broadcast(value, self.shape)):
            self.at(index).check(entry)

    def update(self, change: Callable[..., Any], *operands: Any) -> Matrix:
        shares = zip(indices_of(self.shape), *(broadcast(operand, self.shape) for operand in operands))
        return make([self.at(index).update(change, *share) for index, *share in shares], self.shape)

    def subscript(self, key: Any) -> Place:
        if type(key) is int and len(self.shape) == 1 and 0 <= key < self.shape[0] and not self.clamps:
            return self.at((key,))  # type: ignore[no-any-return]
        return _part_of(self, subscript(self.shape, key, self.clamps))

    def member(self, name: str) -> Any:
        if name in ("n", "m", "ndim", "shape", "get_shape"):  # These need no entries, so none are loaded.
            return getattr(make([], self.shape), name)
        part = swizzle(self.shape, name)
        return _part_of(self, part) if part else super().member(name)


def _part_of(whole: Place, part: Part) -> Place:
    """Returns the place of an entry, a slice or a swizzle of `whole`."""
    if not isinstance(whole, MatrixPlace):
        raise QuadrantsSyntaxError("This value cannot be assigned to.")
    if not part.shape:
        return whole.at(part.locate(()))  # type: ignore[no-any-return]
    return MatrixPlace(part.shape, lambda index: whole.at(part.locate(index)), whole.clamps, whole.type)
