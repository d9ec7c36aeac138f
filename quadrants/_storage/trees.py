"""Trees. A dense node is only a description: each call of `place` allocates one buffer, nested as the path says.

`quadrants._sparse` has the nodes at and below a sparse one.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from quadrants import _session
from quadrants._errors import QuadrantsRuntimeError, QuadrantsTypeError, also
from quadrants._lang.arrays import FieldGroup
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.matrix import Matrix, Vector
from quadrants._lang.ranges import axis
from quadrants._lang.values import Described, describe
from quadrants._services import Services
from quadrants._storage import memory
from quadrants._storage.base import checked_extents, integers
from quadrants._storage.companions import note_companions
from quadrants._storage.memory import Shape
from quadrants._storage.nested_mapping import NestedMapping


@dataclass(frozen=True)
class Axis:
    number: int


def axes(*x: int) -> list[Axis]:
    """The axes with these numbers: `qd.axes(0, 2)` is `qd.ik`."""
    numbers = integers(x, "An axis")
    if any(number < 0 for number in numbers):
        raise QuadrantsRuntimeError(f"Axes are numbered from 0, but these are {numbers}.")
    return list(map(Axis, numbers))


sparse_nodes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # Each before those below it.


class _LifetimeToken:
    """Kernels that captured a tree's fields watch this, and let go of them when it ends."""


class SNodeTree:
    """What `FieldsBuilder.finalize` returns. It does not keep its fields alive."""

    def __init__(self) -> None:
        self._fields: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lives = [_LifetimeToken()]  # The kernels that use the tree keep this list, and watch its item.

    @property
    def destroyed(self) -> bool:
        return not self._lives

    def destroy(self) -> None:
        """Frees the fields now, whatever still refers to them."""
        self._check()
        self._lives.clear()
        for field in list(self._fields.values()):
            field._release("was freed when its tree was destroyed")
        for node in list(sparse_nodes.values()):
            if node._tree is self:
                node._release("was freed when its tree was destroyed")

    def _check(self) -> None:
        if self.destroyed:
            raise QuadrantsRuntimeError("This tree has been destroyed.")


class Placeable:
    """What `place` accepts: a field of any kind."""

    def _to_place(self, node: "SNode", offset: Shape | None) -> Sequence[Any]:
        """The fields that need memory when this one is placed in `node`."""
        raise NotImplementedError


