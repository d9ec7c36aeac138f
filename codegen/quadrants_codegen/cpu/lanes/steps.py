"""One step of a row: its body, for several iterations at once.

A branch or loop that all lanes take alike stays as it is. Otherwise it is if-converted: both arms run under masks, and
a loop goes on until its last lane has left. An arm is skipped when no lane takes it, unless it is short and pure. So no
code runs unless some lane is active, or else it is pure.
"""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from quadrants_codegen.cpu.costs import SHORT_ARM, is_short_and_pure, weight
from quadrants_codegen.cpu.lanes.memory import VectorMemory
from quadrants_codegen.cpu.lanes.scalarisation import scalarise
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.cpu.lanes.vectors import Mask
from quadrants_codegen.cpu.ops import EACH_LANE, FIRST_ACTIVE, PUSH
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, slot
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import i64

_COST_OF_MASKED_CODE = 3  # As a multiple of what scalar code costs for one lane.
_SHORT_INNER_ARM = 64  # In an inner loop's few lanes, whether any takes an arm is hard to predict.


class _MaskedLoop(NamedTuple):
    """The innermost loop, if it has become blocks. The two slots are one if no lane ever skips the rest of a trip."""

    again: Label  # The block around a trip.
    end: Label  # The block around the loop.
    staying: Buffer | None = None  # If it diverges, the mask of the lanes that have not left it,
    running: Buffer | None = None  # and that of those that have not finished this trip.


class _ControlState(NamedTuple):
    mask: Mask
    loop: _MaskedLoop | None = None
    rest: Label | None = None  # The block to leave once no lane is active.


