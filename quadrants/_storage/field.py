"""Fields: storage whose shape is compiled into the kernels that use it, so that a kernel may use it as a global."""

import enum
from abc import ABC
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from quadrants import _session
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeError, QuadrantsSyntaxError
from quadrants._lang.dtypes import scalar_type
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.matrix import checked_shape
from quadrants._lang.matrix_parts import subscript
from quadrants._lang.trace import state
from quadrants._lang.values import Place
from quadrants._storage import memory
from quadrants._storage.base import MatrixElements, Storage, checked_extents, integers
from quadrants._storage.companions import NOUNS, check_companions
from quadrants._storage.memory import Shape
from quadrants._storage.trees import Placeable, SNode, root


class Layout(enum.IntEnum):
    """The choice between an array of structures (AOS) and a structure of arrays (SOA), for a field's `layout=`.

    With AOS, the entries or members of an element lie together. With SOA, each has an array of its own.
    """

    AOS = 0
    SOA = 1


class Field(Storage, Placeable, ABC):
    """An array that kernels use as a global, a member or a template. Make one with `qd.field`."""

    _kind = "field"
    _is_fixed = True
    _snode: SNode | None = None
    _holds_packed_values = False  # Whether it is the hidden field of words behind quantised fields.
    _tree_array: Any = None  # For a sparse field, the `TreeArray` that holds its contents.

    @property
    def name(self) -> str:
        return self._name

    def _first_companion(self, name: str) -> Any:
        """Returns, for a field of floats, a companion without memory, which can then be placed in a tree."""
        if not self._type.is_float or name not in self._companion_names:
            return None
        made = make_field(self._type, self._element_shape, f"{self._name}.{name}")
        made._why_empty = f"is a {NOUNS[name]} without memory: pass needs_{name}=True, or call lazy_{name}()"
        return self._adopt_companion(name, made)

    @property
    def snode(self) -> SNode:
        """This field's place in its tree."""
        if self._snode is None:  # A field that was allocated outside a tree gets a node when it is first asked for.
            SNode(root._tree, root, list(enumerate(self.shape)))._add_leaf(self)
        assert self._snode
        return self._snode

    def parent(self, n: int = 1) -> SNode | None:
        """Returns the node `n` levels above this field."""
        return self.snode.parent(n)

    def __str__(self) -> str:
        return repr(self) if state.trace or self._array is None else str(self.to_numpy())

    def __copy__(self) -> "Field":
        """Returns the field itself. Upstream's copy shares the elements, which two fields may never do here."""
        return self

    def _move(self, array: Array) -> None:
        """Switches a sparse field, and the fields of its entries, to the new array that its pool has allocated."""
        self._attach(array, self._mapping, self._offset)
        for other in list(self.snode._tree._fields.values()):
            if isinstance(other, ComponentField) and other._whole is self:
                other._follow()

    def _member_fields(self) -> list["Field"]:
        return [self]

    def _to_place(self, node: SNode, offset: Shape | None) -> list["Field"]:
        return [self]


class ScalarField(Field):
    """A field of scalars."""


class MatrixField(MatrixElements, Field):
    """A field of vectors or matrices."""

    @property
    def ndim(self) -> int:
        """The number of axes of an element."""
        return len(self._element_shape)

    def get_scalar_field(self, *indices: int) -> ScalarField:
        """Returns one entry of every element, as a field that shares this field's memory."""
        return ComponentField(self, checked_entry(self, indices)[: self.ndim])

    def _reshaped(self, values: Any, keep_dims: bool) -> Any:
        """Gives an array of the contents the shape that `keep_dims` asks for."""
        return values.reshape(self.shape + ((self.n, self.m) if keep_dims or self.m > 1 else (self.n,)))

    def to_numpy(self, keep_dims: bool = False, dtype: Any = None, *, copy: bool | None = True) -> NDArray[Any]:  # type: ignore[override]
        """Returns the contents. An element of one column has a single axis, unless `keep_dims` is set."""
        return self._reshaped(super().to_numpy(dtype, copy=copy), keep_dims)  # type: ignore[no-any-return]

    def to_torch(self, device: Any = None, keep_dims: bool = False, *, copy: bool | None = True) -> Any:
        """Returns the contents as a PyTorch tensor, with the shape that `to_numpy` gives."""
        return self._reshaped(super().to_torch(device, copy=copy), keep_dims)


