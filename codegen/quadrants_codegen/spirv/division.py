"""Corrects float division, which Vulkan lets a driver get wrong by 2.5 ulp.

AMD's driver multiplies by the reciprocal, so that 41 / 41 is below 1. That is good enough under `fast_math`. But `//`
and `%` round the quotient to a whole number, and the formulas in `maths` count on an error of half an ulp. So every
other division gets one step of refinement:

    x / y   ->   q = rough_div(x, y); q + rough_div(x - y * q, y)
"""

import operator

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, f64
from quadrants_codegen.maths.floats import BIAS, FRACTION_BITS, head
from quadrants_codegen.passes.decompositions import Decomposition

ROUGH_DIV = ops.pure("rough_div", 2, (f32, f64), operator.truediv)


def _halves(x: Term) -> tuple[Term, Term]:
    """Splits a float into two that add up to it, each with half of its significant bits."""
    high = head(x, (FRACTION_BITS[x.type] + 1) // 2, rounded=True)
    return high, x - high


def _remainder(x: Term, y: Term, quotient: Term) -> Term:
    """Returns x - y * quotient, from products that are exact, since Vulkan does not promise that `Fma` is fused."""
    (y_high, y_low), (high, low) = _halves(y), _halves(quotient)
    return x - y_high * high - y_high * low - y_low * high - y_low * low


def _divide(b: Builder, node: Node) -> Node:
    rough = Term(b, b(ROUGH_DIV, *node.args, attr=node.attr))
    # An attribute of True marks a division under `fast_math`.
    if node.attr is True:
        return rough.node
    x, y = (Term(b, arg) for arg in node.args)
    remainder = _remainder(x, y, rough)
    corrected = rough + x.apply(ROUGH_DIV, remainder, y)
    # This test keeps a rough quotient that was right already. It is also false for 0, infinity and NaN, which stay.
    is_nearer = abs(remainder - (corrected - rough) * y) < abs(remainder)
    # Below this size, a part of the remainder could be subnormal, and the driver could flush it to zero.
    least = 2.0 ** (2 * FRACTION_BITS[x.type] + 3 - BIAS[x.type])
    is_exact = (abs(x) > least) & (abs(y) > least) & (abs(rough) > least)
    return (is_nearer & is_exact).select(corrected, rough).node


CORRECTED_DIVISION = Decomposition([ops.DIV], _divide, lambda node: node.type in ROUGH_DIV.types)
