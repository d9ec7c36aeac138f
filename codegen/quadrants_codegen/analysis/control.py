"""Control-flow queries on the tree of regions: which nodes enclose a node, and which exits leave a region."""

from collections.abc import Callable, Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.ops import Op

# One region, given as the node that holds it and its position among that node's regions.
Arm = tuple[Node, int]


def nodes_containing(region: Region, is_sought: Callable[[Node], bool]) -> set[Node]:
    """Returns the nodes within a region that satisfy `is_sought`, and all the nodes that enclose one of those."""
    found: set[Node] = set()
    for node in reversed(list(walk(region))):  # In this order, a node comes after the nodes in its regions.
        if is_sought(node) or any(not found.isdisjoint(inner) for inner in node.regions):
            found.add(node)
    return found


def exits_of(region: Sequence[Node]) -> set[Op]:
    """Returns which of `break` and `continue` can leave a region. Those that belong to its own loops do not count."""
    found = {node.op for node in region if node.op in (ops.BREAK, ops.CONTINUE)}
    return found.union(*(exits_of(arm) for node in region if node.op is ops.IF for arm in node.regions))


def local_scopes(region: Region, counts: Callable[[Node], bool] = lambda access: True) -> dict[Buffer, tuple[Arm, ...]]:
    """Returns the scope of each local: the regions within `region` that enclose all its accesses, outermost first.

    An access is ignored unless it satisfies `counts`.
    """
    scopes: dict[Buffer, tuple[Arm, ...]] = {}

    def search(region: Region, path: tuple[Arm, ...]) -> None:
        for node in region:
            for number, inner in enumerate(node.regions):
                search(inner, (*path, (node, number)))
            if node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL and counts(node):
                common = scopes.get(node.attr, path)  # The scope is the common prefix of all the accesses' paths.
                while path[: len(common)] != common:
                    common = common[:-1]
                scopes[node.attr] = common

    search(region, ())
    return scopes
