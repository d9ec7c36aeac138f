"""Where things stand in the tree of regions: what encloses them, and what leaves them."""

from collections.abc import Callable, Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.ops import Op

# A node that holds regions, and the number of one of them.
Arm = tuple[Node, int]


def nodes_containing(region: Region, is_sought: Callable[[Node], bool]) -> set[Node]:
    """The nodes of a region that are sought, and the nodes that enclose them."""
    found: set[Node] = set()
    for node in reversed(list(walk(region))):
        if is_sought(node) or any(not found.isdisjoint(inner) for inner in node.regions):
            found.add(node)
    return found


def exits_of(region: Sequence[Node]) -> set[Op]:
    """Which of `break` and `continue` may end a region. Those of its own loops do not count."""
    found = {node.op for node in region if node.op in (ops.BREAK, ops.CONTINUE)}
    return found.union(*(exits_of(arm) for node in region if node.op is ops.IF for arm in node.regions))


def local_scopes(region: Region, counts: Callable[[Node], bool] = lambda access: True) -> dict[Buffer, tuple[Arm, ...]]:
    """For each slot or local array, the regions within `region` that hold all of its accesses that count.

    The outermost comes first.
    """
    scopes: dict[Buffer, tuple[Arm, ...]] = {}

    def search(region: Region, path: tuple[Arm, ...]) -> None:
        for node in region:
            for number, inner in enumerate(node.regions):
                search(inner, (*path, (node, number)))
            if node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL and counts(node):
                common = scopes.get(node.attr, path)
                while path[: len(common)] != common:
                    common = common[:-1]
                scopes[node.attr] = common

    search(region, ())
    return scopes
