"""Unroll the short counted loops within parallel loops, as `qd.static` would have.

Requires: slots forwarded. Ensures: their indices are constants, so that later passes see which component or neighbour
each access names, and a local array that they index can become slots. The same goes for a short last
axis of the parallel loop itself, so that the axis before it gets the lanes.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.cpu.blocks import OverBlocks
from quadrants_codegen.cpu.costs import trip_count, weight
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, const
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_TRIPS = 9
_SHORT_AXIS = 4
_MOST_INSTRUCTIONS = 600


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def unroll_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    chosen: set[Node] = set()
    for node in kernel.nodes():
        if node.op is ops.PARALLEL and not isinstance(node.attr, OverBlocks):
            size = _choose(node.regions[0], chosen)
            trips = len(_indices(node.args[-2:])) if len(node.args) > 2 else 0
            if trips == 1 or (0 < trips <= _SHORT_AXIS and trips * size <= _MOST_INSTRUCTIONS):
                chosen.add(node)
    return simplify(_Unroller(chosen, lowering).kernel(kernel), lowering) if chosen else kernel


def _choose(region: Region, chosen: set[Node]) -> float:
    """Gives the size that the region will have. A loop that stays is too large to repeat."""
    total = 0.0
    for node in region:
        size = sum(_choose(inner, chosen) for inner in node.regions) + min(weight(node), 25)
        trips = trip_count(node) if node.op is ops.FOR and all(end.op is ops.CONST for end in node.args) else None
        if trips is not None and trips <= _MOST_TRIPS and trips * size <= _MOST_INSTRUCTIONS:
            chosen.add(node)
            total += trips * size
        else:
            total += size + _MOST_INSTRUCTIONS * (node.op in (ops.FOR, ops.LOOP))
    return total


def _indices(bounds: Sequence[Node]) -> range:
    return range(*(int(bound.attr) for bound in bounds)) if all(b.op is ops.CONST for b in bounds) else range(0)


class _Unroller(Rewriter):
    def __init__(self, chosen: set[Node], lowering: Lowering) -> None:
        super().__init__()
        self.chosen, self.lowering = chosen, lowering
        self.labels: dict[ops.Op, Label] = {}  # What a `break` and a `continue` now leave.
        self.parallel: Node | None = None  # If its last axis is being unrolled.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op in self.labels:
            return self.b.emit(ops.LEAVE, attr=self.labels[node.op])
        if self.parallel and node.op in (ops.INDEX, ops.ITERATION):
            return self.position(node, self.parallel)
        if node.op not in (ops.FOR, ops.LOOP, ops.PARALLEL):
            return self.copy(node, args)
        outer = self.labels
        self.labels = {op: Label() for op in exits_of(node.regions[0])} if node in self.chosen else {}
        if node not in self.chosen:
            self.copy(node, args)
        elif node.op is ops.FOR:
            self.lowering.remark(node, "the loop is unrolled")
            self.repeat(node)
        else:
            with self.b.nested(ops.PARALLEL, args[:-2], node.attr):
                self.parallel = node
                self.repeat(node)
                self.parallel = None
        self.labels = outer
        return None

    def repeat(self, loop: Node) -> None:
        with self.leavable(ops.BREAK):
            for index in _indices(loop.args[-2:]):
                self.values[loop] = const(loop.args[-1].type, index)
                with self.leavable(ops.CONTINUE):
                    self.inline(loop.regions[0])

    def position(self, node: Node, parallel: Node) -> Node:
        b, last, indices = self.b, self.values[parallel], _indices(parallel.args[-2:])
        if node.op is ops.ITERATION:
            return b(ops.ADD, b(ops.MUL, self.copy(node, ()), len(indices)), indices.index(int(last.attr)))
        return last if node.attr == len(parallel.args) // 2 - 1 else self.copy(node, ())

    def leavable(self, exit: ops.Op) -> AbstractContextManager[object]:
        is_needed = exit in self.labels and not self.b.has_exited
        return self.b.labelled(self.labels[exit]) if is_needed else nullcontext()
