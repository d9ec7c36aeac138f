"""Emits an access to an element of a sparse field, with two optimisations for accesses to neighbouring cells.

- In a vectorised row, `x[i + 1]` lies in the row's own sparse block for all lanes but the last. The access is split
  into those two cases. Each has one pool slot for all lanes, and so is a contiguous vector access and not a gather.
- The accesses of a box (`boxes.py`) share the look-ups of its corners.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

from quadrants._sparse.arrays import Digits
from quadrants._sparse.boxes import AccessBox
from quadrants._sparse.cells import CellEmitter
from quadrants._sparse.index_forms import combined
from quadrants._sparse.levels import SparseLevel, TreeArray, TreePath
from quadrants._sparse.pools import SPARE_SLOT, ZERO_SLOT
from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint, Node, const, writes
from quadrants_codegen.ir.term import Term

# A digit of the row, the value of it at which an index enters the next sparse block, and the digit's extent.
Crossing = tuple[Node, int, int]


class ElementEmitter:
    """Emits accesses to the elements of sparse fields, in place of accesses to their virtual buffers."""

    def __init__(
        self,
        cells: CellEmitter,
        no_activate: Collection[SparseLevel],
        loaded: Callable[[Node, TreeArray, Digits], Node],
    ) -> None:
        """`loaded` may replace a value that was loaded from a field, before the kernel sees it."""
        self.cells, self.b, self.forms, self.no_activate, self.loaded = cells, cells.b, cells.forms, no_activate, loaded
        self.speculates = False  # Whether a load may reach a little beyond its array, if its value is not used.
        # For each array that the loop only accumulates into, a likely bound on the pool slots that it reaches.
        self.usual_slots: dict[TreeArray, Term] = {}

    def access(self, node: Node, tree_array: TreeArray, box: AccessBox | None) -> Node | None:
        """Emits the real access for `node`, an access to a virtual buffer whose operands and hints are final.

        `box` is given for the first access of a box.
        """
        forms, path = self.forms, tree_array.path
        indices = [forms.of(index) for index in node.args[: len(path.axes)]]
        found = [forms.crossing(index, path.extents(axis)) for axis, index in zip(path.axes, indices)]
        # A box of reads along the row is better served by vector loads. A box of writes always shares its look-ups, or
        # each side of each crossing would need its own copy of the allocator's code.
        if box and (writes(node) or not any(found)):
            self._share_slots(path, indices, box, writes(node))
        # One crossing is kept for each digit of the row. An edge of 0 means that the index never crosses.
        crossings = list({each[0]: each for each in found if each and each[1]}.values())
        # The cell is known to be active, so the access is not split.
        if crossings and path.pooled and self.cells.is_known(path.pooled, path.split(indices, forms.divide)):
            return self._element(node, tree_array, indices)
        if self.speculates and node.op is ops.LOAD and tree_array.pool and forms.follows_row(path, indices):
            return self._choose(node, tree_array, indices, crossings)
        return self._branch(node, tree_array, indices, crossings)

    # ------------------------------------------------------------ neighbours along the row

    def _branch(
        self, node: Node, tree_array: TreeArray, indices: Sequence[Linear], crossings: Sequence[Crossing]
    ) -> Node | None:
        """Emits the access under an `if` for each crossing. In each arm, all lanes have the same pool slot."""
        if not crossings:
            return self._element(node, tree_array, indices)
        b = self.b
        digit, edge, extent = crossings[0]
        result = None if node.op is ops.STORE else b.variable("neighbour", const(node.type, 0))
        with b.when(b(ops.LT, digit, edge)) as branch:
            pass
        for arm, values in zip(branch.regions, (range(edge), range(edge, extent))):
            with b.into(arm):
                self.forms.of(digit, values)
                value = self._branch(node, tree_array, indices, crossings[1:])
                if result and value:
                    b.store(result, value)
        return b.load(result) if result else None

    def _choose(
        self, node: Node, tree_array: TreeArray, indices: Sequence[Linear], crossings: Sequence[Crossing]
    ) -> Node:
        """Emits a load for each side of each crossing, and selects between them. Unlike `_branch`, it needs no mask."""
        if not crossings:
            return self._element(node, tree_array, indices)
        digit, edge, extent = crossings[0]
        loads = []
        for values in (range(edge), range(edge, extent)):
            # The region stays the same, but what is assumed about the digit ends with this scope.
            with self.b.into(self.b.region):
                self.forms.of(digit, values)
                loads.append(self._choose(node, tree_array, indices, crossings[1:]))
        return self.b(ops.SELECT, self.b(ops.LT, digit, edge), *loads)

    # ------------------------------------------------------------ one element

    def _element(self, node: Node, tree_array: TreeArray, indices: Sequence[Linear]) -> Node:
        """Emits the look-up of one cell, or for a write its activation, and then the access itself."""
        b, cells, levels = self.b, self.cells, tree_array.path.levels
        digits = tree_array.path.split(indices, self.forms.divide)

        def access(slot: Term) -> Node:
            if (bound := self.usual_slots.get(tree_array)) is not None:
                # This equals `slot`. It only carries the bound to the pass that privatises the array.
                slot = Term(b, b(ops.MIN, slot.node, b(ops.MAX, slot.node, bound.node), hints=(Hint.USUAL_BOUND,)))
            operands = (*cells.index(tree_array, slot, digits), *node.args[len(indices) :])
            return b.emit(node.op, node.type, operands, cells.buffer(tree_array), node.hints)

        if not writes(node):
            return self.loaded(access(cells.find(levels, digits)), tree_array, digits)
        return self.if_allowed(
            levels, digits, lambda: access(cells.activate(levels, digits)), const(tree_array.type, 0)
        )

    def if_allowed(
        self, levels: Sequence[SparseLevel], digits: Digits, write: Callable[[], Node], default: Node
    ) -> Node:
        """Emits `write`, which activates a cell, and returns its value.

        If `qd.no_activate` has named one of the levels, the write is skipped for an inactive cell, and gives `default`.
        """
        if not (kept := [level for level in levels if level in self.no_activate]):
            return write()
        b, cells = self.b, self.cells
        result = b.variable("result", default)
        with b.when(cells.test(kept[-1].path.levels, digits).node):
            for level in kept[-1].path.levels:
                cells.note_active(level, digits, None)
            if (value := write()).type is default.type:  # A store has no value.
                b.store(result, value)
        return b.load(result)

    # ------------------------------------------------------------ boxes

    def _share_slots(self, path: TreePath, first: Sequence[Linear], box: AccessBox, is_written: bool) -> None:
        """Looks up or activates the sparse blocks of a box, and remembers the pool slot of each of its cells.

        A box that is at most one cell longer than a sparse block meets only the sparse blocks of its corners. So only
        the corners are looked up, and each other cell selects among their slots. A larger box is left alone.
        """
        cells, forms = self.cells, self.forms
        levels = list(itertools.takewhile(lambda level: level.pool and not level.lengths, path.levels))
        if not levels or (is_written and any(level in self.no_activate for level in path.levels)):
            return
        block = TreePath(path.digits[len(levels[-1].path.digits) :])
        sizes = [math.prod(block.extents(axis)) for axis in path.axes]
        if any(len(shifts) > size + 1 for shifts, size in zip(box.shifts, sizes)):
            return

        def digits_at(shifts: Sequence[int]) -> Digits:
            return path.split([combined([(index, 1)], n) for index, n in zip(first, shifts)], forms.divide)

        corners = list(itertools.product(*(sorted({shifts[0], shifts[-1]}) for shifts in box.shifts)))
        slots = {corner: cells.find(levels, digits_at(corner)) for corner in corners}
        if is_written:
            b, least = self.b, functools.reduce(lambda x, y: x.apply(ops.MIN, x, y), slots.values())
            variables = {corner: b.variable("slot", slot.node) for corner, slot in slots.items()}
            # The least slot is ZERO_SLOT exactly if some corner has no sparse block yet.
            with cells.rarely(least.eq(ZERO_SLOT)):
                self._activate_corners(levels, path, first, box)
                for corner, variable in variables.items():
                    b.store(variable, cells.find(levels, digits_at(corner), SPARE_SLOT).node)
            for corner, variable in variables.items():
                if cells.loads_again:
                    slots[corner] = cells.find(levels, digits_at(corner), SPARE_SLOT)
                else:
                    slots[corner] = Term(b, b.load(variable))
        # Axis by axis, each cell between two known ones gets the slot of the near one if it lies in the same sparse
        # block, and otherwise that of the far one. `low` and `inner` number the sparse blocks along the axis.
        for axis, (index, shifts, size) in enumerate(zip(first, box.shifts, sizes)):
            low, *inner = (forms.emit(forms.divide(combined([(index, 1)], shift), size)[0]) for shift in shifts)
            for cell in [cell for cell in slots if cell[axis] == shifts[0]]:
                near, far = (slots[(*cell[:axis], shift, *cell[axis + 1 :])] for shift in (shifts[0], shifts[-1]))
                for shift, own in zip(shifts[1:-1], inner):
                    slots[(*cell[:axis], shift, *cell[axis + 1 :])] = own.eq(low).select(near, far)
        for cell, slot in slots.items():
            if is_written:
                cells.note_active(levels[-1], digits_at(cell), slot)
            else:
                cells.note_found(levels[-1], digits_at(cell), slot)

    def _activate_corners(
        self, levels: Sequence[SparseLevel], path: TreePath, first: Sequence[Linear], box: AccessBox
    ) -> None:
        """Emits a loop nest that activates each corner of a box, so that the allocator's code is emitted only once."""
        cells, forms = self.cells, self.forms
        with ExitStack() as loops:
            indices = []
            for index, shifts in zip(first, box.shifts):
                side = forms.of(loops.enter_context(cells.count(0, min(2, len(shifts)))).node, range(2))
                indices.append(combined([(index, 1), (side, len(shifts) - 1)], shifts[0]))
            cells.activate(levels, path.split(indices, forms.divide))
