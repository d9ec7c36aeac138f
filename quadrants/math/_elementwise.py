"""Functions of scalars, which work element by element on vectors and matrices."""

import math
from typing import Any

from quadrants._lang import functions
from quadrants._lang.arithmetic import eq, ge, lt, ne
from quadrants._lang.dtypes import convert_scalar, default_float
from quadrants._lang.functions import cast, each, floor, frexp, log, select
from quadrants._lang.promotion import type_of


def real(x: Any) -> Any:
    """Integers become default floats. In a kernel, so do literals, which then divide by zero as other values do."""
    return each(lambda entry: convert_scalar(entry, own if (own := type_of(entry)).is_float else default_float()), x)


def clamp(x: Any, xmin: Any, xmax: Any) -> Any:
    """`x`, brought into the range from `xmin` to `xmax`. NaN gives `xmin`."""
    return functions.min(xmax, functions.max(xmin, x))


def mix(x: Any, y: Any, a: Any) -> Any:
    """Linear interpolation: `x` where `a` is 0, and `y` where it is 1."""
    return x * (1.0 - a) + y * a


def step(edge: Any, x: Any) -> Any:
    """1.0 where `x` is at least `edge`, else 0.0."""
    return cast(ge(x, edge), float)


def smoothstep(edge0: Any, edge1: Any, x: Any) -> Any:
    """A cubic that goes from 0 at `edge0` to 1 at `edge1`, and is flat beyond them."""
    t = clamp(real(x - edge0) / real(edge1 - edge0), 0.0, 1.0)
    return t * t * (3.0 - 2.0 * t)


def sign(x: Any) -> Any:
    """-1.0, 0.0 or 1.0. NaN gives 0.0."""
    return step(0, x) - step(x, 0)


def fract(x: Any) -> Any:
    """`x - floor(x)`."""
    return x - floor(x)


def mod(x: Any, y: Any) -> Any:
    """`x - y * floor(x / y)`, as a float."""
    return real(x) % real(y)


def degrees(x: Any) -> Any:
    """From radians."""
    return x * (180 / math.pi)


def radians(x: Any) -> Any:
    """From degrees."""
    return x * (math.pi / 180)


def log2(x: Any) -> Any:
    """The logarithm to base 2. It is exact for powers of two."""
    return each(_log2, real(x) * 1.0)  # At least a default float.


def _log2(x: Any) -> Any:
    fraction, exponent = frexp(x)
    is_low = fraction < math.sqrt(0.5)  # Centred on 1, so that nothing cancels there.
    return log(select(is_low, fraction + fraction, fraction)) * (1 / math.log(2)) + (exponent - is_low)


def isnan(x: Any) -> Any:
    """Whether `x` is NaN, with `fast_math` too."""
    return ne(x, x)


def isfinite(x: Any) -> Any:
    """Whether `x` is neither infinite nor NaN, with `fast_math` too."""
    return lt(functions.abs(x), math.inf)


def isinf(x: Any) -> Any:
    """Whether `x` is infinite, with `fast_math` too."""
    return eq(functions.abs(x), math.inf)
