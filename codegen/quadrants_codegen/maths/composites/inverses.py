"""The derivative rules for inverses, determinants, linear systems and Cholesky factors."""

import operator
from functools import reduce
from typing import Any

from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.composites.algebra import Sparse, difference, product, symmetric
from quadrants_codegen.maths.composites.base import Composite, leaves
from quadrants_codegen.maths.matrices import cholesky, elimination, inverses
from quadrants_codegen.maths.matrices.terms import Rows, dot, transpose


def _trace_of_product(first: Rows, second: Rows) -> Term:
    return dot(leaves(transpose(first)), leaves(second))


def _inverse(arguments: list[Rows], X: Rows, tangents: list[Rows]) -> Sparse:
    """Returns dX = -X dA X, where X is the inverse of A."""
    return product(product([[-x for x in row] for row in X], *tangents), X)


def _solve(arguments: list[Rows], results: list[Any], tangents: list[Rows]) -> list[Any]:
    """Returns dx = A^-1 (db - dA x). The pivots have no tangents, since they serve only a check."""
    (A, _), (x, pivots), (dA, db) = arguments, results, tangents
    return [product(INVERSE(A), difference(db, product(dA, x))), [None] * len(pivots)]


def _determinant(arguments: list[Rows], result: Term, tangents: list[Rows]) -> Term:
    """Returns trace(adj(A) dA). This form of Jacobi's formula holds for a singular matrix too."""
    return _trace_of_product(_ADJUGATE(*arguments), *tangents)


def _adjugate(arguments: list[Rows], adjugate: Rows, tangents: list[Rows]) -> Sparse:
    """Returns the tangent of the adjugate, which a determinant's second derivative needs.

    It is not finite for a singular matrix other than zero.
    """
    (A,), (dA,) = arguments, tangents
    is_zero = reduce(operator.and_, [x.eq(0) for x in leaves(A)])
    X = [[is_zero.select(0, x) for x in row] for row in INVERSE(A)]
    growth = _trace_of_product(X, dA)
    return difference([[growth * x for x in row] for row in adjugate], product(product(adjugate, dA), X))


def _lower(matrix: Sparse) -> Sparse:
    return [[x if j <= i else None for j, x in enumerate(row)] for i, row in enumerate(matrix)]


def _cholesky(arguments: list[Rows], L: Rows, tangents: list[Rows]) -> Sparse:
    """Returns dL. With X the inverse of L, X dA X' is the sum of the lower triangular X dL and its transpose."""
    (dA,) = tangents
    X = _lower(INVERSE(L))
    both = product(product(X, symmetric(len(L), lambda i, j: dA[j][i])), transpose(X))
    for i, row in enumerate(both):
        row[i] *= 0.5
    return product(_lower(L), _lower(both))


CHOLESKY = Composite("cholesky", cholesky.cholesky, _cholesky)
INVERSE = Composite("inverse", inverses.inverse, _inverse)
SOLVE = Composite("solve", elimination.solve, _solve)
DETERMINANT = Composite("determinant", elimination.determinant, _determinant)
_ADJUGATE = Composite("adjugate", elimination.adjugate, _adjugate)
