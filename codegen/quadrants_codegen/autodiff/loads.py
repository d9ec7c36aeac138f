"""Removes needless loads from a primal kernel, before reverse mode turns each into an update of an adjoint."""

from collections.abc import Container

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, accesses, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplified

_MOST_KNOWN = 64  # How many cells of one array `_RedundantLoads` remembers.


def with_fewer_loads(body: Region, arrays: Container[Buffer]) -> Region:
    """Redundant load elimination: replaces each load whose value is known, and hoists loads of slots out of loops.

        y[i] = x[i] * x[i]   ->   v = x[i]; y[i] = v * v

    One load of a cell needs only one update of its adjoint, and a value that is not loaded cannot have been
    overwritten.
    """
    return simplified(_RedundantLoads(arrays).region(body))


class _RedundantLoads(Rewriter):
    """Copies a region, and keeps in `known` the values of the global cells that have been loaded or stored."""

    def __init__(self, arrays: Container[Buffer]) -> None:
        super().__init__()
        self.arrays, self.linear = arrays, LinearForms()
        self.known: dict[Buffer, dict[tuple[Node, ...], Node]] = {}

    def region(self, region: Region) -> Region:
        # What becomes known inside a region does not hold after it, since the region may not run.
        known, self.known = self.known, dict(self.known)
        rewritten = super().region(region)
        self.known = known
        return rewritten

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Returns the known value for a load, or else copies the node and updates `known`."""
        if node.regions:
            return self.construct(node, args)
        if node.op.effect is Effect.SYNC or node.op is ops.VOLATILE_LOAD:
            self.known = {}
        if node.op.effect not in ops.ACCESSES or node.attr.space is not Space.GLOBAL or Hint.NO_GRADIENT in node.hints:
            return self.copy(node, args)
        buffer, indices = node.attr, args[: len(node.indices)]
        cells = self.known.get(buffer, {})
        if node.op is ops.LOAD and indices in cells:
            return cells[indices]
        made = self.copy(node, args)
        if writes(node):
            cells = {other: value for other, value in cells.items() if self.linear.are_apart(indices, other)}
        # A float that passes through an array without a gradient becomes a constant, so such a store is not forwarded.
        is_forwarded = node.op is ops.STORE and (buffer in self.arrays or not buffer.type.is_float)
        if (node.op is ops.LOAD or is_forwarded) and len(cells) < _MOST_KNOWN:
            cells = cells | {indices: args[-1] if is_forwarded else made}
        self.known[buffer] = cells
        return made

    def construct(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Copies a branch or a loop, and forgets the cells that it may change."""
        inside = accesses([node])
        written = {buffer for buffer, nodes in inside.items() if any(map(writes, nodes))}
        # In a parallel loop, or across a barrier, other threads may write any cell.
        is_opaque = any(inner.op is ops.PARALLEL or inner.op.effect is Effect.SYNC for inner in walk([node]))
        after = {buffer: cells for buffer, cells in self.known.items() if buffer not in written and not is_opaque}
        # A later trip sees the writes of an earlier one, so a loop forgets those cells before its body too.
        if node.op is not ops.IF:
            self.known = after
            for buffer in inside:
                if buffer.is_slot and buffer not in written:
                    self.b.load(buffer)  # `simplify` replaces the loads in the loop with this one.
        made = self.copy(node, args)
        self.known = after
        return made
