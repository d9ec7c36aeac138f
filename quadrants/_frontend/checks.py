"""Checks that need the whole of a kernel's IR, and so run after tracing."""

from typing import Any

from quadrants._errors import QuadrantsSyntaxError, QuadrantsUnsupportedError
from quadrants._lang.trace import MAX_LOCAL_BYTES, Trace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, walk_with_callees
from quadrants_codegen.ir.ops import Effect


def check_kernel(trace: Trace) -> None:
    """Checks that values are used only in their scope and that local arrays fit, and lets each extension finish."""
    if node := first_unreachable_use(trace.kernel.body, set()):
        trace.b.position = node.position
        raise QuadrantsSyntaxError(
            "This uses a runtime value that a Python object carried out of its branch, loop or kernel. "
            "Keep it in a variable that is declared outside that block."
        )
    extensions = list(trace.extensions.values())
    for extension in extensions:
        extension.finish()
    # Most kernels skip this walk. `variable_bytes` misses the local arrays of libraries, which count as context uses.
    if trace.variable_bytes > MAX_LOCAL_BYTES or trace.context_uses:
        _check_local_memory(trace)
    for extension in extensions:
        extension.restructure()


def _check_local_memory(trace: Trace) -> None:
    """Raises if the local arrays that have runtime indices exceed the limit. The other locals end up in registers."""
    indexed: set[Buffer] = set()  # Local arrays that will stay in memory.
    local_bytes = 0
    for node in walk_with_callees(trace.kernel.body):
        if node.op is ops.LOAD and node.args and node.attr.space is Space.LOCAL and node.attr not in indexed:
            if any(index.op is not ops.CONST for index in node.args):
                indexed.add(node.attr)
                local_bytes += node.attr.cells * node.type.size
            if local_bytes > MAX_LOCAL_BYTES:
                trace.b.position = node.position
                raise QuadrantsUnsupportedError(
                    f"Local arrays with runtime indices exceed the limit of {MAX_LOCAL_BYTES >> 10} KiB for a "
                    "kernel. Keep large data in a field or an ndarray."
                )


def first_unreachable_use(region: Region, visible: set[Node], attributes: set[Any] | None = None) -> Node | None:
    """Returns the first node that uses a value outside that value's region, or None.

    `visible` holds the values that are in scope, and the region's own nodes are added to it. The attribute of every
    node is added to `attributes`, which saves the caller a second walk.
    """
    attributes = set() if attributes is None else attributes
    for node in region:
        for arg in node.args:
            if arg not in visible and arg.op.effect is not Effect.LEAF:
                return node
        visible.add(node)
        attributes.add(node.attr)
        if node.regions:
            for inner in node.regions:
                if found := first_unreachable_use(inner, visible, attributes):
                    return found
                visible.difference_update(inner)
            # The value of a node with regions, such as a loop's counter, exists only inside them.
            visible.remove(node)
    return None
