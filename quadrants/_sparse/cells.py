"""Emits the code that looks up, activates and deactivates one cell of a sparse tree.

A look-up walks down the levels, and loads one table entry for each level that has a pool:

    slot = table_1[0, digits of level 1]
    slot = table_2[slot, digits of level 2]

The emitter remembers the cells that are known to be active in the current region, and skips their steps.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from quadrants._sparse.allocator import claim
from quadrants._sparse.arrays import Digits, TreeArrayEmitter
from quadrants._sparse.index_forms import ScopedBuilder, combined
from quadrants._sparse.levels import SparseLevel, TreeArray, TreePath
from quadrants._sparse.pools import SPARE_SLOT, ZERO_SLOT, SparsePool
from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import const, word_of
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u1, u32, u64


class CellEmitter(TreeArrayEmitter):
    """Emits operations on the cells of sparse trees. It has three callbacks into the lowering:

    - `fail(condition, message)` makes the launch fail if the condition holds, at once or after the parallel loop.
    - `activates(level)` is called before code that would activate a cell. If it returns False, that code is left out.
    - `observe(level)` is called when the program asks which of the level's cells are active.
    """

    # Whether a deactivation zeroes the cell's gradients too.
    clears_gradients = True
    # Whether a pool slot is loaded from its table again after an activation, where a variable could save that load. A
    # tape then logs one loaded value, and not the steps of the allocation. It is always loaded again in a row, since
    # the lanes can then share the value.
    loads_again = False

    def __init__(
        self,
        b: ScopedBuilder,
        buffer: Callable[[TreeArray], Buffer],
        fail: Callable[[Term, str], None],
        activates: Callable[[SparseLevel], bool],
        observe: Callable[[SparseLevel], None],
    ) -> None:
        super().__init__(b, buffer)
        self.fail, self.activates, self.observe = fail, activates, observe
        # Both counts are parts of the keys in `b.known`, so incrementing one forgets the facts that depend on it.
        # `deactivations` forgets all facts, and `changes` only the results of look-ups, which an activation outdates.
        self.deactivations = 0
        self.changes = 0

    def below(self, level: SparseLevel) -> list[TreeArray]:
        """Returns the arrays that must be zeroed when a cell of the level is deactivated."""
        return [tree_array for tree_array in level.below() if self.clears_gradients or not tree_array.is_gradient]

    def origin(self, level: SparseLevel, slot: Term) -> list[Linear]:
        """Emits loads of the indices of the cell for which a pool slot was last taken."""
        loads = (self.access(ops.LOAD, level.origins, [slot.node, const(i32, n)]) for n in range(len(level.cell.axes)))
        return [self.forms.of(load.node, range(span)) for load, span in zip(loads, level.cell.spans)]

    def position(self, level: SparseLevel, digits: Digits) -> Term:
        """Emits the index of a cell in its list, from the digits for its chunk and for its place in the chunk."""
        end = len(level.path.digits)
        return self.forms.emit(combined([(digits[end - 2], level.path.digits[-1].extent), (digits[end - 1], 1)]))

    # ------------------------------------------------------------ what is known to be active

    def _key(self, level: SparseLevel, digits: Digits) -> Any:
        """Returns the key under which the builder remembers a cell. It is valid until the next deactivation."""
        return self.deactivations, level, *digits[: len(level.path.digits)]

    def note_active(self, level: SparseLevel, digits: Digits, slot: Term | None) -> None:
        """Remembers that a cell is active. `slot` is the pool slot of its contents, or None if that is not known."""
        self.b.known[self._key(level, digits)] = slot

    def note_found(self, level: SparseLevel, digits: Digits, slot: Term) -> None:
        """Remembers that a look-up of a cell gives `slot`, which holds until the next activation."""
        self.b.known[self.changes, self._key(level, digits)] = slot

    def is_known(self, level: SparseLevel, digits: Digits) -> bool:
        """Returns whether a cell is known, while compiling, to be active."""
        return self._key(level, digits) in self.b.known

    def _deepest_known(self, levels: Sequence[SparseLevel], digits: Digits) -> tuple[Term, Sequence[SparseLevel]]:
        """Returns where a look-up can start: the pool slot of the deepest known level, and the levels below that."""
        for number in reversed(range(len(levels))):
            if slot := self.b.known.get(self._key(levels[number], digits)):
                return slot, levels[number + 1 :]
        return self.number(0), levels

    # ------------------------------------------------------------ reading

    def find(self, levels: Sequence[SparseLevel], digits: Digits, missing: int = ZERO_SLOT) -> Term:
        """Emits a branchless look-up, and returns the cell's pool slot, or `missing` if it has no sparse block."""
        slot, rest = self._deepest_known(levels, digits)
        for level in rest:
            if missing == ZERO_SLOT and (found := self.b.known.get((self.changes, self._key(level, digits)))):
                slot = found
            elif level.table:
                # An entry is 0 for an inactive cell, and negative while a thread has claimed it.
                slot = slot.apply(ops.MAX, self.at(ops.LOAD, level.table, slot, digits), missing)
        return slot

    def address(self, tree_array: TreeArray, digits: Digits) -> Term:
        """Emits the address of a cell in memory, for `qd.get_addr`."""
        buffer, slot = self.buffer(tree_array), self.find(tree_array.path.levels, digits)
        address = Term(self.b, word_of("address", buffer))
        for index, stride in zip(self.index(tree_array, slot, digits), buffer.strides or ()):
            address += Term(self.b, index).cast(u64) * (stride * tree_array.type.size)
        return address

    def length(self, level: SparseLevel, digits: Digits) -> Term:
        """Emits the length of a list. The digits are those of the list's parent."""
        self.observe(level)
        length = self.at(ops.LOAD, level.lengths, self.find(level.above.levels, digits), digits)
        # An append to a full list makes the length too large for a moment.
        return length.apply(ops.MIN, length, level.max_length)

    def test(self, levels: Sequence[SparseLevel], digits: Digits) -> Term:
        """Emits `is_active` where the program itself asks, and reports that to `observe`."""
        self.observe(levels[-1])
        return self.is_active(levels, digits)

    def is_active(self, levels: Sequence[SparseLevel], digits: Digits) -> Term:
        """Emits whether a cell is active. The last level decides, since all below an inactive cell is zero."""
        level = levels[-1]
        if self.is_known(level, digits):
            return Term(self.b, const(u1, True))
        slot = self.find(levels[:-1], digits)
        if level.lengths:
            length = self.at(ops.LOAD, level.lengths, slot, digits)
            return self.position(level, digits).cast(u32) < length.cast(u32)
        return self.at(ops.LOAD, level.flags or level.table, slot, digits) > 0

    def live_cells(self, level: SparseLevel, slot: Term) -> Term:
        """Emits whether a pool slot is in use, which it is if the table entry of its origin still names it.

        The result is 0 if not. Otherwise it is 1, or for a list the number of its elements from that chunk on.
        """
        digits = level.cell.split(self.origin(level, slot), self.forms.divide)
        parent, count = self.find(level.above.levels, digits), self.number(1)
        if level.lengths:
            first = self.forms.emit(digits[-1]) * level.path.digits[-1].extent
            count = count.apply(ops.MAX, self.at(ops.LOAD, level.lengths, parent, digits) - first, 0)
        return self.at(ops.LOAD, level.table, parent, digits).eq(slot).select(count, 0)

    # ------------------------------------------------------------ activating

    def activate(self, levels: Sequence[SparseLevel], digits: Digits) -> Term:
        """Emits the activation of a cell and of those above it, and returns the pool slot to which it is written."""
        slot, rest = self._deepest_known(levels, digits)
        for level in rest:
            is_needed = not self.is_known(level, digits) and self.activates(level)
            if level.flags and is_needed:
                self.at(ops.STORE, level.flags, slot, digits, 1)
            elif level.table:
                if is_needed and level.lengths:
                    self._lengthen(level, slot, digits)
                # An element that has been reserved is active, but may still lack its chunk.
                if is_needed or (level.lengths and self.activates(level)):
                    slot = self._ensure_slot(level, slot, digits)
                else:
                    slot = slot.apply(ops.MAX, self.at(ops.LOAD, level.table, slot, digits), SPARE_SLOT)
            self.note_active(level, digits, slot)
        return slot

    def reserve(self, level: SparseLevel, digits: Digits) -> Term:
        """Emits the atomic step of an append, and returns the index of the new element.

        If the list is full, the launch fails, and the index lies beyond the last chunk, so that the element is dropped.
        """
        parent = self.activate(level.above.levels, digits)
        self.activates(level)
        position = self.at(ops.ATOMIC_ADD, level.lengths, parent, digits, 1)
        is_full = position >= level.max_length
        with self.rarely(is_full):
            self.at(ops.ATOMIC_MIN, level.lengths, parent, digits, level.max_length)
            self.fail(is_full, f"A list of the {level.name} is full: it holds at most {level.max_length} elements.")
        position = is_full.select(level.path.spans[level.path.axes.index(level.cell.digits[-1].axis)], position)
        chunk, place = self.forms.divide(self.forms.of(position.node), level.path.digits[-1].extent)
        self.note_active(level, [*digits, chunk, place], None)
        return position

    def _lengthen(self, level: SparseLevel, parent: Term, digits: Digits) -> None:
        """Emits the code that extends a list up to a cell that is being written.

        A loop over a list visits its chunks, so the chunks before the cell's own are allocated too.
        """
        b, position, size = self.b, self.position(level, digits), level.path.digits[-1].extent
        with self.rarely(position.cast(u32) >= self.at(ops.LOAD, level.lengths, parent, digits).cast(u32)):
            fits = position.cast(u32) < level.max_length
            self.fail(~fits, f"This index is out of bounds for the {level.name}.")
            with b.when(fits.node):
                old = self.at(ops.ATOMIC_MAX, level.lengths, parent, digits, position + 1)
                # The size of a chunk is a power of two, so these shifts divide by it.
                with self.count(old >> size.bit_length() - 1, position >> size.bit_length() - 1) as chunk:
                    own = self.forms.of(chunk.node, range(level.cell.digits[-1].extent))
                    self._ensure_slot(level, parent, [*digits[: len(level.above.digits)], own])

    def _ensure_slot(self, level: SparseLevel, parent: Term, digits: Digits) -> Term:
        """Emits a load of a cell's table entry, with a rare slow path that allocates a sparse block if there is none.

        Returns the pool slot, which is SPARE_SLOT if the index is out of bounds or the pool is exhausted.
        """
        b, cell, table = self.b, level.cell, level.table
        assert table and level.pool
        entry = self.index(table, parent, digits)
        self.changes += 1
        first = self.access(ops.LOAD, table, entry)
        found = b.variable("slot", first.node)

        def look_again() -> Term:
            return first.apply(ops.MAX, self.access(ops.LOAD, table, entry), SPARE_SLOT)

        with self.rarely(first <= ZERO_SLOT):
            fits = Term(b, const(u1, True))
            for index, extent in zip(entry[1:], cell.block_shape):
                fits &= Term(b, index) < extent
            # If the level above got no sparse block, there is no real entry to claim.
            has_parent = parent.ne(SPARE_SLOT) if cell.pooled else Term(b, const(u1, True))
            is_exhausted = b.variable("is_exhausted", const(u1, False))
            with b.when((fits & has_parent).node):
                origin = cell.join([self.forms.emit(digit) for digit in digits[: len(cell.digits)]])
                claim(self, level, entry, origin, is_exhausted)
            self.fail(~fits, f"This index is out of bounds for the {level.name}.")
            self.fail(Term(b, b.load(is_exhausted)), level.pool.exhaustion())
            b.store(found, look_again().node)
        return look_again() if self.loads_again or self.forms.row else Term(b, b.load(found))

    # ------------------------------------------------------------ deactivating

    def deactivate(self, level: SparseLevel, digits: Digits) -> None:
        """Emits the deactivation of a cell, or the emptying of a list, for which the digits are those of its parent.

        A sparse block that no table names any more is garbage, which `collection.py` zeroes and frees later.
        """
        b, parent = self.b, self.find(level.above.levels, digits)
        # In each of these arrays, a positive entry means that the cell is active, or that the list has elements.
        mark = level.lengths or level.flags or level.table
        state = self.at(ops.LOAD, mark, parent, digits)
        with b.when((state > 0).node):
            self.at(ops.STORE, mark, parent, digits, 0)
            if level.flags:
                self._clear(level, parent, digits, level.path)
            elif level.lengths:  # The chunks stay, since most lists are soon filled again.
                size = level.path.digits[-1].extent
                with self.count(0, ((state - 1) >> size.bit_length() - 1) + 1) as chunk:
                    digits = [*digits, self.forms.of(chunk.node, range(level.cell.digits[-1].extent + 1))]
                    slot = self.at(ops.LOAD, level.table, parent, digits)
                    self._clear(level, slot.apply(ops.MAX, slot, SPARE_SLOT), digits, level.slot)
            own = [level] if level.pool else []
            for pooled in own + level.pooled_levels_below():
                with b.when(self.counter(ops.LOAD, pooled, SparsePool.HAS_GARBAGE).eq(0).node):
                    self.counter(ops.STORE, pooled, SparsePool.HAS_GARBAGE, 1)
        self.deactivations += 1

    def _clear(self, level: SparseLevel, slot: Term, digits: Digits, cell: TreePath) -> None:
        """Emits loops that zero all that lies below one cell, within the same pool slot. `cell` is the path to it."""
        outer = [slot.node, *(self.forms.emit(digit).node for digit in digits[cell.slot_rank : len(cell.digits)])]
        for tree_array in self.below(level):
            with ExitStack() as loops:
                inner = [
                    loops.enter_context(self.count(0, extent)).node
                    for extent in tree_array.block_shape[len(outer) - 1 :]
                ]
                self.access(ops.STORE, tree_array, [*outer, *inner], 0)
