"""Keeps indices as linear forms, so that their digits can often be found without a division at run time.

In a loop over sparse blocks of 8 cells, the index `i + 1` is `8 * origin + cell + 1`. Where `cell` is known to be below
7, its digits are `origin` and `cell + 1`. Two accesses whose leading digits have equal forms are in the same sparse
block, and so share their look-up.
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
    """A builder with a scoped table, `known`, whose entries are forgotten at the end of the region that added them."""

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
    """Returns `constant` plus the sum of `form * factor` over the (form, factor) pairs."""
    factors: dict[Node, int] = {}
    for form, scale in parts:
        constant += form.constant * scale
        for term, factor in form.terms:
            factors[term] = factors.get(term, 0) + factor * scale
    return Linear(frozenset(item for item in factors.items() if item[1]), constant)


class LoopRow(NamedTuple):
    """The last axis of a parallel loop, whose iterations the CPU puts in vector lanes."""

    lane: Node  # The loop's index along that axis.
    parts: Sequence[Node]  # The value of each of `digits`, which is computed from `lane`.
    digits: Sequence[Digit]  # The one or two digits of a sparse block that the axis counts through.


class IndexForms:
    """Arithmetic on the linear forms of indices, with the range of each term where that is known."""

    def __init__(self, b: ScopedBuilder) -> None:
        self.b, self.linear = b, LinearForms()
        self.order: dict[Node, int] = {}  # Terms are added up in this order, so that equal kernels get equal code.
        # The row of the parallel loop that is being emitted, if it has one.
        self.row: LoopRow | None = None

    def of(self, value: Node, values: range | None = None) -> Linear:
        """Returns the linear form of `value`.

        If `values` is given, `value` becomes a term of its own, which lies in that range throughout the current region.
        """
        if values is not None and value.op is not ops.CONST:
            self.order.setdefault(value, len(self.order))
            self.b.known["range", value] = values
            self.linear[value] = Linear(frozenset({(value, 1)}), 0)
        return self.linear[value]

    def bounds(self, form: Linear) -> tuple[int, int] | None:
        """Returns the least and the greatest value of a form, or None unless the range of each term is known."""
        low = high = form.constant
        for term, factor in form.terms:
            if not (values := self.b.known.get(("range", term))):
                return None
            ends = sorted((values[0] * factor, values[-1] * factor))
            low, high = low + ends[0], high + ends[1]
        return low, high

    def lies_in(self, form: Linear, extent: int) -> bool:
        """Returns whether a form is sure to lie in `range(extent)`."""
        ends = self.bounds(form)
        return ends is not None and ends[0] >= 0 and ends[1] < extent

    def emit(self, form: Linear) -> Term:
        """Emits the value of a form as an i32, or reuses the value that was emitted for an equal form."""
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
        """Returns the forms of `divmod(form, divisor)`. Terms that are multiples of the divisor need no division."""
        if divisor == 1:
            return form, combined([])
        whole = frozenset((term, factor // divisor) for term, factor in form.terms if factor % divisor == 0)
        rest = Linear(frozenset(item for item in form.terms if item[1] % divisor), form.constant % divisor)
        quotient, remainder = self._divide_rest(rest, divisor)
        return combined([(Linear(whole, form.constant // divisor), 1), (quotient, 1)]), remainder

    def _divide_rest(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """Divides the terms that `divide` leaves over, by emitting code only if the ranges leave the quotient open."""
        ends = self.bounds(form)
        if ends and (quotient := ends[0] // divisor) == ends[1] // divisor:
            return combined([], quotient), combined([(form, 1)], -quotient * divisor)
        for part, extent in self._row_digits():
            if (part, 1) in form.terms and divisor > extent > 1 and divisor % extent == 0:
                # The row may lie within one larger sparse block. Dividing in two steps keeps its lanes contiguous.
                rows, place = self.divide(form, extent)
                blocks, row = self.divide(rows, divisor // extent)
                return blocks, combined([(row, extent), (place, 1)])
        if (key := (form, divisor)) not in self.b.known:
            value = self.emit(form)
            # The divisor is no power of two.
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
        """Finds where along the loop's row an index passes into the next sparse block. Its digits have `extents`.

        Returns None unless the index moves with one digit of the row, and its sparse blocks line up with that digit.
        Otherwise returns the digit, the value of the digit at which the index crosses or 0 if it never does, and the
        digit's extent. For `8 * origin + lane + 1`, that is `(lane, 7, 8)`.
        """
        for part, extent in self._row_digits():
            others = (factor for term, factor in index.terms if term is not part)
            if (part, 1) in index.terms and not any(number % extent for number in (extents[-1], *others)):
                # An axis that has only one digit never enters another sparse block.
                edge = -index.constant % extent if len(extents) > 1 else 0
                return part, edge, extent
        return None

    def _row_digits(self) -> list[tuple[Node, int]]:
        """Returns the value and the extent of each digit of the row. There are none outside a row."""
        return [(part, digit.extent) for part, digit in zip(self.row.parts, self.row.digits)] if self.row else []

    def has_same_rows(self, path: TreePath) -> bool:
        """Returns whether the sparse blocks of a path end in digits that have the same extents as the row's."""
        extents = tuple(digit.extent for digit in self.row.digits) if self.row else ()
        return bool(extents) and path.block_shape[-len(extents) :] == extents

    def follows_row(self, path: TreePath, indices: Sequence[Linear]) -> bool:
        """Returns whether each digit of the row moves the matching digit of the cell at `indices`, and no other."""
        if not self.row or not self.has_same_rows(path):
            return False
        # The row's digits are matched with the path's last digits, which must belong to different axes.
        part_by_axis = dict(zip((digit.axis for digit in path.digits[::-1]), self.row.parts[::-1]))
        if len(part_by_axis) != len(self.row.parts):
            return False
        for axis, index in zip(path.axes, indices):
            moving = {term for term in index.terms if term[0] in self.row.parts}
            if axis not in part_by_axis:
                if moving:
                    return False
            elif moving != {(part_by_axis[axis], 1)} or not self.crossing(index, path.extents(axis)):
                return False
        return True

    def merged(self, path: TreePath, digits: Sequence[Linear]) -> Sequence[Linear]:
        """Returns a cell's digits, with the last two merged into one if the row counts through two digits.

        `[a, b]` becomes `[0, a * extent + b]`, which is the same address. In terms of the row's own index, the
        vectoriser sees that it is contiguous.
        """
        if not self.row or len(self.row.parts) < 2 or not self.has_same_rows(path):
            return digits
        high, low = self.row.parts
        extent, end = self.row.digits[1].extent, len(path.digits)
        flat = combined([(digits[end - 2], extent), (digits[end - 1], 1)])
        # `high * extent + low` is the row's own index, which replaces those two terms.
        if {(high, extent), (low, 1)} <= flat.terms:
            flat = combined(
                [(flat, 1), (self.linear[high], -extent), (self.linear[low], -1), (self.linear[self.row.lane], 1)]
            )
        return [*digits[: end - 2], combined([]), flat]
