"""Exponentials, hyperbolic functions, logarithms and powers."""

import math
from collections.abc import Callable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, i32, signed
from quadrants_codegen.maths.coefficients import ATANH, ATANH_TAIL, EXP, LN2, LOG, LOG10_E, SINH, TWO_THIRDS
from quadrants_codegen.maths.floats import (
    BIAS,
    FRACTION_BITS,
    at_least,
    at_most,
    bits_of,
    flip_sign,
    head,
    is_negative,
    mul_add,
    nearest_whole,
    odd_series,
    polynomial,
    with_rare_case,
)

_LN2 = math.log(2)


def _reduce_by_ln2(x: Term, offset: int) -> tuple[Term, Term]:
    """Writes x as n ln 2 + r, for a whole n. Returns r, and an integer whose low bits are `n + offset`."""
    n, exponent = nearest_whole(x, 1 / _LN2, offset)
    high, low = LN2[x.type]
    return mul_add(n, -low, mul_add(n, -high, x)), exponent


def _clamp_exponent(x: Term) -> Term:
    """Limits an argument of exp to the range that `_scale` can take.

    At the lower limit `_scale` multiplies by zero, which is faster than an underflow.
    """
    return at_least(at_most(x, (BIAS[x.type] + 2) * _LN2), -2 * BIAS[x.type] * _LN2)


def _scale(x: Term, exponent: Term) -> Term:
    """Returns x 2^n, where `exponent` is n plus twice the bias.

    The power is split into two factors, so that results can be subnormal or infinite, which one factor would not allow.
    """
    first = (exponent >> 1) << FRACTION_BITS[x.type]
    second = (exponent << FRACTION_BITS[x.type]) - first
    return x * first.bitcast(x.type) * second.bitcast(x.type)


def exp(x: Term) -> Term:
    r, exponent = _reduce_by_ln2(_clamp_exponent(x), 2 * BIAS[x.type])
    return _scale(polynomial(r, (1, 1, *EXP[x.type])), exponent)


def exp2(x: Term) -> Term:
    x = at_least(at_most(x, BIAS[x.type] + 2), -2 * BIAS[x.type])
    n, exponent = nearest_whole(x, 1, 2 * BIAS[x.type])
    return _scale(polynomial((x - n) * _LN2, (1, 1, *EXP[x.type])), exponent)


def expm1(x: Term) -> Term:
    """Returns exp(x) - 1 as 2 (s expm1(r) + s - 1/2), where s = 2^(n - 1) is finite whenever the result is."""
    bias, digits = BIAS[x.type], FRACTION_BITS[x.type]
    # At the upper limit the result has overflowed, but s has not. At the lower limit the result rounds to -1.
    r, exponent = _reduce_by_ln2(at_least(at_most(x, (bias + 1.4) * _LN2), -digits), bias - 1)
    scale = (exponent << digits).bitcast(x.type)
    half = mul_add(mul_add(r * r, polynomial(r, EXP[x.type]), r), scale, scale - 0.5)
    # For a tiny x the result rounds to x itself, whose last bit or sign of zero the formula could lose.
    return (abs(x) < 2.0 ** -(digits + 2)).select(x, half + half)


def _half_exp(size: Term) -> Term:
    """Returns exp(size) / 2, which is still finite a little beyond where exp overflows."""
    r, exponent = _reduce_by_ln2(at_most(size, (BIAS[size.type] + 3) * _LN2), 2 * BIAS[size.type] - 1)
    return _scale(polynomial(r, (1, 1, *EXP[size.type])), exponent)


def sinh(x: Term) -> Term:
    """Returns sinh(x). Below 1 it uses a polynomial, since exp(x) - exp(-x) would cancel there."""
    size = abs(x)
    half = _half_exp(size)
    return flip_sign((size < 1).select(odd_series(size, x * x, SINH[x.type]), half - 0.25 / half), bits_of(x))


def cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Term) -> Term:
    """Returns tanh(x) from g / (g + 2), where g = expm1(2|x|). That rounds to 1 long before |x| is 20."""
    size = at_most(abs(x), 20)
    r, exponent = _reduce_by_ln2(size + size, BIAS[x.type])
    scale = (exponent << FRACTION_BITS[x.type]).bitcast(x.type)
    grown = mul_add(mul_add(r * r, polynomial(r, EXP[x.type]), r), scale, scale - 1)
    return flip_sign(grown / (grown + 2), bits_of(x))


def _split_exponent(x: Term) -> list[Term]:
    """Returns e and f such that x = 2^e (1 + f), with 1 + f within a factor of sqrt 2 of 1.

    Where the logarithm is infinite or NaN, e is that value, and f is finite.
    """
    type, shift = x.type, FRACTION_BITS[x.type]
    lowest = type.to_bits(type.convert(math.sqrt(0.5)))

    def split(normal: Term) -> list[Term]:
        # With the bits of sqrt(1/2) subtracted, the exponent's field steps up at sqrt 2 and not at 2.
        bits = normal.bitcast(signed(type.bits)) - lowest
        # Few processors have vector instructions to shift or convert signed 64-bit integers.
        exponent = (bits_of(bits) >> type.bits - 32).cast(i32) >> shift - (type.bits - 32)
        return [exponent.cast(type), ((bits & (1 << shift) - 1) + lowest).bitcast(type) - 1]

    def split_unusual() -> list[Term]:
        # The factor makes a subnormal number normal.
        e, f = split(x * 2.0**shift)
        special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
        return [((x > 0) & (x < 1)).select(e - shift, special), f]

    # This one unsigned comparison holds for all but the positive normal numbers.
    is_unusual = bits_of(x) - (1 << shift) >= 2 * BIAS[type] << shift
    return with_rare_case(is_unusual, split(x), split_unusual)


