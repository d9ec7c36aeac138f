"""Arrays inside a kernel. An `ArrayView` turns an index into a place in a buffer of the IR.

An access `a[i, j]` subtracts the array's offset, clamps or checks the indices if that was asked for, and then applies
the array's `IndexMapping`, which gives the indices into the buffer.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from quadrants._errors import QuadrantsIndexError, QuadrantsTypeError, wrong_index_count
from quadrants._lang import arithmetic
from quadrants._lang.dtypes import PUBLIC, DataType
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.loops import open_loop
from quadrants._lang.matrix import Matrix, MatrixPlace
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.places import Cell
from quadrants._lang.promotion import entry_indices, to_index, to_node
from quadrants._lang.ranges import axis
from quadrants._lang.tile_operands import slice_of
from quadrants._lang.trace import tracing
from quadrants._lang.values import Described, Indexable, Place, Scalar, describe, is_array
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, const, extent, word_of
from quadrants_codegen.ir.types import i32, i64, u1, u64

_SEVERAL = (tuple, list, Matrix)
_RANGES = frozenset({slice, type(Ellipsis)})


class IndexMapping(ABC):
    """A layout's formula from logical indices, which the program writes, to physical indices, which address the buffer.

    A mapping is hashable. It is written with plain operators, so that the same code serves runtime scalars in kernels,
    and ints and NumPy index arrays on the host.
    """

    @abstractmethod
    def shape(self, extents: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the logical shape, given the physical extents."""

    @abstractmethod
    def physical(self, indices: Sequence[Any]) -> list[Any]:
        """Returns the physical indices for logical ones."""

    def logical(self, indices: Sequence[Any]) -> list[Any]:
        """Returns the logical indices for physical ones. Only a dense mapping needs this inverse of `physical`."""
        raise NotImplementedError

    is_dense = False  # Whether every physical element is a logical one, so that a loop can run in memory order.

    @property
    def permutation(self) -> tuple[int, ...] | None:
        """The logical axis of each physical axis if the mapping only reorders axes, and otherwise None."""
        return None

    def for_any_launch(self) -> "IndexMapping":
        """Returns the mapping without the parts that differ between ndarrays, so that those can share a kernel.

        The extents are such a part.
        """
        return self

    def in_kernel(self, bind_part: Callable[[str, Sequence[Any], Any], Any]) -> "IndexMapping":
        """Returns the mapping that a kernel uses, with a kernel argument for each part that `for_any_launch` removed.

        `bind_part(name, (attribute, *items), annotation)` binds one part of the mapping that the launch passes, and
        returns the kernel's value for that part.
        """
        return self


def index_list(key: Any) -> list[Any]:
    """Returns a subscript as a flat list of indices.

    It handles `x[None]`, `x[i, j]`, and vectors as in `x[I]` or `x[I, k]`.
    """
    if key is None:
        return []
    if not isinstance(key, _SEVERAL):
        return [key]
    return [index for item in key for index in (item if isinstance(item, _SEVERAL) else (item,))]


class ElementShape(tuple[int, ...]):
    """The shape of an array's element, which works both as a tuple and as a method.

    Upstream's `element_shape` is a tuple in Python, but in a kernel it is a method that returns a list.
    """

    def __call__(self) -> "ElementShape":
        return self

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


