"""Loop tiling for transpositions: runs a loop that walks one array across the rows of another in bands of 16 rows.

    for i, j in ndrange(n, m):      =>      for band, j in ndrange(ceil(n / 16), m):
        y[j, i] = x[i, j]                       for i in range(16 * band, min(16 * band + 16, n)):
                                                    y[j, i] = x[i, j]

Without tiling, each iteration would touch a new cache line of `y`. With it, one iteration uses up that line.

Requires: slots are forwarded, and indices are logical.
"""

from quadrants_codegen.cpu.blocks.lowering import OverBlocks
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, Property, axes, const, parallel_loop, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64
from quadrants_codegen.target import Lowering, compiler_pass

_BAND = 16  # The number of rows in a band. It is a power of two.
# These effects forbid tiling. An action must keep its order, and an atomic would no longer be seen to own its cell.
_IN_ORDER = (Effect.ACTION, Effect.UPDATE)


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def tile_transpositions(kernel: Kernel, lowering: Lowering) -> Kernel:
    loop = parallel_loop(kernel.body)
    if not loop or isinstance(loop.attr, OverBlocks) or not _is_transposition(loop):
        return kernel
    sharing = lowering.sharing(kernel, loop)
    written = (buffer for buffer, accesses in sharing.accesses.items() if any(map(writes, accesses)))
    if sharing.communicates or not all(map(sharing.is_owned, written)):  # The new order could then change the result.
        return kernel
    return _BandTiler().kernel(kernel)


def _axis(index: Node) -> int | None:
    return index.attr if index.op is ops.INDEX else None


def _is_transposition(loop: Node) -> bool:
    """Returns whether a simple loop with two axes indexes arrays both as `[i, j]` and as `[j, i]`."""
    if len(axes(loop)) != 2 or any(bound.type is not i32 for bound in loop.args):
        return False
    nodes = list(walk(loop.regions[0]))
    if any(node.op in (ops.ITERATION, ops.FOR, ops.LOOP) or node.op.effect in _IN_ORDER for node in nodes):
        return False
    orders = {tuple(map(_axis, node.indices[:2])) for node in nodes if node.op.effect in ops.ACCESSES}
    return {(0, 1), (1, 0)} <= orders


class _BandTiler(Rewriter):
    """Rewrites the parallel loop so that each iteration does one column of a band."""

    indices: list[Node]  # The new values of the original loop's indices.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.INDEX:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is not ops.PARALLEL:
            return self.copy(node, args)
        b = self.b
        begin, end = (Term(b, bound).cast(i64) for bound in args[:2])
        bands = (end - begin + (_BAND - 1)) >> (_BAND.bit_length() - 1)
        with b.nested(ops.PARALLEL, (const(i64, 0), bands.node, *args[2:]), node.attr):
            first = begin + Term(b, b.emit(ops.INDEX, i64, attr=0)) * _BAND
            stop = first.apply(ops.MIN, first + _BAND, end)
            column = b.emit(ops.INDEX, i32, attr=1)
            with b.count(first.cast(i32).node, stop.cast(i32).node) as row:
                self.indices = [row, column]
                self.inline(node.regions[0])
        return None
