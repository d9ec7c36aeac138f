"""Sparse fields as Python reaches them. NumPy reads the bookkeeping, and only kernels change it."""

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
from quadrants._sparse.levels import Lineage, SparseTree, Store
from quadrants._sparse.pools import FIRST, ZEROS
from quadrants._storage import memory
from quadrants._storage.memory import Shape
from quadrants._storage.nesting import Nesting
from quadrants._storage.sparsity import SparseMapping


def _entry(store: Store, slot: Any, digits: Sequence[Any]) -> Any:
    index = (slot, *digits[store.lineage.cut : len(store.lineage.digits)])
    if isinstance(store.array, np.ndarray):
        return store.array[index]
    is_one = all(np.ndim(each) == 0 for each in index)
    return memory.read(memory.part(store.array, tuple(map(int, index))))[()] if is_one else store.contents()[index]


def find(lineage: Lineage, digits: Sequence[Any]) -> tuple[Any, Any]:
    """The slot of a cell, and whether the cell is active. The digits are integers, or arrays of them."""
    slot, is_active = 0, True
    for level in lineage.levels:
        if level.lengths and len(digits) >= (end := len(level.lineage.digits)):
            position = digits[end - 2] * level.lineage.digits[-1].extent + digits[end - 1]
            is_active = is_active & (position < _entry(level.lengths, slot, digits))
        if level.flags:
            is_active = is_active & (_entry(level.flags, slot, digits) != 0)
        if level.table:
            slot = _entry(level.table, slot, digits)
            is_active = is_active & (slot > ZEROS)
    return slot, is_active


class Blocks:
    """The blocks that hold a lineage's active cells. Arrays about them have an axis over the blocks first."""

    def __init__(self, lineage: Lineage) -> None:
        self.lineage, self.slots, self.outer = lineage, np.zeros(1, int), []  # `outer` has the digits of each.
        if owner := lineage.owner:
            self.outer = owner.cell.split(owner.origins.contents()[FIRST:].T)
            found = find(owner.slot, self.outer)[0]
            is_live = found == np.arange(FIRST, FIRST + len(found))
            self.slots, self.outer = found[is_live], [digit[is_live] for digit in self.outer]

    @functools.cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Which of their cells are active."""
        block, levels = self.lineage.block, self.lineage.levels
        if (flags := levels[-1].flags) and not any(level.lengths for level in levels):
            marks = flags.contents()[self.slots] != 0
            return np.broadcast_to(np.expand_dims(marks, [*range(marks.ndim, 1 + len(block))]), (len(marks), *block))
        outer = (digit.reshape(-1, *[1] * len(block)) for digit in self.outer)
        inner = (digit[None] for digit in np.indices(block, sparse=True))
        return np.broadcast_to(find(self.lineage, [*outer, *inner])[1], (len(self.slots), *block))

    def indices(self, chosen: NDArray[np.bool_]) -> NDArray[np.int32]:
        """A row for each of the cells that a mask chooses."""
        block, *inner = np.nonzero(chosen)
        return np.stack(self.lineage.join([*(digit[block] for digit in self.outer), *inner]), -1).astype(np.int32)

    def within(self, whole: NDArray[Any]) -> tuple[NDArray[Any], tuple[Any, ...]]:
        """For a logical array with the lineage's spans: a view of it, and the index in that view of the blocks."""
        axes = tuple(self.lineage.axes.index(digit.axis) for digit in self.lineage.digits)
        view = Nesting(axes, tuple(digit.extent for digit in self.lineage.digits)).in_physical_order(whole)
        return view[None], (np.zeros_like(self.slots), *self.outer)


@dataclass(frozen=True)
class Placement(SparseMapping):
    """Two fields with equal placements keep each cell at the same place in their arrays."""

    lineage: Lineage
    logical_shape: Shape

    def shape(self, extents: Sequence[Any]) -> Shape:
        return self.logical_shape

    @property
    def tree(self) -> SparseTree:
        return self.lineage.levels[0].tree

    def locate(self, index: Shape, activates: bool) -> Shape:
        lineage, rank = self.lineage, len(self.logical_shape)
        slot, is_active = find(lineage, digits := lineage.split(index[:rank]))
        if activates and not is_active:
            last = lineage.levels[-1]
            kernels.activate_cells(last, np.array([last.lineage.join(digits)], np.int32))
            slot = find(lineage, digits)[0]
        return (int(slot), *digits[lineage.cut :], *index[rank:])

    def rows(self) -> int:
        owner = self.lineage.owner
        return owner.pool.peak() if owner and owner.pool else 1

    def in_use(self, array: Array) -> Array:
        return memory.window(array, [(0, self.rows()), *((0, extent) for extent in array.shape[1:])])

    def values(self, array: Array) -> NDArray[Any]:
        blocks, element = Blocks(self.lineage), array.shape[1 + len(self.lineage.block) :]
        whole = np.zeros(self.lineage.spans + element, array.dtype)
        view, index = blocks.within(whole)
        view[index] = memory.read(self.in_use(array))[blocks.slots]
        return whole[tuple(map(slice, self.logical_shape))]

    def assign(self, array: Array, values: NDArray[Any]) -> None:
        blocks, element = Blocks(self.lineage), array.shape[1 + len(self.lineage.block) :]
        if values.shape != element:
            padding = [(0, span - extent) for span, extent in zip(self.lineage.spans + element, values.shape)]
            view, index = blocks.within(np.pad(values, padding) if any(more for _, more in padding) else values)
            values = view[index]
        mask = blocks.mask.reshape(blocks.mask.shape + (1,) * len(element))
        self.update(array, blocks.slots, np.where(mask, values, np.zeros((), values.dtype)))

    def copy(self, target: Any, source: Any) -> None:
        kernels.copy(target, source)

    def clear_inactive(self, array: Array) -> None:
        blocks = Blocks(self.lineage)
        is_inactive = np.ones((self.rows(), *self.lineage.block), bool)
        is_inactive[blocks.slots] = ~blocks.mask
        self.update(array, is_inactive, np.zeros((), array.dtype))

    def update(self, array: Array, index: Any, values: NDArray[Any]) -> None:
        """`array[index] = values`, wherever the array is."""
        contents = memory.read(window := self.in_use(array))
        contents[index] = values
        if contents is not window:
            memory.write(window, contents)

    def activate(self, source: SparseMapping | None) -> None:
        last = self.lineage.levels[-1]
        if isinstance(source, Placement) and source.lineage.levels[-1] is last:
            return
        if isinstance(source, Placement):
            blocks = Blocks(source.lineage)
            indices = blocks.indices(blocks.mask).T
            kernels.activate_cells(last, np.stack(last.lineage.join(self.lineage.split(indices)), -1))
        else:
            kernels.activate_all(last)

    def view(self, field: Any) -> ArrayView:
        return virtual.view_of(field)

    def index_space(self, field: Any) -> IndexSpace:
        return virtual.active_cells(self.lineage, self.logical_shape, field._offset)

    def list_at(self, field: Any, key: Any) -> Place | None:
        return lists.list_at(field, key)