@dataclass(eq=False)
class ArrayView(Indexable, Loopable, Described):
    """A field or an ndarray inside a kernel.

    For vector or matrix elements, the buffer's last axes are those of an element.
    """

    _kind = "array"

    _buffer: Buffer
    element_shape: tuple[int, ...] = ()
    _mapping: IndexMapping | None = None
    _offset: tuple[int, ...] | None = None  # The first index along each axis.
    _is_wide: bool = False  # Whether an extent that comes with the launch needs 64 bits.
    # Whether an index that is out of range names the nearest element.
    _clamps: bool = False
    _find_companion: Callable[[str], Any] | None = None  # Given "grad" or "dual", this returns that array.

    @property
    def dtype(self) -> DataType:
        """The scalar type of the elements, or of their entries if they are vectors or matrices."""
        return PUBLIC[self._buffer.type]

    @property
    def element_type(self) -> DataType | MatrixType:
        """The type of one element: a scalar, vector or matrix type."""
        return MatrixType(tuple(self.element_shape), self.dtype) if self.element_shape else self.dtype

    def _extents(self) -> list[Any]:
        """Returns the physical extents, without the element's axes.

        Each is an int, or a runtime scalar if the launch gives it.
        """
        b, buffer = tracing().b, self._buffer
        type = i64 if self._is_wide else i32
        extents = buffer.shape[: len(buffer.shape) - len(self.element_shape)]
        return [Scalar(b.cast(extent(buffer, k), type)) if n is None else n for k, n in enumerate(extents)]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extent of each axis, without the axes of a vector or matrix element."""
        return self._mapping.shape(self._extents()) if self._mapping else tuple(self._extents())

    @functools.cached_property
    def ndim(self) -> int:
        """The number of axes, without those of a vector or matrix element."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements. A product of runtime extents is an i64, so that it cannot overflow."""
        shape = self.shape
        is_product = len(shape) > 1 and any(isinstance(extent, Scalar) for extent in shape)
        return functools.reduce(arithmetic.mul, shape, Scalar(const(i64, 1)) if is_product else 1)

    @property
    def n(self) -> int:
        """The length of a vector element, or the number of rows of a matrix element."""
        return self.element_shape[0]

    @property
    def m(self) -> int:
        """The number of columns of a matrix element, or 1 for a vector element."""
        return (*self.element_shape, 1)[1]

    @property
    def grad(self) -> Any:
        """The array of adjoints, for reverse mode. A shared or a local array has none, and raises an error."""
        return self._companion("grad")

    @property
    def dual(self) -> Any:
        """The array of tangents, for forward mode. A shared or a local array has none, and raises an error."""
        return self._companion("dual")

    def _companion(self, name: str) -> Any:
        if not self._find_companion:
            raise AttributeError(f"`{self._buffer.name}` has no `{name}`")
        return self._find_companion(name)

    def _clamped(self, clamps: bool) -> "ArrayView":
        """Returns a view that clamps its indices if `clamps`.

        It reuses this view if it can, to keep a func's signature the same.
        """
        return replace(self, _clamps=True) if clamps and not self._clamps else self

    def fill(self, val: Any) -> None:
        """Sets every element to `val`."""
        with open_loop(self._index_space()) as indices:
            self._subscript(indices).store(val)

    def __repr__(self) -> str:
        return f"<array {self._buffer.name}>"

    def __getitem__(self, key: Any) -> Any:
        return self._subscript(key).load()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._subscript(key).store(value)

    def __iter__(self) -> Any:
        raise QuadrantsTypeError(
            f"The array `{self._buffer.name}` cannot be unpacked or unrolled. Loop over it with `for`."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuadrantsTypeError(f"NumPy cannot run inside a kernel. Loop over `{self._buffer.name}` with `for`.")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"inside a kernel, an array has `shape`, `dtype` and indexing, but no `{name}`")

    def _subscript(self, key: Any) -> Place:
        """Returns the place of the element that `key` names, or of a register tile's slice."""
        indices, buffer = index_list(key), self._buffer
        if not _RANGES.isdisjoint(map(type, indices)):
            return slice_of(self, indices)
        if len(indices) != self.ndim:
            hint = " They all go in one pair of brackets." if len(indices) < self.ndim else ""
            if not self.ndim or (self.element_shape and not hint):
                element = f"{buffer.name}[{', '.join('ijklmn'[: self.ndim]) or None}]"
                hint = f" For an entry of an element, write {element}[0]." if self.ndim else f" Write {element}."
            raise QuadrantsIndexError(wrong_index_count(f"`{buffer.name}`", self.ndim, len(indices)) + hint)
        given = nodes = [to_index(index) for index in indices]
        if self._offset:
            nodes = [to_index(arithmetic.sub(Scalar(node), first)) for node, first in zip(nodes, self._offset)]
        if self._clamps:
            limits = zip(map(Scalar, nodes), self.shape)
            nodes = [to_node(arithmetic.maximum(arithmetic.minimum(index, n - 1), 0)) for index, n in limits]
        nodes = self._checked(given, nodes)
        if self._mapping:
            # A mapping computes with the indices, so a narrow or an unsigned index first becomes an i32 or an i64.
            wide = [Scalar(to_node(Scalar(node), i64 if node.type.bits == 64 else i32)) for node in nodes]
            nodes = [to_index(index) for index in self._mapping.physical(wide)]
        cell = tuple(nodes)
        if not self.element_shape:
            return self._cell(cell)
        return MatrixPlace(self.element_shape, lambda index: self._cell(cell + entry_indices(index)), self._clamps)

    def _cell(self, indices: tuple[Node, ...]) -> Cell:
        return Cell(self._buffer, indices)

    def _checked(self, given: list[Node], indices: list[Node]) -> list[Node]:
        """Emits a bounds check if the options ask for one, and returns the indices to use.

        `given` holds the indices as the program wrote them, before the offset was subtracted. The message shows those.
        """
        if tracing().config.checks_bounds:
            self._check(given, indices)
        return indices

    def _check(self, given: list[Node], indices: list[Node]) -> None:
        """Emits a bounds check. Its comparisons are unsigned, so they also catch a negative index."""
        trace, extents = tracing(), [to_index(extent) for extent in self.shape]
        b, fits = trace.b, const(u1, True)
        for index, size in zip(indices, extents):
            fits = b(ops.AND, fits, b(ops.LT, b.cast(index, u64), b.cast(size, u64)))
        offset = f", whose first index is {self._offset}" if self._offset else ""
        name = f") is out of bounds for `{self._buffer.name}`, of shape ("
        trace.check(fits, "Index (", *_listed(given), name, *_listed(extents), f"){offset}.")

    def _index_space(self) -> IndexSpace:
        mapping, offset = self._mapping, self._offset
        follows_memory = mapping is not None and mapping.is_dense

        def indices(counters: list[Scalar]) -> Sequence[Any]:
            logical = mapping.logical(counters) if mapping and follows_memory else counters
            return [index + first for index, first in zip(logical, offset)] if offset else logical

        return IndexSpace([axis(0, extent) for extent in (self._extents() if follows_memory else self.shape)], indices)


