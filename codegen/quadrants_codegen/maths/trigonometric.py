"""sin, cos and tan. Each writes |x| as n pi/2 + r, with |r| at most pi/4, and then evaluates a polynomial in r."""

import math
from collections.abc import Callable
from itertools import pairwise

from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, f64, i64, u64, unsigned
from quadrants_codegen.maths.coefficients import COS, COT, HALF_PI, HALF_PI_PIECES, SIN, TWO_OVER_PI
from quadrants_codegen.maths.floats import (
    BIAS,
    FRACTION_BITS,
    bits_of,
    flip_sign,
    is_negative,
    mul_add,
    nearest_whole,
    polynomial,
    with_rare_case,
)

_LARGE = {f32: 2**13, f64: 2**24}  # Up to here, n times the pieces of pi/2 is exact.
_LOW_HALF = (1 << 32) - 1


def _reduced(x: Term, function: Callable[[Term, Term, Term], Term]) -> Term:
    """Reduces |x| by the method of Cody and Waite, and returns `function(r, tail, quadrant)`.

    `tail` is what the rounding of r has lost, and `quadrant` is an integer whose low two bits are those of n. A large x
    takes a rare branch. That branch has its own copy of `function`, so that the sine and the cosine of one angle share
    all the usual work.
    """
    size = abs(x)
    n, quadrant = nearest_whole(size, 2 / math.pi)
    first, second, third, fourth = HALF_PI_PIECES[x.type]
    exact = mul_add(n, -second, mul_add(n, -first, size))
    r = mul_add(n, -third, exact)
    tail = mul_add(n, -fourth, mul_add(n, -third, exact - r))
    is_large = size > _LARGE[x.type]
    return with_rare_case(is_large, [function(r, tail, quadrant)], lambda: [function(*_reduce_large(size))])[0]


def _reduce_large(x: Term) -> list[Term]:
    """Returns r, its tail and the quadrant for a large x, by the method of Payne and Hanek.

    The method multiplies x by 2/pi in integers, with only those bits of 2/pi that matter modulo 4.
    """
    type, shift = x.type, FRACTION_BITS[x.type]
    least = _LARGE[type].bit_length() - 1
    mantissa = ((bits_of(x) & (1 << shift) - 1) | 1 << shift).cast(u64)
    # How far the exponent of x lies above that of `_LARGE`.
    doublings = ((bits_of(x) >> shift) - (BIAS[type] + least)).cast(u64)
    words = _window(doublings, least - shift - 2, BIAS[type] - least, 2 if type is f32 else 3)
    # `turns` is x / 2pi modulo 1, in units of 2^-64. For f64, `below` is the next word.
    if type is f32:
        turns = mantissa * words[0] + (mantissa * (words[1] >> 32) >> 32)
    else:
        middle = mantissa * words[1]
        # If this sum wraps around, it is below `middle`, and carries 1 into `turns`.
        below = middle + _high_product(mantissa, words[2])
        turns = mantissa * words[0] + _high_product(mantissa, words[1]) + (below < middle).cast(u64)
    # A quarter turn is 2^62, so this rounds to the nearest one. `fraction` is the signed rest.
    quadrant = (turns + (1 << 61)) >> 62
    fraction = (turns - (quadrant << 62)).bitcast(i64)
    high = fraction.cast(type)
    low = (fraction - high.cast(i64)).cast(type)
    if type is f64:
        low = mul_add((below >> 1).bitcast(i64).cast(type), 2.0**-63, low)
    unit, unit_tail = (piece * 2.0**-62 for piece in HALF_PI[type])
    r = mul_add(high, unit, mul_add(high, unit_tail, low * unit))
    return [x.eq(math.inf).select(math.nan, r), x.constant(0), quadrant.cast(unsigned(type.bits))]


def _window(skipped: Term, start: int, most: int, count: int) -> list[Term]:
    """Returns `count` words of 2/pi, beginning `start + skipped` bits after the point. `skipped` is at most `most`.

    A barrel shifter of selects stands in for a table, which would need memory and gathers.
    """
    stages = (most // 64).bit_length()
    ends = (start + 64 * (k + 1) for k in range(count + (1 << stages)))
    words = [skipped.constant(TWO_OVER_PI >> TWO_OVER_PI.bit_length() - end) for end in ends]
    for stage in reversed(range(stages)):
        moves = (skipped & 64 << stage).ne(0)
        words = [moves.select(far, near) for near, far in zip(words, words[1 << stage :])]
    left = skipped & 63
    # This is 63 - left. With the extra `>> 1` below, no single shift is by the full 64 bits.
    right = left ^ 63
    return [word << left | following >> 1 >> right for word, following in pairwise(words)]


def _high_product(a: Term, b: Term) -> Term:
    """Returns the upper 64 bits of the product of two u64 values."""
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_HALF, b >> 32, b & _LOW_HALF
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & _LOW_HALF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _sine(r: Term, tail: Term, quadrant: Term) -> Term:
    """Returns sin(r + tail + quadrant pi/2).

    With the tail, most results are correctly rounded. That matters to hashes such as `fract(43758 * sin(x))`, which
    magnify the last bit.
    """
    square = r * r
    sine = r + mul_add(r * square, polynomial(square, SIN[r.type]), tail)
    cosine = 1 + mul_add(square, polynomial(square, COS[r.type]), -(r * tail))
    # Each shift moves one bit of the quadrant to the sign's place. Bit 0 picks the cosine, and bit 1 negates.
    return flip_sign(is_negative(quadrant << r.type.bits - 1).select(cosine, sine), quadrant << r.type.bits - 2)


def _tangent(r: Term, tail: Term, quadrant: Term) -> Term:
    """Returns tan(r + tail + quadrant pi/2), from a polynomial for r cot r.

    That polynomial needs far fewer terms than one for tan r, and odd quadrants need a division anyway.
    """
    r += tail
    r_cot_r = polynomial(r * r, (1, *COT[r.type]))
    is_odd = is_negative(quadrant << r.type.bits - 1)
    return is_odd.select(-r_cot_r, r) / is_odd.select(r, r_cot_r)


def sin(x: Term) -> Term:
    return flip_sign(_reduced(x, _sine), bits_of(x))


def cos(x: Term) -> Term:
    return _reduced(x, lambda r, tail, quadrant: _sine(r, tail, quadrant + 1))


def tan(x: Term) -> Term:
    return flip_sign(_reduced(x, _tangent), bits_of(x))
