"""Dead-store elimination for slots, within a basic block.

The reverse of `total += x` takes the adjoint of `total`, clears it and puts it back:

    g = total.grad; total.grad = 0; total.grad = g   ->   g = total.grad

Without those stores, the reverse of a sum carries nothing from trip to trip, so its loop can be vectorised.
"""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region
from quadrants_codegen.ir.ops import Effect


def remove_needless_stores(region: Region) -> None:
    """Removes, in place, each store that is overwritten unread, or that stores what its slot holds already."""
    needless: set[Node] = set()
    held: dict[Buffer, Node] = {}  # What each slot would hold without its unread store.
    # For each slot, the latest store that no load has read yet.
    unread: dict[Buffer, Node] = {}
    for node in region:
        for inner in node.regions:
            remove_needless_stores(inner)
        if node.regions or node.op.effect is Effect.EXIT:
            held, unread = {}, {}
        elif node.op.effect in ops.ACCESSES and node.attr.is_slot:
            earlier = unread.pop(node.attr, None)
            if node.op is ops.LOAD:
                held[node.attr] = node
            # An atomic reads the slot, and leaves an unknown value in it.
            elif node.op is not ops.STORE:
                held.pop(node.attr, None)
            else:
                if earlier:
                    needless.add(earlier)
                if held.get(node.attr) is node.args[0]:
                    needless.add(node)
                else:
                    unread[node.attr] = node
    region[:] = (node for node in region if node not in needless)