class ComponentField(ScalarField):
    """One entry of every element of a vector or matrix field, as `get_scalar_field` returns it.

    Kernels assume that no two fields share memory, so they reach the entry through the whole field.
    """

    def __init__(self, whole: MatrixField, entry: Shape) -> None:
        super().__init__(whole._type, (), whole._name)
        self._whole, self._entry, self._primal = whole, entry, whole._primal
        self._follow()

    def _follow(self) -> None:
        """Points this field at its part of the whole field's current array, if there is one."""
        whole, rank = self._whole, len(self._entry)
        if (array := whole._array) is not None:
            axes = range(len(array.shape))
            # `part` fixes leading axes, so the element's axes are first moved to the front.
            part = memory.part(memory.transposed(array, [*axes[-rank:], *axes[:-rank]]), self._entry)
            self._attach(part, whole._mapping, whole._offset)
            assert whole.snode._parent
            whole.snode._parent._add_leaf(self)

    def _first_companion(self, name: str) -> Any:
        whole = self._whole._companion(name)
        return whole and ComponentField(whole, self._entry)

    def _to_place(self, node: SNode, offset: Shape | None) -> list[Field]:
        """Placing entries one by one asks for SOA, so placing the first entry places the whole field as SOA."""
        if self._whole._shape is None:
            node._place_apart(self._whole, offset)
        elif (self._whole._shape, self._whole._offset) != (node.shape, offset if offset and any(offset) else None):
            raise QuadrantsRuntimeError("All entries of a vector or matrix field need the same shape and offset.")
        self._follow()
        return []

    def _subscript(self, key: Any) -> Place:
        return self._whole._subscript(key).subscript(self._entry)  # type: ignore[no-any-return]

    def _index_space(self) -> IndexSpace:
        return self._whole._index_space()


def checked_entry(field: MatrixElements, indices: Sequence[int]) -> Any:
    """Returns the row and the column that the arguments of `get_scalar_field` name. The column is 0 by default."""
    if len(indices) not in (1, 2):
        raise TypeError(f"get_scalar_field takes a row, or a row and a column, not {len(indices)} indices.")
    return subscript((field.n, field.m), (*integers(indices, "An entry's index"), 0)[:2]).locate(())


def make_field(dtype: Any, element_shape: Sequence[int], name: str, companions: tuple[str, ...] = ()) -> Field:
    """Returns a field that has no memory yet. It only checks that the dtype allows `companions`, and makes none."""
    _session.current()
    type = scalar_type(dtype)
    check_companions(type, companions)
    return MatrixField(type, checked_shape(element_shape), name) if element_shape else ScalarField(type, (), name)


def order_of(axes: Sequence[int]) -> str:
    """Returns the `order` argument of `qd.field` for these axes: (1, 0) gives "ji"."""
    return "".join(chr(ord("i") + axis) for axis in axes)


def lay_out(fields: Sequence[Field], shape: Any, order: str | None, offset: Any, layout: Layout) -> None:
    """Places fields under `qd.root` as the arguments of `qd.field` ask. Without a `shape`, they stay unplaced."""
    if shape is None:
        if offset is not None or order is not None:
            raise QuadrantsSyntaxError("A field with an `order` or an `offset` needs a `shape`.")
        return
    shape = checked_extents(shape)
    if offset is not None and len(offset := integers(offset, "offset")) != len(shape):
        raise QuadrantsSyntaxError(f"The shape has {len(shape)} dimensions, but the offset has {len(offset)}.")
    axes = list(range(len(shape))) if order is None else [ord(letter) - ord("i") for letter in order]
    if sorted(axes) != list(range(len(shape))):
        letters = order_of(range(len(shape)))
        raise QuadrantsSyntaxError(f"order must have each letter of {letters!r} once, but it is {order!r}.")
    node = SNode(root._tree, root, [(axis, shape[axis]) for axis in axes])
    if Layout(layout) is Layout.AOS:
        node.place(fields, offset=offset)
    else:
        for field in fields:
            node._place_apart(field, offset)
