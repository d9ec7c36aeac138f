"""Compiles a serial loop's vector version, which `passes/versioning.py` has made a function with a `parallel`.

    parallel begin, end     =>      loop over pieces
        body                            for i in piece {Row(widths=(8,))}: body
                                        burn fuel
                                    return where it stopped, and whether to call it again

The caller passes a multiple of the number of lanes, so the row needs only full steps. The original loop does whatever
iterations the function leaves. If the iterations are not independent, or vectorising them would not pay, the function
returns at once. It also stops early if most lanes turn out to be idle, in a waterfall loop or another divergent loop.
"""

from dataclasses import replace

from quadrants_codegen.cpu.costs import Costs, piece_length
from quadrants_codegen.cpu.lanes.cost_model import CostModel
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.ops import BURN, ROW_END, WERE_LANES_IDLE, is_row, row_of
from quadrants_codegen.cpu.processor import processor_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, const, parallel_loop, slot, walk, writes
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64, u1, unsigned
from quadrants_codegen.target import Lowering, compiler_pass

# This is higher than usual, since a second version must also repay its call and the time to compile it.
_LEAST_GAIN = 1.5


def declined(function: Kernel, lowering: Lowering, cause: str) -> Kernel:
    """Returns a version of the function that leaves all iterations to the original loop, and makes a remark of why."""
    loop = parallel_loop(function.body)
    b = Builder()
    assert loop
    # The remarks so far describe code that is now thrown away.
    lowering.remarks.clear()
    lowering.remark(loop, f"the loop runs in one thread, and is not vectorised: {cause}")
    b.emit(ops.RETURN, args=(b.emit(ops.PARAMETER, loop.args[0].type, attr=0), const(u1, False)))
    return replace(function, body=b.region)


def dependence(function: Kernel, lowering: Lowering) -> str | None:
    """Returns why vectorising might change the serial result, or None if each iteration owns what it writes."""
    loop = parallel_loop(function.body)
    assert loop
    sharing = lowering.sharing(function, loop)
    for buffer, nodes in sharing.accesses.items():
        if any(map(writes, nodes)) and buffer in sharing.aliased:
            return f"`{buffer.name}` overlaps another argument"
        if any(map(writes, nodes)) and not sharing.is_owned(buffer):
            return f"two iterations may use the same cell of `{buffer.name}`"
    return None


@compiler_pass(requires=[Property.FUNCTION, Property.NO_LEAVE], ensures=[Property.NO_PARALLEL])
def vectorise_serial_loop(function: Kernel, lowering: Lowering) -> Kernel:
    loop, row = parallel_loop(function.body), row_of(function.body)
    assert loop and row
    if row.attr.why_scalar:
        return declined(function, lowering, row.attr.why_scalar)
    processor = processor_of(lowering)
    lanes = lowering.target.serial_lanes
    divergence = Divergence(function.body, row)
    model = CostModel(row, divergence, replace(processor, most_lanes=lanes))
    if model.gain < _LEAST_GAIN and not processor.always_vectorises:
        return declined(function, lowering, f"lanes would have {model}")
    lowering.remark(loop, f"the loop runs in one thread, and is vectorised, {lanes} iterations at a time, for {model}")
    return _SerialPieces(row, lanes, may_idle=any(map(divergence.diverges, walk(row.regions[0])))).kernel(function)


class _SerialPieces(Rewriter):
    """Runs the loop in rows of bounded length, each followed by a safepoint, as the pool would.

    If lanes may be idle, each row is a single vector step, after which the loop checks whether to give up.
    """

    first: Node
    stop: Node

    def __init__(self, row: Node, lanes: int, may_idle: bool) -> None:
        super().__init__()
        self.lanes = lanes
        self.cost = int(Costs().of(row.regions[0]).straight) + 1
        self.may_idle = may_idle
        self.position = slot("position", row.type)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Replaces the parallel loop by the loop over pieces, and makes the function return where that has stopped."""
        b = self.b
        if node.op is ops.INDEX:
            return self.first
        if node.op is ROW_END:
            return self.stop
        if node.op is ops.ITERATION:  # The loop was serial, so nothing uses this value.
            return const(i64, 0)
        if node.op is ops.RETURN:
            pays = b(ops.NOT, b.emit(WERE_LANES_IDLE, u1)) if self.may_idle else const(u1, True)
            return b.emit(ops.RETURN, args=(b.load(self.position), pays))
        if node.op is not ops.PARALLEL:
            made = self.copy(node, args)
            if is_row(node):
                made.attr = replace(node.attr, widths=(self.lanes,), has_full_steps_only=True)
            return made
        position, end = self.position, args[1]
        b.store(position, args[0])
        with b.nested(ops.LOOP, hints=(Hint.BOOKKEEPING,)):
            self.first = b.load(position)
            rest = b.bitcast(b(ops.SUB, end, self.first), unsigned(end.type.bits))
            length = b(ops.MIN, rest, self.lanes if self.may_idle else piece_length(self.cost))
            self.stop = b(ops.ADD, self.first, b.bitcast(length, end.type))
            self.inline(node.regions[0])
            b.emit(BURN, args=(b(ops.MUL, b.cast(length, i64), self.cost),))
            b.store(position, self.stop)
            b.exit_if(b(ops.EQ, self.stop, end))
            if self.may_idle:
                b.exit_if(b.emit(WERE_LANES_IDLE, u1))
        return None
