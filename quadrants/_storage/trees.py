"""Trees of nodes (`qd.root`, `SNode`, `FieldsBuilder`), with which users choose how fields are arranged in memory.

A dense node holds no memory, and only describes a nesting of axes. Each call of `place` allocates one array, which is
nested as the nodes from the root down say. The nodes at and below a sparse node are in `quadrants._sparse`.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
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
    """An axis of a tree. `qd.i` is a list of one, and `qd.ij` is a list of two."""

    number: int


def axes(*x: int) -> list[Axis]:
    """Returns the axes with these numbers: `qd.axes(0, 2)` is `qd.ik`."""
    numbers = integers(x, "An axis")
    if any(number < 0 for number in numbers):
        raise QuadrantsRuntimeError(f"Axes are numbered from 0, but these are {numbers}.")
    return list(map(Axis, numbers))


# The live pointer, bitmasked and dynamic nodes. Each comes before the nodes below it.
sparse_nodes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _LifetimeToken:
    """An object that dies when its tree is destroyed. Kernels that captured the tree's fields then let go of them."""


class SNodeTree:
    """A tree of fields that can be destroyed, as `FieldsBuilder.finalize` returns it. It does not keep them alive."""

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
    """The base class of all that `place` accepts: a field of any kind, or a `BitpackedFields`."""

    def _to_place(self, node: "SNode", offset: Shape | None) -> Sequence[Any]:
        """Returns the plain fields that must be given memory when this object is placed in `node`."""
        raise NotImplementedError


class SNode(FieldGroup, Loopable, Described):
    """A node of a tree: a grid of cells, or a leaf that stands for a field in those cells. Start from `qd.root`."""

    _kind = "node of a tree"
    # The first field that was placed here. A field refers to its node, so this reference is weak.
    _field: "weakref.ref[Any] | None" = None
    _is_leaf = False  # Whether the node stands for a field.

    def __init__(
        self, tree: SNodeTree, parent: "SNode | None" = None, levels: Sequence[tuple[int, int]] = (), offset: Any = None
    ) -> None:
        self._tree, self._parent, self._offset = tree, parent, offset
        # The number and the extent of each physical axis from the root down, the outermost first.
        self._levels: list[tuple[int, int]] = list(parent._levels) if parent else []
        for number, extent in levels:
            # Two adjacent splits of one axis are the same as one longer axis.
            if self._levels and self._levels[-1][0] == number:
                extent *= self._levels.pop()[1]
            self._levels.append((number, extent))
        # A node may skip axes, as `qd.ik` does. Its indices are those of the axes that it has, in order.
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
        """Returns the node `n` levels up, or None if that is above the root."""
        node: SNode | None = self
        for _ in range(n):
            node = node and node._parent
        # The root of a `FieldsBuilder`'s tree is reported as `qd.root` too.
        return root if node and not node._parent else node

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> "SNode":
        """Returns a child that splits each cell into a grid of `dimensions`. One extent may serve all `axes`."""
        return self._child(_levels_of("dense", axes, dimensions))

    def pointer(self, axes: Sequence[Axis], dimensions: Any) -> "SNode":
        """Returns a child like that of `dense`, whose cells take memory only once they are activated, as by a write."""
        return Services.sparse_node(self, "pointer", _levels_of("pointer", axes, dimensions), None)  # type: ignore[no-any-return]

    def bitmasked(self, axes: Sequence[Axis], dimensions: Any) -> "SNode":
        """Returns a child like that of `dense`, whose cells are each active or not. Loops skip inactive cells."""
        return Services.sparse_node(self, "bitmasked", _levels_of("bitmasked", axes, dimensions), None)  # type: ignore[no-any-return]

    def dynamic(self, axis: Sequence[Axis], dimension: int, chunk_size: int | None = None) -> "SNode":
        """Returns a child that gives each cell a list of at most `dimension` cells, which gets its memory in chunks."""
        return Services.sparse_node(self, "dynamic", _levels_of("dynamic", axis, dimension), chunk_size)  # type: ignore[no-any-return]

    def _child(self, levels: Sequence[tuple[int, int]] = (), offset: Any = None) -> "SNode":
        return SNode(self._tree, self, levels, offset)

    def quant_array(self, axes: Sequence[Axis], dimensions: Any, max_num_bits: int) -> Any:
        """Returns a child that packs a grid of one quantised field's elements into a word of `max_num_bits` bits."""
        return Services.quant_array(self, axes, dimensions, max_num_bits)

    def place(self, *args: Any, offset: Any = None) -> "SNode":
        """Gives each field an element in every cell, side by side. `offset` is the first index. Returns the node."""
        offset = checked_offset(offset, self.shape)
        fields: list[Any] = []
        for arg in flattened(args):
            if not isinstance(arg, Placeable):
                raise also(TypeError, ValueError)(f"Only a field can be placed, not {describe(arg)}.")
            fields += arg._to_place(self, offset)
        if fields:
            self._check(fields)
            self._give_memory(fields, offset)
            _complete_companions(fields, lambda node, field, offset: node.place(field, offset=offset))
        return self

    def _place_apart(self, field: Any, offset: Shape | None) -> None:
        """Places a field as SOA: each entry of its elements is contiguous by itself."""
        self._check([field])
        self._give_memory_apart(field, offset)
        _complete_companions([field], SNode._place_apart)

    def _give_memory(self, fields: Sequence[Any], offset: Shape | None) -> None:
        """Allocates one array of records, in which the fields' elements alternate."""
        arrays = memory.allocate(self._extents, [(field._type, field._element_shape) for field in fields])
        for field, array in zip(fields, arrays):
            self._adopt(field, array, offset)

    def _give_memory_apart(self, field: Any, offset: Shape | None) -> None:
        """Allocates an array whose outermost axes in memory are those of the field's element."""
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
        """Makes the leaf that stands for `field` below this node, and registers the field with the tree."""
        field._snode = self._child(offset=field._offset)
        field._snode._field = weakref.ref(field)
        field._snode._is_leaf = True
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
        """Returns whether `node` is this node or lies below it."""
        return node is not None and (node is self or self._holds(node._parent))

    def deactivate_all(self) -> None:
        """Deactivates every cell of the sparse nodes at and below this one."""
        _deactivate([node for node in list(sparse_nodes.values()) if self._holds(node)])

    def _index_space(self) -> IndexSpace:
        def indices(counters: list[Any]) -> Sequence[Any]:
            logical = self._nesting.logical(counters) if self._nesting else counters
            return list(map(operator.add, logical, self._offset)) if self._offset else logical

        return IndexSpace([axis(0, extent) for extent in self._extents], indices)


