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

_LONGEST_STRIDE = 1 << 18  # With shorter strides than this, a whole row spans less than 2^31.
# These ops mostly keep the stride of an operand. The second group only does so if its period is long.
_CLAMPS = (ops.MIN, ops.MAX, ops.SELECT)
_CYCLES = (ops.FLOOR_MOD, ops.TRUNC_MOD, ops.AND, ops.ABS)
_COMPARISONS = (ops.LT, ops.LE, ops.EQ, ops.NE)
_SHORTEST_PERIOD = 64  # With fewer iterations than this between its edges, an op is not worth an assumption.
# In a row with inner loops, a period that is a multiple of this is long enough, since a test in each step adds little.
_TILE = 8

Strides = dict[Node, int | None]  # A value that has no entry is uniform.


def _period(node: Node) -> int | None:
    """Returns the distance between the edges of a division, a remainder, or a shift or mask that acts as one.

    An unknown divisor is assumed to be large. The result is None for any other op.
    """
    divisor = node.args[-1]
    known = int(divisor.attr) if divisor.op is ops.CONST else None
    if node.op in DIVISIONS:
        return _LONGEST_STRIDE if known is None else known
    if node.op is ops.AND and known is not None and known & (known + 1) == 0:
        return known + 1
    if node.op in (ops.SHR, ops.RAW_SHR) and known and 0 < known < node.type.bits:
        return 1 << known
    return None


