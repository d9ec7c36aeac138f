"""Warp aggregation: combines the atomics of neighbouring lanes that name the same cell, and makes only one of them.

    parallel i, j:                      parallel i, j:
        atomic_add o[i], m[i, j]   =>       total = the sum of m[i, j] over this lane's run, by shuffles
                                            if this lane is the last of its run: atomic_add o[i], total

A *run* is a sequence of a subgroup's lanes that reach the atomic together and name one cell. Inactive lanes between
them do not end it. The lanes compare their indices at run time, so the analysis decides only where the shuffles pay
off.

Requires: atomics relaxed. The grid is already planned, since `plan_grid` would take these shuffles for communication
between iterations.
Ensures: if an atomic's cell does not depend on the loop's last axis, each run makes one atomic.
"""

from quadrants_codegen.analysis.sharing import Sharing, combining_op
from quadrants_codegen.analysis.uniformity import varying_values
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, axes, parallel_loop, slot, walk, writes
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u1, u64, unsigned
from quadrants_codegen.passes.atomics import remark_on
from quadrants_codegen.target import Lowering, compiler_pass

_SHORTEST_ROW = 4  # If the last axis is known to be shorter than this, aggregation saves too few atomics.


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def aggregate_atomics(kernel: Kernel, lowering: Lowering) -> Kernel:
    loop = parallel_loop(kernel.body)
    if not loop or not _has_long_rows(loop) or not any(map(combining_op, walk([loop]))):
        return kernel
    # A lane that holds a lock must not wait at a shuffle for the lanes that want the lock.
    if (ops.BALLOT, u1, None) not in lowering.target.rules or waiting_loops([loop]):
        return kernel
    chosen = _along_rows(lowering.sharing(kernel, loop))
    for atomic in chosen:
        remark_on(atomic, "is combined within each subgroup, along the last axis", lowering)
    return _Aggregator(chosen, lowering.target.subgroup_size).kernel(kernel) if chosen else kernel


def _has_long_rows(loop: Node) -> bool:
    """Returns whether the loop has several axes, of which the last may be long enough for aggregation."""
    *outer, (begin, end) = axes(loop)
    return bool(outer) and not (begin.op is end.op is ops.CONST and int(end.attr) - int(begin.attr) < _SHORTEST_ROW)


def _along_rows(sharing: Sharing) -> dict[Node, Op]:
    """Returns the atomics that may be combined and whose cell is constant along the last axis, each with its op."""
    loop = sharing.loop
    read_only: set[Buffer] = {buffer for buffer, nodes in sharing.accesses.items() if not any(map(writes, nodes))}

    def is_function(node: Node) -> bool:
        """Returns whether a node that is not pure likely has one value along the last axis, if its operands do."""
        if node.op is ops.INDEX:
            return bool(node.attr < len(axes(loop)) - 1)
        return node.op is ops.FOR or (node.op is ops.LOAD and node.attr in read_only)

    varying = varying_values(loop.regions[0], is_function=is_function)
    return {
        node: op
        for node in walk([loop])
        if (op := combining_op(node))
        and node.attr.space in (Space.GLOBAL, Space.SCRATCH)
        and varying.isdisjoint(node.indices)
        and not sharing.reason_not_to_delay(node)
    }


class _Aggregator(Rewriter):
    """Replaces each chosen atomic by a segmented reduction over the subgroup, and one atomic for each run."""

    def __init__(self, chosen: dict[Node, Op], width: int) -> None:
        super().__init__()
        self.chosen, self.width = chosen, width
        self.mask_type = unsigned(max(width, 32))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.chosen:
            return self.copy(node, args)
        b = self.b
        *indices, total = (Term(b, arg) for arg in args)
        lane = Term(b, b.emit(ops.LANE, i32))
        # These masks have a bit for each lane: this lane, all the active lanes, and those below it and above it.
        own = lane.constant(1, self.mask_type) << lane.cast(self.mask_type)
        present = self.ballot(lane.constant(True, u1))
        below, above = present & (own - 1), present & ~(own + (own - 1))
        # The nearest active lane below this one. This lane continues its run if all their indices are equal.
        previous = below.ne(0).select(self.mask_type.bits - 1 - below.apply(ops.CLZ, below), lane)
        continues = below.ne(0)
        for index in indices:
            if index.node.op is not ops.CONST:
                continues &= self.shuffle(previous, index).eq(index)
        continuing = self.ballot(continues)
        combined = slot("combined", node.type)
        # If every lane but lane 0 continues a run, the whole subgroup is one run. That is usual if rows are long.
        with b.when(continuing.eq((1 << self.width) - 2).node) as is_one_run:
            b.store(combined, self.over_subgroup(self.chosen[node], total, lane).node)
        with b.otherwise(is_one_run):
            b.store(combined, self.over_run(self.chosen[node], total, lane, continues.select(previous, -1)).node)
        # `above & -above` is the nearest active lane above this one. This lane ends its run unless that one continues.
        with b.when((continuing & above & (0 - above)).eq(0).node):
            self.copy(node, (*args[:-1], b.load(combined)))
        return None

    def over_subgroup(self, op: Op, total: Term, lane: Term) -> Term:
        """Returns the total of all lanes, by a butterfly of shuffles."""
        for step in range((self.width - 1).bit_length()):
            total = total.apply(op, total, self.shuffle(lane ^ 1 << step, total))
        return total

    def over_run(self, op: Op, total: Term, lane: Term, link: Term) -> Term:
        """Returns the total of the run up to and including this lane, by pointer jumping.

        `link` starts as the previous lane of the run, or -1 if there is none. `total` always covers the lanes after
        `link`, and each step doubles their number.
        """
        for _ in range((self.width - 1).bit_length()):
            is_linked = link >= 0
            source = is_linked.select(link, lane)
            total = is_linked.select(total.apply(op, total, self.shuffle(source, total)), total)
            link = self.shuffle(source, link)
        return total

    def ballot(self, condition: Term) -> Term:
        return Term(self.b, self.b.emit(ops.BALLOT, u64, (condition.node,))).cast(self.mask_type)

    def shuffle(self, lane: Term, value: Term) -> Term:
        return Term(self.b, self.b.emit(ops.SHUFFLE, value.type, (lane.node, value.node)))
