"""Helpers that the formulas share: polynomials, branches for rare inputs, and access to the bits of a float."""

from collections.abc import Callable, Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, f64, signed, unsigned

FRACTION_BITS = {f32: 23, f64: 52}
BIAS = {f32: 127, f64: 1023}


def mul_add(a: Term, b: Term | float, c: Term | float) -> Term:
    return a.apply(ops.MUL_ADD, a, b, c)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluates a polynomial by Horner's rule. The coefficients start from the lowest power."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = mul_add(total, x, coefficient)
    return total


def odd_series(x: Term, square: Term, coefficients: Sequence[float]) -> Term:
    """Returns x + x^3 P(x^2), where `square` is x^2 and P has these coefficients."""
    return mul_add(x * square, polynomial(square, coefficients), x)


def with_rare_case(rare: Term, usual: Sequence[Term], instead: Callable[[], Sequence[Term]]) -> list[Term]:
    """Returns the `usual` values, or those of `instead` where `rare` holds. A branch computes the latter only then."""
    b = rare.b
    slots = [b.variable("usual", value.node) for value in usual]
    with b.nested(ops.IF, (rare.node,), hints=(Hint.RARE,)):
        for slot, value in zip(slots, instead()):
            b.store(slot, value.node)
    return [Term(b, b.load(slot)) for slot in slots]


def bits_of(x: Term) -> Term:
    return x.bitcast(unsigned(x.type.bits))


def is_negative(x: Term) -> Term:
    """Returns whether the sign bit is set, which it is for -0.0 too."""
    return x.bitcast(signed(x.type.bits)) < 0


def flip_sign(x: Term, bits: Term) -> Term:
    """Returns -x where the top bit of `bits` is set, and x elsewhere."""
    return (bits_of(x) ^ (bits & (1 << x.type.bits - 1))).bitcast(x.type)


def at_most(x: Term, limit: float) -> Term:
    """Returns the lesser of x and the limit. Unlike `min`, this keeps NaN, and is one instruction on x86."""
    return (x > limit).select(limit, x)


def at_least(x: Term, limit: float) -> Term:
    return (x < limit).select(limit, x)


def nearest_whole(x: Term, factor: float, offset: int = 0) -> tuple[Term, Term]:
    """Returns the whole number n nearest to `x * factor`, and an integer whose low bits are `n + offset`.

    The rounding is done by adding a number so large that it has no bits left for a fraction.
    """
    large = 1.5 * 2.0 ** FRACTION_BITS[x.type] + offset
    shifted = mul_add(x, factor, large)
    return shifted - large, bits_of(shifted)


def head(x: Term, bits: int, rounded: bool = False) -> Term:
    """Returns x cut to its leading `bits` significant bits. A product of such *heads* is exact if their bits fit."""
    last = 1 << FRACTION_BITS[x.type] + 1 - bits
    return ((bits_of(x) + (last // 2 if rounded else 0)) & -last).bitcast(x.type)
