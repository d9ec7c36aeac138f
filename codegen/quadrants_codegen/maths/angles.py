"""The inverse trigonometric functions: asin, acos and atan2."""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths.coefficients import ASIN, ATAN, HALF_PI
from quadrants_codegen.maths.floats import bits_of, flip_sign, is_negative, mul_add, odd_series


def _add_right_angles(count: Term, angle: Term) -> Term:
    """Returns `count * pi/2 + angle`, with pi/2 in two parts for accuracy."""
    high, low = HALF_PI[angle.type]
    return mul_add(count, high, mul_add(count, low, angle))


def _small_angle(x: Term) -> tuple[Term, Term]:
    """Returns whether |x| > 1/2, and the angle from which asin and acos follow.

    Up to 1/2 the angle is asin |x|. Beyond that, asin is too steep for a polynomial, and the angle is acos |x|, which
    is 2 asin sqrt((1 - |x|) / 2).
    """
    size = abs(x)
    is_steep = size > 0.5
    square = is_steep.select(mul_add(size, -0.5, 0.5), x * x)
    root = x.apply(ops.SQRT, square)
    return is_steep, odd_series(is_steep.select(root + root, size), square, ASIN[x.type])


def asin(x: Term) -> Term:
    is_steep, angle = _small_angle(x)
    high, low = HALF_PI[x.type]
    return flip_sign(is_steep.select(high - angle + low, angle), bits_of(x))


def acos(x: Term) -> Term:
    is_steep, angle = _small_angle(x)
    angle = flip_sign(angle, bits_of(x))
    count = is_steep.select((x < 0).select(x.constant(2), 0), 1)
    return _add_right_angles(count, is_steep.select(angle, -angle))


def atan2(y: Term, x: Term) -> Term:
    """Returns the angle of the point (x, y), from the arctangent of a slope in [0, 1] and a count of right angles."""
    rise, run = abs(y), abs(x)
    is_steep, is_left = rise > run, is_negative(x)
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    # The quotient of two zeros, or of two infinities, would be NaN.
    slope = rise.eq(run).select(run.eq(0).select(x.constant(0), 1), slope)
    angle = odd_series(slope, slope * slope, ATAN[x.type])
    count = is_steep.select(1, is_left.select(x.constant(2), 0))
    return flip_sign(_add_right_angles(count, (is_steep ^ is_left).select(-angle, angle)), bits_of(y))