class VectorStep:
    def __init__(
        self, values: StepValues, memory: VectorMemory, long_loops: Container[Node], given: Mapping[Node, Node]
    ) -> None:
        """`given` has values that are known before the step begins."""
        self.values, self.memory, self.long_loops, self.given = values, memory, long_loops, given
        self.b, self.v, self.divergence, self.stride = values.b, values.v, values.divergence, values.stride
        self.short = _SHORT_INNER_ARM if self.divergence.row.attr.is_inner else SHORT_ARM

    def emit(self, mask: Mask) -> None:
        row = self.divergence.row
        running = slot("running", self.v.mask_type) if self.divergence.diverges(row) else None
        self.trip(row, _MaskedLoop(Label(), Label(), None, running), mask)

    def count_saving(self, region: Region, mask: Mask) -> None:
        """Adds what scalar code would spend on the active lanes of a region, less what vector code spends on them."""
        b, saving = self.b, self.values.saving
        if saving:
            active = b.cast(b(ops.POPCNT, self.v.bits(mask)), i64) if mask else const(i64, self.v.width)
            work = round(sum(map(weight, region)))
            b.store(saving, b(ops.ADD, b.load(saving), b(ops.MUL, b(ops.SUB, active, _COST_OF_MASKED_CODE), work)))

    def region(self, region: Region, state: _ControlState) -> None:
        b, made = self.b, self.values.made
        for node in region:
            if b.has_exited:
                break
            self.memory.flush_before(node, state.mask)
            b.position, effect = node.position, node.op.effect
            if effect is Effect.PURE:
                made[node] = self.given.get(node) or self.values.compute(node)
            elif effect in ops.ACCESSES:
                if value := self.access(node, state.mask):
                    made[node] = value
            elif handler := _HANDLERS.get(node.op):
                handler(self, node, state)
            else:
                made[node] = self.copy(node)
            if node in self.divergence.exiting and state.loop and state.loop.running and not b.has_exited:
                is_whole_trip = state.rest in (state.loop.again, state.loop.end)
                state = state._replace(
                    mask=self.v.both(None if is_whole_trip else state.mask, b.load(state.loop.running))
                )
                self.skip_unless_any(state.mask, state.rest)
        self.memory.flush_before(None, state.mask)

    def copy(self, node: Node) -> Node:
        return self.b.emit(node.op, node.type, tuple(self.values[arg] for arg in node.args), node.attr, node.hints)

    def skip_unless_any(self, mask: Mask, label: Label | None) -> None:
        if mask:
            self.b.exit_if(self.b(ops.NOT, self.v.any(mask)), ops.LEAVE, label)

    def access(self, node: Node, mask: Mask) -> Node | None:
        values, is_load = self.values, node.op is ops.LOAD
        if node.attr in self.divergence.slots:
            if is_load:
                return values.read(node.attr)
            blend_mask = mask if node in self.divergence.masked else None
            values.write(
                node.attr, self.v.where(blend_mask, values.vector(node.args[0]), lambda: values.read(node.attr))
            )
        elif node.attr.is_slot or node.op not in (ops.LOAD, ops.STORE) or not self.memory.differs(node):
            return self.copy(node)
        elif is_load:
            return self.memory.load(node, mask)
        else:
            self.memory.store(node, mask)
        return None

    def reduce(self, node: Node, state: _ControlState) -> None:
        self.values.made[node] = self.values.reduce(node, state.mask)

    def first_active(self, node: Node, state: _ControlState) -> None:
        v, value = self.v, self.values[node.args[0]]
        if self.stride(node.args[0]) != 0:
            value = v.extract(self.values.vector(node.args[0]), v.first_active(v.bits(state.mask)) if state.mask else 0)
        self.values.made[node] = value

    # ------------------------------------------------------------ branches

    def branch(self, node: Node, state: _ControlState) -> None:
        b, v, values, condition = self.b, self.v, self.values, node.args[0]
        if Hint.IS_PLAIN in node.hints and self.divergence.assumes:
            self.region(node.regions[0], state)
        elif self.stride(condition) == 0:
            with b.nested(ops.IF, (values[condition],), hints=node.hints) as made:
                if Hint.RARE in node.hints and Hint.CHECK in node.hints:  # Each lane has a message of its own.
                    scalarise(values, node.regions[0], node, state.mask)
                else:
                    self.region(node.regions[0], state)
            with b.otherwise(made):
                self.region(node.regions[1], state)
        else:
            taken = values.mask(condition)
            for region, is_first in zip(node.regions, (True, False)):
                if region:
                    side = taken if is_first else b(ops.NOT, taken)
                    if not state.mask and is_short_and_pure(
                        region, self.short
                    ):  # No basic block ends, so LLVM may as well see it.
                        v.conditions[side] = values[condition] if is_first else b(ops.NOT, values[condition])
                    self.arm(node, region, state._replace(mask=v.both(state.mask, side), rest=Label()))

    def arm(self, branch: Node, region: Region, state: _ControlState) -> None:
        b = self.b
        assert state.mask and state.rest
        if Hint.RARE in branch.hints:
            with b.nested(ops.IF, (self.v.any(state.mask),), hints=(Hint.RARE,)):
                scalarise(self.values, region, branch, state.mask)
        elif branch in self.divergence.exiting:
            with b.labelled(state.rest):
                is_taken = Hint.WATERFALL in branch.hints or is_short_and_pure(region, self.short)
                self.skip_unless_any(None if is_taken else state.mask, state.rest)
                if Hint.WATERFALL in branch.hints:
                    self.count_saving(region, state.mask)
                self.region(region, state)
        elif is_short_and_pure(region, self.short) or self.only_pushes(region):
            self.region(region, state)
        else:
            with b.when(self.v.any(state.mask)):
                self.region(region, state)

    def only_pushes(self, region: Region) -> bool:
        """A push for no lane is harmless, and whether any entry of a short list passes a filter is hard to predict."""
        return self.divergence.row.attr.is_inner and [node.op for node in region] == [PUSH]

    def exit(self, node: Node, state: _ControlState) -> None:
        b, loop, is_break = self.b, state.loop, node.op is ops.BREAK
        if not loop:
            self.copy(node)
        elif not loop.running:
            b.emit(ops.LEAVE, attr=loop.again)
        else:
            others = b(ops.NOT, self.v.active(state.mask))
            for mask in dict.fromkeys(filter(None, (loop.staying if is_break else None, loop.running))):
                b.store(mask, b(ops.AND, b.load(mask), others))
            b.emit(ops.LEAVE, attr=state.rest)

    # ------------------------------------------------------------ loops

    def loop(self, node: Node, state: _ControlState) -> None:
        b, v, values = self.b, self.v, self.values
        hints = (*node.hints, Hint.AS_WRITTEN)
        if not self.divergence.diverges(node):
            bounds = tuple(values[bound] for bound in node.args)
            with b.nested(node.op, bounds, None, hints if node in self.long_loops else node.hints) as values.made[node]:
                self.region(node.regions[0], _ControlState(state.mask))
            return
        staying = b.variable("staying", v.active(state.mask))
        running = slot("running", v.mask_type) if node in self.divergence.continued else staying
        loop = _MaskedLoop(Label(), Label(), staying, running)
        if any(self.stride(bound) != 0 for bound in node.args):
            return self.loop_with_own_bounds(node, loop, staying)
        bounds = tuple(values[bound] for bound in node.args)
        with b.labelled(loop.end), b.nested(node.op, bounds, None, hints) as values.made[node]:
            mask = b.load(staying)
            self.skip_unless_any(None if running is staying else mask, loop.end)
            self.trip(node, loop, mask)

    def loop_with_own_bounds(self, node: Node, loop: _MaskedLoop, staying: Buffer) -> None:
        b, v, values = self.b, self.v, self.values
        counter = b.variable("counter", values[node.args[0]])
        with b.labelled(loop.end), b.nested(ops.LOOP, hints=(Hint.AS_WRITTEN,)):
            values.made[node] = b.load(counter)
            has_more = b(ops.LT, values.vector(node), values.vector(node.args[1]))
            b.store(staying, mask := b(ops.AND, b.load(staying), v.mask(has_more)))
            self.skip_unless_any(mask, loop.end)
            self.trip(node, loop, mask)
            b.store(counter, b(ops.ADD, values[node], 1))

    def trip(self, node: Node, loop: _MaskedLoop, mask: Mask) -> None:
        b = self.b
        if loop.running and loop.running is not loop.staying:
            b.store(loop.running, self.v.active(mask))
        if Hint.WATERFALL not in node.hints:  # A waterfall loop is counted at its branch instead.
            self.count_saving(node.regions[0], mask)
        with b.labelled(loop.again):
            rest = loop.end if loop.running and loop.running is loop.staying else loop.again
            self.region(node.regions[0], _ControlState(mask, loop, rest))


_HANDLERS: dict[ops.Op, Callable[[VectorStep, Node, _ControlState], None]] = {
    ops.IF: VectorStep.branch,
    ops.LOOP: VectorStep.loop,
    ops.FOR: VectorStep.loop,
    ops.BREAK: VectorStep.exit,
    ops.CONTINUE: VectorStep.exit,
    ops.LANE_REDUCE: VectorStep.reduce,
    FIRST_ACTIVE: VectorStep.first_active,
    EACH_LANE: lambda step, node, state: scalarise(step.values, node.regions[0], node, state.mask),
    PUSH: lambda step, node, state: step.memory.push(node, state.mask),
}
