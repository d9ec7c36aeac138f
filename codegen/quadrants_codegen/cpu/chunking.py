"""Chunk planning: estimates what an iteration costs, so that the pool can choose the workers and the chunks.

    parallel 0, n       =>      workers = fork n {plan}
                                parallel 0, n {plan}

Requires: rows are formed.
Ensures: the `parallel` has a `ChunkPlan` as its attribute, and a `fork` stands before it.
"""

from dataclasses import dataclass, replace

from quadrants_codegen.cpu.costs import Costs, piece_length
from quadrants_codegen.cpu.ops import FORK, WAIT, row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import LoopPlan
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.extents import count_iterations, extents_of
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, parallel_loop, walk
from quadrants_codegen.ir.types import i64
from quadrants_codegen.target import Lowering, compiler_pass


@dataclass(frozen=True)
class ChunkPlan(LoopPlan):
    """What the pool needs to know in order to share out a parallel loop's iterations among the workers."""

    # The most workers that may run the loop, or None for no limit.
    threads: int | None
    grain: int  # The size of every chunk is a multiple of this many iterations.
    cost: int  # The estimated cost of one grain, or 0 if the cost has no bound.
    longest: int  # The most iterations that a piece of a chunk, and therefore a row, may have.
    is_ordered: bool  # Whether grains must start in order, since one may wait for an earlier one.

    @property
    def needs_atomics(self) -> bool:
        """Whether atomics must stay atomic.

        On one worker they need not, unless the loop may wait for another launch.
        """
        return self.threads != 1 or self.is_ordered


@compiler_pass(requires=[Property.TASK])
def plan_chunks(kernel: Kernel, lowering: Lowering) -> Kernel:
    return replace(kernel, body=_planned(kernel.body))


def _planned(task: Region) -> Region:
    loop, row = parallel_loop(task), row_of(task)
    if not loop or not row:
        return task
    # The loops that drain a queue after the row do part of each iteration's work, so their bodies count too.
    drains = (node for node in walk([loop]) if Hint.BOOKKEEPING in node.hints)
    cost = Costs().of([node for each in (row, *drains) for node in each.regions[0]])
    is_ordered = any(node.op in (ops.VOLATILE_LOAD, ops.GRID_FENCE, WAIT) for node in walk([loop]))
    grain_cost = int(cost.straight + 1) if cost.is_bounded else 0
    plan = ChunkPlan(loop.attr.threads, 1, grain_cost, piece_length(cost.straight), is_ordered)
    b = Builder(loop.position)
    b.emit(FORK, i64, (count_iterations(b, loop.args, extents_of(b, loop.args)),), plan)
    at = task.index(loop)
    return [
        *task[:at],
        *b.region,
        Node(loop.op, loop.type, loop.args, plan, loop.regions, loop.position),
        *task[at + 1 :],
    ]
