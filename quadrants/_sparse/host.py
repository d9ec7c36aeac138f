"""Access to sparse fields from Python. NumPy reads a tree's bookkeeping, and only kernels (`kernels.py`) change it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import Array
from quadrants._lang.arrays import ArrayView
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.values import Place
from quadrants._sparse import kernels, lists, virtual
from quadrants._sparse.levels import SparseTree, TreeArray, TreePath
from quadrants._sparse.pools import FIRST_SLOT, ZERO_SLOT
from quadrants._storage import memory
from quadrants._storage.memory import Shape
from quadrants._storage.nested_mapping import NestedMapping
from quadrants._storage.sparsity import SparseMapping


def _entry(tree_array: TreeArray, slot: Any, digits: Sequence[Any]) -> Any:
    """Reads the entries of a tree array for cells in the pool slot `slot`. Each index is an integer or an array."""
    index = (slot, *digits[tree_array.path.slot_rank : len(tree_array.path.digits)])
    if isinstance(tree_array.array, np.ndarray):
        return tree_array.array[index]
    if all(np.ndim(each) == 0 for each in index):  # For one entry, the rest of the array stays on the GPU.
        return memory.read(memory.part(tree_array.array, tuple(map(int, index))))[()]
    return tree_array.contents()[index]


def find(path: TreePath, digits: Sequence[Any]) -> tuple[Any, Any]:
    """Returns the pool slot of a cell, and whether the cell is active. The digits are integers, or arrays of them."""
    slot, is_active = 0, True
    for level in path.levels:
        if level.lengths and len(digits) >= (end := len(level.path.digits)):
            position = digits[end - 2] * level.path.digits[-1].extent + digits[end - 1]
            is_active = is_active & (position < _entry(level.lengths, slot, digits))
        if level.flags:
            is_active = is_active & (_entry(level.flags, slot, digits) != 0)
        if level.table:
            slot = _entry(level.table, slot, digits)
            is_active = is_active & (slot > ZERO_SLOT)
    return slot, is_active


class ActiveSparseBlocks:
    """A snapshot of the sparse blocks that hold the active cells at the end of a path.

    The first axis of each of its arrays runs over those sparse blocks.
    """

    def __init__(self, path: TreePath) -> None:
        self.path = path
        self.slots = np.zeros(1, int)  # Without a pool, all cells lie in slot 0.
        self.outer = []  # For each digit that chooses the slot, its value in each sparse block.
        if pooled := path.pooled:
            self.outer = pooled.cell.split(pooled.origins.contents()[FIRST_SLOT:].T)
            found = find(pooled.slot, self.outer)[0]
            # A pool slot is in use exactly if a look-up of the cell for which it was taken still gives that slot.
            is_live = found == np.arange(FIRST_SLOT, FIRST_SLOT + len(found))
            self.slots, self.outer = found[is_live], [digit[is_live] for digit in self.outer]

    @functools.cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Whether each cell of each sparse block is active."""
        block, levels = self.path.block_shape, self.path.levels
        # This is a fast path: the last level's flags decide, since all below an inactive cell is zero.
        if (flags := levels[-1].flags) and not any(level.lengths for level in levels):
            marks = flags.contents()[self.slots] != 0
            return np.broadcast_to(np.expand_dims(marks, [*range(marks.ndim, 1 + len(block))]), (len(marks), *block))
        outer = (digit.reshape(-1, *[1] * len(block)) for digit in self.outer)
        inner = (digit[None] for digit in np.indices(block, sparse=True))
        return np.broadcast_to(find(self.path, [*outer, *inner])[1], (len(self.slots), *block))

    def indices(self, chosen: NDArray[np.bool_]) -> NDArray[np.int32]:
        """Returns a row of logical indices for each cell that `chosen`, which is shaped as `mask`, selects."""
        block, *inner = np.nonzero(chosen)
        return np.stack(self.path.join([*(digit[block] for digit in self.outer), *inner]), -1).astype(np.int32)

    def within(self, whole: NDArray[Any]) -> tuple[NDArray[Any], tuple[Any, ...]]:
        """Returns a view of a logical array, and an index such that `view[index]` has the cells of these sparse blocks.

        The array's shape must be the path's `spans`, followed by an element's.
        """
        axes = tuple(self.path.axes.index(digit.axis) for digit in self.path.digits)
        view = NestedMapping(axes, tuple(digit.extent for digit in self.path.digits)).in_physical_order(whole)
        # The added axis gives the result an axis for the sparse blocks even if `outer` is empty.
        return view[None], (np.zeros_like(self.slots), *self.outer)


