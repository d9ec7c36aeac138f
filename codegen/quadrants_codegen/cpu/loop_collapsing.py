"""Loop collapsing: merges the last axes of a parallel loop into one long axis, if they only walk through memory.

    for i, j in ndrange(n, 3):      =>      for i, j in ndrange(1, 3 * n):
        y[i, j] = 2 * x[i, j]                   y[i, j] = 2 * x[i, j]

Rows are then long enough to fill vectors. Only the loop's bounds change, and they are selected at run time: the axes
are merged if the launch's strides put the arrays' rows end to end.

Requires: slots are forwarded, and indices are logical.
Ensures: the last index may now pass its extent, so later passes may use it only to compute offsets.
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
    """Returns, for each access that uses `last_axes`, the position among its indices at which those axes begin.

    The result is None unless the axes are used only as consecutive indices of global arrays. The first of the axes may
    be shifted, as in `x[i + 1, j]`, if the loop only reads `x`. If the loop wrote `x`, rows that depend on each other
    would run in the lanes of one vector.
    """
    nodes = list(walk(loop.regions[0]))
    written = {node.attr for node in nodes if writes(node)}
    axis_of = {node: node.attr for node in nodes if node.op is ops.INDEX and node.attr in last_axes}
    found = {}
    for node in nodes:
        if node.op is ops.FAIL and all(arg.op is ops.INDEX for arg in node.args if arg in axis_of):
            continue  # A failure is rare, so it can afford to compute the original indices for its message.
        used = [place for place, arg in enumerate(node.args) if arg in axis_of]
        if not used:
            continue
        is_shift = (node.op is ops.ADD and len(used) == 1) or (node.op is ops.SUB and used == [0])
        if is_shift and axis_of[node.args[used[0]]] == last_axes[0]:
            # The shifted index now stands for its axis too.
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
    """Copies a task, and merges as many of its parallel loop's last axes as it can."""

    last_index: Node  # The index of the last axis, which counts through all the merged axes.

    def __init__(self, kernel: Kernel, lowering: Lowering) -> None:
        super().__init__()
        self.contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
        self.lengths: dict[int, Node] = {}  # The end of each merged axis. Only those after the first are used.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.FAIL and self.lengths:
            return self.copy(node, tuple(map(self.unmerged, args)))
        if node.op is ops.INDEX and node.attr == max(self.lengths, default=None):
            self.last_index = self.copy(node, args)
            return self.last_index
        # The operands are a begin and an end for each axis, and there must be two axes to merge.
        if node.op is not ops.PARALLEL or len(args) < 4 or isinstance(node.attr, OverBlocks):
            return self.copy(node, args)
        for first in range(len(args) // 2 - 1):
            bounds = args[2 * first :]
            # Each merged axis after the first must begin at 0.
            is_plain = all(is_const(begin, 0) for begin in bounds[2::2]) and all(x.type is i32 for x in bounds)
            if is_plain and (columns := _columns(node, list(range(first, len(args) // 2)))):
                self.lengths = dict(enumerate(bounds[1::2], first))
                return self.copy(node, (*args[: 2 * first], *self.merged(bounds, columns)))
        return self.copy(node, args)

    def merged(self, bounds: tuple[Node, ...], columns: dict[Node, int]) -> list[Node]:
        """Returns the new bounds of the merged axes.

        If the strides allow merging and the total fits in an i32, the last axis takes over all the iterations, and each
        other axis keeps only its first index. Otherwise the bounds keep their values.
        """
        b, begins, ends = self.b, bounds[::2], bounds[1::2]
        lengths = [Term(b, end).cast(i64) - Term(b, begin).cast(i64) for begin, end in zip(begins, ends)]
        total = lengths[0]
        fits = lengths[0] > 0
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
        """Returns the index that the program means, if `value` is the index of a merged axis, and otherwise `value`."""
        b = self.b
        first = min(self.lengths)
        last = max(self.lengths)
        if value.op is not ops.INDEX or value.attr < first:
            return value
        position = self.last_index
        for axis in range(last, value.attr, -1):
            position = b(ops.FLOOR_DIV, position, self.lengths[axis])
        if value.attr != first:
            position = b(ops.FLOOR_MOD, position, self.lengths[value.attr])
        return position if value.attr == last else b(ops.ADD, value, position)
