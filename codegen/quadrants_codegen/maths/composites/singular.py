"""The derivative rules for the singular value and polar decompositions."""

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
)
from quadrants_codegen.maths.composites.base import Composite
from quadrants_codegen.maths.matrices import singular
from quadrants_codegen.maths.matrices.terms import Row, Rows, transpose


def _svd(arguments: list[Rows], results: list[Rows], tangents: list[Rows]) -> list[Sparse]:
    """Returns dU, dS and dV for A = U S V'.

    With dU = U L and dV = V R, where L and R are antisymmetric, U' dA V is L S - S R + dS. Off the diagonal, the
    symmetric part of that matrix turns U and V together, and is divided by the gap between two singular values. The
    antisymmetric part turns them apart, and is divided by their sum. A part whose divisor vanishes goes to dS instead,
    so that the three tangents always add up to dA.
    """
    (U, S, V), (dA,) = results, tangents
    size = len(S)
    s = [S[k][k] for k in range(size)]
    closeness = epsilon(S[0][0]) ** 0.5
    weights = {}
    for i, j in pairs(size):
        gap, total = s[j] - s[i], s[j] + s[i]
        is_repeated = is_within(gap, s[0] * closeness)
        is_opposite = is_within(total, s[i] * closeness + noise(s[0], size))
        weights[i, j] = [_split(is_repeated, gap), _split(is_opposite, total)]

    def solve(P: Sparse) -> tuple[Sparse, Sparse, Sparse]:
        """Returns L, dS and R such that L S - S R + dS is P."""
        dS, together, apart = [list(row) for row in P], {}, {}
        for (i, j), ((over_gap, keeps_even), (over_total, keeps_odd)) in weights.items():
            even, odd = P[i][j] + P[j][i], P[i][j] - P[j][i]
            together[i, j], apart[i, j] = even * over_gap, odd * over_total
            even, odd = even * keeps_even, odd * keeps_odd
            dS[i][j], dS[j][i] = even + odd, even - odd
        L = antisymmetric(size, lambda i, j: together[i, j] + apart[i, j])
        return L, dS, antisymmetric(size, lambda i, j: together[i, j] - apart[i, j])

    P = product(product(transpose(U), dA), V)
    # E is zero, but at repeated values its own tangent is not. So second derivatives need this one step of refinement.
    E = off_diagonal(S)
    L, _, R = solve(P)
    L, dS, R = solve(difference(P, difference(product(L, E), product(E, R))))
    return [product(U, L), dS, product(V, R)]


def _split(vanishes: Term, divisor: Term) -> tuple[Term, Term]:
    """Returns the factor for the part that goes to the rotations, and the factor for the part that stays in dS."""
    return reciprocal_unless(vanishes, divisor) * 0.5, indicator(vanishes, divisor) * 0.5


def _polar(arguments: list[Rows], results: list[Rows], tangents: list[Rows]) -> list[Sparse]:
    """Returns dR and dS for A = R S.

    With dR = R W and M = R' dA, the antisymmetric W solves W S + S W = M - M', and dS is M - W S. That divides only by
    sums of two singular values. Where such a sum vanishes, R has no derivative. The part that R would have taken then
    stays in dS, which is no longer symmetric.
    """
    (R, S), (dA,) = results, tangents
    M = product(transpose(R), dA)
    if len(R) == 2:
        trace = S[0][0] + S[1][1]
        W = antisymmetric(2, lambda i, j: (M[i][j] - M[j][i]) * reciprocal_unless(is_within(trace, 0), trace))
    else:
        # For the axial vector of W, the equation has the matrix trace(S) I - S.
        system = [[S[i - 1][i - 1] + S[i - 2][i - 2] if i == j else -S[i][j] for j in range(3)] for i in range(3)]
        twist = [M[k - 1][k - 2] - M[k - 2][k - 1] for k in range(3)]
        x, y, z = _solve_semidefinite(system, twist, [noise(system[0][0] + S[0][0], 3)] * 3)
        W = [[None, -z, y], [z, None, -x], [-y, x, None]]
    return [product(R, W), difference(M, product(W, S))]


def _solve_semidefinite(matrix: Rows, side: Row, errors: Row) -> Row:
    """Solves a positive semi-definite system by elimination, which is stable here without pivoting, unlike cofactors.

    `errors` bounds the rounding errors of the diagonal. A pivot within its bound counts as zero, and so does its
    unknown.
    """
    if not side:
        return []
    (pivot, *top), *lower = matrix
    over = reciprocal_unless(is_within(pivot, errors[0]), pivot)
    factors = [x * over for x in top]
    reduced = [[x - factor * y for x, y in zip(row[1:], top)] for factor, row in zip(factors, lower)]
    errors = [error + factor * factor * errors[0] for factor, error in zip(factors, errors[1:])]
    rest = _solve_semidefinite(reduced, [x - factor * side[0] for factor, x in zip(factors, side[1:])], errors)
    return [inner([over, *(-factor for factor in factors)], [side[0], *rest]), *rest]


SVD = Composite("svd", singular.svd, _svd)
POLAR = Composite("polar_decompose", singular.polar, _polar)
