"""Functions of scalars, which also work element by element on vectors and matrices."""

import math
from typing import Any

from quadrants._lang import functions
from quadrants._lang.arithmetic import eq, ge, lt, ne
from quadrants._lang.dtypes import convert_scalar, default_float
from quadrants._lang.functions import cast, each, floor, frexp, log, select
from quadrants._lang.promotion import type_of


def real(x: Any) -> Any:
    """Converts the integers in `x` to the default float type, and leaves floats as they are.

    In a kernel, Python's literals become values too, so that dividing by zero gives an infinity instead of raising.
    """
    return each(lambda entry: convert_scalar(entry, own if (own := type_of(entry)).is_float else default_float()), x)


def clamp(x: Any, xmin: Any, xmax: Any) -> Any:
    """Returns `x`, limited to the range from `xmin` to `xmax`. NaN gives `xmin`."""
    return functions.min(xmax, functions.max(xmin, x))


def mix(x: Any, y: Any, a: Any) -> Any:
    """Interpolates linearly: the result is `x` where `a` is 0, and `y` where `a` is 1."""
    return x * (1.0 - a) + y * a


def step(edge: Any, x: Any) -> Any:
    """Returns 1.0 where `x` is at least `edge`, and otherwise 0.0."""
    return cast(ge(x, edge), float)


def smoothstep(edge0: Any, edge1: Any, x: Any) -> Any:
    """Returns 0 up to `edge0` and 1 from `edge1` on, and follows a smooth cubic in between."""
    t = clamp(real(x - edge0) / real(edge1 - edge0), 0.0, 1.0)
    return t * t * (3.0 - 2.0 * t)


def sign(x: Any) -> Any:
    """Returns -1.0, 0.0 or 1.0, for a negative, zero or positive `x`. NaN gives 0.0."""
    return step(0, x) - step(x, 0)


def fract(x: Any) -> Any:
    """Returns the fractional part, `x - floor(x)`."""
    return x - floor(x)


def mod(x: Any, y: Any) -> Any:
    """Returns `x - y * floor(x / y)`, as a float."""
    return real(x) % real(y)


def degrees(x: Any) -> Any:
    """Converts an angle from radians to degrees."""
    return x * (180 / math.pi)


def radians(x: Any) -> Any:
    """Converts an angle from degrees to radians."""
    return x * (math.pi / 180)


def log2(x: Any) -> Any:
    """Returns the logarithm to base 2, which is exact for powers of two."""
    return each(_log2, real(x) * 1.0)  # The product widens a narrower float to the default type.


def _log2(x: Any) -> Any:
    fraction, exponent = frexp(x)
    is_low = fraction < math.sqrt(0.5)  # The fraction is centred on 1, so that the two terms do not cancel near x = 1.
    return log(select(is_low, fraction + fraction, fraction)) * (1 / math.log(2)) + (exponent - is_low)


def isnan(x: Any) -> Any:
    """Returns whether `x` is NaN. It is also reliable under `fast_math`."""
    return ne(x, x)


def isfinite(x: Any) -> Any:
    """Returns whether `x` is neither infinite nor NaN. It is also reliable under `fast_math`."""
    return lt(functions.abs(x), math.inf)


def isinf(x: Any) -> Any:
    """Returns whether `x` is infinite. It is also reliable under `fast_math`."""
    return eq(functions.abs(x), math.inf)
