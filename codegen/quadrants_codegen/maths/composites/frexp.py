"""`frexp`, which splits a float into its mantissa and its exponent, and the rule for its derivative."""

import numpy as np

from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, signed
from quadrants_codegen.maths.composites.base import Composite


def _split(x: Term) -> tuple[Term, Term]:
    """Returns a mantissa of magnitude in [0.5, 1), and the exponent. Zero, infinity and NaN give themselves and 0."""
    info = np.finfo(x.type.dtype)
    width = int(info.nmant)
    # The exponent's field with all its bits set. `top // 2` is the bias.
    top = (1 << x.type.bits - 1 - width) - 1
    is_small = abs(x) < float(info.tiny)
    # The factor makes a subnormal number normal, and is taken out of the exponent below.
    word = is_small.select(x * 2.0 ** (width + 1), x).bitcast(signed(x.type.bits))
    biased = (word >> width) & top
    # A float in [0.5, 1) has the bias minus 1 in its exponent's field.
    mantissa = ((word & ~(top << width)) | (top // 2 - 1 << width)).bitcast(x.type)
    exponent = biased.cast(i32) - is_small.select(x.constant(top // 2 + width, i32), top // 2 - 1)
    is_special = biased.eq(0) | biased.eq(top)
    return is_special.select(x, mantissa), is_special.select(0, exponent)


def _frexp(arguments: list[Term], results: list[Term], tangents: list[Term]) -> list[Term | None]:
    """Returns the tangent of the mantissa, which is `x` times a power of two.

    Zero, infinity and NaN have the exponent 0, and so the factor 1.
    """
    (x,), (mantissa, exponent), (dx,) = arguments, results, tangents
    is_same = exponent.eq(0)
    return [dx * (is_same.select(1, mantissa) / is_same.select(1, x)), None]


FREXP = Composite("frexp", _split, _frexp)
