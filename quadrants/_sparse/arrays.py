"""The lowest layer of the lowering: emits loads, stores and atomics on the arrays of sparse trees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from quadrants._sparse.index_forms import IndexForms, ScopedBuilder
from quadrants._sparse.levels import SparseLevel, TreeArray
from quadrants._sparse.pools import FIRST_SLOT, SparsePool
from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Hint, Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u32

Digits = Sequence[Linear]  # The digits of a cell's indices. Code for a level above the cell uses only the first few.
Operand = Term | int


class TreeArrayEmitter:
    """Emits accesses to tree arrays into a builder. `buffer` gives the IR's buffer for each tree array."""

    def __init__(self, b: ScopedBuilder, buffer: Callable[[TreeArray], Buffer]) -> None:
        self.b, self.forms, self.buffer = b, IndexForms(b), buffer

    def number(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else Term(self.b, const(i32, value))

    def rarely(self, condition: Term) -> AbstractContextManager[Node]:
        """Opens an `if` that is hinted to be rarely taken."""
        return self.b.nested(ops.IF, (condition.node,), hints=(Hint.RARE,))

    @contextmanager
    def count(self, begin: Operand, end: Operand) -> Iterator[Term]:
        """Opens a serial loop from `begin` to `end`, and yields its index."""
        with self.b.count(self.number(begin).node, self.number(end).node) as index:
            yield Term(self.b, index)

    def index(self, tree_array: TreeArray, slot: Operand, digits: Digits) -> list[Node]:
        """Returns the indices in a tree array of the cell that has these digits and lies in the pool slot `slot`.

        In a table, a digit that may be out of range is clamped to the extra entry, which names no sparse block.
        """
        path, nodes = tree_array.path, [self.number(slot).node]
        digits = digits if tree_array.is_table else self.forms.merged(path, digits)
        for position in range(path.slot_rank, len(path.digits)):
            digit, extent = self.forms.emit(digits[position]), path.digits[position].extent
            if tree_array.is_table and path.is_leading(position) and not self.forms.lies_in(digits[position], extent):
                # As an unsigned number, a negative digit is too large as well.
                digit = digit.apply(ops.MIN, digit.cast(u32), extent).cast(i32)
            nodes.append(digit.node)
        return nodes

    def access(self, op: ops.Op, tree_array: TreeArray, index: Sequence[Node], *values: Operand) -> Term:
        """Emits a load, a store or an atomic at physical indices."""
        buffer = self.buffer(tree_array)
        nodes = (value.node if isinstance(value, Term) else const(buffer.type, value) for value in values)
        # Racing threads store equal values in the bookkeeping, so these stores need not prevent vectorisation.
        hints = (Hint.WAS_ATOMIC,) if op is ops.STORE else ()
        return Term(self.b, self.b.emit(op, op.result or buffer.type, (*index, *nodes), buffer, hints))

    def at(
        self, op: ops.Op, tree_array: TreeArray | None, slot: Operand, digits: Digits = (), *values: Operand
    ) -> Term:
        """Emits a load, a store or an atomic on the cell that has these digits and lies in the pool slot `slot`."""
        assert tree_array
        return self.access(op, tree_array, self.index(tree_array, slot, digits), *values)

    def counter(self, op: ops.Op, level: SparseLevel, which: int, *values: Operand) -> Term:
        """Emits an access to one of the `SparsePool.COUNTERS` of a level."""
        return self.access(op, level.counters, [const(i32, 0), const(i32, which)], *values)

    def end(self, level: SparseLevel) -> Term:
        """Emits `SparsePool.end`: the first pool slot from which on none is in use."""
        taken, free, base = (
            self.counter(ops.LOAD, level, which) for which in (SparsePool.TAKEN, SparsePool.FREE, SparsePool.BASE)
        )
        return base + base.apply(ops.MAX, taken - free, 0) + FIRST_SLOT

    def usual_end(self, level: SparseLevel) -> Term:
        """Emits a guess at `end` after the next loop. A grid that is cleared at each step tends to fill as before."""
        end = self.end(level)
        end = end.apply(ops.MAX, end, self.counter(ops.LOAD, level, SparsePool.LAST_END))
        # An eighth is added, in case the grid fills a little more this time.
        return end + (end >> 3)