class Divergence:
    """The result of the divergence analysis of one row. The constructor iterates to a fixed point."""

    def __init__(self, task: Region, row: Node, assumes: bool = False, varying: Iterable[Buffer] = ()) -> None:
        """`varying` has the slots that are known to differ between lanes, since other rows accumulate in them."""
        self.row, self.assumes = row, assumes
        self.extents = dict(row.attr.likely_extents) if assumes else {}
        self.assumed: dict[Node, int] = {}  # The values that are assumed to be between their edges, with their strides.
        # The shortest of the short periods that are assumed. A longer interval would always meet an edge.
        self.shortest_period = LONGEST_ROW
        self.has_loops = assumes and any(map(is_source_loop, walk(row.regions[0])))
        self.computed_in_step: set[Node] = set()  # The values that cannot be computed before a step.
        self.strides: Strides = {}
        self.usual: Strides = {}  # The usual stride of each value in `strides`, if it has one.
        self.slots: dict[Buffer, int | None] = dict.fromkeys(varying)  # The slots that vary, with their usual strides.
        # The slots that chase pointers, as in `r = parent[r]`. They have no usual stride.
        self.chasing: set[Buffer] = set()
        # The local arrays whose contents vary. All lanes share each other local array.
        self.arrays: set[Buffer] = set()
        self.masked: set[Node] = set()  # The stores to slots that must leave the inactive lanes unchanged.
        self.divergent_breaks: set[Node] = set()  # The loops that some lanes leave before others.
        self.divergent_continues: set[Node] = set()  # The loops in which some lanes `continue` while others go on.
        self.continued: set[Node] = set()  # The loops that have any `continue`.
        self.exiting: set[Node] = set()  # The branches that hold an exit from the loop around them.
        # For each slot, the regions around all of its accesses, and those around all of its loads.
        self.scopes = local_scopes(task)
        self.readers = local_scopes(task, lambda access: access.op is not ops.STORE)
        growing = self.slots, self.chasing, self.arrays, self.divergent_breaks, self.divergent_continues
        while True:
            sizes = list(map(len, growing))
            self.visit(task, ())
            if list(map(len, growing)) == sizes:
                break

    def stride(self, value: Node) -> int | None:
        """Returns 0 for a uniform value, the stride of a linear one, and None for a varying one."""
        return self.strides.get(value, 0)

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
                if any(arg in self.strides for arg in node.args):
                    self.compute(node)
            elif effect is Effect.EXIT:
                self.exit(node, path)
            elif effect in ops.ACCESSES:
                self.access(node, path, in_row)
            elif node is self.row:
                self.record(node, 1, 1)
            elif node.op is ops.FOR and any(arg in self.strides for arg in node.args):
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
        """Returns the stride that an op on linear operands has between its edges, or None if that is not worth
        assuming.
        """
        op = node.op
        strides = [self.stride(arg) or 0 for arg in node.args]
        moving = [stride for stride in strides if stride]
        if op is ops.SELECT:
            return moving[-1]
        if len(moving) > 1 or not node.args[0].type.is_integer:
            return None
        if op in _COMPARISONS:
            return 0
        if op in (ops.MIN, ops.MAX) or (op is ops.CAST and node.type.is_integer and node.type.bits >= 32):
            return moving[0]
        if op is ops.MUL and node.args[1].op is ops.ARGUMENT and (extent := self.extents.get(node.args[1].attr)):
            return moving[0] * extent if abs(moving[0] * extent) < _LONGEST_STRIDE else None
        period = _period(node)
        if period and self.has_loops and period % _TILE == 0 and node.args[0] is self.row:
            self.shortest_period = min(self.shortest_period, period & -period)
        elif period is None or not strides[0] or period < _SHORTEST_PERIOD * abs(moving[0]):
            return None
        return moving[0] if op in (ops.AND, ops.FLOOR_MOD, ops.TRUNC_MOD) else 0

    def record(self, value: Node, stride: int | None, usual: int | None = None) -> None:
        if stride != 0:
            self.strides[value] = stride
            self.usual[value] = stride or usual or None

    def linear(self, node: Node, strides: Strides) -> int | None:
        """Returns the stride of a pure op, given those of its operands in `strides`, or None if it is not linear."""
        op, last = node.op, node.args[-1]
        a, b = strides.get(node.args[0], 0), strides.get(last, 0)
        if a is None or b is None or not node.type.is_integer or node.type.bits < 32:
            return None
        known = [int(arg.attr) for arg in node.args if arg.op is ops.CONST]
        if op is ops.SELECT:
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
            stride = (a + b) * known[0]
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
        is_short_cycle = node.op in _CYCLES and any(arg.op is ops.CONST and arg.attr < 31 for arg in node.args)
        return strides.pop() if len(strides) == 1 and not is_short_cycle else None

    def exit(self, node: Node, path: tuple[Arm, ...]) -> None:
        """Records a `break` or a `continue`. It makes its loop divergent if a branch between the two is not uniform."""
        is_divergent = False
        for owner, _ in reversed(path):
            if owner.op is not ops.IF:
                if node.op is ops.CONTINUE:
                    self.continued.add(owner)
                if is_divergent and node.op is ops.BREAK:
                    self.divergent_breaks.add(owner)
                elif is_divergent:
                    self.divergent_continues.add(owner)
                return
            self.exiting.add(owner)
            is_divergent |= owner.args[0] in self.strides

    def access(self, node: Node, path: tuple[Arm, ...], in_row: bool) -> None:
        """Records whether an access makes its local vary, and whether its own value varies."""
        buffer = node.attr
        if buffer.is_slot and node.op is ops.STORE:
            if self.must_preserve_inactive_lanes(buffer, path):
                self.masked.add(node)
            if node in self.masked or node.args[0] in self.strides:
                usual = self.usual.get(node.args[0])
                if not usual and node.args[0].op is ops.LOAD and node.args[0].indices:
                    self.chasing.add(buffer)
                self.slots[buffer] = None if buffer in self.chasing else self.slots.get(buffer) or usual
        elif buffer.is_slot:
            if buffer in self.slots:
                self.record(node, None, self.slots[buffer])
        elif in_row:
            differs = any(arg in self.strides for arg in node.args)
            is_update = node.op.effect is Effect.UPDATE
            writes_local = buffer.space is Space.LOCAL and writes(node)
            if writes_local and (differs or is_update or self.must_preserve_inactive_lanes(buffer, path)):
                self.arrays.add(buffer)
            is_own = buffer in self.arrays or (is_update and Hint.RETRY not in path[-1][0].hints)
            if node.op is not ops.STORE and (is_own or differs):
                self.record(node, None)

    def must_preserve_inactive_lanes(self, slot: Buffer, path: tuple[Arm, ...]) -> bool:
        """Returns whether a lane that is inactive at `path` may later read a slot or a local array."""
        is_outermost = True
        for place in path[len(self.scopes[slot]) :]:
            owner = place[0]
            if owner is self.row or owner.op is EACH_LANE or owner in self.divergent_continues:
                return True
            if owner.op is ops.IF and owner.args[0] in self.strides:
                return True
            if owner in self.divergent_breaks and not (is_outermost and place in self.readers.get(slot, ())):
                return True
            is_outermost &= owner.op not in ops.LOOPS
        return False
