"""Divergence analysis: finds how values and control flow differ between the lanes of a row.

Each value gets a *stride*, which describes the active lanes only. In a row over `i`:

    n, x[0]             uniform     stride 0
    2 * i + n           linear      stride 2: lane k has lane 0's value plus 2 * k
    x[i], i * i         varying     stride None

A varying value may have a *usual stride*, as `min(i + 1, n)` has. That is a guess, which the generated code tests in
each step before it relies on it.

Most steps of a row are far from any *edge*, which is an index at which such a value jumps or bends. Between edges,
`min(i + 1, n)` and `i % n` are linear, and `i < n` and `i // n` are uniform. With `assumes`, the analysis takes this
for granted of every value that can be computed before the step, and `assumptions.py` builds the test for it.
"""

from collections.abc import Iterable

from quadrants_codegen.analysis.control import Arm, local_scopes
from quadrants_codegen.cpu.costs import DIVISIONS
from quadrants_codegen.cpu.ops import EACH_LANE, LONGEST_ROW
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, is_source_loop, walk, writes
from quadrants_codegen.ir.ops import Effect

# A value whose stride reaches this limit counts as varying. Below it, a value changes by less than 2^31 over a whole
# row. A 32-bit value therefore cannot wrap around and then pass its starting point again, and `assumptions.py` can
# detect wrapping by comparing the value at the two ends of an interval.
_LONGEST_STRIDE = 1 << 18
# Between its edges, a clamp keeps the stride of an operand. So does a cycle, but its edges recur in every period.
_CLAMPS = (ops.MIN, ops.MAX, ops.SELECT)
_CYCLES = (ops.FLOOR_MOD, ops.TRUNC_MOD, ops.AND, ops.ABS)
_COMPARISONS = (ops.LT, ops.LE, ops.EQ, ops.NE)
# A cycle gets a usual stride only if its constant is at least this. A usual stride need only hold for one step, and
# `i & 31` has the period of the widest step.
_LEAST_CYCLE_CONSTANT = 31
# An assumption needs more iterations between edges than that, since several steps must repay the test of an interval.
_SHORTEST_PERIOD = 64
# The steps of a row with inner loops are so slow that a test before each step adds little. There, any period will do
# that is a multiple of this many lanes, as those of the indices `i // 8` and `i % 8` into a tiled array are.
_NARROWEST_STEP = 8
_UNKNOWN_PERIOD = 1 << 18  # The period that is assumed for a divisor that is not a constant.

Strides = dict[Node, int | None]  # A value that has no entry is uniform.


def _period(node: Node) -> int | None:
    """Returns the distance between the edges of a division, a remainder, or a shift or mask that acts as one.

    An unknown divisor is assumed to be large. The result is None for any other op.
    """
    divisor = node.args[-1]
    known = int(divisor.attr) if divisor.op is ops.CONST else None
    if node.op in DIVISIONS:
        return _UNKNOWN_PERIOD if known is None else known
    if node.op is ops.AND and known is not None and known & (known + 1) == 0:  # The mask is 2^k - 1.
        return known + 1
    if node.op in (ops.SHR, ops.RAW_SHR) and known and 0 < known < node.type.bits:
        return 1 << known
    return None


