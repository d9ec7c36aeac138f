"""The cube root, the hypotenuse and the error function."""

import math

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, f64
from quadrants_codegen.maths.coefficients import ERF, LOG_ERFC_F32, LOG_ERFC_F64
from quadrants_codegen.maths.exponential import exp, log
from quadrants_codegen.maths.floats import BIAS, FRACTION_BITS, at_most, bits_of, flip_sign, mul_add, polynomial

_ERF_IS_ONE = {f32: 4, f64: 6}  # From here on, to the nearest float.


def cbrt(x: Term) -> Term:
    """Returns exp(log(x) / 3), refined by one step of Newton's method, which removes the error of a large logarithm."""
    size = abs(x)
    is_ordinary = (size > 0) & (size < math.inf)
    size = is_ordinary.select(size, 1)
    guess = exp(log(size) * (1 / 3))
    root = mul_add(size / (guess * guess) - guess, 1 / 3, guess)
    return is_ordinary.select(flip_sign(root, bits_of(x)), x)


def hypot(x: Term, y: Term) -> Term:
    """Returns sqrt(x^2 + y^2). Extreme operands are scaled by a power of two, so that their squares stay in range."""
    # Operands between 2^-reach and 2^reach need no scaling. `factor` brings all others near enough to 1.
    reach = BIAS[x.type] // 2 - FRACTION_BITS[x.type] // 2
    factor = 2.0 ** (BIAS[x.type] // 2 + FRACTION_BITS[x.type] + 2)
    x, y = abs(x), abs(y)
    larger = (x < y).select(y, x)
    is_large, is_small = larger > 2.0**reach, larger < 2.0**-reach
    scale, back = (is_large.select(1 / k, is_small.select(x.constant(k), 1)) for k in (factor, 1 / factor))
    a, b = x * scale, y * scale
    length = x.apply(ops.SQRT, mul_add(a, a, b * b)) * back
    return (x.eq(math.inf) | y.eq(math.inf)).select(math.inf, length)  # As in C, even if the other is NaN.


def erf(x: Term) -> Term:
    """Returns the error function. Beyond 1 it uses 1 - erfc(x), since log erfc(x) is close to a polynomial."""
    size = at_most(abs(x), _ERF_IS_ONE[x.type])
    near = mul_add(size, polynomial(size * size, ERF[x.type]), size)
    far = 1 - exp(polynomial(size - 1, (LOG_ERFC_F32 | LOG_ERFC_F64)[x.type]))
    return flip_sign((size < 1).select(near, far), bits_of(x))
