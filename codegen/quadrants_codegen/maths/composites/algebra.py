"""Helpers that the derivative rules share: matrices with known zeros, and division that avoids zero divisors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.matrices.terms import dot, transpose

Sparse = list[list[Any]]  # The rows of a matrix. Each entry is a term, or None if it is known to be zero.


def inner(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """Returns the dot product of two vectors, skipping the entries that are None. It is None if no product is left."""
    pairs = [(x, y) for x, y in zip(first, second) if x is not None and y is not None]
    return dot(*zip(*pairs)) if pairs else None


def product(first: Sparse, second: Sparse) -> Sparse:
    columns = transpose(second)
    return [[inner(row, column) for column in columns] for row in first]


def difference(first: Sparse, second: Sparse) -> Sparse:
    def minus(x: Any, y: Any) -> Any:
        return x if y is None else -y if x is None else x - y

    return [list(map(minus, *rows)) for rows in zip(first, second)]


def symmetric(size: int, entry: Callable[[int, int], Any]) -> Sparse:
    """Returns the symmetric matrix whose upper triangle is `entry(i, j)`."""
    upper = {(i, j): entry(i, j) for i in range(size) for j in range(i, size)}
    return [[upper[min(i, j), max(i, j)] for j in range(size)] for i in range(size)]


def antisymmetric(size: int, entry: Callable[[int, int], Term]) -> Sparse:
    """Returns the antisymmetric matrix that has `entry(i, j)` above the diagonal."""
    made: Sparse = [[None] * size for _ in range(size)]
    for i, j in pairs(size):
        made[i][j] = entry(i, j)
        made[j][i] = -made[i][j]
    return made


def pairs(size: int) -> list[tuple[int, int]]:
    """Returns the indices of the entries above the diagonal."""
    return [(i, j) for i in range(size) for j in range(i + 1, size)]


def off_diagonal(matrix: Sparse) -> Sparse:
    return [[None if i == j else x for j, x in enumerate(row)] for i, row in enumerate(matrix)]


def epsilon(like: Term) -> float:
    return float(np.finfo(like.type.dtype).eps)


def noise(scale: Term, size: int) -> Term:
    """Returns a bound on the rounding errors in decomposing a matrix of this size, whose norm is `scale`."""
    return scale * (8 * size * epsilon(scale))


def is_within(x: Term, limit: Term | float) -> Term:
    """Returns whether `x` counts as zero: it is within the limit, or so small that its reciprocal could overflow."""
    return abs(x) <= limit + float(np.finfo(x.type.dtype).tiny)


def reciprocal_unless(is_zero: Term, x: Term) -> Term:
    """Returns 0 where `is_zero` holds, and 1 / x elsewhere.

    Not even the unused arm divides by zero, since its derivative would then be NaN.
    """
    return is_zero.select(0, 1 / is_zero.select(1, x))


def indicator(condition: Term, like: Term) -> Term:
    """Returns 1 where the condition holds and 0 elsewhere, in the type of `like`."""
    return condition.select(like.constant(1), 0)
