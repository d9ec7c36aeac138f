"""Which values are uniform: the same in every iteration of a loop, or in every lane that runs a region.

This follows values alone. The vectoriser and the CPU's blocks also follow control flow and slots, each by the rules of
its own way to run lanes.
"""

from collections.abc import Callable, Iterable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.ops import Effect


def origins(value: Node) -> set[Node]:
    """The leaves, loads and the like from which pure integer ops compute a value. A float counts as an origin."""
    seen, pending = {value}, [value]
    for node in pending:  # The list grows.
        if _is_integer_op(node):
            pending += (arg for arg in dict.fromkeys(node.args) if arg not in seen)
            seen.update(node.args)
    return {node for node in seen if not _is_integer_op(node)}


def _is_integer_op(node: Node) -> bool:
    return node.op.effect is Effect.PURE and not node.type.is_float


def is_known_at_launch(value: Node) -> bool:
    """Whether it is an integer that follows from the launch's integer arguments and from the extents of its arrays."""
    return all(
        node.op.effect is Effect.LEAF
        and not node.type.is_float
        and (node.op is ops.CONST or node.attr.role in ("scalar", "extent"))
        for node in origins(value)
    )


def varying_values(
    region: Region, sources: Iterable[Node] = (), is_function: Callable[[Node], bool] = lambda node: False
) -> set[Node]:
    """The `sources`, and the nodes of the region that may vary.

    A node is uniform if its operands are, and if it is pure or `is_function` says that nothing else decides its value.
    """
    varying = set(sources)
    for node in walk(region):
        if not (node.op.effect is Effect.PURE or is_function(node)) or not varying.isdisjoint(node.args):
            varying.add(node)
    return varying
