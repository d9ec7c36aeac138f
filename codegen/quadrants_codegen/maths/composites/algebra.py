"""What the rules share: matrices in which None is an entry that is known to be zero, and guarded division."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.matrices.terms import dot, transpose

Sparse = list[list[Any]]  # Of terms and None.


def inner(first: Sequence[Any], second: Sequence[Any]) -> Any:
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
    """`entry(i, j)` is asked for the upper triangle."""
    upper = {(i, j): entry(i, j) for i in range(size) for j in range(i, size)}
    return [[upper[min(i, j), max(i, j)] for j in range(size)] for i in range(size)]


def antisymmetric(size: int, entry: Callable[[int, int], Term]) -> Sparse:
    """`entry(i, j)` is asked for what lies above the diagonal."""
    made: Sparse = [[None] * size for _ in range(size)]
    for i, j in pairs(size):
        made[i][j] = entry(i, j)
        made[j][i] = -made[i][j]
    return made


def pairs(size: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(size) for j in range(i + 1, size)]


def off_diagonal(matrix: Sparse) -> Sparse:
    return [[None if i == j else x for j, x in enumerate(row)] for i, row in enumerate(matrix)]


def epsilon(like: Term) -> float:
    return float(np.finfo(like.type.dtype).eps)


def noise(scale: Term, size: int) -> Term:
    """A bound on the rounding errors in decomposing a matrix of this size and norm."""
    return scale * (8 * size * epsilon(scale))


def is_within(x: Term, limit: Term | float) -> Term:
    """Whether `x` counts as zero. So does all whose reciprocal could overflow."""
    return abs(x) <= limit + float(np.finfo(x.type.dtype).tiny)


def reciprocal_unless(is_zero: Term, x: Term) -> Term:
    """1 / x, or else 0. Not even the unused side divides by zero, since its derivative would then be NaN."""
    return is_zero.select(0, 1 / is_zero.select(1, x))


def indicator(condition: Term, like: Term) -> Term:
    return condition.select(like.constant(1), 0)
