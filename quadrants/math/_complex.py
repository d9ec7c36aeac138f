"""Complex arithmetic. A complex number is a vector of two entries: its real part and its imaginary part."""

from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import functions
from quadrants._lang.functions import atan2, cos, exp, log, select, sin, sqrt
from quadrants._lang.matrix import Vector
from quadrants._lang.values import Container, describe
from quadrants.math._elementwise import real
from quadrants.math._geometry import entries
from quadrants.math._types import vec2


def _parts(z: Any, function: str) -> list[Any]:
    """Returns the real and the imaginary part of `z`, as floats. `function` names the caller, for error messages."""
    return [real(part) for part in entries(z, 2, function)]


def _polar(radius: Any, angle: Any) -> Any:
    return vec2(radius * cos(angle), radius * sin(angle))


def cconj(z: Any) -> Any:
    """Returns the conjugate of the complex number `z`."""
    x, y = _parts(z, "cconj")
    return vec2(x, -y)


def cmul(z1: Any, z2: Any) -> Any:
    """Returns the product of two complex numbers."""
    (a, b), (c, d) = _parts(z1, "cmul"), _parts(z2, "cmul")
    return vec2(a * c - b * d, a * d + b * c)


def cdiv(z1: Any, z2: Any) -> Any:
    """Returns the complex number `z1` divided by `z2`."""
    (a, b), (c, d) = _parts(z1, "cdiv"), _parts(z2, "cdiv")
    return vec2(Vector([a * c + b * d, b * c - a * d]) / (c * c + d * d))


def cinv(z: Any) -> Any:
    """Returns the reciprocal of the complex number `z`."""
    x, y = _parts(z, "cinv")
    return Vector([x, -y]) / (x * x + y * y)


def cexp(z: Any) -> Any:
    """Returns e to the power of the complex number `z`."""
    x, y = _parts(z, "cexp")
    return _polar(exp(x), y)


def clog(z: Any) -> Any:
    """Returns the principal logarithm of the complex number `z`. Its imaginary part lies between -pi and pi."""
    x, y = _parts(z, "clog")
    return vec2(0.5 * log(x * x + y * y), atan2(y, x))


def csqrt(z: Any) -> Any:
    """Returns the principal square root of the complex number `z`. Its real part is not negative, and -1 gives i."""
    x, y = _parts(z, "csqrt")
    larger = sqrt(0.5 * (sqrt(x * x + y * y) + functions.abs(x)))
    smaller = 0.5 * functions.abs(y) / select(larger == 0, 1, larger)
    imaginary = select(x < 0, larger, smaller)
    return vec2(select(x < 0, smaller, larger), select(y < 0, -imaginary, imaginary))


def cpow(z: Any, n: Any) -> Any:
    """Returns the complex number `z` to the real power `n`. Every power of zero is zero."""
    if isinstance(n, Container):
        raise QuadrantsTypeError(f"`cpow` needs a real exponent, not {describe(n)}. Use cexp(cmul(n, clog(z))).")
    x, y = _parts(z, "cpow")
    is_zero = (x == 0) & (y == 0)
    radius = functions.pow(select(is_zero, 1, x * x + y * y), 0.5 * n)
    return _polar(select(is_zero, 0, radius), atan2(y, x) * n)
