"""Widening: rewrites each row that has widths as a loop of vector steps. This is the pass that makes vector IR.

    for i in range(a, b) {Row(widths=(16, 8))}      =>      while i < b:
        y[i] = x[min(i + 1, n)]                                 while 16 iterations remain, and no edge is near:
                                                                    y[i : i + 16] = x[i + 1 : i + 17]
                                                                one step of 8 lanes, under a mask

A row with two widths is emitted twice. *Full steps* have every lane active, and assume that they are far from any edge
(see `divergence.py`). *Masked steps* assume nothing, and they run the edges and the tail.

Requires: ops are legalised.
Ensures: no row with widths remains.
"""

from collections import Counter

from quadrants_codegen.cpu.costs import Costs
from quadrants_codegen.cpu.lanes.assumptions import AssumptionTest, cannot_wrap, check_assumptions
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.memory import VectorMemory
from quadrants_codegen.cpu.lanes.steps import VectorStep
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.cpu.lanes.vectors import Mask, VectorBuilder
from quadrants_codegen.cpu.ops import LONGEST_ROW, WERE_LANES_IDLE, is_row
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, const, slot, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import Type, i32, i64, signed, u1, unsigned
from quadrants_codegen.target import Lowering, compiler_pass

_MARGIN = 4  # This many iterations at the end of a row are likely to be at an edge.
# The hints of the loops that this pass makes.
_OWN_LOOP = (Hint.BOOKKEEPING, Hint.AS_WRITTEN)
_NO_WRAP = (Hint.NO_WRAP,)


@compiler_pass(requires=[Property.LEGAL, Property.NO_LEAVE], breaks=[Property.NO_LEAVE])
def widen_rows(kernel: Kernel, lowering: Lowering) -> Kernel:
    rows = [node for node in kernel.nodes() if is_row(node) and node.attr.widths]
    return _Widener(kernel, lowering, rows).kernel(kernel) if rows else kernel


def _mask_element(divergence: Divergence, processor: Processor) -> Type:
    """Returns the type of a mask's lanes.

    That is u1 with mask registers, and otherwise an integer of the size that the row compares most often.
    """
    comparisons = (node for node in walk([divergence.row]) if node.op.result is u1 and divergence.stride(node) != 0)
    sizes = Counter(node.args[0].type.bits for node in comparisons) or Counter([32])
    return u1 if processor.has_mask_registers else signed(max(8, sizes.most_common()[0][0]))


