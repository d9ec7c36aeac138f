"""Emits the parallel loops over a pool's slots: one lists the slots that are in use, and others collect garbage.

The garbage collector is a mark and sweep. A pool slot is in use exactly if the cell for which it was taken still names
it in its table. So neither job relies on what an earlier launch was about to do when it failed or was interrupted.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quadrants._sparse.allocator import IS_FREE, IS_GARBAGE, IS_TAKEN
from quadrants._sparse.cells import CellEmitter
from quadrants._sparse.levels import SparseLevel, TreeArray
from quadrants._sparse.pools import FIRST_SLOT, SparsePool
from quadrants._storage.memory import Shape
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import ParallelOptions
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32


@contextmanager
def over_slots(
    cells: CellEmitter, end: Term | None, block: Sequence[int], options: ParallelOptions
) -> Iterator[list[Term]]:
    """Opens a parallel loop over the pool slots below `end`, and over the cells of a sparse block of the shape `block`.

    Yields the slot, followed by the indices within the sparse block. If `end` is None, the slot is always 0.
    """
    b = cells.b
    bounds = [const(i32, FIRST_SLOT), end.node] if end else []
    bounds += (const(i32, bound) for extent in block for bound in (0, extent))
    with b.nested(ops.PARALLEL, tuple(bounds), options):
        indices = [Term(b, b.emit(ops.INDEX, i32, attr=axis)) for axis in range(len(bounds) // 2)]
        yield indices if end else [cells.number(0), *indices]


def list_blocks(cells: CellEmitter, level: SparseLevel, end: Term, options: ParallelOptions) -> None:
    """Emits a loop that saves `live_cells` of each pool slot in `level.listed`, before a loop that may change it.

    This loop has no source position, so that a remark on it is not mistaken for one on the user's loop.
    """
    position = cells.b.position
    cells.b.position = None
    with over_slots(cells, end, (), options) as (slot,):
        cells.at(ops.STORE, level.listed, slot, (), cells.live_cells(level, slot))
    cells.b.position = position


def collect(cells: CellEmitter, level: SparseLevel, options: ParallelOptions) -> None:
    """Emits a garbage collection: marks the unused pool slots, zeroes them, and rebuilds the free list.

    If the pool's HAS_GARBAGE counter is 0, all of its loops are empty.
    """
    b, has_garbage = cells.b, cells.counter(ops.LOAD, level, SparsePool.HAS_GARBAGE).ne(0)
    end = has_garbage.select(cells.end(level), FIRST_SLOT)
    cells.counter(ops.STORE, level, SparsePool.NEXT_BASE, 0)
    with over_slots(cells, end, (), options) as (slot,):
        with b.when((cells.live_cells(level, slot) > 0).node) as branch:
            # The new BASE counts the slots up to the last one in use. Unused slots below that go to the free list.
            cells.counter(ops.ATOMIC_MAX, level, SparsePool.NEXT_BASE, slot + (1 - FIRST_SLOT))
        with b.otherwise(branch), b.when(cells.at(ops.LOAD, level.states, slot).eq(IS_TAKEN).node):
            cells.at(ops.STORE, level.states, slot, (), IS_GARBAGE)
            if level.lengths:
                _detach(cells, level, slot)
    _zero_garbage(cells, level, end, options)

    with b.when(has_garbage.node):
        peak = cells.counter(ops.LOAD, level, SparsePool.PEAK)
        cells.counter(ops.STORE, level, SparsePool.PEAK, peak.apply(ops.MAX, peak, end))
        cells.counter(ops.STORE, level, SparsePool.LAST_END, end)
        cells.counter(ops.STORE, level, SparsePool.BASE, cells.counter(ops.LOAD, level, SparsePool.NEXT_BASE))
        for which in (SparsePool.TAKEN, SparsePool.FREE, SparsePool.HAS_GARBAGE):
            cells.counter(ops.STORE, level, which, 0)
    new_end = cells.counter(ops.LOAD, level, SparsePool.BASE) + FIRST_SLOT
    with over_slots(cells, end, (), options) as (slot,):
        state = cells.at(ops.LOAD, level.states, slot)
        with b.when(state.eq(IS_GARBAGE).node):
            cells.at(ops.STORE, level.states, slot, (), IS_FREE)
            cells.at(ops.STORE, level.releases, slot, (), cells.at(ops.LOAD, level.releases, slot) + 1)
        with b.when((state.ne(IS_TAKEN) & (slot < new_end)).node):
            cells.at(ops.STORE, level.free, cells.counter(ops.ATOMIC_ADD, level, SparsePool.FREE, 1), (), slot)


def _detach(cells: CellEmitter, level: SparseLevel, slot: Term) -> None:
    """Emits the removal of a chunk from its list's table. An emptied list keeps its chunks until a collection."""
    digits = level.cell.split(cells.origin(level, slot), cells.forms.divide)
    parent = cells.find(level.above.levels, digits)
    with cells.b.when(cells.at(ops.LOAD, level.table, parent, digits).eq(slot).node):
        cells.at(ops.STORE, level.table, parent, digits, 0)


def _zero_garbage(cells: CellEmitter, level: SparseLevel, end: Term, options: ParallelOptions) -> None:
    """Emits loops that zero the sparse blocks of the garbage slots: one loop for all arrays of the same shape."""
    by_shape: dict[Shape, list[TreeArray]] = {}
    for tree_array in cells.below(level):
        by_shape.setdefault(tree_array.block_shape, []).append(tree_array)
    for block, tree_arrays in by_shape.items():
        with over_slots(cells, end, block, options) as index:
            cells.b.exit_if(cells.at(ops.LOAD, level.states, index[0]).ne(IS_GARBAGE).node, ops.CONTINUE)
            for tree_array in tree_arrays:
                cells.access(ops.STORE, tree_array, [each.node for each in index], 0)
