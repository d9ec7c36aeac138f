"""Emits accesses to the arrays of sparse trees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from quadrants._sparse.forms import Forms, ScopedBuilder
from quadrants._sparse.levels import Level, Store
from quadrants._sparse.pools import FIRST, Pool
from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Hint, Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u32

Digits = Sequence[Linear]  # Those of a cell. Code for a level above the cell uses only the first of them.
Operand = Term | int


class Arrays:
    def __init__(self, b: ScopedBuilder, buffer: Callable[[Store], Buffer]) -> None:
        self.b, self.forms, self.buffer = b, Forms(b), buffer

    def number(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else Term(self.b, const(i32, value))

    def rarely(self, condition: Term) -> AbstractContextManager[Node]:
        return self.b.nested(ops.IF, (condition.node,), hints=(Hint.RARE,))

    @contextmanager
    def count(self, begin: Operand, end: Operand) -> Iterator[Term]:
        with self.b.count(self.number(begin).node, self.number(end).node) as index:
            yield Term(self.b, index)

    def index(self, store: Store, slot: Operand, digits: Digits) -> list[Node]:
        lineage, nodes = store.lineage, [self.number(slot).node]
        digits = digits if store.is_table else self.forms.merged(lineage, digits)
        for position in range(lineage.cut, len(lineage.digits)):
            digit, extent = self.forms.emit(digits[position]), lineage.digits[position].extent
            if store.is_table and lineage.is_leading(position) and not self.forms.lies_in(digits[position], extent):
                digit = digit.apply(ops.MIN, digit.cast(u32), extent).cast(i32)
            nodes.append(digit.node)
        return nodes

    def access(self, op: ops.Op, store: Store, index: Sequence[Node], *values: Operand) -> Term:
        buffer = self.buffer(store)
        nodes = (value.node if isinstance(value, Term) else const(buffer.type, value) for value in values)
        # Threads agree on what they store in the bookkeeping, so the stores need not keep a loop from having lanes.
        hints = (Hint.WAS_ATOMIC,) * (op is ops.STORE)
        return Term(self.b, self.b.emit(op, op.result or buffer.type, (*index, *nodes), buffer, hints))

    def at(self, op: ops.Op, store: Store | None, slot: Operand, digits: Digits = (), *values: Operand) -> Term:
        assert store
        return self.access(op, store, self.index(store, slot, digits), *values)

    def counter(self, op: ops.Op, level: Level, which: int, *values: Operand) -> Term:
        return self.access(op, level.counters, [const(i32, 0), const(i32, which)], *values)

    def end(self, level: Level) -> Term:
        """As `Pool.end`."""
        taken, free, base = (self.counter(ops.LOAD, level, which) for which in (Pool.TAKEN, Pool.FREE, Pool.BASE))
        return base + base.apply(ops.MAX, taken - free, 0) + FIRST

    def usual_end(self, level: Level) -> Term:
        """A guess at `end` after the next loop. A grid that is cleared at each step tends to fill as it did before."""
        end = self.end(level)
        end = end.apply(ops.MAX, end, self.counter(ops.LOAD, level, Pool.LAST_END))
        return end + (end >> 3)
