"""Replaces an array's last extent by a constant, if the variant records it as short (from one to four).

    for i, j in ndrange(n, x.shape[1])      =>      for i, j in ndrange(n, 3)

The constant axis is unrolled later, so that the axis before it is the one that is vectorised. The pass runs a second
time once layouts are lowered, since strides use the extents too.
"""

from quadrants_codegen.abi import short_axis
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, const, extent
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass

Shapes = dict[Buffer, tuple[int | None, ...]]


def known_shapes(kernel: Kernel, lowering: Lowering) -> Shapes:
    """Returns the shape of each array that has a short last axis, with that axis's extent filled in."""
    shapes: Shapes = {}
    for number, length in lowering.variant.short_extents:
        buffer = kernel.buffers[number]
        axis = short_axis(buffer)
        shapes[buffer] = (*buffer.shape[:axis], length, *buffer.shape[axis + 1 :])
    return shapes


@compiler_pass()
def fold_short_extents(kernel: Kernel, lowering: Lowering) -> Kernel:
    known: dict[Node, Node] = {}
    for number, length in lowering.variant.short_extents:
        buffer = kernel.buffers[number]
        known[extent(buffer, short_axis(buffer))] = const(i64, length)
    if not known:
        return kernel
    rewriter = Rewriter()
    rewriter.values = known
    return simplify(rewriter.kernel(kernel), lowering)
