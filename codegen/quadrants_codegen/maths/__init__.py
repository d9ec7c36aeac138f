"""The transcendental functions for f32 and f64, as formulas in other ops.

Most formulas have two steps. *Argument reduction* maps the input to a small interval, and a minimax polynomial
approximates the function there. For example, exp(x) is 2^n exp(r), where x = n ln 2 + r.

The formulas use no tables, so they vectorise. A rare input takes a branch of its own. They are accurate whether or not
the target fuses `mul_add`, since every product that must be exact has factors short enough for that. The formulas for
f32 never use f64.
"""

from collections.abc import Callable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.maths import angles, exponential, special, trigonometric

FUNCTIONS: dict[Op, Callable[..., Term]] = {
    ops.EXP: exponential.exp,
    ops.EXP2: exponential.exp2,
    ops.EXPM1: exponential.expm1,
    ops.LOG: exponential.log,
    ops.LOG10: exponential.log10,
    ops.LOG1P: exponential.log1p,
    ops.SINH: exponential.sinh,
    ops.COSH: exponential.cosh,
    ops.POW: exponential.power,
    ops.TANH: exponential.tanh,
    ops.SIN: trigonometric.sin,
    ops.COS: trigonometric.cos,
    ops.TAN: trigonometric.tan,
    ops.ASIN: angles.asin,
    ops.ACOS: angles.acos,
    ops.ATAN2: angles.atan2,
    ops.CBRT: special.cbrt,
    ops.HYPOT: special.hypot,
    ops.ERF: special.erf,
}
