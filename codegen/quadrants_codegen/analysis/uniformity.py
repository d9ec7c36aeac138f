"""Divergence analysis on values alone: which values are the same in every iteration of a loop, or in every thread.

A value is *uniform* if it is computed by pure ops from uniform operands, and is otherwise *varying*. With respect to a
serial loop, uniform means loop-invariant. The vectoriser and the CPU's blocks have finer analyses of their own, which
also follow control flow and slots.
"""

from collections.abc import Callable, Iterable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.ops import Effect


def origins(value: Node) -> set[Node]:
    """Returns the values from which `value` is computed by pure integer ops, such as leaves and loads.

    The search stops at a float, which therefore counts as an origin.
    """
    seen, pending = {value}, [value]
    for node in pending:  # The list grows.
        if _is_integer_op(node):
            pending += (arg for arg in dict.fromkeys(node.args) if arg not in seen)
            seen.update(node.args)
    return {node for node in seen if not _is_integer_op(node)}


def _is_integer_op(node: Node) -> bool:
    return node.op.effect is Effect.PURE and not node.type.is_float


def is_known_at_launch(value: Node) -> bool:
    """Returns whether a value is an integer that follows from constants, integer arguments and array extents alone."""
    return all(
        node.op.effect is Effect.LEAF
        and not node.type.is_float
        and (node.op is ops.CONST or node.attr.role in ("scalar", "extent"))
        for node in origins(value)
    )


def varying_values(
    region: Region, sources: Iterable[Node] = (), is_function: Callable[[Node], bool] = lambda node: False
) -> set[Node]:
    """Returns the `sources`, which are taken to vary, and the nodes of the region that may vary.

    A node is uniform if its operands are uniform, and if it is pure or satisfies `is_function`. The caller uses
    `is_function` for other nodes whose operands decide their value, such as loads from an array that is never written.
    """
    varying = set(sources)
    for node in walk(region):
        if not (node.op.effect is Effect.PURE or is_function(node)) or not varying.isdisjoint(node.args):
            varying.add(node)
    return varying
