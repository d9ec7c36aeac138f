"""Reshape the axes of a parallel loop to suit its arrays.

Requires: slots forwarded, and logical indices. Ensures: last axes that the loop only uses to walk through memory are
one long axis, whenever the launch's strides allow it; and a loop that walks one array across another's rows does so
in bands. An index may now pass its extent, so it is only good for finding an offset.
"""

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.cpu.blocks import OverBlocks
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, axes, const, is_const, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64
from quadrants_codegen.passes.layouts import strides_of
from quadrants_codegen.target import Lowering, compiler_pass

_BAND = 16  # Rows.
_IN_ORDER = (Effect.ACTION, Effect.UPDATE)  # An atomic would no longer be seen to own its cell.


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def reshape_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Reshaper(kernel, lowering).kernel(kernel)


def _axis(index: Node) -> int | None:
    return index.attr if index.op is ops.INDEX else None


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


class _Reshaper(Rewriter):
    last_index: Node  # Once axes have been merged, it counts through them all.

    def __init__(self, kernel: Kernel, lowering: Lowering) -> None:
        super().__init__()
        self.source, self.lowering = kernel, lowering
        self.contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
        self.indices: list[Node] = []
        self.lengths: dict[int, Node] = {}  # Of the merged axes. That of the first is not needed.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.FAIL and self.lengths:
            return self.copy(node, tuple(map(self.unmerged, args)))
        if node.op is ops.INDEX and node.attr == max(self.lengths, default=None):
            self.last_index = self.copy(node, args)
            return self.last_index
        if node.op is ops.INDEX and self.indices:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is not ops.PARALLEL or len(args) < 4 or isinstance(node.attr, OverBlocks):
            return self.copy(node, args)
        if self.is_transposing(node):
            self.in_bands(node, args)
            return None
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

    def is_transposing(self, loop: Node) -> bool:
        """Whether each of two axes is the last of some array, and nothing could tell that the order has changed."""
        nodes = list(walk(loop.regions[0]))
        orders = {tuple(map(_axis, node.indices[:2])) for node in nodes if node.op.effect in ops.ACCESSES}
        if len(axes(loop)) != 2 or not {(0, 1), (1, 0)} <= orders or any(arg.type is not i32 for arg in loop.args):
            return False
        if any(node.op in (ops.ITERATION, ops.FOR, ops.LOOP) or node.op.effect in _IN_ORDER for node in nodes):
            return False
        sharing = self.lowering.sharing(self.source, loop)
        written = (buffer for buffer, accesses in sharing.accesses.items() if any(map(writes, accesses)))
        return not sharing.communicates and all(map(sharing.is_owned, written))

    def in_bands(self, loop: Node, args: tuple[Node, ...]) -> None:
        """Each iteration does a column of a band, so that it uses up the cache line of the array that is crossed."""
        b, (begin, end) = self.b, (Term(self.b, bound).cast(i64) for bound in args[:2])
        bands = (end - begin + (_BAND - 1)) >> _BAND.bit_length() - 1
        with b.nested(ops.PARALLEL, (const(i64, 0), bands.node, *args[2:]), loop.attr):
            first = begin + Term(b, b.emit(ops.INDEX, i64, attr=0)) * _BAND
            stop, column = first.apply(ops.MIN, first + _BAND, end), b.emit(ops.INDEX, i32, attr=1)
            with b.count(first.cast(i32).node, stop.cast(i32).node) as row:
                self.indices = [row, column]
                self.inline(loop.regions[0])
        self.indices = []
