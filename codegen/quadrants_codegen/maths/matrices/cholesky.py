"""The Cholesky factorisation."""

from quadrants_codegen.maths.floats import mul_add
from quadrants_codegen.maths.matrices.grids import Grid, Rows, sqrt


def cholesky(matrix: Rows) -> Rows:
    """The lower triangular factor, from the lower triangle. Each column is taken out of the columns after it."""
    grid, size, zero = Grid(matrix), len(matrix), matrix[0][0].constant(0)
    for p in grid.span(0, size):
        grid[p, p] = pivot = sqrt(grid[p, p])
        for i in grid.span(p + 1, size):
            grid[i, p] = entry = grid[i, p] / pivot
            for j in grid.span(p + 1, i + 1):
                grid[i, j] = mul_add(-entry, grid[j, p], grid[i, j])
    return [[grid[i, j] if j <= i else zero for j in range(size)] for i in range(size)]
