"""The code for an access to a field's element. Neighbouring accesses share their look-ups."""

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

Crossing = tuple[Node, int, int]  # A digit of the row, the value at which an index enters the next block, the extent.


class ElementEmitter:
    """An access is given as a node on a virtual buffer, with the operands and the hints that it is to have."""

    def __init__(
        self,
        cells: CellEmitter,
        no_activate: Collection[SparseLevel],
        loaded: Callable[[Node, TreeArray, Digits], Node],
    ) -> None:
        """`loaded` gives what the kernel sees of a value that was loaded from a field."""
        self.cells, self.b, self.forms, self.no_activate, self.loaded = cells, cells.b, cells.forms, no_activate, loaded
        self.speculates = False  # Whether a load may reach a little beyond its array, if its value is not used.
        self.usual_slots: dict[
            TreeArray, Term
        ] = {}  # For an array that the loop only accumulates into: a likely bound.

    def access(self, node: Node, tree_array: TreeArray, box: AccessBox | None) -> Node | None:
        forms, path = self.forms, tree_array.path
        indices = [forms.of(index) for index in node.args[: len(path.axes)]]
        found = [forms.crossing(index, path.extents(axis)) for axis, index in zip(path.axes, indices)]
        # Reads along the row are wide loads. Writes are not worth a copy of the allocator for each side of each edge.
        if box and (writes(node) or not any(found)):
            self._share_slots(path, indices, box, writes(node))
        crossings = list({each[0]: each for each in found if each and each[1]}.values())
        if crossings and path.pooled and self.cells.is_known(path.pooled, path.split(indices, forms.divide)):
            return self._element(node, tree_array, indices)
        if self.speculates and node.op is ops.LOAD and tree_array.pool and forms.follows_row(path, indices):
            return self._choose(node, tree_array, indices, crossings)
        return self._branch(node, tree_array, indices, crossings)

    # ------------------------------------------------------------ neighbours along the row

    def _branch(
        self, node: Node, tree_array: TreeArray, indices: Sequence[Linear], crossings: Sequence[Crossing]
    ) -> Node | None:
        """A neighbour along the row lies in one of two blocks. In each, all lanes have the same slot."""
        if not crossings:
            return self._element(node, tree_array, indices)
        b, (digit, edge, extent) = self.b, crossings[0]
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
        """As `_branch`, but every lane loads from both blocks, which needs no mask."""
        if not crossings:
            return self._element(node, tree_array, indices)
        (digit, edge, extent), loads = crossings[0], []
        for values in (range(edge), range(edge, extent)):
            with self.b.into(self.b.region):
                self.forms.of(digit, values)
                loads.append(self._choose(node, tree_array, indices, crossings[1:]))
        return self.b(ops.SELECT, self.b(ops.LT, digit, edge), *loads)

    # ------------------------------------------------------------ one element

    def _element(self, node: Node, tree_array: TreeArray, indices: Sequence[Linear]) -> Node:
        b, cells, levels = self.b, self.cells, tree_array.path.levels
        digits = tree_array.path.split(indices, self.forms.divide)

        def access(slot: Term) -> Node:
            if (bound := self.usual_slots.get(tree_array)) is not None:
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
        """Emits a write that activates a cell. It gives `default` where `qd.no_activate` has it dropped."""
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
        """A box that is no larger than a block meets only the blocks of its corners. Only those are looked up."""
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
            with cells.rarely(least.eq(ZERO_SLOT)):
                self._activate_corners(levels, path, first, box)
                for corner, variable in variables.items():
                    b.store(variable, cells.find(levels, digits_at(corner), SPARE_SLOT).node)
            for corner, variable in variables.items():
                is_fresh = cells.loads_again
                slots[corner] = (
                    cells.find(levels, digits_at(corner), SPARE_SLOT) if is_fresh else Term(b, b.load(variable))
                )
        for axis, (index, shifts, size) in enumerate(zip(first, box.shifts, sizes)):
            low, *inner = (forms.emit(forms.divide(combined([(index, 1)], shift), size)[0]) for shift in shifts)
            for cell in [cell for cell in slots if cell[axis] == shifts[0]]:
                near, far = (slots[(*cell[:axis], shift, *cell[axis + 1 :])] for shift in (shifts[0], shifts[-1]))
                for shift, own in zip(shifts[1:-1], inner):
                    slots[(*cell[:axis], shift, *cell[axis + 1 :])] = own.eq(low).select(near, far)
        for cell, slot in slots.items():
            (cells.note_active if is_written else cells.note_found)(levels[-1], digits_at(cell), slot)

    def _activate_corners(
        self, levels: Sequence[SparseLevel], path: TreePath, first: Sequence[Linear], box: AccessBox
    ) -> None:
        """One loop does it, so that the code for an allocation stands only once."""
        cells, forms = self.cells, self.forms
        with ExitStack() as loops:
            indices = []
            for index, shifts in zip(first, box.shifts):
                side = forms.of(loops.enter_context(cells.count(0, min(2, len(shifts)))).node, range(2))
                indices.append(combined([(index, 1), (side, len(shifts) - 1)], shifts[0]))
            cells.activate(levels, path.split(indices, forms.divide))
