"""Loop unrolling: fully unrolls the short counted loops within a parallel loop, as `qd.static` would have.

    for k in range(2):      =>      y[i, 0] = x[i, 0]
        y[i, k] = x[i, k]           y[i, 1] = x[i, 1]

Later passes then see which component or neighbour each access names, and a local array that such a loop indexes can
become slots. A short last axis of the parallel loop itself is unrolled too, so that the axis before it is vectorised.

Requires: slots are forwarded, and indices are logical.
"""

from quadrants_codegen.cpu.blocks.lowering import OverBlocks
from quadrants_codegen.cpu.costs import trip_count, weight
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.passes.unrolling import Unroller, constant_range
from quadrants_codegen.target import Lowering, compiler_pass

# The longest inner loop that is unrolled.
_MOST_TRIPS = 9
# The longest last axis of a parallel loop that is unrolled.
_SHORT_AXIS = 4
# The largest size that an unrolled loop may have.
_MOST_INSTRUCTIONS = 600


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def unroll_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    chosen: set[Node] = set()
    for node in kernel.nodes():
        if node.op is ops.PARALLEL and not isinstance(node.attr, OverBlocks):
            size = _choose(node.regions[0], chosen)
            # The operands are a begin and an end for each axis. The last axis is unrolled only if another one remains.
            trips = len(constant_range(node.args[-2:])) if len(node.args) > 2 else 0
            if trips == 1 or (0 < trips <= _SHORT_AXIS and trips * size <= _MOST_INSTRUCTIONS):
                chosen.add(node)
    return simplify(_AxisUnroller(chosen, lowering).kernel(kernel), lowering) if chosen else kernel


def _choose(region: Region, chosen: set[Node]) -> float:
    """Adds the loops to unroll in a region to `chosen`, and returns the size that the region will then have.

    A loop that is not unrolled counts as very large, so that no loop around it is unrolled.
    """
    total = 0.0
    for node in region:
        # A weight measures time and not size, so it is capped.
        size = sum(_choose(inner, chosen) for inner in node.regions) + min(weight(node), 25)
        trips = trip_count(node) if node.op is ops.FOR and all(end.op is ops.CONST for end in node.args) else None
        if trips is not None and trips <= _MOST_TRIPS and trips * size <= _MOST_INSTRUCTIONS:
            chosen.add(node)
            total += trips * size
        else:
            total += size
            if node.op in (ops.FOR, ops.LOOP):
                total += _MOST_INSTRUCTIONS
    return total


class _AxisUnroller(Unroller):
    """An unroller that can also unroll the last axis of a parallel loop, and that makes a remark on each `for`."""

    def __init__(self, chosen: set[Node], lowering: Lowering) -> None:
        super().__init__(chosen)
        self.lowering = lowering
        self.parallel: Node | None = None  # The parallel loop whose last axis is being unrolled.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if self.parallel and node.op in (ops.INDEX, ops.ITERATION):
            return self.position(node, self.parallel)
        return super().visit(node, args)

    def unroll(self, loop: Node, args: tuple[Node, ...]) -> None:
        if loop.op is ops.FOR:
            self.lowering.remark(loop, "the loop is unrolled")
            super().unroll(loop, args)
        else:
            with self.b.nested(ops.PARALLEL, args[:-2], loop.attr):
                self.parallel = loop
                super().unroll(loop, args)
                self.parallel = None

    def position(self, node: Node, parallel: Node) -> Node:
        """Returns the value that an `index` or `iteration` node had before the loop lost its last axis."""
        b, last = self.b, self.values[parallel]
        indices = constant_range(parallel.args[-2:])
        if node.op is ops.ITERATION:
            return b(ops.ADD, b(ops.MUL, self.copy(node, ()), len(indices)), indices.index(int(last.attr)))
        return last if node.attr == len(parallel.args) // 2 - 1 else self.copy(node, ())
