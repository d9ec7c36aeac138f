"""Indices as linear forms, whose digits can often be found without a division.

In a loop over blocks of 8, the index `i + 1` is `8 * origin + cell + 1`. Two accesses whose digits have equal forms
are in the same block, and so share their look-up.
"""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from quadrants._sparse.levels import Digit, TreePath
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


class LoopRow(NamedTuple):
    """The last axis of a parallel loop, whose iterations the CPU puts in vector lanes."""

    lane: Node  # Its index.
    parts: Sequence[Node]  # The value of each digit that it counts through,
    digits: Sequence[Digit]  # and those digits.


class IndexForms:
    def __init__(self, b: ScopedBuilder) -> None:
        self.b, self.linear = b, LinearForms()
        self.order: dict[Node, int] = {}  # Terms are added up in this order, so that equal kernels get equal code.
        self.row: LoopRow | None = None

    def of(self, value: Node, values: range | None = None) -> Linear:
        """`values` says that `value` is a term of its own, and which values it may have in the current region."""
        if values is not None and value.op is not ops.CONST:
            self.order.setdefault(value, len(self.order))
            self.b.known["range", value] = values
            self.linear[value] = Linear(frozenset({(value, 1)}), 0)
        return self.linear[value]

    def bounds(self, form: Linear) -> tuple[int, int] | None:
        """The least and the greatest value, if those of each term are known."""
        low = high = form.constant
        for term, factor in form.terms:
            if not (values := self.b.known.get(("range", term))):
                return None
            ends = sorted((values[0] * factor, values[-1] * factor))
            low, high = low + ends[0], high + ends[1]
        return low, high

    def lies_in(self, form: Linear, extent: int) -> bool:
        ends = self.bounds(form)
        return ends is not None and ends[0] >= 0 and ends[1] < extent

    def emit(self, form: Linear) -> Term:
        b, ends = self.b, self.bounds(form)
        if ends and ends[0] == ends[1]:
            return Term(b, const(i32, ends[0]))
        if form not in b.known:
            total = const(i32, 0)
            for term, factor in sorted(form.terms, key=lambda item: self.order.setdefault(item[0], len(self.order))):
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
        ends = self.bounds(form)
        if ends and (quotient := ends[0] // divisor) == ends[1] // divisor:
            return combined([], quotient), combined([(form, 1)], -quotient * divisor)
        for part, (_, extent) in zip(self.row.parts, self.row.digits) if self.row else ():
            if (part, 1) in form.terms and divisor > extent > 1 and divisor % extent == 0:
                # The row may lie within one larger block, in which case the lanes stay side by side.
                rows, place = self.divide(form, extent)
                blocks, row = self.divide(rows, divisor // extent)
                return blocks, combined([(row, extent), (place, 1)])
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

    def crossing(self, index: Linear, extents: Sequence[int]) -> tuple[Node, int, int] | None:
        """For an index with digits of these extents that moves with one digit of the row, and lines up with it.

        Gives that digit, the value of it at which the index passes into the next block or 0 if it never does, and the
        digit's extent.
        """
        for part, (_, extent) in zip(self.row.parts, self.row.digits) if self.row else ():
            others = (factor for term, factor in index.terms if term is not part)
            if (part, 1) in index.terms and not any(number % extent for number in (extents[-1], *others)):
                return part, -index.constant % extent * (len(extents) > 1), extent
        return None

    def has_same_rows(self, path: TreePath) -> bool:
        """Whether the blocks of a lineage end in digits with the extents of the row's."""
        extents = tuple(digit.extent for digit in self.row.digits) if self.row else ()
        return bool(extents) and path.block_shape[-len(extents) :] == extents

    def follows_row(self, path: TreePath, indices: Sequence[Linear]) -> bool:
        """Whether each digit of the row moves the same digit of a cell, and no other."""
        if not self.row or not self.has_same_rows(path):
            return False
        moved = dict(zip((digit.axis for digit in path.digits[::-1]), self.row.parts[::-1]))
        return len(moved) == len(self.row.parts) and all(
            {term for term in index.terms if term[0] in self.row.parts}
            == ({(moved[axis], 1)} if axis in moved else set())
            and (axis not in moved or self.crossing(index, path.extents(axis)))
            for axis, index in zip(path.axes, indices)
        )

    def merged(self, path: TreePath, digits: Sequence[Linear]) -> Sequence[Linear]:
        """If the row has two digits, the last of a cell's counts through both, so that lanes are seen side by side."""
        if not self.row or len(self.row.parts) < 2 or not self.has_same_rows(path):
            return digits
        (high, low), extent, end = self.row.parts, self.row.digits[1].extent, len(path.digits)
        flat = combined([(digits[end - 2], extent), (digits[end - 1], 1)])
        if {(high, extent), (low, 1)} <= flat.terms:
            flat = combined(
                [(flat, 1), (self.linear[high], -extent), (self.linear[low], -1), (self.linear[self.row.lane], 1)]
            )
        return [*digits[: end - 2], combined([]), flat]
