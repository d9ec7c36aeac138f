"""Lowers the `parallel` op to a loop in which each worker claims pieces of the iteration space from the pool.

    parallel 0, n       =>      loop
        body                        first = pool claim
                                    if first < 0: break
                                    end = pool piece_end
                                    body, for the row from `first` to `end`

With several axes, a piece may hold several rows. Counters step from one row to the next, so only the piece's first
iteration costs divisions.

Requires: chunks are planned.
Ensures: no `parallel`, `index`, `iteration` or `row_end` remains.
"""

from quadrants_codegen.cpu.ops import POOL, ROW_END
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.extents import extents_of
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, const
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64, u1
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK], ensures=[Property.NO_PARALLEL])
def lower_parallel(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _PieceClaimer().kernel(kernel)


class _PieceClaimer(Rewriter):
    """Replaces the parallel loop by the loop that claims pieces, and its position ops by the current row's values."""

    iteration: Node
    indices: list[Node]
    row_end: Node

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Copies a node, unless it is the parallel loop or asks for a position in that loop."""
        if node.op is ops.INDEX:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is ops.ITERATION:
            return self.iteration
        if node.op is ROW_END:
            return self.row_end
        if node.op is not ops.PARALLEL:
            return self.copy(node, args)
        b = self.b
        self.begins = args[::2]
        self.extents = extents_of(b, args)
        with b.nested(ops.LOOP, hints=(Hint.BOOKKEEPING,)):
            first = b.emit(POOL, i64, attr="claim")
            b.exit_if(b(ops.LT, first, 0))
            end = b.emit(POOL, i64, attr="piece_end")
            if len(self.extents) == 1:
                self.row(node, first, [first], b(ops.SUB, end, first))
            else:
                self.rows(node, first, end)
        return None

    def unravel(self, iteration: Node) -> list[Node]:
        """Returns an iteration's offset along each axis, given its number."""
        b = self.b
        offsets = []
        for extent in reversed(self.extents[1:]):
            rows = b(ops.QUOTIENT, iteration, b(ops.MAX, extent, 1))
            offsets.append(b(ops.SUB, iteration, b(ops.MUL, rows, extent)))
            iteration = rows
        return [iteration, *reversed(offsets)]

    def rows(self, loop: Node, first: Node, end: Node) -> None:
        """Emits a loop over the rows of the piece that runs from iteration `first` to iteration `end`."""
        b = self.b
        position = b.variable("position", first)
        counters = [b.variable("offset", offset) for offset in self.unravel(first)]
        with b.nested(ops.LOOP, hints=(Hint.BOOKKEEPING,)):
            at = b.load(position)
            offsets = [b.load(counter) for counter in counters]
            length = b(ops.MIN, b(ops.SUB, end, at), b(ops.SUB, self.extents[-1], offsets[-1]))
            self.row(loop, at, offsets, length)
            following = b(ops.ADD, at, length)
            b.store(position, following)
            b.exit_if(b(ops.EQ, following, end))
            # The next row starts at offset 0, and the outer counters advance like the digits of an odometer.
            b.store(counters[-1], 0)
            carry = const(i64, 1)
            for axis in reversed(range(len(offsets) - 1)):
                stepped = b(ops.ADD, offsets[axis], carry)
                wraps = b(ops.EQ, stepped, self.extents[axis]) if axis else const(u1, False)
                b.store(counters[axis], b(ops.SELECT, wraps, 0, stepped))
                carry = b.cast(wraps, i64)

    def row(self, loop: Node, first: Node, offsets: list[Node], length: Node) -> None:
        """Emits the loop's body for the row that starts at iteration `first`, at these offsets along the axes."""
        b, self.iteration = self.b, first
        self.indices = [b(ops.ADD, begin, b.cast(at, begin.type)) for begin, at in zip(self.begins, offsets)]
        self.row_end = b(ops.ADD, self.indices[-1], b.cast(length, self.indices[-1].type))
        self.inline(loop.regions[0])
