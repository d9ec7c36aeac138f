"""Rewrites the accesses to virtual buffers into accesses to the arrays of sparse trees.

Requires: no calls, but those of composite functions, and slots forwarded. Ensures: no virtual buffer remains, a
parallel loop over a node runs over the node's active blocks, and garbage is collected after the loop that made it.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack

from quadrants._sparse import collection
from quadrants._sparse.boxes import Box, find_boxes
from quadrants._sparse.cells import Cells, Digits
from quadrants._sparse.forms import ScopedBuilder, combined
from quadrants._sparse.levels import Level, Lineage, Store
from quadrants._sparse.pools import ZEROS
from quadrants._sparse.virtual import Meaning, Role
from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, ParallelOptions, Position
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, is_const, slot, walk, writes
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u1, void


class Lowerer(Rewriter):
    b: ScopedBuilder

    def __init__(
        self,
        meanings: Mapping[Buffer, Meaning],
        unactivated: Collection[Level],
        buffer: Callable[[Store], Buffer],
        options: ParallelOptions,
    ) -> None:
        """`options` are for the loops that are added."""
        super().__init__()
        self.b, self.meanings, self.unactivated, self.options = ScopedBuilder(), meanings, unactivated, options
        self.cells = Cells(self.b, buffer, self.fail)
        self.forms = self.cells.forms
        self.boxes: dict[Node, Box] = {}
        self.garbage: dict[Level, None] = {}  # The pools to collect before the next parallel loop.
        self.lists: dict[Level, None] = {}  # Those to collect at the end of the kernel.
        self.failure: Buffer | None = None  # In a parallel loop, the number of a message in `failures`, from 1.
        self.failures: dict[tuple[str, Position | None], int] = {}
        self.indices: list[Node] = []  # In a loop over blocks, the logical ones,
        self.marker: Node | None = None  # and the load that has marked that loop.

    def body(self, region: Region) -> Region:
        with self.b.into([]) as made:
            self.inline(region)
            self.garbage |= self.lists
            self.collect()
        return made

    def inline(self, region: Region) -> None:
        self.boxes |= find_boxes(region, self.meanings)
        super().inline(region)
        if self.garbage and not self.failure and any(node.op is ops.PARALLEL for node in region):
            self.collect()

    def meaning(self, node: Node) -> Meaning | None:
        return self.meanings.get(node.attr) if node.op.effect in ops.ACCESSES else None

    def deactivates(self, node: Node) -> bool:
        meaning = self.meaning(node)
        return bool(meaning and not meaning.store and node.op is ops.STORE and is_const(node.args[-1], 0))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        order = self.forms.order
        for arg in args:
            order.setdefault(arg, len(order))
        if node is self.marker:
            return const(u1, True)
        if meaning := self.meaning(node):
            return self.virtual_access(node, args, meaning)
        if node.op is ops.INDEX and self.indices:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op in (*ops.LOOPS, ops.PARALLEL):
            self.cells.epoch += any(map(self.deactivates, walk([node])))
        if node.op is ops.PARALLEL:
            self.parallel(node, args)
        elif node.op is ops.FOR and args[0].op is args[1].op is ops.CONST and args[0].attr < args[1].attr:
            with self.b.nested(ops.FOR, args, node.attr, node.hints) as self.values[node]:
                self.forms.of(self.values[node], range(args[0].attr, args[1].attr))
                self.inline(node.regions[0])
        else:
            return self.copy(node, args)
        return None

    # ------------------------------------------------------------ parallel loops

    def collect(self) -> None:
        for level in self.garbage if not self.b.has_exited else ():
            collection.collect(self.cells, level, self.options)
            self.cells.epoch += 1
        self.garbage = {}

    def fail(self, condition: Term, text: str) -> None:
        """A lane that left its loop here would cost all the others a mask, so the launch fails after the loop."""
        b = self.b
        if is_const(condition.node, 0):
            return
        if not self.failure:
            with b.when(condition.node):
                b.emit(ops.FAIL, attr=Message((text,), b.position))
            return
        with b.when(condition.node):
            number = self.failures.setdefault((text, b.position), len(self.failures) + 1)
            b.access(ops.ATOMIC_CAS, self.failure, (), 0, number)

    def parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
        b, position = self.b, self.b.position
        self.collect()
        start, self.failure, self.failures = len(b.region), (failure := slot("failure", i32)), {}
        is_marker = (
            node for node in loop.regions[0] if (meaning := self.meaning(node)) and meaning.role is Role.VISITS
        )
        if marker := next(is_marker, None):
            self.over_blocks(loop, marker)
        else:
            self.copy(loop, args)
        self.failure = None
        if self.failures:
            b.region.insert(start, Node(ops.STORE, void, (const(i32, 0),), failure, (), position))
        number = Term(b, b.load(failure)) if self.failures else None
        for (text, b.position), code in self.failures.items():
            assert number
            self.fail(number.eq(code), text)
        b.position = position
        self.collect()

    def listed(self, level: Level, end: Term) -> Callable[[Term], Term]:
        """Gives what tells `Cells.live_cells` for a slot, as it was before the loop."""
        collection.list_blocks(self.cells, level, end, self.options)
        return lambda slot: self.cells.at(ops.LOAD, level.listed, slot)

    def over_blocks(self, loop: Node, marker: Node) -> None:
        b, cells, forms, lineage = self.b, self.cells, self.forms, self.meanings[marker.attr].lineage
        self.observe(lineage.levels[-1])
        end = cells.end(owner) if (owner := lineage.owner) else None
        listed = self.listed(owner, end) if owner and end else None
        with collection.over_slots(cells, end, lineage.block, loop.attr) as (slot, *counters):
            inner = [forms.of(counter.node, range(extent)) for counter, extent in zip(counters, lineage.block)]
            index: dict[int, Linear] = {}
            if owner and listed:
                b.exit_if((count := listed(slot)).eq(0).node, ops.CONTINUE)
                if owner.lengths:
                    b.exit_if((counters[0] >= count).node, ops.CONTINUE)
                index = dict(zip(owner.cell.axes, cells.origin(owner, slot)))
            for (axis, extent), counter in zip(lineage.digits[lineage.cut :], inner):
                index[axis] = combined([(index[axis], extent), (counter, 1)]) if axis in index else counter
            logical = [index[axis] for axis in lineage.axes]
            forms.row = (counters[-1].node, lineage.block[-1]) if counters else None
            digits = lineage.split(logical, forms.divide)
            if flags := lineage.levels[-1].flags:
                b.exit_if(cells.at(ops.LOAD, flags, slot, digits).eq(0).node, ops.CONTINUE)
            if not any(map(self.deactivates, walk([loop]))):
                for level in lineage.levels:
                    cells.note_active(level, digits, slot if level.lineage.owner is owner else None)
            self.marker, self.indices = marker, [forms.emit(form).node for form in logical]
            self.inline(loop.regions[0])
        self.marker, self.indices, forms.row = None, [], None

    # ------------------------------------------------------------ accesses

    def observe(self, level: Level) -> None:
        """Told that what the kernel does depends on which of a level's cells are active."""

    def activates(self, level: Level) -> bool:
        """Asked before the code that activates a cell of the level."""
        if level.lengths:
            self.lists[level] = None
        return True

    def virtual_access(self, node: Node, args: tuple[Node, ...], meaning: Meaning) -> Node | None:
        b, forms, lineage = self.b, self.forms, meaning.lineage
        indices = [forms.of(index) for index in args[: len(lineage.axes)]]
        if not meaning.store:
            return self.activity(node, meaning, lineage.split(indices, forms.divide))
        if box := self.boxes.get(node):
            self.activate_box(lineage, indices, box)
        crossings = (forms.crossing(index, lineage.extents(axis)) for axis, index in zip(lineage.axes, indices))
        if not (crossing := next(filter(None, crossings), None)) or not forms.row:
            return self.element(node, args, meaning.store, indices)
        # A neighbour along the row lies in one of two blocks. In each, it has one slot for all lanes.
        counter, length = forms.row
        result = None if node.op is ops.STORE else b.variable("neighbour", const(node.type, 0))
        with b.when(b(ops.LT, counter, crossing)) as branch:
            pass
        for arm, values in zip(branch.regions, (range(crossing), range(crossing, length))):
            with b.into(arm):
                forms.of(counter, values)
                value = self.element(node, args, meaning.store, indices)
                if result:
                    b.store(result, value)
        return b.load(result) if result else None

    def element(self, node: Node, args: tuple[Node, ...], store: Store, indices: Sequence[Linear]) -> Node:
        b, cells, levels = self.b, self.cells, store.lineage.levels
        digits = store.lineage.split(indices, self.forms.divide)

        def access(slot: Term) -> Node:
            # A loop over blocks has no order that a program could rely on, so its races may have lanes.
            hints = node.hints + (Hint.WAS_ATOMIC,) * (node.op is ops.STORE and self.marker is not None)
            operands = (*cells.index(store, slot, digits), *args[len(indices) :])
            return b.emit(node.op, node.type, operands, cells.buffer(store), hints)

        if not writes(node):
            return self.loaded(access(cells.find(levels, digits)), store, digits)
        if not (kept := [level for level in levels if level in self.unactivated]):
            return access(cells.activate(levels, digits, self.activates))
        self.observe(kept[-1])
        old = b.variable("old", const(store.type, 0))
        with b.when(cells.is_active(kept[-1].lineage.levels, digits).node):
            for level in kept[-1].lineage.levels:
                cells.note_active(level, digits, None)
            value = access(cells.activate(levels, digits, self.activates))
            if node.op is not ops.STORE:
                b.store(old, value)
        return b.load(old)

    def loaded(self, value: Node, store: Store, digits: Digits) -> Node:
        """What the kernel sees of a value that was loaded from a field."""
        return value

    def activity(self, node: Node, meaning: Meaning, digits: Digits) -> Node | None:
        cells, (role, lineage, level, _) = self.cells, meaning
        if self.deactivates(node):
            self.deactivate(level, digits)
        elif node.op is ops.STORE:
            cells.activate(lineage.levels, digits, self.activates)
        elif node.op is ops.ATOMIC_ADD:
            parent = cells.activate(lineage.levels, digits, self.activates)
            self.activates(level)
            return cells.reserve(level, parent, digits).node
        elif role is Role.LENGTH:
            self.observe(level)
            length = cells.at(ops.LOAD, level.lengths, cells.find(lineage.levels, digits), digits)
            return length.apply(ops.MIN, length, level.longest).node  # An append that fails overshoots for a moment.
        else:
            self.observe(level)
            return cells.is_active(lineage.levels, digits).node
        return None

    def deactivate(self, level: Level, digits: Digits) -> None:
        self.cells.deactivate(level, digits)
        self.garbage |= dict.fromkeys([level] * bool(level.pool and not level.lengths) + level.owners_below())

    def activate_box(self, lineage: Lineage, first: Sequence[Linear], box: Box) -> None:
        """The corners tell whether all blocks are active. If not, one loop activates them for all the writes."""
        cells, forms = self.cells, self.forms
        levels = list(itertools.takewhile(lambda level: level.pool and not level.lengths, lineage.levels))
        if (
            not levels
            or any(level in self.unactivated for level in lineage.levels)
            or not all(map(self.activates, levels))
        ):
            return
        block = Lineage(lineage.digits[len(levels[-1].lineage.digits) :])
        if any(len(shifts) > math.prod(block.extents(axis)) + 1 for axis, shifts in zip(lineage.axes, box.shifts)):
            return

        def digits_at(shifts: Sequence[int]) -> Digits:
            return lineage.split([combined([(index, 1)], n) for index, n in zip(first, shifts)], forms.divide)

        corners = itertools.product(*(sorted({shifts[0], shifts[-1]}) for shifts in box.shifts))
        least, *others = (cells.find(levels, digits_at(corner)) for corner in corners)
        for other in others:
            least = least.apply(ops.MIN, least, other)
        with cells.rarely(least.eq(ZEROS)), ExitStack() as loops:
            indices = []
            for index, shifts in zip(first, box.shifts):
                side = forms.of(loops.enter_context(cells.count(0, min(2, len(shifts)))).node, range(2))
                indices.append(combined([(index, 1), (side, len(shifts) - 1)], shifts[0]))
            cells.activate(levels, lineage.split(indices, forms.divide), self.activates)
        for digits in map(digits_at, itertools.product(*box.shifts)):
            for level in levels:
                if not cells.is_known(level, digits):
                    cells.note_active(level, digits, None)