@dataclass(frozen=True)
class TreePathMapping(SparseMapping):
    """The mapping of a sparse field, which looks cells up along the path to the field's node.

    Two fields with equal mappings keep each cell at the same place in their arrays.
    """

    path: TreePath
    logical_shape: Shape

    def shape(self, extents: Sequence[Any]) -> Shape:
        return self.logical_shape

    @property
    def tree(self) -> SparseTree:
        return self.path.levels[0].tree

    def locate(self, index: Shape, activates: bool) -> Shape:
        path, rank = self.path, len(self.logical_shape)
        digits = path.split(index[:rank])
        slot, is_active = find(path, digits)
        if activates and not is_active:
            last = path.levels[-1]
            kernels.activate_cells(last, np.array([last.path.join(digits)], np.int32))
            slot = find(path, digits)[0]
        return (int(slot), *digits[path.slot_rank :], *index[rank:])

    def rows(self) -> int:
        pooled = self.path.pooled
        return pooled.pool.peak() if pooled and pooled.pool else 1

    def in_use(self, array: Array) -> Array:
        """Returns the view of a field's array that has the pool slots which have ever been in use."""
        return memory.window(array, [(0, self.rows()), *((0, extent) for extent in array.shape[1:])])

    def values(self, array: Array) -> NDArray[Any]:
        blocks, element = ActiveSparseBlocks(self.path), array.shape[1 + len(self.path.block_shape) :]
        whole = np.zeros(self.path.spans + element, array.dtype)
        view, index = blocks.within(whole)
        view[index] = memory.read(self.in_use(array))[blocks.slots]
        return whole[tuple(map(slice, self.logical_shape))]

    def assign(self, array: Array, values: NDArray[Any]) -> None:
        blocks, element = ActiveSparseBlocks(self.path), array.shape[1 + len(self.path.block_shape) :]
        if values.shape != element:
            padding = [(0, span - extent) for span, extent in zip(self.path.spans + element, values.shape)]
            view, index = blocks.within(np.pad(values, padding) if any(more for _, more in padding) else values)
            values = view[index]
        mask = blocks.mask.reshape(blocks.mask.shape + (1,) * len(element))
        self.update(array, blocks.slots, np.where(mask, values, np.zeros((), values.dtype)))

    def copy(self, target: Any, source: Any) -> None:
        kernels.copy(target, source)

    def clear_inactive(self, array: Array) -> None:
        blocks = ActiveSparseBlocks(self.path)
        is_inactive = np.ones((self.rows(), *self.path.block_shape), bool)
        is_inactive[blocks.slots] = ~blocks.mask
        self.update(array, is_inactive, np.zeros((), array.dtype))

    def update(self, array: Array, index: Any, values: NDArray[Any]) -> None:
        """Does `array[index] = values`, whether the array is on the host or on a GPU."""
        window = self.in_use(array)
        contents = memory.read(window)
        contents[index] = values
        if contents is not window:
            memory.write(window, contents)

    def activate(self, source: SparseMapping | None) -> None:
        last = self.path.levels[-1]
        if isinstance(source, TreePathMapping) and source.path.levels[-1] is last:
            return
        if isinstance(source, TreePathMapping):
            blocks = ActiveSparseBlocks(source.path)
            indices = blocks.indices(blocks.mask).T
            kernels.activate_cells(last, np.stack(last.path.join(self.path.split(indices)), -1))
        else:
            kernels.activate_all(last)

    def view(self, field: Any) -> ArrayView:
        return virtual.view_of(field)

    def index_space(self, field: Any) -> IndexSpace:
        return virtual.active_cells(self.path, self.logical_shape, field._offset)

    def list_at(self, field: Any, key: Any) -> Place | None:
        return lists.list_at(field, key)