class SNode(FieldGroup, Loopable, Described):
    """A node of a tree: a block of cells, or the place of a field in them. Start from `qd.root`."""

    _kind = "node of a tree"
    _field: "weakref.ref[Any] | None" = None  # The first that was placed here. It refers to its node, so this is weak.
    _is_leaf = False  # Whether it is the place of a field.

    def __init__(
        self, tree: SNodeTree, parent: "SNode | None" = None, levels: Sequence[tuple[int, int]] = (), offset: Any = None
    ) -> None:
        self._tree, self._parent, self._offset = tree, parent, offset
        self._levels: list[tuple[int, int]] = list(parent._levels) if parent else []  # Axes and extents, as in memory.
        for number, extent in levels:
            if self._levels and self._levels[-1][0] == number:  # Blocks along one axis are just a longer axis.
                extent *= self._levels.pop()[1]
            self._levels.append((number, extent))
        used = sorted({number for number, _ in self._levels})
        self._extents = tuple(extent for _, extent in self._levels)
        self._nesting = NestedMapping.of([used.index(number) for number, _ in self._levels], self._extents)

    def __repr__(self) -> str:
        return f"<node of shape {self.shape}>" if self._parent else "qd.root"

    @property
    def shape(self) -> Shape:
        """The number of cells along each axis that this node or one above it has."""
        return self._nesting.shape(self._extents) if self._nesting else self._extents

    def parent(self, n: int = 1) -> "SNode | None":
        """The node `n` levels up; None above the root."""
        node: SNode | None = self
        for _ in range(n):
            node = node and node._parent
        return root if node and not node._parent else node

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> "SNode":
        """A child that splits each cell into a block. One extent stands for all axes."""
        return self._child(_levels_of("dense", axes, dimensions))

    def pointer(self, axes: Sequence[Axis], dimensions: Any) -> "SNode":
        """As `dense`, but a cell takes memory only once it has been activated, as a write to it does."""
        return Services.sparse_node(self, "pointer", _levels_of("pointer", axes, dimensions), None)  # type: ignore[no-any-return]

    def bitmasked(self, axes: Sequence[Axis], dimensions: Any) -> "SNode":
        """As `dense`, but each cell is active or not, and loops visit only the active ones."""
        return Services.sparse_node(self, "bitmasked", _levels_of("bitmasked", axes, dimensions), None)  # type: ignore[no-any-return]

    def dynamic(self, axis: Sequence[Axis], dimension: int, chunk_size: int | None = None) -> "SNode":
        """A child that gives each cell a list of at most `dimension` cells, which gets its memory in chunks."""
        return Services.sparse_node(self, "dynamic", _levels_of("dynamic", axis, dimension), chunk_size)  # type: ignore[no-any-return]

    def _child(self, levels: Sequence[tuple[int, int]] = (), offset: Any = None) -> "SNode":
        return SNode(self._tree, self, levels, offset)

    def quant_array(self, axes: Sequence[Axis], dimensions: Any, max_num_bits: int) -> Any:
        """A child that packs a block of one quantised field's elements into a word of `max_num_bits` bits."""
        return Services.quant_array(self, axes, dimensions, max_num_bits)

    def place(self, *args: Any, offset: Any = None) -> "SNode":
        """Gives fields an element in each cell, side by side. `offset` is the first index."""
        if offset is not None and len(offset := integers(offset, "offset")) != len(self.shape):
            raise QuadrantsRuntimeError(f"This node has {len(self.shape)} axes, but the offset has {len(offset)}.")
        fields: list[Any] = []
        for arg in (item for given in args for item in (given if isinstance(given, (list, tuple)) else [given])):
            if not isinstance(arg, Placeable):
                raise also(TypeError, ValueError)(f"Only a field can be placed, not {describe(arg)}.")
            fields += arg._to_place(self, offset)
        if fields:
            self._check(fields)
            self._give_memory(fields, offset)
            _complete_companions(fields, lambda node, field, offset: node.place(field, offset=offset))
        return self

    def _place_apart(self, field: Any, offset: Shape | None) -> None:
        """With an array for each entry of an element."""
        self._check([field])
        self._give_memory_apart(field, offset)
        _complete_companions([field], SNode._place_apart)

    def _give_memory(self, fields: Sequence[Any], offset: Shape | None) -> None:
        arrays = memory.allocate(self._extents, [(field._type, field._element_shape) for field in fields])
        for field, array in zip(fields, arrays):
            self._adopt(field, array, offset)

    def _give_memory_apart(self, field: Any, offset: Shape | None) -> None:
        rank = len(field._element_shape)
        (array,) = memory.allocate(field._element_shape + self._extents, [(field._type, ())])
        self._adopt(field, memory.transposed(array, [*range(rank, len(array.shape)), *range(rank)]), offset)

    def _check(self, fields: Sequence[Any]) -> None:
        self._tree._check()
        if any(field._shape is not None for field in fields) or len(set(map(id, fields))) < len(fields):
            raise QuadrantsRuntimeError("A field can be placed only once, and one that has a shape is placed already.")

    def _adopt(self, field: Any, array: Any, offset: Shape | None) -> None:
        field._attach(array, self._nesting, offset)
        self._add_leaf(field)

    def _add_leaf(self, field: Any) -> None:
        field._snode = self._child(offset=field._offset)
        field._snode._field, field._snode._is_leaf = weakref.ref(field), True
        self._field = self._field or field._snode._field
        self._tree._fields[id(field)] = field

    def _first_field(self) -> Any:
        return self._field and self._field()

    def lazy_grad(self) -> None:
        """Places the gradient of each float field below this node, beside that field."""
        self._place_companions("grad")

    def lazy_dual(self) -> None:
        """Places the dual of each float field below this node, beside that field."""
        self._place_companions("dual")

    def _place_companions(self, name: str) -> None:
        for field in list(self._tree._fields.values()):
            if field._array is not None and field._primal is None and self._holds(field._snode):
                if field._companion(name) and not field._has_companion(name):
                    field._snode._parent.place(field._companion(name), offset=field._offset)

    def _holds(self, node: "SNode | None") -> bool:
        return node is not None and (node is self or self._holds(node._parent))

    def deactivate_all(self) -> None:
        """Deactivates every cell of the sparse nodes at and below this one."""
        _deactivate([node for node in list(sparse_nodes.values()) if self._holds(node)])

    def _index_space(self) -> IndexSpace:
        def indices(counters: list[Any]) -> Sequence[Any]:
            logical = self._nesting.logical(counters) if self._nesting else counters
            return list(map(operator.add, logical, self._offset)) if self._offset else logical

        return IndexSpace([axis(0, extent) for extent in self._extents], indices)


