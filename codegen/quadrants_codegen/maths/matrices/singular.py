"""The singular value and polar decompositions of 2x2 and 3x3 matrices."""

from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.matrices.rotations import aligning, diagonalising, is_diagonal, sweeps
from quadrants_codegen.maths.matrices.terms import (
    LocalMatrix,
    Row,
    Rows,
    choose,
    diagonal,
    dot,
    identity,
    mirrored,
    rescaled,
    transpose,
)

_PAIRS = ((0, 1), (0, 2), (1, 2))


def svd(matrix: Rows) -> tuple[Rows, Rows, Rows]:
    """Returns U, S and V such that the matrix is U S V'. S is a diagonal matrix, whose values fall in magnitude."""
    scaled, scale = rescaled(matrix)
    left, values, right = (_svd_2 if len(matrix) == 2 else _svd_3)(scaled)
    return transpose(left), diagonal([value * scale for value in values]), transpose(right)


def polar(matrix: Rows) -> tuple[Rows, Rows]:
    """Returns an orthogonal R and a symmetric S such that the matrix is R S."""
    scaled, scale = rescaled(matrix)
    if len(matrix) == 2:
        turn = _orthogonal_factor(scaled)
    else:
        left, _, right = _svd_3(scaled)
        turn = _times(transpose(right), transpose(left))
    symmetric_factor = _times(turn, transpose(scaled))
    return transpose(turn), mirrored([[x * scale for x in row] for row in symmetric_factor])


def _times(rows: Rows, columns: Rows) -> Rows:
    """Returns the product of two matrices, of which the second is given by its columns."""
    return [[dot(row, column) for column in columns] for row in rows]


def _within(x: Term, low: Term, high: Term) -> Term:
    """Clamps a singular value, so that rounding does not disturb the order of values that are equal."""
    return (x > high).select(high, (x < low).select(low, x))


def _orthogonal_factor(matrix: Rows) -> Rows:
    """Returns the columns of the orthogonal matrix nearest to a 2x2 one. A negative determinant gives a reflection."""
    (a, b), (c, d) = matrix
    sign = (a * d < b * c).select(a.constant(-1), 1)
    cos, sin = aligning(a + sign * d, c - sign * b)
    return [[cos, sin], [-sign * sin, sign * cos]]


def _svd_2(matrix: Rows) -> tuple[Rows, Row, Rows]:
    """Returns the columns of U, the singular values, and the columns of V.

    The columns of V are the eigenvectors of the symmetric factor of the polar decomposition.
    """
    turn = _orthogonal_factor(matrix)
    (first, coupling), (_, second) = _times(turn, transpose(matrix))
    (cos, sin), moved = diagonalising(first, second, coupling)
    first, second = first + moved, second - moved
    swaps = first < second
    larger, smaller = choose(swaps, [second, first], [first, second])
    x, y = choose(swaps, [sin, -cos], [cos, sin])
    right = [[x, y], [-y, x]]
    return _times(right, transpose(turn)), [larger, (smaller < 0).select(0, smaller)], right


def _svd_3(matrix: Rows) -> tuple[Rows, Row, Rows]:
    """Returns the columns of U, the singular values, and the columns of V.

    U and V are rotations, so the last value may be negative. Once AV has orthogonal columns, Givens rotations take it
    to a diagonal matrix. Unlike dividing the columns by their lengths, that works for any rank.
    """
    columns = _orthogonal_columns(matrix)
    lengths = [dot(column[:3], column[:3]) for column in columns]
    # Sort the columns by falling length. Each swap negates one column, so that V stays a rotation.
    for p, q in _PAIRS:
        swaps, first, second = lengths[p] < lengths[q], columns[p], columns[q]
        columns[p], columns[q] = choose(swaps, second, first), choose(swaps, [-x for x in first], second)
        lengths[p], lengths[q] = choose(swaps, [lengths[q], lengths[p]], [lengths[p], lengths[q]])
    # Each row is that of AV, followed by that of the identity, which collects the rotations and becomes U'.
    rows = [[column[i] for column in columns] + unit for i, unit in enumerate(identity(matrix))]
    for p, q in _PAIRS:
        rows[p], rows[q] = aligning(rows[p][p], rows[q][p]).turn(rows[p], rows[q])
    largest = rows[0][0]
    middle = _within(rows[1][1], largest.constant(0), largest)
    values = [largest, middle, _within(rows[2][2], -middle, middle)]
    return [row[3:] for row in rows], values, [column[3:] for column in columns]


def _orthogonal_columns(matrix: Rows) -> Rows:
    """Finds a rotation V for which AV has orthogonal columns. Returns each column of AV, followed by that of V.

    The method is one-sided Jacobi rotations, which never square the condition number of A.
    """
    work = LocalMatrix([column + unit for column, unit in zip(transpose(matrix), identity(matrix))])

    def gram(p: int, q: int) -> tuple[Term, Term, Term]:
        first, second = columns[p][:3], columns[q][:3]
        return dot(first, first), dot(second, second), dot(first, second)

    with sweeps(work.b):
        columns = work.rows()
        first, second, third = (is_diagonal(*gram(p, q)) for p, q in _PAIRS)
        work.b.exit_if((first & second & third).node)
        for p, q in _PAIRS:
            columns[p], columns[q] = diagonalising(*gram(p, q))[0].turn(columns[p], columns[q])
        for p, column in enumerate(columns):
            work.set_row(p, column)
    return work.rows()