def flattened(args: Sequence[Any]) -> Iterator[Any]:
    """Yields the arguments of a `place`, with each list or tuple replaced by its items."""
    for arg in args:
        if isinstance(arg, (list, tuple)):
            yield from arg
        else:
            yield arg


def checked_offset(offset: Any, shape: Shape) -> Shape | None:
    """Returns the `offset` argument of a `place` as a tuple, which must have an integer for each axis of the node."""
    if offset is None:
        return None
    firsts = integers(offset, "offset")
    if len(firsts) != len(shape):
        raise QuadrantsRuntimeError(f"This node has {len(shape)} axes, but the offset has {len(firsts)}.")
    return firsts


def _levels_of(method: str, axes: Sequence[Axis], dimensions: Any) -> list[tuple[int, int]]:
    """Checks the arguments of a method that makes a child, and returns an (axis number, extent) pair for each axis."""
    if not isinstance(axes, (list, tuple)) or not all(isinstance(one, Axis) for one in axes):
        raise QuadrantsTypeError(f"{method} needs axes such as qd.ij or qd.axes(0, 1), not {describe(axes)}.")
    extents = checked_extents(dimensions)
    if len(extents) == 1:
        extents *= len(axes)
    if len(extents) != len(axes):
        raise QuadrantsRuntimeError(f"{method} has {len(axes)} axes, but {len(extents)} extents.")
    return sorted(zip((one.number for one in axes), extents), key=operator.itemgetter(0))


def _deactivate(nodes: list[Any]) -> None:
    for node in nodes:
        # A node below another of the list is deactivated with that one.
        if not any(other._holds(node._parent) for other in nodes):
            node._clear()


def deactivate_all_snodes() -> None:
    """Deactivates every cell of every sparse node."""
    _deactivate(list(sparse_nodes.values()))


def _complete_companions(placed: Sequence[Any], place: Callable[[SNode, Any, Shape | None], object]) -> None:
    """Gives the gradient a dual, for each primal that has both a gradient and a dual now that `placed` have memory.

    `place(node, field, offset)` places that dual in the same way as the others: as AOS or as SOA.
    """
    for field in placed:
        if (primal := field._primal and field._primal()) is not None:
            note_companions(primal)
            if primal.has_grad() and primal.has_dual() and (grad := primal.grad).dual._shape is None:
                place(grad._snode._parent, grad.dual, grad._offset)


root = SNode(SNodeTree())


class FieldsBuilder:
    """The root of a separate tree, whose fields can be freed at once by `finalize().destroy()`."""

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
        """Places fields at the root, which gives them the shape ()."""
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
        """Ends the building, and returns the tree. Its fields have been usable since they were placed."""
        tree = self._open()._tree
        self.finalized = True
        return tree


def rescale_index(a: Any, b: Any, I: Any) -> Matrix:  # noqa: E741
    """Returns the index in `b` that corresponds to the index `I` in `a`.

    Each of `a` and `b` is a field or a node. Along each axis, the smaller extent must divide the larger.
    """
    if not all(isinstance(thing, Loopable) and hasattr(thing, "shape") for thing in (a, b)):
        raise QuadrantsTypeError(f"rescale_index needs two fields or nodes, not {describe(a)} and {describe(b)}.")
    index = list(I)
    for number, (_, old, new) in enumerate(zip(index, a.shape, b.shape)):
        index[number] = index[number] // (old // new) if old > new else index[number] * (new // old)
    return Vector(index)