class _Widener(Rewriter):
    """Widens the rows of a task.

    The code around them stays scalar, apart from the slots that the lanes accumulate in.
    """

    def __init__(self, kernel: Kernel, lowering: Lowering, rows: list[Node]) -> None:
        super().__init__()
        self.task = kernel.body
        self.contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
        self.processor: Processor = lowering.target.processor  # type: ignore[attr-defined]
        # Several rows are inner rows, which may accumulate into the same slots. The first row's analysis also serves
        # the code around the rows, so it must know the slots that the others make vary.
        first, *others = rows
        # The analysis of each row without assumptions.
        self.exact = {row: Divergence(self.task, row) for row in others}
        totals = [total for row, each in self.exact.items() for total in each.slots if each.outlives(total, row)]
        divergence = self.exact[first] = Divergence(self.task, first, varying=totals)
        self.costs = Costs()
        self.costs.of(self.task)
        self.mask_element = _mask_element(divergence, self.processor)
        self.outer = StepValues(self.vectors(max(row.attr.widths[0] for row in rows)), divergence, None)
        self.values = self.outer.made
        if any(node.op is WERE_LANES_IDLE for node in kernel.nodes()):
            self.outer.saving = slot("saving", i64)

    def vectors(self, width: int) -> VectorBuilder:
        return VectorBuilder(self.b, width, self.mask_element, self.processor)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        outer = self.outer
        if is_row(node) and node.attr.widths:
            self.row(node, *args)
        # A function's first parameter marks its start, where the saving is reset.
        elif outer.saving and node.op is ops.PARAMETER and not node.attr:
            self.b.store(outer.saving, 0)
            return self.copy(node, args)
        elif outer.saving and node.op is WERE_LANES_IDLE:
            return self.b(ops.LT, self.b.load(outer.saving), 0)
        elif node.op is ops.LOAD and node.attr in outer.divergence.slots:
            return outer.read(node.attr)
        elif node.op is ops.STORE and node.attr in outer.divergence.slots:
            outer.write(node.attr, outer.vector(node.args[0]))
        elif node.op is ops.LANE_REDUCE and outer.stride(node.args[0]) is None:
            return outer.reduce(node, None)
        else:
            return outer.compute(node) if node.op.effect is ops.Effect.PURE else self.copy(node, args)
        return None

    def row(self, row: Node, begin: Node, end: Node) -> None:
        """Emits the loop that alternates between full steps, where they are possible, and one masked step."""
        b = self.b
        *wide, narrow = row.attr.widths
        position = b.variable("position", begin)
        if row.attr.has_full_steps_only:
            values = StepValues(self.vectors(narrow), self.outer.divergence, self.outer)
            return self.steps_until(values, position, begin, end, {})
        hints = (Hint.AS_WRITTEN,) if row.attr.is_inner else _OWN_LOOP  # An inner loop needs safepoints.
        done, again, skipped = Label(), Label(), Label()
        with b.labelled(done), b.nested(ops.LOOP, hints=hints), b.labelled(again):
            if wide:
                with b.labelled(skipped):
                    divergence = Divergence(self.task, row, assumes=True)
                    self.full_steps(StepValues(self.vectors(wide[0]), divergence, self.outer), position, end, skipped)
                    # These full steps may have stopped early, so try for more before falling back on a masked step.
                    if divergence.assumed or row.attr.is_inner:
                        b.emit(ops.LEAVE, attr=again)
            v = self.vectors(narrow)
            values = StepValues(v, self.exact[row], self.outer)
            index = b.load(position)
            b.exit_if(b(ops.EQ, index, end), ops.LEAVE, done)
            # This is `min(end - index, narrow)`. The difference is taken as unsigned, since it may not fit a signed
            # type.
            count = b.bitcast(b(ops.MIN, b.bitcast(b(ops.SUB, end, index), unsigned(end.type.bits)), narrow), end.type)
            mask = v.mask(b(ops.LT, v.integers(i32, range(narrow)), v.splat(b.cast(count, i32))))
            self.step(values, index, mask, {})
            b.store(position, b(ops.ADD, index, count, hints=_NO_WRAP))

    def step(self, values: StepValues, index: Node, mask: Mask, given: dict[Node, Node]) -> None:
        """Emits one vector step, whose lane 0 has the given index."""
        values.made[values.divergence.row] = index
        VectorStep(values, VectorMemory(values, self.contiguity, mask), self.costs.long_loops, given).emit(mask)

    def full_steps(self, values: StepValues, position: Buffer, end: Node, skipped: Label) -> None:
        """Emits as many full steps from `position` as are possible. If none is, the code leaves `skipped`."""
        b, divergence, width = self.b, values.divergence, values.v.width
        for is_plain in dict.fromkeys(node.args[0] for node in walk([divergence.row]) if Hint.IS_PLAIN in node.hints):
            b.exit_if(b(ops.NOT, values[is_plain]), ops.LEAVE, skipped)  # Real atomics gain nothing from full steps.
        start = b.load(position)
        rest = b(ops.SUB, end, start)
        b.exit_if(b(ops.LT, b.bitcast(rest, unsigned(rest.type.bits)), width), ops.LEAVE, skipped)
        if divergence.row.attr.is_inner:  # An inner row may have any length, and needs a safepoint now and then.
            rest = b.bitcast(b(ops.MIN, b.bitcast(rest, unsigned(rest.type.bits)), LONGEST_ROW), rest.type)
        # This rounds down to a multiple of the width, which is a power of two.
        length = b(ops.AND, rest, -width)
        initial: dict[Node, Node] = {}
        if divergence.assumed:
            length, initial = self.speculate(divergence, start, rest, width, skipped)
        self.steps_until(values, position, start, b(ops.ADD, start, length), initial)

    def steps_until(
        self, values: StepValues, position: Buffer, start: Node, stop: Node, initial: dict[Node, Node]
    ) -> None:
        """Emits a loop of at least one full step, from `start` to `stop`.

        `initial` has each assumed value at `start`.
        """
        b, divergence, width = self.b, values.divergence, values.v.width
        invariant = self.invariant_values(values, initial)
        with b.nested(ops.LOOP, hints=_OWN_LOOP):
            index = b.load(position)
            elapsed = b(ops.SUB, index, start, hints=_NO_WRAP)
            given = {
                node: self.advanced(node, first, elapsed, divergence.assumed[node]) for node, first in initial.items()
            }
            self.step(values, index, None, given | invariant)
            following = b(ops.ADD, index, width, hints=_NO_WRAP)
            b.store(position, following)
            b.exit_if(b(ops.EQ, following, stop))

    def invariant_values(self, values: StepValues, initial: dict[Node, Node]) -> dict[Node, Node]:
        """Computes, once for all steps, the values that follow from those that are assumed to be uniform."""
        invariant = {node: first for node, first in initial.items() if not values.divergence.assumed[node]}
        inside = dict.fromkeys(walk([values.divergence.row])) if invariant else {}
        for node in inside:
            is_ready = all(arg in invariant or arg not in inside for arg in node.args)
            if node.op.effect is ops.Effect.PURE and is_ready and not invariant.keys().isdisjoint(node.args):
                if values.stride(node) == 0:
                    operands = tuple(invariant.get(arg) or values[arg] for arg in node.args)
                    invariant[node] = self.b.emit(node.op, node.type, operands, node.attr, node.hints)
        return invariant

    def speculate(
        self, divergence: Divergence, start: Node, rest: Node, width: int, skipped: Label
    ) -> tuple[Node, dict[Node, Node]]:
        """Emits the search for an interval in which the assumptions hold.

        Returns its length, and the values at `start`. The code leaves `skipped` if the assumptions fail within one
        step. Otherwise it tests them up to just short of the row's end, and halves the length until they hold.
        """
        b = self.b
        one_step = const(start.type, width)

        def holds(check: AssumptionTest) -> Node:
            """Emits a test for the interval that begins at `start`, and returns its outcome."""
            self.values[divergence.row] = start
            self.inline(check.code)
            return self.values.get(check.holds, check.holds)

        short = check_assumptions(divergence, one_step)
        b.exit_if(b(ops.NOT, holds(short)), ops.LEAVE, skipped)
        initial = {node: self.values.get(short.first[node], short.first[node]) for node in divergence.assumed}
        farthest = b(ops.MIN, b(ops.SUB, rest, _MARGIN), divergence.shortest_period)
        speculated = b.variable("speculated", farthest)
        with b.nested(ops.LOOP, hints=_OWN_LOOP):
            length = b(ops.MAX, b(ops.AND, b.load(speculated), -width), width)
            b.store(speculated, length)
            b.exit_if(b(ops.EQ, length, width))
            b.exit_if(holds(check_assumptions(divergence, length)))
            b.store(speculated, b(ops.RAW_SHR, length, 1))
        return b.load(speculated), initial

    def advanced(self, assumed: Node, first: Node, elapsed: Node, stride: int) -> Node:
        """Returns an assumed value `elapsed` iterations after the one at which it was `first`."""
        b = self.b
        if not stride:
            return first
        growth = b(ops.MUL, b.cast(elapsed, first.type), stride, hints=_NO_WRAP if first.type.is_signed else ())
        return b(ops.ADD, first, growth, hints=_NO_WRAP if cannot_wrap(assumed) else ())