def _levels_of(method: str, axes: Sequence[Axis], dimensions: Any) -> list[tuple[int, int]]:
    """The number and the extent of each axis."""
    if not isinstance(axes, (list, tuple)) or not all(isinstance(one, Axis) for one in axes):
        raise QuadrantsTypeError(f"{method} needs axes such as qd.ij or qd.axes(0, 1), not {describe(axes)}.")
    extents = checked_extents(dimensions)
    extents *= len(axes) if len(extents) == 1 else 1
    if len(extents) != len(axes):
        raise QuadrantsRuntimeError(f"{method} has {len(axes)} axes, but {len(extents)} extents.")
    return sorted(zip((one.number for one in axes), extents), key=operator.itemgetter(0))


def _deactivate(nodes: list[Any]) -> None:
    for node in nodes:
        if not any(other._holds(node._parent) for other in nodes):  # Otherwise it goes with the node above.
            node._clear()


def deactivate_all_snodes() -> None:
    """Deactivates every cell of every sparse node."""
    _deactivate(list(sparse_nodes.values()))


def _complete_companions(placed: Sequence[Any], place: Callable[[SNode, Any, Shape | None], object]) -> None:
    """However a field has come by both a gradient and a dual, its gradient gets a dual."""
    for field in placed:
        if (primal := field._primal and field._primal()) is not None:
            note_companions(primal)
            if primal.has_grad() and primal.has_dual() and (grad := primal.grad).dual._shape is None:
                place(grad._snode._parent, grad.dual, grad._offset)


root = SNode(SNodeTree())


class FieldsBuilder:
    """The root of a tree of its own, which can be destroyed."""

    def __init__(self) -> None:
        _session.current()
        self.root, self.finalized = SNode(SNodeTree()), False

    def _open(self) -> SNode:
        if self.finalized:
            raise QuadrantsRuntimeError("This FieldsBuilder has been finalized. Make another one.")
        return self.root

    def dense(self, indices: Sequence[Axis], dimensions: Any) -> SNode:
        """See `SNode.dense`."""
        return self._open().dense(indices, dimensions)

    def pointer(self, indices: Sequence[Axis], dimensions: Any) -> SNode:
        """See `SNode.pointer`."""
        return self._open().pointer(indices, dimensions)

    def bitmasked(self, indices: Sequence[Axis], dimensions: Any) -> SNode:
        """See `SNode.bitmasked`."""
        return self._open().bitmasked(indices, dimensions)

    def dynamic(self, index: Sequence[Axis], dimension: int, chunk_size: int | None = None) -> SNode:
        """See `SNode.dynamic`."""
        return self._open().dynamic(index, dimension, chunk_size)

    def quant_array(self, indices: Sequence[Axis], dimensions: Any, max_num_bits: int) -> Any:
        """See `SNode.quant_array`."""
        return self._open().quant_array(indices, dimensions, max_num_bits)

    def place(self, *args: Any, offset: Any = None) -> None:
        """Gives fields the shape ()."""
        self._open().place(*args, offset=offset)

    def lazy_grad(self) -> None:
        """See `SNode.lazy_grad`."""
        self._open().lazy_grad()

    def lazy_dual(self) -> None:
        """See `SNode.lazy_dual`."""
        self._open().lazy_dual()

    def deactivate_all(self) -> None:
        """See `SNode.deactivate_all`."""
        self.root.deactivate_all()

    def finalize(self, raise_warning: bool = True) -> SNodeTree:
        """Ends the building. The fields have been usable since they were placed."""
        tree, self.finalized = self._open()._tree, True
        return tree


def rescale_index(a: Any, b: Any, I: Any) -> Matrix:  # noqa: E741
    """The index in `b` that lies where `I` does in `a`. Each is a field or a node, of extents that divide."""
    if not all(isinstance(thing, Loopable) and hasattr(thing, "shape") for thing in (a, b)):
        raise QuadrantsTypeError(f"rescale_index needs two fields or nodes, not {describe(a)} and {describe(b)}.")
    index = list(I)
    for number, (_, old, new) in enumerate(zip(index, a.shape, b.shape)):
        index[number] = index[number] // (old // new) if old > new else index[number] * (new // old)
    return Vector(index)
