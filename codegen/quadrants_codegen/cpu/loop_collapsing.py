"""Reshape the axes of a parallel loop to suit its arrays.

Requires: slots forwarded, and logical indices. Ensures: last axes that the loop only uses to walk through memory are
one long axis, whenever the launch's strides allow it; and a loop that walks one array across another's rows does so
in bands. An index may now pass its extent, so it is only good for finding an offset.
"""

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.cpu.blocks.lowering import OverBlocks
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, is_const, walk, writes
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64
from quadrants_codegen.passes.layouts import strides_of
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def collapse_axes(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Collapser(kernel, lowering).kernel(kernel)


def _columns(loop: Node, last_axes: list[int]) -> dict[Node, int] | None:
    """For each access that uses those axes, where they stand side by side. None if they have any other use.

    The first of them may be shifted, as in `x[i + 1, j]`, where the loop only reads `x`. Were it written, rows that
    depend on each other would run as lanes.
    """
    nodes = list(walk(loop.regions[0]))
    written = {node.attr for node in nodes if writes(node)}
    axis_of = {node: node.attr for node in nodes if node.op is ops.INDEX and node.attr in last_axes}
    found = {}
    for node in nodes:
        if node.op is ops.FAIL and all(arg.op is ops.INDEX for arg in node.args if arg in axis_of):
            continue  # A failure can afford to work out the indices that its message shows.
        if not (used := [place for place, arg in enumerate(node.args) if arg in axis_of]):
            continue
        is_shift = (node.op is ops.ADD and len(used) == 1) or (node.op is ops.SUB and used == [0])
        if is_shift and axis_of[node.args[used[0]]] == last_axes[0]:
            axis_of[node] = last_axes[0]
            continue
        if node.op.effect not in ops.ACCESSES or node.attr.space is not Space.GLOBAL or len(used) != len(last_axes):
            return None
        indices = node.indices[used[0] : used[0] + len(used)]
        if list(map(axis_of.get, indices)) != last_axes or (node.attr in written and indices[0].op is not ops.INDEX):
            return None
        found[node] = used[0]
    return found


class _Collapser(Rewriter):
    last_index: Node  # Once axes have been merged, it counts through them all.

    def __init__(self, kernel: Kernel, lowering: Lowering) -> None:
        super().__init__()
        self.contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
        self.lengths: dict[int, Node] = {}  # Of the merged axes. That of the first is not needed.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.FAIL and self.lengths:
            return self.copy(node, tuple(map(self.unmerged, args)))
        if node.op is ops.INDEX and node.attr == max(self.lengths, default=None):
            self.last_index = self.copy(node, args)
            return self.last_index
        if node.op is not ops.PARALLEL or len(args) < 4 or isinstance(node.attr, OverBlocks):
            return self.copy(node, args)
        for first in range(len(args) // 2 - 1):
            bounds = args[2 * first :]
            is_plain = all(is_const(begin, 0) for begin in bounds[2::2]) and all(x.type is i32 for x in bounds)
            if is_plain and (columns := _columns(node, list(range(first, len(args) // 2)))):
                self.lengths = dict(enumerate(bounds[1::2], first))
                return self.copy(node, (*args[: 2 * first], *self.merged(bounds, columns)))
        return self.copy(node, args)

    def merged(self, bounds: tuple[Node, ...], columns: dict[Node, int]) -> list[Node]:
        """Each axis keeps its first index alone, but the last, which takes over all iterations."""
        b, begins, ends = self.b, bounds[::2], bounds[1::2]
        lengths = [Term(b, end).cast(i64) - Term(b, begin).cast(i64) for begin, end in zip(begins, ends)]
        total, fits = lengths[0], lengths[0] > 0
        for length in lengths[1:]:
            total = total * length
            fits &= (length > 0) & (total <= i32.highest)
        for buffer, column in dict.fromkeys((access.attr, column) for access, column in columns.items()):
            strides = strides_of(b, buffer, self.contiguity.get(buffer, Contiguity.CONTIGUOUS))[column:]
            for outer, inner, length in zip(strides, strides[1:], lengths[1:]):
                fits &= (length * Term(b, inner)).eq(Term(b, outer))
        merged = [*(b(ops.ADD, begin, 1) for begin in begins[:-1]), total.cast(i32).node]
        ends = tuple(b(ops.SELECT, fits.node, new, old) for new, old in zip(merged, ends))
        return [bound for pair in zip(begins, ends) for bound in pair]

    def unmerged(self, value: Node) -> Node:
        """The index that the program means, if `value` is that of a merged axis. Any other value stays as it is."""
        b, (first, *_, last) = self.b, self.lengths
        if value.op is not ops.INDEX or value.attr < first:
            return value
        position = self.last_index
        for axis in range(last, value.attr, -1):
            position = b(ops.FLOOR_DIV, position, self.lengths[axis])
        position = position if value.attr == first else b(ops.FLOOR_MOD, position, self.lengths[value.attr])
        return position if value.attr == last else b(ops.ADD, value, position)
