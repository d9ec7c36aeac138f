"""Two passes for reductions: over the threads of a block, and over the lanes of a subgroup."""

from quadrants_codegen.gpu.grid import block_dim_of, bytes_of
from quadrants_codegen.gpu.lockstep import spare_shared_bytes
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, const
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32
from quadrants_codegen.passes.atomics import identity
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK])
def reduce_in_blocks(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Combines the totals of a block's subgroups in shared memory, so that a block makes one atomic for each total.

        t = lane_reduce x   =>   parts[subgroup] = lane_reduce x; barrier
                                 t = sum(parts) if thread == 0 else 0

    Requires: each `lane_reduce` after the parallel loop was made by `relax_atomics`. Its result then goes to an atomic
    unless it is the op's identity, which is what all threads but the first get here.
    """
    task, target = kernel.body, lowering.target
    totals = [node for node in task if node.op is ops.LANE_REDUCE]
    subgroups = -(-block_dim_of(task, lowering) // target.subgroup_size)
    if not totals or subgroups == 1:
        return kernel
    room = spare_shared_bytes(task, lowering)
    parts = {}
    for total in totals:
        buffer = Buffer("parts", total.type, Space.SHARED, (subgroups,))
        room -= bytes_of([buffer])
        if room >= 0:
            parts[total] = buffer
            lowering.remark(total, "a total is gathered in shared memory, and applied once for each block")
    return _BlockReducer(parts, target.subgroup_size).kernel(kernel)


class _BlockReducer(Rewriter):
    """Extends each chosen `lane_reduce` to the whole block. `parts` has its array of one cell for each subgroup."""

    def __init__(self, parts: dict[Node, Buffer], width: int) -> None:
        super().__init__()
        self.parts, self.width = parts, width

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        made = self.copy(node, args)
        if node not in self.parts:
            return made
        b, parts, thread = self.b, self.parts[node], self.b.emit(ops.THREAD, i32)
        with b.when(b(ops.EQ, b.emit(ops.LANE, i32), 0)):
            b.store(parts, made, [b(ops.FLOOR_DIV, thread, self.width)])
        b.emit(ops.BLOCK_BARRIER)
        total = b.variable("block_total", identity(node.attr, node.type))
        with b.when(b(ops.EQ, thread, 0)), b.count(const(i32, 0), const(i32, parts.cells)) as subgroup:
            b.store(total, b(node.attr, b.load(total), b.load(parts, [subgroup])))
        return b.load(total)


@compiler_pass(requires=[Property.TASK])
def lower_lane_reductions(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Rewrites `lane_reduce` as a butterfly of shuffles, in which each step combines lanes that differ in one bit.

        t = lane_reduce x   =>   t = x; for bit in 16, 8, 4, 2, 1: t += shuffle(lane ^ bit, t)

    Requires: parallel loops not yet lowered.
    """
    if not any(node.op is ops.LANE_REDUCE for node in kernel.nodes()):
        return kernel
    return _LaneReductionLowerer(lowering.target.subgroup_size, block_dim_of(kernel.body, lowering)).kernel(kernel)


class _LaneReductionLowerer(Rewriter):
    """The rewriter behind `lower_lane_reductions`. `width` is the number of lanes in a subgroup."""

    def __init__(self, width: int, block_dim: int) -> None:
        super().__init__()
        self.width, self.block_dim = width, block_dim

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not ops.LANE_REDUCE:
            return self.copy(node, args)
        b, total, lane = self.b, args[0], self.b.emit(ops.LANE, i32)
        for step in reversed(range((min(self.width, self.block_dim) - 1).bit_length())):
            other = b.emit(ops.SHUFFLE, node.type, (b(ops.XOR, lane, 1 << step), total))
            combined = b(node.attr, total, other)
            if self.block_dim % self.width:  # The block's last subgroup is short of lanes.
                exists = b(ops.LT, b(ops.XOR, b.emit(ops.THREAD, i32), 1 << step), self.block_dim)
                combined = b(ops.SELECT, exists, combined, total)
            total = combined
        return total
