"""Small matrices whose entries are IR terms, and the basic operations on them.

The algorithms work on terms and not on the language's values, so fast math cannot reassociate them, and tracing is
quick.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32
from quadrants_codegen.maths.floats import BIAS, FRACTION_BITS, bits_of, mul_add

Row = list[Term]
Rows = list[Row]
Index = Term | int

_UNROLLED = 4  # Loops over a larger matrix stay loops, since unrolled code grows with the cube of the size.


class LocalMatrix:
    """A matrix in a local buffer, which a loop can change. With constant indices it ends up in registers."""

    def __init__(self, rows: Rows) -> None:
        self.b, self.height, self.width = rows[0][0].b, len(rows), len(rows[0])
        self.buffer = Buffer("matrix", rows[0][0].type, Space.LOCAL, (self.height, self.width))
        for i, row in enumerate(rows):
            self.set_row(i, row)

    def __getitem__(self, cell: tuple[Index, Index]) -> Term:
        return Term(self.b, self.b.load(self.buffer, [*map(_node, cell)]))

    def __setitem__(self, cell: tuple[Index, Index], value: Term) -> None:
        self.b.store(self.buffer, value.node, [*map(_node, cell)])

    def row(self, i: Index) -> Row:
        return [self[i, j] for j in range(self.width)]

    def set_row(self, i: Index, values: Row) -> None:
        for j, value in enumerate(values):
            self[i, j] = value

    def rows(self) -> Rows:
        return [self.row(i) for i in range(self.height)]

    def swap_rows(self, condition: Term, p: Index, q: Index) -> None:
        """Swaps two rows if the condition holds."""
        first, second = self.row(p), self.row(q)
        self.set_row(p, choose(condition, second, first))
        self.set_row(q, choose(condition, first, second))

    def span(self, begin: Index, end: Index) -> Iterator[Index]:
        """Iterates like `range`: unrolled for a small matrix and constant bounds, and otherwise as an IR loop."""
        if self.height <= _UNROLLED and isinstance(begin, int) and isinstance(end, int):
            yield from range(begin, end)
        else:
            with self.b.count(_node(begin), _node(end)) as index:
                yield Term(self.b, index)

    def pairs(self) -> Iterator[tuple[Index, Index]]:
        """Iterates over all pairs of rows p < q, as `span` does."""
        for p in self.span(0, self.height - 1):
            for q in self.span(p + 1, self.height):
                yield p, q


def _node(index: Index) -> Node:
    return index.node if isinstance(index, Term) else const(i32, index)


def choose(condition: Term, yes: Row, no: Row) -> Row:
    """Returns the row `yes` where the condition holds, and the row `no` elsewhere."""
    return [condition.select(a, b) for a, b in zip(yes, no)]


def sqrt(x: Term) -> Term:
    return x.apply(ops.SQRT, x)


def dot(first: Sequence[Term], second: Sequence[Term]) -> Term:
    total = first[0] * second[0]
    for a, b in zip(first[1:], second[1:]):
        total = mul_add(a, b, total)
    return total


def transpose(rows: Rows) -> Rows:
    return [list(column) for column in zip(*rows)]


def diagonal(values: Row) -> Rows:
    return [[value if i == j else value.constant(0) for j in range(len(values))] for i, value in enumerate(values)]


def identity(like: Rows) -> Rows:
    return diagonal([like[0][0].constant(1)] * len(like))


def mirrored(rows: Rows) -> Rows:
    """Returns the symmetric matrix that has this upper triangle."""
    return [[rows[min(i, j)][max(i, j)] for j in range(len(rows))] for i in range(len(rows))]


def rescaled(rows: Rows) -> tuple[Rows, Term]:
    """Returns the matrix divided by a power of two near its largest entry, and that power.

    The squares of the scaled entries cannot overflow.
    """
    type = rows[0][0].type
    unit, bias = 1 << FRACTION_BITS[type], BIAS[type]
    entries = {x.node: x for row in rows for x in row}.values()
    # The mask keeps only the exponent's field. The clamp then makes both the power and its inverse normal numbers.
    largest = reduce(lambda a, b: a.apply(ops.MAX, a, b), (bits_of(x) & (2 * bias + 1) * unit for x in entries))
    scale = largest.apply(ops.MIN, largest.apply(ops.MAX, largest, unit), (2 * bias - 1) * unit)
    inverse = (2 * bias * unit - scale).bitcast(type)
    return [[x * inverse for x in row] for row in rows], scale.bitcast(type)


def negligible(like: Term) -> float:
    """Returns a number far below the rounding errors of a rescaled matrix.

    It is large enough that whatever underflows does not count beside its square.
    """
    return 2.0 ** ((FRACTION_BITS[like.type] - BIAS[like.type]) // 2 + 2)
