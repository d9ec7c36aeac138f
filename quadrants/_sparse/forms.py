"""Indices as linear forms, whose digits can often be found without a division.

In a loop over blocks of 8, the index `i + 1` is `8 * origin + cell + 1`. Two accesses whose digits have equal forms
are in the same block, and so share their look-up.
"""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from quadrants_codegen.analysis.linear import Linear, LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32


class ScopedBuilder(Builder):
    """What is put in `known` is forgotten at the end of the current region."""

    def __init__(self) -> None:
        super().__init__()
        self.known: ChainMap[Hashable, Any] = ChainMap()

    @contextmanager
    def into(self, region: Region) -> Iterator[Region]:
        self.known = self.known.new_child()
        try:
            with super().into(region):
                yield region
        finally:
            self.known = self.known.parents


def combined(parts: Sequence[tuple[Linear, int]], constant: int = 0) -> Linear:
    """The sum of forms that are each multiplied by a factor."""
    factors: dict[Node, int] = {}
    for form, scale in parts:
        constant += form.constant * scale
        for term, factor in form.terms:
            factors[term] = factors.get(term, 0) + factor * scale
    return Linear(frozenset(item for item in factors.items() if item[1]), constant)


class Forms:
    def __init__(self, b: ScopedBuilder) -> None:
        self.b, self.linear = b, LinearForms()
        self.order: dict[Node, int] = {}  # Terms are added up in this order, so that equal kernels get equal code.
        self.row: tuple[Node, int] | None = None  # In a loop over blocks, its last counter and that one's extent.

    def of(self, value: Node, values: range | None = None) -> Linear:
        """`values` says that `value` is a term of its own, and which values it may have in the current region."""
        if values is not None and value.op is not ops.CONST:
            self.order.setdefault(value, len(self.order))
            self.b.known["range", value] = values
            self.linear[value] = Linear(frozenset({(value, 1)}), 0)
        return self.linear[value]

    def reach(self, form: Linear) -> tuple[int, int] | None:
        """The least and the greatest value, if those of each term are known."""
        low = high = form.constant
        for term, factor in form.terms:
            if not (values := self.b.known.get(("range", term))):
                return None
            ends = sorted((values[0] * factor, values[-1] * factor))
            low, high = low + ends[0], high + ends[1]
        return low, high

    def lies_in(self, form: Linear, extent: int) -> bool:
        ends = self.reach(form)
        return ends is not None and ends[0] >= 0 and ends[1] < extent

    def emit(self, form: Linear) -> Term:
        b, ends = self.b, self.reach(form)
        if ends and ends[0] == ends[1]:
            return Term(b, const(i32, ends[0]))
        if form not in b.known:
            total = const(i32, 0)
            for term, factor in sorted(form.terms, key=lambda item: self.order[item[0]]):
                total = b(ops.ADD, total, b(ops.MUL, b.cast(term, i32), factor))
            b.known[form] = b(ops.ADD, total, form.constant)
        return Term(b, b.known[form])

    def divide(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """As `divmod`."""
        if divisor == 1:
            return form, combined([])
        whole = frozenset((term, factor // divisor) for term, factor in form.terms if factor % divisor == 0)
        rest = Linear(frozenset(item for item in form.terms if item[1] % divisor), form.constant % divisor)
        quotient, remainder = self._divide_rest(rest, divisor)
        return combined([(Linear(whole, form.constant // divisor), 1), (quotient, 1)]), remainder

    def _divide_rest(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        ends = self.reach(form)
        if ends and (quotient := ends[0] // divisor) == ends[1] // divisor:
            return combined([], quotient), combined([(form, 1)], -quotient * divisor)
        if self.row and (self.row[0], 1) in form.terms and divisor > self.row[1] > 1 and divisor % self.row[1] == 0:
            # The row may lie within one larger block, in which case the lanes stay side by side.
            rows, place = self.divide(form, self.row[1])
            blocks, row = self.divide(rows, divisor // self.row[1])
            return blocks, combined([(row, self.row[1]), (place, 1)])
        if (key := (form, divisor)) not in self.b.known:
            value = self.emit(form)
            if divisor & (divisor - 1):
                high = value.apply(ops.FLOOR_DIV, value, divisor)
                low = value - high * divisor
            else:
                high, low = value >> divisor.bit_length() - 1, value & (divisor - 1)
            self.order.setdefault(high.node, len(self.order))
            quotients = range(ends[0] // divisor, ends[1] // divisor + 1) if ends else None
            self.b.known[key] = self.of(high.node, quotients), self.of(low.node, range(divisor))
        return self.b.known[key]  # type: ignore[no-any-return]

    def crossing(self, index: Linear, extents: Sequence[int]) -> int | None:
        """At which value of the row's counter an index with digits of these extents passes into the next block."""
        if not self.row or len(extents) < 2:
            return None
        counter, length = self.row
        others = (factor for term, factor in index.terms if term is not counter)
        if (counter, 1) not in index.terms or any(number % length for number in (extents[-1], *others)):
            return None
        return -index.constant % length or None
