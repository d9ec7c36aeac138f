"""Emits accesses to the arrays of sparse trees."""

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

Digits = Sequence[Linear]  # Those of a cell. Code for a level above the cell uses only the first of them.
Operand = Term | int


class TreeArrayEmitter:
    def __init__(self, b: ScopedBuilder, buffer: Callable[[TreeArray], Buffer]) -> None:
        self.b, self.forms, self.buffer = b, IndexForms(b), buffer

    def number(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else Term(self.b, const(i32, value))

    def rarely(self, condition: Term) -> AbstractContextManager[Node]:
        return self.b.nested(ops.IF, (condition.node,), hints=(Hint.RARE,))

    @contextmanager
    def count(self, begin: Operand, end: Operand) -> Iterator[Term]:
        with self.b.count(self.number(begin).node, self.number(end).node) as index:
            yield Term(self.b, index)

    def index(self, tree_array: TreeArray, slot: Operand, digits: Digits) -> list[Node]:
        path, nodes = tree_array.path, [self.number(slot).node]
        digits = digits if tree_array.is_table else self.forms.merged(path, digits)
        for position in range(path.slot_rank, len(path.digits)):
            digit, extent = self.forms.emit(digits[position]), path.digits[position].extent
            if tree_array.is_table and path.is_leading(position) and not self.forms.lies_in(digits[position], extent):
                digit = digit.apply(ops.MIN, digit.cast(u32), extent).cast(i32)
            nodes.append(digit.node)
        return nodes

    def access(self, op: ops.Op, tree_array: TreeArray, index: Sequence[Node], *values: Operand) -> Term:
        buffer = self.buffer(tree_array)
        nodes = (value.node if isinstance(value, Term) else const(buffer.type, value) for value in values)
        # Threads agree on what they store in the bookkeeping, so the stores need not keep a loop from having lanes.
        hints = (Hint.WAS_ATOMIC,) * (op is ops.STORE)
        return Term(self.b, self.b.emit(op, op.result or buffer.type, (*index, *nodes), buffer, hints))

    def at(
        self, op: ops.Op, tree_array: TreeArray | None, slot: Operand, digits: Digits = (), *values: Operand
    ) -> Term:
        assert tree_array
        return self.access(op, tree_array, self.index(tree_array, slot, digits), *values)

    def counter(self, op: ops.Op, level: SparseLevel, which: int, *values: Operand) -> Term:
        return self.access(op, level.counters, [const(i32, 0), const(i32, which)], *values)

    def end(self, level: SparseLevel) -> Term:
        """As `Pool.end`."""
        taken, free, base = (
            self.counter(ops.LOAD, level, which) for which in (SparsePool.TAKEN, SparsePool.FREE, SparsePool.BASE)
        )
        return base + base.apply(ops.MAX, taken - free, 0) + FIRST_SLOT

    def usual_end(self, level: SparseLevel) -> Term:
        """A guess at `end` after the next loop. A grid that is cleared at each step tends to fill as it did before."""
        end = self.end(level)
        end = end.apply(ops.MAX, end, self.counter(ops.LOAD, level, SparsePool.LAST_END))
        return end + (end >> 3)
