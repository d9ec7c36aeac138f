"""The tree nodes at and below a pointer, bitmasked or dynamic node.

A node gets its `SparseLevel`, and so its memory, when it is first used. By then it is known how much lies below it.
"""

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._lang.iteration import IndexSpace
from quadrants._sparse import kernels, virtual
from quadrants._sparse.host import TreePathMapping
from quadrants._sparse.levels import Digit, NodeKind, SparseLevel, TreeArray, TreePath
from quadrants._sparse.pools import FIRST_SLOT
from quadrants._storage.memory import Shape
from quadrants._storage.trees import SNode, sparse_nodes
from quadrants_codegen.ir.types import i32

# A bitmasked node that has at least this many cells of a field in each of its own cells gets a pool, as a pointer node
# does, so that loops skip its inactive sparse blocks.
_LEAST_POOLED = 32


def _power_of_two(least: int) -> int:
    """Returns the smallest power of two that is at least `least`."""
    return 1 << (least - 1).bit_length()


class SparseNode(SNode):
    """A pointer, bitmasked or dynamic node, or a dense node or a leaf below one of those."""

    _level: SparseLevel | None = None
    _list_axis: int | None = None  # For a dynamic node, the position of its axis among the indices.

    def __init__(
        self,
        parent: SNode,
        type: NodeKind,
        levels: Sequence[tuple[int, int]],
        chunk_size: Any = None,
        offset: Any = None,
    ) -> None:
        super().__init__(parent._tree, parent, levels, offset)
        # `_own` has the digits that this node adds to those of its parent.
        self._type, self._own, self._chunk_size = type, [Digit(*level) for level in levels], chunk_size
        self._is_pooled = type is NodeKind.POINTER  # Whether it gets a pool whatever lies below it.
        self._placed: list[weakref.ref[Any]] = []
        if max(self.shape, default=0) > i32.highest:
            raise QuadrantsRuntimeError(f"A sparse node has at most 2**31 - 1 cells along an axis, not {self.shape}.")
        if type is NodeKind.LIST:
            self._check_list(parent)
            self._list_axis = sorted({axis for axis, _ in self._levels}).index(levels[0][0])
        if type is not NodeKind.DENSE:
            sparse_nodes[id(self)] = self

    def _check_list(self, parent: SNode) -> None:
        if len(self._own) != 1:
            raise also(QuadrantsRuntimeError, AssertionError)(f"A dynamic node has one axis, not {len(self._own)}.")
        if any(axis == self._own[0].axis for axis, _ in parent._levels):
            raise QuadrantsRuntimeError(
                "Dynamic SNode must have a standalone dimensionality: no node above it may have the same axis."
            )
        if self._chunk_size is not None and operator.index(self._chunk_size) < 1:
            raise also(QuadrantsRuntimeError, ValueError)(f"chunk_size must be positive, not {self._chunk_size}.")

    def __str__(self) -> str:
        return f"{'place' if self._is_leaf else self._type.value} node of shape {self.shape}"

    def __repr__(self) -> str:
        return f"<{self}>"

    def _child(self, levels: Sequence[tuple[int, int]] = (), offset: Any = None) -> SNode:
        return SparseNode(self, NodeKind.DENSE, levels, offset=offset)

    def _path(self, cells_below: int = 1) -> TreePath:
        """Returns the path to this node, and first makes the levels on it that do not exist yet.

        `cells_below` is the number of cells that the descendant which is asking has in each cell of this node.
        """
        if self._level:
            return self._level.path
        parent, own = self._parent, self._own
        assert parent
        if isinstance(parent, SparseNode):
            above = parent._path(cells_below * math.prod(digit.extent for digit in own))
        else:
            above = TreePath(tuple(Digit(*level) for level in parent._levels))
        if self._type is NodeKind.DENSE:
            return above.then(own)
        self._tree._check()
        if self._type is NodeKind.LIST:
            # If a chunk's size is the square root of the length, neither the table nor the last chunk wastes much.
            ((axis, max_length),) = own
            chunk = _power_of_two(min(max_length, max(self._chunk_size or 1, math.isqrt(max_length))))
            self._level = SparseLevel(
                self, above, [Digit(axis, -(-max_length // chunk)), Digit(axis, chunk)], True, max_length
            )
        else:
            self._level = SparseLevel(self, above, own, self._is_pooled or cells_below >= _LEAST_POOLED)
        return self._level.path

    def _give_memory(self, fields: Sequence[Any], offset: Shape | None) -> None:
        """Gives each field an array of its own, so that the neighbouring cells of a field are contiguous."""
        path = self._path()
        tree = path.levels[0].tree
        tree_arrays = [TreeArray(tree, "field", field._type, path, field._element_shape) for field in fields]
        tree.add(tree_arrays)
        for field, tree_array in zip(fields, tree_arrays):
            field._tree_array, tree_array.field = tree_array, weakref.ref(field)
            field._attach(tree_array.array, TreePathMapping(path, self.shape), offset)
            self._add_leaf(field)
            self._placed.append(tree_array.field)

    def _give_memory_apart(self, field: Any, offset: Shape | None) -> None:
        self._give_memory([field], offset)

    def _placed_fields(self) -> list[Any]:
        """Returns the live fields that were placed in this node, without gradients and duals."""
        return [field for each in self._placed if (field := each()) is not None and field._primal is None]

    def _index_space(self) -> IndexSpace:
        return virtual.active_cells(self._path(), self.shape, self._offset)

    def _clear(self) -> None:
        if self._level and self._level.tree.is_live:
            kernels.clear(self)

    def _release(self, why: str) -> None:
        if self._level:
            self._level.tree._release(why)

    @property
    def _num_dynamically_allocated(self) -> int:
        """The most sparse blocks that this node has had at one time."""
        if not (self._level and self._level.pool):
            return 0
        self._level.tree.check()
        return self._level.pool.peak() - FIRST_SLOT


def make_node(parent: SNode, method: str, levels: Sequence[tuple[int, int]], chunk_size: Any) -> SparseNode:
    return SparseNode(parent, NodeKind(method), levels, chunk_size)