class Divergence:
    """The result of the divergence analysis of one row. The constructor iterates to a fixed point."""

    def __init__(self, task: Region, row: Node, assumes: bool = False, varying: Iterable[Buffer] = ()) -> None:
        """Analyses `row`, which is a `for` loop somewhere within `task`.

        `varying` has the slots that are known to differ between lanes, since other rows accumulate in them.
        """
        self.row, self.assumes = row, assumes
        self.has_loops = assumes and any(map(is_source_loop, walk(row.regions[0])))
        # Guesses at extents that only the launch knows. If `x` is likely to have 3 columns, the offset `i * x.shape[1]`
        # is assumed to have stride 3. The guess is tested at run time, as every assumption is.
        self.likely_extents = dict(row.attr.likely_extents) if assumes else {}

        # What is found about values.
        self.strides: Strides = {}  # The stride of each value that is not uniform. No entry is 0.
        self.usual: Strides = {}  # The usual stride of each value in `strides`, if it has one.
        self.assumed: dict[Node, int] = {}  # The values that are assumed to be between their edges, with their strides.
        # The values that cannot be computed before a step: they vary, or depend on an access or a loop in the row.
        self.computed_in_step: set[Node] = set()
        # Neither a step nor a tested interval may be longer than this, or it could not stay between two edges.
        self.shortest_period = LONGEST_ROW

        # What is found about locals. A local that is in neither `slots` nor `arrays` stays one scalar copy, which all
        # lanes share.
        # The slots whose value may differ between lanes, and which so become vectors. Each maps to its usual stride.
        self.slots: dict[Buffer, int | None] = dict.fromkeys(varying)
        self.chasing: set[Buffer] = set()  # Those of `slots` that chase pointers, as in `r = parent[r]`.
        self.arrays: set[Buffer] = set()  # The local arrays whose contents may differ, so that each lane needs a copy.
        self.masked: set[Node] = set()  # The stores to slots that must leave the inactive lanes unchanged.

        # What is found about control flow.
        self.divergent_breaks: set[Node] = set()  # The loops that some lanes leave before others.
        self.divergent_continues: set[Node] = set()  # The loops in which some lanes `continue` while others go on.
        self.continued: set[Node] = set()  # The loops that have a `continue` of their own, whether it diverges or not.
        # The `if` nodes that hold a `break` or a `continue` of the loop around them. After such an `if`, fewer lanes
        # may be active than before it.
        self.exiting: set[Node] = set()

        # For each local, the regions around all of its accesses, and those around all of its reads.
        self.scopes = local_scopes(task)
        self.readers = local_scopes(task, lambda access: access.op is not ops.STORE)
        # A visit goes in program order, and only these collections carry a finding back to earlier nodes. They never
        # lose a member, so if a visit leaves their sizes alone, another visit would find the same strides. A slot's
        # usual stride may still be changing then, but that is only a guess.
        growing = self.slots, self.chasing, self.arrays, self.divergent_breaks, self.divergent_continues
        while True:
            sizes = list(map(len, growing))
            self.visit(task, ())
            if list(map(len, growing)) == sizes:
                break

    def stride(self, value: Node) -> int | None:
        """Returns 0 for a uniform value, the stride of a linear one, and None for a varying one."""
        return self.strides.get(value, 0)

    def has_uniform_operands(self, node: Node) -> bool:
        return self.strides.keys().isdisjoint(node.args)

    def diverges(self, loop: Node) -> bool:
        """Returns whether the active lanes may change during a loop."""
        return loop in self.divergent_breaks or loop in self.divergent_continues

    def outlives(self, slot: Buffer, construct: Node) -> bool:
        """Returns whether a slot is accessed anywhere outside a construct."""
        return all(owner is not construct for owner, _ in self.scopes[slot])

    def visit(self, region: Region, path: tuple[Arm, ...]) -> None:
        """Analyses a region once. `path` has the regions around it, from the outermost to itself."""
        in_row = any(owner is self.row for owner, _ in path)
        # Nothing is assumed about the values in a failure's message.
        is_failing = in_row and Hint.CHECK in path[-1][0].hints
        for node in region:
            effect = node.op.effect
            if in_row and (is_failing or effect is not Effect.PURE or not self.computed_in_step.isdisjoint(node.args)):
                self.computed_in_step.add(node)
            if effect is Effect.PURE:
                if not self.has_uniform_operands(node):
                    self.compute(node)
            elif effect is Effect.EXIT:
                self.exit(node, path)
            elif effect in ops.ACCESSES:
                self.access(node, path, in_row)
            elif node is self.row:
                self.record(node, 1, 1)
            elif node.op is ops.FOR and not self.has_uniform_operands(node):
                # The lanes may reach their ends in different trips, which is as if each left by a `break`. All active
                # lanes have made equally many trips, so the counter has the stride of its first value.
                self.divergent_breaks.add(node)
                self.record(node, self.stride(node.args[0]), self.usual.get(node.args[0], 0))
            for arm, inner in enumerate(node.regions):
                self.visit(inner, (*path, (node, arm)))

    def compute(self, node: Node) -> None:
        """Analyses a pure op that has an operand that is not uniform."""
        stride = self.linear(node, self.strides)
        if stride is None and self.assumes and node not in self.computed_in_step:
            stride = self.piecewise(node)
            if stride is not None:
                self.assumed[node] = stride
        if stride is None:
            self.computed_in_step.add(node)
        self.record(node, stride, self.usual_stride(node))

    def piecewise(self, node: Node) -> int | None:
        """Returns the stride that an op has between its edges, or None if that is not worth assuming.

        No operand is varying, and at least one is linear. A wrong answer costs only speed, since it fails its test.
        """
        op = node.op
        strides = [self.stride(arg) or 0 for arg in node.args]  # No stride is None, and `or 0` tells mypy so.
        moving = [stride for stride in strides if stride]  # The strides of the linear operands.
        if op is ops.SELECT:  # It is expected to pick its linear operand, or the last one if both are linear.
            return moving[-1]
        if len(moving) > 1 or not node.args[0].type.is_integer:
            return None
        if op in _COMPARISONS:
            return 0
        if op in (ops.MIN, ops.MAX) or (op is ops.CAST and node.type.is_integer and node.type.bits >= 32):
            return moving[0]  # The edge of a cast is where its operand wraps around.
        if op is ops.MUL and node.args[1].op is ops.ARGUMENT and (extent := self.likely_extents.get(node.args[1].attr)):
            return moving[0] * extent if abs(moving[0] * extent) < _LONGEST_STRIDE else None
        period = _period(node)
        if period and self.has_loops and period % _NARROWEST_STEP == 0 and node.args[0] is self.row:
            # A step's width is a power of two, and steps fit between the edges if it divides the period. The largest
            # such width is the period's lowest set bit.
            self.shortest_period = min(self.shortest_period, period & -period)
        elif period is None or not strides[0] or period < _SHORTEST_PERIOD * abs(moving[0]):
            return None  # The op is not periodic in its first operand, or its edges are too close together.
        # Between edges, a remainder follows its operand, and a quotient is constant.
        return moving[0] if op in (ops.AND, ops.FLOOR_MOD, ops.TRUNC_MOD) else 0

    def record(self, value: Node, stride: int | None, usual: int | None = None) -> None:
        """Records a value's stride and its usual stride. A linear value's usual stride is its stride."""
        if stride != 0:
            self.strides[value] = stride
            self.usual[value] = stride or usual or None

    def linear(self, node: Node, strides: Strides) -> int | None:
        """Returns the stride of a pure op, given those of its operands in `strides`, or None if it is not linear."""
        op, last = node.op, node.args[-1]
        # These are the strides of the first operand and of the last.
        a, b = strides.get(node.args[0], 0), strides.get(last, 0)
        if a is None or b is None or not node.type.is_integer or node.type.bits < 32:
            return None
        known = [int(arg.attr) for arg in node.args if arg.op is ops.CONST]
        if op is ops.SELECT:
            # The condition must be uniform, and the two choices must have the same stride.
            return b if a == 0 and strides.get(node.args[1], 0) == b else None
        if op is ops.CAST:  # A widening cast keeps the stride only if no active lane has wrapped around.
            is_safe = node.type.bits <= last.type.bits or last is self.row
            return a if is_safe or (Hint.IN_BOUNDS in node.hints and last.type.is_signed) else None
        if op is ops.ADD:
            stride = a + b
        elif op is ops.SUB:
            stride = a - b
        elif op is ops.NEG:
            stride = -a
        elif op is ops.MUL and known:
            stride = (a + b) * known[0]  # The constant has stride 0, so `a + b` is the stride of the other operand.
        # A longer shift would exceed `_LONGEST_STRIDE` anyway, and might exceed the type's width too.
        elif op in (ops.SHL, ops.RAW_SHL) and last.op is ops.CONST and 0 <= known[-1] < 20:
            stride = a << known[-1]
        else:
            return None
        return stride if abs(stride) < _LONGEST_STRIDE else None

    def usual_stride(self, node: Node) -> int | None:
        """Returns a guess at the stride of a pure op.

        A clamp or a long cycle is expected to keep its operand's stride.
        """
        if node.op not in _CLAMPS + _CYCLES or not node.type.is_integer:
            return self.linear(node, self.usual)
        operands = node.args[1:] if node.op is ops.SELECT else node.args
        strides = {self.usual[arg] for arg in operands if arg in self.usual}
        constants = (arg.attr for arg in node.args if arg.op is ops.CONST)
        is_short_cycle = node.op in _CYCLES and any(constant < _LEAST_CYCLE_CONSTANT for constant in constants)
        return strides.pop() if len(strides) == 1 and not is_short_cycle else None

    def exit(self, node: Node, path: tuple[Arm, ...]) -> None:
        """Records a `break` or a `continue`. It makes its loop divergent if a branch between the two is not uniform."""
        is_divergent = False
        for owner, _ in reversed(path):
            # This is the loop that the exit belongs to.
            if owner.op is not ops.IF:
                if node.op is ops.CONTINUE:
                    self.continued.add(owner)
                if is_divergent and node.op is ops.BREAK:
                    self.divergent_breaks.add(owner)
                elif is_divergent:
                    self.divergent_continues.add(owner)
                return
            self.exiting.add(owner)
            is_divergent |= not self.has_uniform_operands(owner)

    def access(self, node: Node, path: tuple[Arm, ...], in_row: bool) -> None:
        """Records whether an access makes its local vary, and whether its own value varies."""
        buffer = node.attr
        if buffer.is_slot and node.op is ops.STORE:
            if self.must_preserve_inactive_lanes(buffer, path):
                self.masked.add(node)
            if node in self.masked or not self.has_uniform_operands(node):
                usual = self.usual.get(node.args[0])
                # A slot keeps the first usual stride that is stored in it, as `r` would after `r = i`. If the slot is
                # also loaded from an array, as in `r = parent[r]`, that guess would mostly fail, so it is dropped.
                if not usual and node.args[0].op is ops.LOAD and node.args[0].indices:
                    self.chasing.add(buffer)
                self.slots[buffer] = None if buffer in self.chasing else self.slots.get(buffer) or usual
        elif buffer.is_slot:
            if buffer in self.slots:
                self.record(node, None, self.slots[buffer])
        elif in_row:
            differs = not self.has_uniform_operands(node)
            is_update = node.op.effect is Effect.UPDATE
            writes_local = buffer.space is Space.LOCAL and writes(node)
            if writes_local and (differs or is_update or self.must_preserve_inactive_lanes(buffer, path)):
                self.arrays.add(buffer)
            # Even with uniform operands, each lane gets its own result from its copy of a local array, or from an
            # atomic. The exception is the compare-and-swap in a RETRY loop. That loop is the legalised form of an
            # atomic, and it must stay uniform if `vectorise` has arranged to do the atomic once for all lanes.
            has_result_per_lane = buffer in self.arrays or (is_update and Hint.RETRY not in path[-1][0].hints)
            if node.op is not ops.STORE and (has_result_per_lane or differs):
                self.record(node, None)

    def must_preserve_inactive_lanes(self, slot: Buffer, path: tuple[Arm, ...]) -> bool:
        """Returns whether a lane that is inactive at `path` may later read a slot or a local array.

        Only the constructs between the local's scope and `path` matter. A lane that skips the whole scope skips the
        reads too.
        """
        is_outermost = True  # Whether no loop within the local's scope is around `owner`.
        for arm in path[len(self.scopes[slot]) :]:
            owner = arm[0]
            if owner is self.row or owner.op is EACH_LANE or owner in self.divergent_continues:
                return True
            if owner.op is ops.IF and not self.has_uniform_operands(owner):
                return True
            if owner in self.divergent_breaks:
                # A lane that has left this loop never reads the local again, if all the reads are in the loop and no
                # outer loop brings the lane back. This keeps `k` uniform in `while x[i, k] > 0: k += 1`, unless the
                # code after the loop reads `k`.
                is_dead_after_loop = is_outermost and arm in self.readers.get(slot, ())
                if not is_dead_after_loop:
                    return True
            is_outermost &= owner.op not in ops.LOOPS
        return False
