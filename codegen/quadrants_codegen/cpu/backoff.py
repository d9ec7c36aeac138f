"""Backoff for spin loops: makes a loop that may be waiting for another thread call the pool every few microseconds.

    while flag[0] == 0:     =>      while flag[0] == 0:
        pass                            every few trips: since = wait(since)

The pool decides, by how long the loop has been waiting, whether to let another thread have the core.

Requires: blocks are not yet lowered, since lowering them adds loops that only look as if they wait.
Ensures: each waiting loop has a `wait`.
"""

from collections.abc import Container

from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.cpu.costs import Costs
from quadrants_codegen.cpu.ops import WAIT
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, Property, const
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, i64
from quadrants_codegen.target import Lowering, compiler_pass

_WORK_BETWEEN_WAITS = 1 << 13  # In the units of `costs.py`.
_COST_OF_A_TURN = 8  # In a block, every other thread is resumed between two trips of a waiting one, at this cost each.


@compiler_pass(requires=[Property.TASK])
def insert_waits(kernel: Kernel, lowering: Lowering) -> Kernel:
    loops = waiting_loops(kernel.body)
    return _WaitInserter(loops).kernel(kernel) if loops else kernel


class _WaitInserter(Rewriter):
    """Gives each waiting loop a countdown of trips, and a `wait` whenever the countdown runs out."""

    def __init__(self, loops: Container[Node]) -> None:
        super().__init__()
        self.loops = loops
        self.block_dim = 0

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Copies a node, and starts each trip of a waiting loop with the countdown."""
        if node.op is ops.PARALLEL:
            self.block_dim = node.attr.block_dim or 0
            self.copy(node, args)
            self.block_dim = 0
            return None
        if node not in self.loops:
            return self.copy(node, args)
        b = self.b
        cost = int(Costs().of(node.regions[0]).straight) + 1 + self.block_dim * _COST_OF_A_TURN
        period = const(i32, _WORK_BETWEEN_WAITS // cost)
        rounds_left, since = b.variable("rounds_left", period), b.variable("waiting_since", const(i64, 0))
        with b.nested(node.op, args) as loop:
            self.values[node] = loop
            b.store(rounds_left, b(ops.SUB, b.load(rounds_left), 1))
            with b.when(b(ops.LT, b.load(rounds_left), 0)):
                b.store(since, b.emit(WAIT, i64, (b.load(since),)))
                b.store(rounds_left, period)
            self.inline(node.regions[0])
        return None
