"""The element formats of MX data, and the funcs that convert them from and to f32.

The conversions use only integer arithmetic on the bits, so that every backend gives the same bytes.
"""

from typing import Any, NamedTuple

from quadrants._frontend.func_definition import func
from quadrants._lang.annotations import Static
from quadrants._lang.dtypes import f32, i32
from quadrants._lang.functions import bit_cast, cast, clz, max, min, select
from quadrants._lang.iteration import static

MAGNITUDE, INFINITY, NAN, FRACTION = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0x7FFFFF  # These are bit patterns of an f32.
NAN_SCALE = 255


class MXFormat(NamedTuple):
    """A small float format, with a sign bit, a biased exponent and `fraction_bits` bits of fraction."""

    bits: int
    fraction_bits: int
    bias: int
    top: int  # The code of the largest finite value. The codes above it are NaN, except for `infinity`.
    # The code of infinity, or -1 if the format has none.
    infinity: int = -1


_E2M1, _E4M3, _E5M2 = MXFormat(4, 1, 1, 0x7), MXFormat(8, 3, 7, 0x7E), MXFormat(8, 2, 15, 0x7B, 0x7C)
FORMATS = {"e2m1": _E2M1, "e4m3": _E4M3, "e5m2": _E5M2, "mxfp4": _E2M1, "mxfp8": _E4M3}


@func
def scale_of(largest: Any, format: Static, rounds_up: Static) -> Any:
    """Returns a group's scale: the biased exponent of `largest / top`, where `largest` has the bits of a magnitude."""
    top_exponent = static((format.top >> format.fraction_bits) - format.bias)
    top_fraction = static((format.top << (23 - format.fraction_bits)) & FRACTION)
    exponent = (largest >> 23) - top_exponent
    # The fractions decide whether the quotient lies above or below that power of two.
    if static(rounds_up):
        exponent += cast((largest & FRACTION) > top_fraction, i32)
    else:
        exponent -= cast((largest & FRACTION) < top_fraction, i32)
    return select(largest >= INFINITY, NAN_SCALE, max(exponent, 0))


@func
def encode(bits: Any, scale: Any, format: Static) -> Any:
    """Returns the code nearest to an f32's `bits`, divided by the scale. Ties go to even, and large values saturate."""
    field = (bits & MAGNITUDE) >> 23
    significand = (bits & FRACTION) | select(field > 0, FRACTION + 1, 0)
    # A subnormal f32 is normalised, so that its leading one is at bit 23 too.
    leading = clz(significand) - 8
    significand <<= leading
    exponent = max(field, 1) - leading - scale + format.bias
    # A subnormal result drops more bits. Dropping 25 of the 24 bits always gives 0, so the count stops there.
    dropped = min(23 - format.fraction_bits + max(1 - exponent, 0), 25)
    # Adding just under a half, and the lowest bit that is kept, rounds ties to even.
    rounded = (significand + (1 << (dropped - 1)) - 1 + ((significand >> dropped) & 1)) >> dropped
    # The leading one of `rounded` adds the last 1 to the exponent, and a carry from rounding adds another.
    code = min((max(exponent - 1, 0) << format.fraction_bits) + rounded, format.top)
    return select(scale == NAN_SCALE, 0, code | select(bits < 0, 1 << (format.bits - 1), 0))


@func
def decode(code: Any, scale: Any, format: Static) -> Any:
    """Returns the value of a code times its scale, as an f32."""
    magnitude = code & ((1 << (format.bits - 1)) - 1)
    # The code stands for a small integer, the significand, doubled `steps` times. Converting that integer to an f32
    # normalises it.
    steps = max((magnitude >> format.fraction_bits) - 1, 0)
    significand = bit_cast(cast(magnitude - (steps << format.fraction_bits), f32), i32)
    exponent = (significand >> 23) + steps + 1 - format.bias - format.fraction_bits + scale - 127
    fraction = significand & FRACTION
    # A result below the normal range of an f32 is shifted down into a subnormal.
    bits = select(exponent > 0, (exponent << 23) | fraction, (fraction | (FRACTION + 1)) >> max(1 - exponent, 0))
    bits = select(magnitude == 0, 0, select(exponent >= 255, INFINITY, bits))
    bits = select(magnitude == format.infinity, INFINITY, select(magnitude > format.top, NAN, bits))
    return bit_cast(select(scale == NAN_SCALE, NAN, bits | (code >> (format.bits - 1) << 31)), f32)