class FieldGroup:
    """The base class of a tree's nodes and of struct fields.

    `qd.get_addr` takes the address of a group's first field.
    """

    def _first_field(self) -> Any:
        raise NotImplementedError


def get_addr(f: Any, indices: Any) -> Scalar:
    """Returns the address of a field's element on its device, as a u64."""
    b = tracing("qd.get_addr").b
    array = f._first_field() if isinstance(f, FieldGroup) else f
    place = array._subscript(indices) if is_array(array) else None
    cell = place.at((0,) * len(place.shape)) if isinstance(place, MatrixPlace) else place
    # A sparse field's address is looked up when its accesses are lowered.
    if isinstance(cell, Cell) and (virtual := tracing().virtual) and cell.buffer in virtual.meanings:
        return Scalar(b.load(virtual.addresses_of(cell.buffer), cell.indices))
    if not isinstance(cell, Cell) or cell.buffer.strides is None:
        raise QuadrantsTypeError(f"qd.get_addr needs a field, or a node in which one is placed, not {describe(f)}.")
    address = word_of("address", cell.buffer)
    for index, stride in zip(cell.indices, cell.buffer.strides):
        address = b(ops.ADD, address, b(ops.MUL, b.cast(index, u64), stride * cell.buffer.type.size))
    return Scalar(address)


def _listed(nodes: list[Node]) -> list[str | Node]:
    """Returns the nodes with commas between them, as parts of a message."""
    parts: list[str | Node] = []
    for node in nodes:
        parts += [", ", node]
    return parts[1:]
