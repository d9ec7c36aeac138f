"""Loop interchange: reorders a parallel loop's axes, so that the last one walks through memory.

    for k, j, i in ndrange(l, m, n):    =>      for i, j, k in ndrange(n, m, l):
        u[i, j, k] = 0                              u[i, j, k] = 0

The loop on the left would use one cell of each cache line, and would not be vectorised.

Requires: indices are logical.
"""

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.analysis.sharing import Sharing, combining_op
from quadrants_codegen.cpu.blocks.lowering import OverBlocks
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, axes, parallel_loop, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.target import Lowering, compiler_pass

# An axis that is shorter than this is not made the last, since it would not fill a vector.
_SHORTEST_AXIS = 8


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def interchange_axes(kernel: Kernel, lowering: Lowering) -> Kernel:
    loop = parallel_loop(kernel.body)
    if not loop or len(axes(loop)) < 2 or isinstance(loop.attr, OverBlocks):
        return kernel
    sharing = lowering.sharing(kernel, loop)
    contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
    order = _better_order(sharing, contiguity)
    if not order or not _is_long(*axes(loop)[order[-1]]) or not _has_no_order(sharing):
        return kernel
    lowering.remark(loop, "the axes are reordered, so that the last one walks through memory")
    return _Interchanger(order).kernel(kernel)


def _memory_order(array: Buffer, contiguity: Contiguity) -> list[int]:
    """Returns an array's axes from the longest stride to the shortest, or [] if only the launch knows the strides."""
    dimensions = [axis for axis, extent in enumerate(array.shape) if extent != 1]
    if strides := array.strides:
        return sorted(dimensions, key=lambda axis: -abs(strides[axis]))
    return dimensions if contiguity is not Contiguity.ANY else []


def _better_order(sharing: Sharing, contiguity: dict[Buffer, Contiguity]) -> list[int] | None:
    """Returns a new order for the loop's axes, or None to keep the present one.

    There is a new order if all accesses that use several axes agree on the axis with the shortest stride, and that axis
    is not yet the last.
    """
    count = len(axes(sharing.loop))
    walks: list[list[int]] = []  # For each access, the loop's axes that it uses, from the longest stride down.
    for array, accesses in sharing.accesses.items():
        dimensions = _memory_order(array, contiguity[array]) if array.space is Space.GLOBAL else []
        for access in accesses:
            forms = (sharing.affine.get(access.indices[dimension]) for dimension in dimensions)
            # `form[0]` is the axis of the loop that the index follows.
            walks.append(list(dict.fromkeys(form[0] for form in forms if form)))
    fastest = {each[-1] for each in walks if len(each) > 1}
    if len(fastest) != 1 or fastest == {count - 1}:
        return None
    longest = max(walks, key=len)
    # The access that uses the most axes sets their order, and the axes that it does not use go first.
    return [*(axis for axis in range(count) if axis not in longest), *longest]


def _is_long(begin: Node, end: Node) -> bool:
    """Returns whether an axis with these bounds is likely to fill vectors.

    An array's extent counts as long, since a short one has become a constant by now. A scalar argument does not, since
    it may well be 1.
    """
    if begin.op is end.op is ops.CONST:
        return int(end.attr) - int(begin.attr) >= _SHORTEST_AXIS
    while end.op in (ops.ADD, ops.SUB, ops.CAST) and all(arg.op is ops.CONST for arg in end.args[1:]):
        end = end.args[0]
    return begin.op is ops.CONST and end.op is ops.ARGUMENT and end.attr.role == "extent"


def _has_no_order(sharing: Sharing) -> bool:
    """Returns whether the order of the iterations can affect nothing but the rounding of sums."""
    nodes = walk(sharing.loop.regions[0])
    if sharing.communicates or any(node.op is ops.ITERATION or node.op.effect is Effect.ACTION for node in nodes):
        return False
    for array, accesses in sharing.accesses.items():
        combining = {None if access in sharing.used else combining_op(access) for access in accesses}
        is_sum = len(combining) == 1 and None not in combining and array not in sharing.aliased
        if any(map(writes, accesses)) and not (is_sum or sharing.is_owned(array)):
            return False
    return True


class _Interchanger(Rewriter):
    """Permutes the axes of the parallel loop, so that the new axis k is the old axis `order[k]`."""

    def __init__(self, order: list[int]) -> None:
        super().__init__()
        self.order = order

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.INDEX:
            return self.b.emit(ops.INDEX, node.type, attr=self.order.index(node.attr))
        if node.op is ops.PARALLEL:
            args = tuple(bound for axis in self.order for bound in args[2 * axis : 2 * axis + 2])
        return self.copy(node, args)
