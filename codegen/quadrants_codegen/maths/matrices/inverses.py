"""Determinants and inverses: by cofactors for the sizes where those cost less, and otherwise by elimination."""

from typing import Any

from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.floats import BIAS, with_rare_case
from quadrants_codegen.maths.matrices import elimination
from quadrants_codegen.maths.matrices.terms import Rows, identity, rescaled

# The largest size for which cofactors are used.
LARGEST_EXPANSION = 4


def _cofactor(rows: list[list[Any]], i: int, j: int) -> Any:
    minor = expansion([row[:j] + row[j + 1 :] for number, row in enumerate(rows) if number != i])
    return -minor if (i + j) % 2 else minor


def expansion(rows: list[list[Any]]) -> Any:
    """Returns the determinant, by expansion along the first row. Entries may be anything that has arithmetic."""
    if len(rows) == 1:
        return rows[0][0]
    first, *others = (entry * _cofactor(rows, 0, j) for j, entry in enumerate(rows[0]))
    return sum(others, first)


def inverse(matrix: Rows) -> Rows:
    """Returns the inverse: the adjugate over the determinant for a small matrix, and otherwise by elimination."""
    size = len(matrix)
    if not 1 < size <= LARGEST_EXPANSION:
        return elimination.solve(matrix, identity(matrix))[0]

    def over_determinant(rows: Rows) -> list[Term]:
        factor = 1 / expansion(rows)
        return [_cofactor(rows, j, i) * factor for i in range(size) for j in range(size)]

    def with_rows_rescaled() -> list[Term]:
        rows, scales = zip(*(rescaled([row]) for row in matrix))
        factors = [1 / scale for scale in scales] * size
        return [x * factor for x, factor in zip(over_determinant([row for (row,) in rows]), factors)]

    # The determinant leaves the range of floats long before the entries or their inverses do.
    volume, limit = abs(expansion(matrix)), 2.0 ** (BIAS[matrix[0][0].type] * 3 // 4)
    entries = with_rare_case(~((volume > 1 / limit) & (volume < limit)), over_determinant(matrix), with_rows_rescaled)
    return [entries[start : start + size] for start in range(0, size * size, size)]
