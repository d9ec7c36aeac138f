"""The Cholesky factorisation."""

from quadrants_codegen.maths.floats import mul_add
from quadrants_codegen.maths.matrices.terms import LocalMatrix, Rows, sqrt


def cholesky(matrix: Rows) -> Rows:
    """Returns the lower triangular factor, by the right-looking algorithm. Only the lower triangle is read."""
    work, size, zero = LocalMatrix(matrix), len(matrix), matrix[0][0].constant(0)
    for p in work.span(0, size):
        work[p, p] = pivot = sqrt(work[p, p])
        for i in work.span(p + 1, size):
            work[i, p] = entry = work[i, p] / pivot
            for j in work.span(p + 1, i + 1):
                work[i, j] = mul_add(-entry, work[j, p], work[i, j])
    return [[work[i, j] if j <= i else zero for j in range(size)] for i in range(size)]
