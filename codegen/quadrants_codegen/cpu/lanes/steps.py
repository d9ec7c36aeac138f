"""Vectorises the body of a row for one vector step, and turns its divergent control flow into masks.

A uniform branch or loop stays as it is. A divergent branch is if-converted, so that both arms run under masks:

    if c: a()       =>      if any(mask & c): a() under (mask & c)
    else: b()               if any(mask & ~c): b() under (mask & ~c)

A divergent loop goes on until its last lane has left. An arm that is short and pure runs without the test for an active
lane. Code with any other effect therefore runs only if some lane is active.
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
# An inner row speculates longer arms, since whether any of its few lanes takes an arm is hard to predict.
_SHORT_INNER_ARM = 64


class _MaskedLoop(NamedTuple):
    """The innermost enclosing loop, if its exits have become jumps out of labelled regions.

    If the loop diverges, two slots hold its masks. They are the same slot if the loop has no `continue`.
    """

    again: Label  # The label around one trip.
    end: Label  # The label around the whole loop.
    staying: Buffer | None = None  # The mask of the lanes that have not left the loop.
    running: Buffer | None = None  # The mask of the lanes that have not finished this trip.


class _ControlState(NamedTuple):
    """The control flow at one point of the body: which lanes are active, and where exits lead."""

    mask: Mask
    loop: _MaskedLoop | None = None
    rest: Label | None = None  # The labelled region to leave once no lane is active.


class VectorStep:
    """The emitter of one vector step of a row."""

    def __init__(
        self, values: StepValues, memory: VectorMemory, long_loops: Container[Node], given: Mapping[Node, Node]
    ) -> None:
        """`given` has the values that the caller has already computed for this step.

        `long_loops` has the inner loops whose cost is unknown or large, which LLVM must not unroll.
        """
        self.values, self.memory, self.long_loops, self.given = values, memory, long_loops, given
        self.b, self.v, self.divergence, self.stride = values.b, values.v, values.divergence, values.stride
        # A pure arm that costs at most this runs without a test for an active lane.
        self.short = _SHORT_INNER_ARM if self.divergence.row.attr.is_inner else SHORT_ARM

    def emit(self, mask: Mask) -> None:
        """Emits the row's body for the lanes in `mask`."""
        row = self.divergence.row
        running = slot("running", self.v.mask_type) if self.divergence.diverges(row) else None
        self.trip(row, _MaskedLoop(Label(), Label(), None, running), mask)

    def count_saving(self, region: Region, mask: Mask) -> None:
        """Emits code that adds to `saving` what scalar code would spend on a region, less what vector code spends.

        Only the vector version of a serial loop has that slot. `were_lanes_idle` tests whether it has become negative.
        """
        b, saving = self.b, self.values.saving
        if saving:
            active = b.cast(b(ops.POPCNT, self.v.bits(mask)), i64) if mask else const(i64, self.v.width)
            work = round(sum(map(weight, region)))
            b.store(saving, b(ops.ADD, b.load(saving), b(ops.MUL, b(ops.SUB, active, _COST_OF_MASKED_CODE), work)))

    def region(self, region: Region, state: _ControlState) -> None:
        """Emits a region. After each branch that may exit, the mask loses the lanes that have exited."""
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
                # Outside all divergent branches, `running` is the whole mask. Within an arm, it must be narrowed to the
                # arm's lanes.
                is_whole_trip = state.rest in (state.loop.again, state.loop.end)
                mask = self.v.both(None if is_whole_trip else state.mask, b.load(state.loop.running))
                state = state._replace(mask=mask)
                self.skip_unless_any(state.mask, state.rest)
        self.memory.flush_before(None, state.mask)

    def copy(self, node: Node) -> Node:
        """Emits a node as one scalar node, on behalf of all lanes."""
        return self.b.emit(node.op, node.type, tuple(self.values[arg] for arg in node.args), node.attr, node.hints)

    def skip_unless_any(self, mask: Mask, label: Label | None) -> None:
        """Emits a jump out of a labelled region, which is taken if no lane is active."""
        if mask:
            self.b.exit_if(self.b(ops.NOT, self.v.any(mask)), ops.LEAVE, label)

    def access(self, node: Node, mask: Mask) -> Node | None:
        """Emits an access to a slot or an array, and returns its value if it has one."""
        values = self.values
        is_load = node.op is ops.LOAD
        if node.attr in self.divergence.slots:
            if is_load:
                return values.read(node.attr)
            blend_mask = mask if node in self.divergence.masked else None
            blended = self.v.where(blend_mask, values.vector(node.args[0]), lambda: values.read(node.attr))
            values.write(node.attr, blended)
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
        """Emits an `if`, as a real branch if its condition is uniform, and otherwise as two masked arms."""
        b, v, values, condition = self.b, self.v, self.values, node.args[0]
        if Hint.IS_PLAIN in node.hints and self.divergence.assumes:
            # Full steps only run if the updates are plain.
            self.region(node.regions[0], state)
        elif self.stride(condition) == 0:
            with b.nested(ops.IF, (values[condition],), hints=node.hints) as made:
                # Each lane reports a failure with its own values.
                if Hint.RARE in node.hints and Hint.CHECK in node.hints:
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
                    if not state.mask and is_short_and_pure(region, self.short):
                        # The arm stays in this basic block, so it may use the condition and not the mask.
                        v.conditions[side] = values[condition] if is_first else b(ops.NOT, values[condition])
                    self.arm(node, region, state._replace(mask=v.both(state.mask, side), rest=Label()))

    def arm(self, branch: Node, region: Region, state: _ControlState) -> None:
        """Emits one arm of a divergent branch, under the mask of the lanes that take it."""
        b = self.b
        assert state.mask and state.rest
        if Hint.RARE in branch.hints:
            with b.nested(ops.IF, (self.v.any(state.mask),), hints=(Hint.RARE,)):
                scalarise(self.values, region, branch, state.mask)
        elif branch in self.divergence.exiting:
            with b.labelled(state.rest):
                # Some lane always takes a waterfall loop's branch, and a short arm is not worth the test.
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
        """Returns whether an arm is just the push of a stream compaction, which then runs without a test.

        A push with no active lane is harmless, and whether any lane passes the filter is hard to predict.
        """
        return self.divergence.row.attr.is_inner and [node.op for node in region] == [PUSH]

    def exit(self, node: Node, state: _ControlState) -> None:
        """Emits a `break` or a `continue`. In a divergent loop, it removes the active lanes from the loop's masks."""
        b, loop = self.b, state.loop
        is_break = node.op is ops.BREAK
        if not loop:
            self.copy(node)
        elif not loop.running:
            # This is a `continue` of the row itself, which all lanes take together.
            b.emit(ops.LEAVE, attr=loop.again)
        else:
            others = b(ops.NOT, self.v.active(state.mask))
            masks = [loop.running]
            if is_break and loop.staying and loop.staying is not loop.running:
                masks.insert(0, loop.staying)
            for mask in masks:
                b.store(mask, b(ops.AND, b.load(mask), others))
            b.emit(ops.LEAVE, attr=state.rest)

    # ------------------------------------------------------------ loops

    def loop(self, node: Node, state: _ControlState) -> None:
        """Emits an inner loop, which keeps masks of its remaining lanes if it diverges."""
        b, v, values = self.b, self.v, self.values
        hints = (*node.hints, Hint.AS_WRITTEN)
        if not self.divergence.diverges(node):
            bounds = tuple(values[bound] for bound in node.args)
            with b.nested(node.op, bounds, None, hints if node in self.long_loops else node.hints) as index:
                values.made[node] = index
                self.region(node.regions[0], _ControlState(state.mask))
            return
        staying = b.variable("staying", v.active(state.mask))
        running = slot("running", v.mask_type) if node in self.divergence.continued else staying
        loop = _MaskedLoop(Label(), Label(), staying, running)
        if any(self.stride(bound) != 0 for bound in node.args):
            return self.loop_with_own_bounds(node, loop, staying)
        bounds = tuple(values[bound] for bound in node.args)
        with b.labelled(loop.end), b.nested(node.op, bounds, None, hints) as index:
            values.made[node] = index
            mask = b.load(staying)
            # Without a `continue`, a trip jumps to `end` as soon as its last lane has left, so no test is needed here.
            self.skip_unless_any(None if running is staying else mask, loop.end)
            self.trip(node, loop, mask)

    def loop_with_own_bounds(self, node: Node, loop: _MaskedLoop, staying: Buffer) -> None:
        """Emits a `for` whose bounds differ between lanes. Each lane leaves when its counter reaches its own end."""
        b, v, values = self.b, self.v, self.values
        counter = b.variable("counter", values[node.args[0]])
        with b.labelled(loop.end), b.nested(ops.LOOP, hints=(Hint.AS_WRITTEN,)):
            values.made[node] = b.load(counter)
            has_more = b(ops.LT, values.vector(node), values.vector(node.args[1]))
            mask = b(ops.AND, b.load(staying), v.mask(has_more))
            b.store(staying, mask)
            self.skip_unless_any(mask, loop.end)
            self.trip(node, loop, mask)
            b.store(counter, b(ops.ADD, values[node], 1))

    def trip(self, node: Node, loop: _MaskedLoop, mask: Mask) -> None:
        """Emits one trip of a loop whose exits become jumps. The row's body is emitted as such a trip too."""
        b = self.b
        if loop.running and loop.running is not loop.staying:
            b.store(loop.running, self.v.active(mask))
        if Hint.WATERFALL not in node.hints:  # A waterfall loop is counted at its branch instead.
            self.count_saving(node.regions[0], mask)
        with b.labelled(loop.again):
            # If the loop has no `continue`, a trip without active lanes means that all of them have left the loop.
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
