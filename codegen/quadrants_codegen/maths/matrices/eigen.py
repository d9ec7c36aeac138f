"""Eigenvalues and eigenvectors: of symmetric matrices, and of any 2x2 matrix."""

from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import u1
from quadrants_codegen.maths.floats import mul_add
from quadrants_codegen.maths.matrices.rotations import diagonalising, is_diagonal, sweeps
from quadrants_codegen.maths.matrices.terms import (
    LocalMatrix,
    Row,
    Rows,
    choose,
    dot,
    identity,
    mirrored,
    negligible,
    rescaled,
    sqrt,
    transpose,
)


def _eigenpairs(matrix: Rows) -> LocalMatrix:
    """Returns a row for each eigenvalue of a symmetric matrix: the value, followed by its eigenvector.

    The method is cyclic Jacobi rotations, which are accurate for repeated eigenvalues too.
    """
    scaled, scale = rescaled(mirrored(matrix))
    a, vectors, b = LocalMatrix(scaled), LocalMatrix(identity(matrix)), scale.b

    def sweep() -> None:
        for p, q in a.pairs():
            first, second = a[p, p], a[q, q]
            rotation, moved = diagonalising(first, second, a[p, q])
            for k, (x, y) in enumerate(zip(*rotation.turn(a.row(p), a.row(q)))):
                a[p, k] = a[k, p] = x
                a[q, k] = a[k, q] = y
            a[p, p], a[q, q] = first + moved, second - moved
            a[p, q] = a[q, p] = scale.constant(0)
            for index, row in zip((p, q), rotation.turn(vectors.row(p), vectors.row(q))):
                vectors.set_row(index, row)

    # One rotation diagonalises a 2x2 matrix.
    if a.height <= 2:
        sweep()
    else:
        with sweeps(b):
            is_done = b.variable("is_done", scale.constant(True, u1).node)
            for p, q in a.pairs():
                b.store(is_done, (Term(b, b.load(is_done)) & is_diagonal(a[p, p], a[q, q], a[p, q])).node)
            b.exit_if(b.load(is_done))
            sweep()
    return LocalMatrix([[a[k, k] * scale, *vector] for k, vector in enumerate(vectors.rows())])


def symmetric(matrix: Rows) -> tuple[Row, Rows]:
    """Returns the eigenvalues of a symmetric matrix in rising order, and its eigenvectors as columns."""
    found = _eigenpairs(matrix)
    for p, q in found.pairs():
        found.swap_rows(found[q, 0] < found[p, 0], p, q)
    values, *vectors = transpose(found.rows())
    return values, vectors


def nearest_semidefinite(matrix: Rows) -> Rows:
    """Returns the symmetric matrix with its negative eigenvalues replaced by zero."""
    found, size = _eigenpairs(matrix), len(matrix)
    total = LocalMatrix([[matrix[0][0].constant(0)] * size] * size)
    for k in found.span(0, size):
        value, *vector = found.row(k)
        kept = (value < 0).select(0, value)
        for i in range(size):
            weight = kept * vector[i]
            for j in range(i, size):
                total[i, j] = mul_add(weight, vector[j], total[i, j])
    return mirrored(total.rows())


def _unit(vector: Row, fallback: tuple[int, ...]) -> Row:
    """Returns the vector scaled to length 1, or `fallback` if its length is negligible."""
    length = sqrt(dot(vector, vector))
    return [(length < negligible(length)).select(axis, x / length) for x, axis in zip(vector, fallback)]


def general(matrix: Rows) -> tuple[Rows, Rows]:
    """Returns the complex eigenvalues and eigenvectors of any 2x2 matrix.

    Each eigenvalue is a row (real, imaginary). Each eigenvector is a column, which holds such a pair for each
    component.
    """
    ((a, b), (c, d)), scale = rescaled(matrix)
    half, zero = (a - d) * 0.5, a.constant(0)
    discriminant = mul_add(half, half, b * c)
    root = sqrt(abs(discriminant))
    # Real values are a + moved and d - moved. `gap` adds numbers of one sign, so nothing cancels.
    gap = half + (half < 0).select(-root, root)
    moved = gap.eq(0).select(0, b * c / gap)
    sign = (c * gap < 0).select(a.constant(-1), 1)
    # Each of these has five numbers: an eigenvalue (real, imaginary), and its eigenvector (x, x_imaginary, y). The
    # vector's y is always real. Of two real eigenvalues, the greater comes first.
    of_a = [a + moved, zero, *_unit([gap, zero, c], (1, 0, 0))]
    of_d = [d - moved, zero, *_unit([-sign * b, zero, sign * gap], (0, 0, 1))]
    real = choose(half < 0, of_d + of_a, of_a + of_d)
    mean = d + half
    x, x_imaginary, y = _unit([half, root, c], (1, 0, 0))
    both = choose(discriminant < 0, [mean, root, x, x_imaginary, y, mean, -root, x, -x_imaginary, y], real)
    pairs = both[:5], both[5:]
    return [[part * scale for part in pair[:2]] for pair in pairs], transpose([[*pair[2:], zero] for pair in pairs])
