"""Plane rotations, and the sweeps of Jacobi's method."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32
from quadrants_codegen.maths.floats import FRACTION_BITS, mul_add
from quadrants_codegen.maths.matrices.terms import Row, dot, negligible, sqrt

_MOST_SWEEPS = 30  # Convergence is quadratic, and takes 3 to 8.


class Rotation(NamedTuple):
    """A plane rotation, also known as a Givens rotation."""

    cos: Term
    sin: Term

    def turn(self, first: Row, second: Row) -> tuple[Row, Row]:
        """Applies the rotation to two rows, and returns the new rows."""
        cos, sin, minus_sin = self.cos, self.sin, -self.sin
        return (
            [mul_add(cos, x, sin * y) for x, y in zip(first, second)],
            [mul_add(cos, y, minus_sin * x) for x, y in zip(first, second)],
        )


def aligning(x: Term, y: Term) -> Rotation:
    """Returns the rotation that turns (x, y) to (length, 0)."""
    length = sqrt(dot([x, y], [x, y]))
    is_zero = length < negligible(x)
    return Rotation(is_zero.select(1, x / length), is_zero.select(0, y / length))


def diagonalising(first: Term, second: Term, coupling: Term) -> tuple[Rotation, Term]:
    """Returns the least rotation that makes [[first, coupling], [coupling, second]] diagonal.

    The second result is the amount that the rotation adds to `first` and subtracts from `second`.
    """
    gap, twice = second - first, coupling + coupling
    # `rise / run` is the tangent of the angle. This form of it adds only positive numbers, so nothing cancels.
    run = abs(gap) + negligible(gap) + sqrt(dot([gap, twice], [gap, twice]))
    rise = (gap < 0).select(twice, -twice)
    length = sqrt(dot([rise, run], [rise, run]))
    return Rotation(run / length, rise / length), rise / run * coupling


def is_diagonal(first: Term, second: Term, coupling: Term) -> Term:
    """Returns whether a symmetric 2x2 matrix is diagonal but for rounding.

    The answer is false for NaN, so that a sweep runs and spreads the NaN to the results.
    """
    tolerance = 4.0 ** (1 - FRACTION_BITS[first.type])
    return coupling * coupling <= mul_add(abs(first * second), tolerance, tolerance**2)


def sweeps(b: Builder) -> AbstractContextManager[Node]:
    """Opens the loop of Jacobi sweeps. The caller leaves it once the matrix has converged."""
    return b.count(const(i32, 0), const(i32, _MOST_SWEEPS))
