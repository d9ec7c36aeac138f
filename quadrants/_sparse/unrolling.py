"""Unrolls the short loops that access sparse fields inside a parallel loop, as `qd.static` would have.

Such a loop usually visits a cell's neighbours. Once it is unrolled, their indices differ by constants, so the accesses
can share their table look-ups.
"""

from collections.abc import Container

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.passes.unrolling import Unroller, constant_range

_MOST_TRIPS = 4
_MOST_NODES = 2000  # The largest size of a loop, once it and the loops within it are unrolled.


def unroll_neighbours(body: Region, virtual: Container[Buffer]) -> Region:
    """Returns `body` with each short loop unrolled that accesses a `virtual` buffer and has no early exit."""
    chosen: set[Node] = set()

    def choose_within(node: Node) -> int:
        """Chooses among `node` and the loops inside it, and returns the number of nodes that it will then have."""
        size = 1 + sum(choose_within(inner) for region in node.regions for inner in region)
        trips = len(constant_range(node.args)) if node.op is ops.FOR else 0
        if not 0 < trips <= _MOST_TRIPS or trips * size > _MOST_NODES:
            return size
        inside = list(walk(node.regions[0]))
        has_exits = exits_of(node.regions[0]) or any(each.op is ops.LABELLED for each in inside)
        if has_exits or not any(each.op.effect in ops.ACCESSES and each.attr in virtual for each in inside):
            return size
        chosen.add(node)
        return trips * size

    for loop in walk(body):
        if loop.op is ops.PARALLEL:
            choose_within(loop)
    return simplified(Unroller(chosen).region(body)) if chosen else body
