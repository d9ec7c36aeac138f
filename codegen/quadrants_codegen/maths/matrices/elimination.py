"""Gaussian elimination with partial pivoting."""

import operator
from functools import reduce
from itertools import accumulate

from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.floats import mul_add
from quadrants_codegen.maths.matrices.terms import LocalMatrix, Row, Rows, choose, identity


def _triangular(rows: Rows) -> LocalMatrix:
    """Returns the rows eliminated to upper triangular form.

    Selects swap the rows, so that all SIMD lanes use the same indices. Each swap negates one row, which keeps the
    determinant.
    """
    work = LocalMatrix(rows)
    for p in work.span(0, work.height - 1):
        for q in work.span(p + 1, work.height):
            swaps, upper, lower = abs(work[q, p]) > abs(work[p, p]), work.row(p), work.row(q)
            work.set_row(p, choose(swaps, lower, upper))
            work.set_row(q, choose(swaps, [-x for x in upper], lower))
        for q in work.span(p + 1, work.height):
            factor = work[q, p].eq(0).select(0, -work[q, p] / work[p, p])
            work.set_row(q, [mul_add(factor, x, y) for x, y in zip(work.row(p), work.row(q))])
    return work


def determinant(matrix: Rows) -> Term:
    work = _triangular(matrix)
    return reduce(operator.mul, [work[p, p] for p in range(work.height)])


def adjugate(matrix: Rows) -> Rows:
    """Returns the inverse times the determinant. The back substitution never divides, so the matrix may be singular."""
    size = len(matrix)
    work = _triangular([row + unit for row, unit in zip(matrix, identity(matrix))])
    sides = range(size, work.width)
    for step in work.span(0, size):  # Each row becomes that of the inverse, times its own pivot and all later ones.
        p = size - 1 - step
        for later in work.span(0, step):
            q = size - 1 - later
            for k in sides:
                work[p, k] = mul_add(-work[p, q], work[q, k], work[p, k] * work[q, q])
    earlier = accumulate((work[p, p] for p in range(size - 1)), operator.mul, initial=matrix[0][0].constant(1))
    return [[x * pivots for x in row[size:]] for row, pivots in zip(work.rows(), earlier)]


def solve(matrix: Rows, right_sides: Rows) -> tuple[Rows, Row]:
    """Returns the solution for each column of `right_sides`, and the pivots."""
    size = len(matrix)
    work = _triangular([row + sides for row, sides in zip(matrix, right_sides)])
    sides = range(size, work.width)
    for step in work.span(0, size):
        p = size - 1 - step
        for q in work.span(p + 1, size):
            for k in sides:
                work[p, k] = mul_add(-work[p, q], work[q, k], work[p, k])
        for k in sides:
            work[p, k] /= work[p, p]
    return [row[size:] for row in work.rows()], [work[p, p] for p in range(size)]