def log(x: Term) -> Term:
    e, f = _split_exponent(x)
    if x.type is f32:
        near_one = mul_add(f * f, polynomial(f, LOG[f32]), f)
    else:  # log(1 + f) = 2 atanh(s), and 2s = f - sf. The division saves a dozen terms.
        s = f / (f + 2)
        square = s * s
        near_one = mul_add(s, mul_add(square, polynomial(square, ATANH[x.type]), -f), f)
    return mul_add(e, _LN2, near_one)


def _long_log(x: Term) -> tuple[Term, Term, Term]:
    """Returns log x in extended precision: the rounded value, and a head and a tail that add up to about ten more bits.

    The head has half the precision of the type. The formula is log(1 + f) = 2 atanh(s) + 2 atanh(d), where s is short
    enough for its cube to be exact, and d is what is left.
    """
    type, precision = x.type, FRACTION_BITS[x.type] + 1
    e, f = _split_exponent(x)
    s = head(f / (f + 2), precision // 3, rounded=True)
    f_head = head(f, precision // 2)
    d = mul_add(-s, f - f_head, mul_add(-s, f_head, mul_add(s, -2, f))) / mul_add(-s, f, f + 2)
    square = s * s
    linear, cube = s * 3, s * square
    rest = mul_add(cube * square, polynomial(square, ATANH_TAIL[type]), d * mul_add(d, d, 3))
    u = head(linear + cube + rest, precision // 2)
    v = linear - u + cube + rest  # Now log(1 + f) = 2/3 (u + v).
    whole, part = e * LN2[type][0], u * TWO_THIRDS[type][0]
    small = mul_add(e, LN2[type][1], mul_add(u, TWO_THIRDS[type][1], v * (2 / 3)))
    total = mul_add(e, _LN2, (u + v) * (2 / 3))
    total_head = head(total, precision // 2)
    return total, total_head, whole - total_head + part + small


def log1p(x: Term) -> Term:
    """Returns log(1 + x), with a second term that makes up for the rounding of 1 + x."""
    total = 1 + x
    is_ordinary = (total > 0) & (total < math.inf)
    return x.eq(0).select(x, log(total) + is_ordinary.select((x - (total - 1)) / total, 0))


def log10(x: Term) -> Term:
    """Returns the decimal logarithm. It uses extended precision, so that it is exact for powers of ten."""
    logarithm, log_head, log_tail = _long_log(x)
    high, low = LOG10_E[x.type]
    found = mul_add(log_head, high, mul_add(log_tail, high, logarithm * low))
    return (abs(logarithm) < math.inf).select(found, logarithm)


def _positive_power(x: Term, y: Term) -> Term:
    """Returns exp(y log x), with rounding errors so small that the result is exact whenever it can be represented."""
    type = x.type
    logarithm, log_head, log_tail = _long_log(x)
    y_head = head(y, (FRACTION_BITS[type] + 1) // 2)
    product = y * logarithm
    clamped = _clamp_exponent(product)
    # `missed` is the exact y log x minus `product`. It is left out where the product has been clamped.
    missed = mul_add(y_head, log_head, -product) + mul_add(y - y_head, log_head, y * log_tail)
    n, exponent = nearest_whole(clamped, 1 / _LN2, 2 * BIAS[type])
    high = mul_add(n, -LN2[type][0], clamped)
    low = mul_add(n, -LN2[type][1], clamped.eq(product).select(missed, 0))
    r = high + low
    return _scale(high + mul_add(r * r, polynomial(r, EXP[type]), low) + 1, exponent)


_SHORT_POWERS: dict[float, Callable[[Term], Term]] = {
    -1: lambda x: 1 / x,
    0.5: lambda x: x.eq(-math.inf).select(math.inf, abs(x.apply(ops.SQRT, x))),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def power(x: Term, y: Term) -> Term:
    """Returns x to the power y.

    An exponent that is a parameter of a model is most often 1 or 2, so those two skip the long computation at run time.
    """
    if y.node.op is ops.CONST:
        short = _SHORT_POWERS.get(float(y.node.attr))
        return short(x) if short else _any_power(x, y)
    b = x.b
    result = b.variable("power", y.eq(2).select(x * x, x).node)
    with b.when((y.ne(1) & y.ne(2)).node):
        b.store(result, _any_power(x, y).node)
    return Term(b, b.load(result))


def _any_power(x: Term, y: Term) -> Term:
    """Returns x to the power y for all operands, with the special cases of C's `pow`."""
    size = (y.eq(0) | abs(x).eq(1)).select(1, _positive_power(abs(x), y))
    half = y * 0.5
    is_whole = y.apply(ops.TRUNC, y).eq(y)
    is_odd = is_whole & y.apply(ops.TRUNC, half).ne(half)
    is_complex = ~is_whole & (x < 0) & (x > -math.inf)
    return is_complex.select(math.nan, (is_odd & is_negative(x)).select(-size, size))
