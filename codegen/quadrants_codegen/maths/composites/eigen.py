"""The derivative rules for eigenvalues and eigenvectors, and for the nearest positive semi-definite matrix."""

from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.composites.algebra import (
    Sparse,
    antisymmetric,
    difference,
    epsilon,
    indicator,
    inner,
    is_within,
    noise,
    off_diagonal,
    pairs,
    product,
    reciprocal_unless,
    symmetric,
)
from quadrants_codegen.maths.composites.base import Composite
from quadrants_codegen.maths.matrices import eigen
from quadrants_codegen.maths.matrices.terms import Rows, choose, diagonal, mirrored, sqrt, transpose


def _congruent(Q: Rows, middle: Sparse) -> Sparse:
    """Returns Q M Q', for a symmetric M."""
    left = product(Q, middle)
    return symmetric(len(Q), lambda i, j: inner(left[i], Q[j]))


def _diagonalised(matrix: Rows) -> tuple[Rows, Rows]:
    """Returns the eigenvalues as a diagonal matrix D, and the eigenvectors as the columns of Q.

    D is a whole matrix because the zeros beside its diagonal have tangents where eigenvalues repeat.
    """
    values, vectors = eigen.symmetric(matrix)
    return diagonal(values), vectors


def _sym_eig(arguments: list[Rows], results: list[Rows], tangents: list[Rows]) -> list[Sparse]:
    """Returns dD and dQ for A = Q D Q'.

    With dQ = Q C and B = Q' dA Q, each entry of C is that of B divided by the gap between two eigenvalues. Where there
    is no gap, the entry of B goes to dD instead.
    """
    (D, Q), (dA,) = results, tangents
    size = len(D)
    B = _congruent(transpose(Q), mirrored(dA))
    limit = noise(D[0][0].apply(ops.MAX, -D[0][0], D[-1][-1]), size)
    gaps = {(i, j): D[j][j] - D[i][i] for i, j in pairs(size)}
    is_repeated = {pair: is_within(gap, limit) for pair, gap in gaps.items()}
    C = antisymmetric(size, lambda i, j: B[i][j] * reciprocal_unless(is_repeated[i, j], gaps[i, j]))
    dD = symmetric(size, lambda i, j: B[i][j] if i == j else B[i][j] * indicator(is_repeated[i, j], limit))
    return [dD, product(Q, C)]


def _make_spd(arguments: list[Rows], result: Rows, tangents: list[Rows]) -> Sparse:
    """Returns the tangent of the nearest positive semi-definite matrix, by the Daleckii-Krein formula.

    In the basis of eigenvectors, each entry of dA is scaled by a divided difference of max(0, x). That is 1 or 0 for
    two eigenvalues of one sign, so only values of opposite signs are ever subtracted. Zero counts as positive.
    """
    D, Q = SYM_EIG(*arguments)
    (dA,) = tangents
    size = len(D)
    B = _congruent(transpose(Q), mirrored(dA))
    is_negative = [D[k][k] < 0 for k in range(size)]
    gaps = {(i, j): D[j][j] - D[i][i] for i, j in pairs(size)}
    # The eigenvalues rise, so this is 1 / gap for the pairs of opposite signs, and 0 for all others.
    over = {
        (i, j): reciprocal_unless(~is_negative[i] | is_negative[j] | is_within(gap, 0), gap)
        for (i, j), gap in gaps.items()
    }

    def slope(i: int, j: int) -> Any:
        return is_negative[i].select(D[j][j] * over[i, j] if i < j else D[i][i].constant(0), 1)

    Y = symmetric(size, lambda i, j: B[i][j] * slope(i, j))
    # E is zero, but at repeated eigenvalues its own tangent is not. So second derivatives need this one step of
    # refinement.
    E, rest = off_diagonal(D), difference(B, Y)

    def refined(i: int, j: int) -> Any:
        return Y[i][j] if i == j else Y[i][j] + inner(rest[i] + E[i], E[j] + Y[j]) * over[i, j]

    return _congruent(Q, symmetric(size, refined))


_Complex = tuple[Term, Term]


def _times(first: _Complex, second: _Complex) -> _Complex:
    (a, b), (c, d) = first, second
    return a * c - b * d, a * d + b * c


def _eig(arguments: list[Rows], results: list[Rows], tangents: list[Rows]) -> list[Sparse]:
    """Returns the tangents of the eigenvalues and eigenvectors of any 2x2 matrix.

    The eigenvalues are their mean, plus and minus the root of a discriminant. If they are equal, only the mean moves.
    """
    (a, b), (c, d) = arguments[0]
    (da, db), (dc, dd) = tangents[0]
    values, vectors = results
    half, d_half, d_mean = (a - d) * 0.5, (da - dd) * 0.5, (da + dd) * 0.5
    scale = abs(half) + abs(b) + abs(c)  # This scale cancels in the end, and keeps the squares in range.
    over_scale = reciprocal_unless(is_within(scale, 0), scale)
    half, b, c = half * over_scale, b * over_scale, c * over_scale
    square = abs(half * half + b * c)
    is_repeated = is_within(square, (half * half + abs(b * c)) * (4 * epsilon(a)))
    root = sqrt(is_repeated.select(1, square))
    is_repeated |= is_within(root * scale, noise(abs(a + d) * 0.25, 2))
    over_root, is_complex = reciprocal_unless(is_repeated, root), values[0][1].ne(0)
    # This is the complex number `scale / (first eigenvalue - second eigenvalue)`.
    real, imaginary = choose(is_complex, [a.constant(0), over_root * -0.5], [over_root * 0.5, a.constant(0)])
    d_square = inner([half + half, c, b], [d_half, db, dc])
    # The real and the imaginary part of the first eigenvalue's tangent, relative to the mean.
    moved, turned = d_square * real, d_square * imaginary
    real, imaginary = real * over_scale, imaginary * over_scale
    first, second = transpose(vectors)
    d_vectors = [
        _eigenvector(first, (real, imaginary), [d_half, db, dc]),
        _eigenvector(second, (-real, -imaginary), [d_half, db, dc]),
    ]
    return [[[d_mean + moved, turned], [d_mean - moved, -turned]], transpose(d_vectors)]


def _eigenvector(vector: list[Term], over_gap: _Complex, tangents: list[Term]) -> list[Any]:
    """Returns the tangent of an eigenvector v = (x, y), such that v keeps the length 1 and y stays real.

    w = (-y, x) is a left eigenvector for the other eigenvalue, so v moves along w's conjugate, by w' dA v over the gap.
    Its phase also turns, by as much as keeps y real.
    """
    x, y = (vector[0], vector[1]), vector[2]
    weights = (x[0] * y * -2, x[1] * y * -2), (-y * y, y.constant(0)), _times(x, x)
    real, imaginary = zip(*(_times(weight, over_gap) for weight in weights))
    along = inner(real, tangents), inner(imaginary, tangents)
    dy, excess = _times(along, (x[0], -x[1]))
    phase = excess * reciprocal_unless(is_within(y, 0), y)
    return [phase * x[1] - along[0] * y, -(phase * x[0] + along[1] * y), dy, None]


SYM_EIG = Composite("sym_eig", _diagonalised, _sym_eig)
MAKE_SPD = Composite("make_spd", eigen.nearest_semidefinite, _make_spd)
EIG = Composite("eig", eigen.general, _eig)
