"""The built-in functions, such as `qd.sqrt` and `qd.cast`. They work entry by entry, and most work in Python too."""

import functools
import math
from typing import Any

import numpy as np

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.arithmetic import Function, as_floats, convert, elementwise, emit
from quadrants._lang.composites import call
from quadrants._lang.dtypes import DataType, ValueType, convert_scalar, default_float, scalar_type
from quadrants._lang.promotion import to_node, type_of
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import Container, Scalar, noun
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import BY_NAME, Type, f16, f32, i32, i64, u64
from quadrants_codegen.maths.composites.frexp import FREXP


def _on_floats(op: Op) -> Function:
    """Returns a function that emits a float op for runtime values, and evaluates it for Python numbers."""

    def on_numbers(*numbers: Any) -> Any:
        assert op.evaluate
        with np.errstate(all="ignore"):
            if any(isinstance(number, np.ndarray) for number in numbers) and not state.trace:
                return np.vectorize(on_numbers, [np.float64])(*numbers)
            for number in numbers:
                # This raises unless the operand is a number.
                type_of(number)
            return float(op.evaluate(*map(np.float64, numbers)))

    return elementwise(on_numbers)(lambda *operands: Scalar(emit(op, *as_floats(*operands))))


def _function(op: Op, doc: str) -> Function:
    """Returns the public function for a float op with one operand."""
    on_floats = _on_floats(op)

    def function(x: Any) -> Any:
        return on_floats(x)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc
    return function


sqrt = _function(ops.SQRT, "Returns the square root.")
rsqrt = _function(ops.RSQRT, "Returns one over the square root.")
exp = _function(ops.EXP, "Returns e to the power x.")
log = _function(ops.LOG, "Returns the natural logarithm.")
sin = _function(ops.SIN, "Returns the sine of an angle in radians.")
cos = _function(ops.COS, "Returns the cosine of an angle in radians.")
tan = _function(ops.TAN, "Returns the tangent of an angle in radians.")
tanh = _function(ops.TANH, "Returns the hyperbolic tangent.")
asin = _function(ops.ASIN, "Returns the inverse sine.")
acos = _function(ops.ACOS, "Returns the inverse cosine.")
sinh = _function(ops.SINH, "Returns the hyperbolic sine.")
cosh = _function(ops.COSH, "Returns the hyperbolic cosine.")
exp2 = _function(ops.EXP2, "Returns 2 to the power x.")
expm1 = _function(ops.EXPM1, "Returns exp(x) - 1, accurate near 0.")
log10 = _function(ops.LOG10, "Returns the logarithm to base 10.")
log1p = _function(ops.LOG1P, "Returns log(1 + x), accurate near 0.")
cbrt = _function(ops.CBRT, "Returns the cube root.")
erf = _function(ops.ERF, "Returns the error function.")
_atan2, _hypot = _on_floats(ops.ATAN2), _on_floats(ops.HYPOT)


def atan(x: Any) -> Any:
    """Returns the inverse tangent."""
    return _atan2(x, 1)


def hypot(x1: Any, x2: Any) -> Any:
    """Returns the length of the vector (x1, x2), without overflow or underflow on the way."""
    return _hypot(x1, x2)


def atan2(x1: Any, x2: Any) -> Any:
    """Returns the angle of the point (x2, x1), from -pi to pi."""
    return _atan2(x1, x2)


def _rounding(op: Op, doc: str) -> Function:
    """Returns the public function for a rounding op, which takes an optional dtype for its result."""
    on_floats = _on_floats(op)

    def on_one(x: Any) -> Any:
        if not type_of(x).is_float:
            raise QuadrantsTypeError(f"`{op}` needs a float, and this {noun(type_of(x))} is already whole.")
        return on_floats(x)

    on_any = elementwise(lambda x: x if isinstance(x, int) else on_floats(x))(on_one)

    def function(x: Any, dtype: Any = None) -> Any:
        return on_any(x) if dtype is None else cast(on_any(x), dtype)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"{doc} The result has the type of `x`, unless `dtype` is given."
    return function


floor, ceil = _rounding(ops.FLOOR, "Rounds down."), _rounding(ops.CEIL, "Rounds up.")
trunc = _rounding(ops.TRUNC, "Rounds towards zero.")
round = _rounding(ops.ROUND, "Rounds to the nearest whole number, halves away from zero.")


def abs(x: Any) -> Any:
    """Returns the absolute value."""
    return arithmetic.absolute(x)


def pow(base: Any, exponent: Any) -> Any:
    """Returns `base ** exponent`."""
    return arithmetic.power(base, exponent)


def _extreme(name: str, choose: Function, values: tuple[Any, ...]) -> Any:
    if not values:
        raise QuadrantsTypeError(f"`{name}` needs at least one value.")
    is_collection = len(values) == 1 and isinstance(values[0], (list, tuple))
    return functools.reduce(choose, values[0] if is_collection else values)


def min(*args: Any) -> Any:
    """Returns the least of the arguments. A number is preferred to NaN."""
    return _extreme("min", arithmetic.minimum, args)


def max(*args: Any) -> Any:
    """Returns the greatest of the arguments. A number is preferred to NaN."""
    return _extreme("max", arithmetic.maximum, args)


def select(cond: Any, x1: Any, x2: Any) -> Any:
    """Returns `x1` where `cond` holds, and `x2` elsewhere. Both are evaluated."""
    return arithmetic.select(cond, x1, x2)


def raw_div(x1: Any, x2: Any) -> Any:
    """Divides as C does: integers truncate towards zero, and floats divide as with `/`."""
    return _raw_div(x1, x2)


def _divide_as_c(a: Any, b: Any) -> Any:
    return (arithmetic.true_divide if type_of(a).is_float or type_of(b).is_float else arithmetic.truncated_divide)(a, b)


_raw_div = elementwise(_divide_as_c)(_divide_as_c)


def raw_mod(x1: Any, x2: Any) -> Any:
    """Returns the remainder as C does, with the sign of `x1`."""
    return arithmetic.truncated_modulo(x1, x2)


def bit_shr(x1: Any, x2: Any) -> Any:
    """Shifts `x1` right by `x2` bits, and brings in zeros even if its type is signed."""
    return arithmetic.logical_shift_right(x1, x2)


def each(function: Function, value: Any) -> Any:
    """Applies `function` to a scalar, or to each entry of a container.

    Unlike `elementwise`, it treats numbers no differently.
    """
    return value._map(function, (value,)) if isinstance(value, Container) else function(value)


def cast(obj: Any, dtype: Any) -> Any:
    """Converts `obj` to another type.

    A float is truncated to an integer, and an integer that does not fit wraps around.
    """
    if isinstance(dtype, ValueType) and len(dtype._leaves()) > 1:
        return dtype._convert(obj)
    type = scalar_type(dtype)
    return convert(obj, type) if state.trace else each(lambda x: convert_scalar(x, type), obj)


def as_annotated(value: Any, type: ValueType) -> Any:
    """Converts a value to an annotated type. A scalar type applies to each entry of a vector or a matrix."""
    return cast(value, type) if isinstance(type, DataType) and isinstance(value, Container) else type._convert(value)


def bit_cast(obj: Any, dtype: Any) -> Any:
    """Returns the bits of `obj` as a value of another type of the same width."""
    b, type = tracing("qd.bit_cast").b, scalar_type(dtype)

    def reinterpret(x: Any) -> Scalar:
        if type_of(x).bits != type.bits:
            raise QuadrantsTypeError(
                f"bit_cast keeps the width, so it cannot turn {noun(type_of(x))} into {noun(type)}."
            )
        # A literal such as 0xFF800000 is too large for the signed default type, and is meant as bits.
        is_pattern = isinstance(x, int) and x > type_of(x).highest
        return Scalar(b.bitcast(to_node(x, BY_NAME[f"u{type.bits}"] if is_pattern else None), type))

    return each(reinterpret, obj)


def zero(x: Any) -> Any:
    """Returns zero, with the type and shape of `x`."""
    return each(lambda entry: convert_scalar(0, type_of(entry)), x)


def one(x: Any) -> Any:
    """Returns one, with the type and shape of `x`."""
    return each(lambda entry: convert_scalar(1, type_of(entry)), x)


def _mantissa_bits(type: Type) -> int:
    return int(np.finfo(type.dtype).nmant)


def frexp(x: Any) -> tuple[Any, Any]:
    """Returns (m, e) such that `x` is `m * 2**e`, with 0.5 <= abs(m) < 1. Zero, infinity and NaN give (x, 0)."""
    if not isinstance(x, Scalar):
        return math.frexp(x)
    mantissa, exponent = call(FREXP, Term(tracing().b, *as_floats(x)))
    return Scalar(mantissa.node), Scalar(exponent.node)


def random(dtype: Any = float) -> Any:
    """Returns a uniform random number: a float in [0, 1), or any value of an integer type."""
    b, type = tracing("qd.random").b, scalar_type(dtype)
    word = b.emit(ops.RANDOM, u64)
    # A float takes only as many bits as it holds exactly, so that rounding cannot make it 1.
    digits = _mantissa_bits(type) + 1 if type.is_float else type.bits
    top = b(ops.RAW_SHR, word, 64 - digits)
    if not type.is_float:
        return Scalar(b.cast(top, type))
    return Scalar(b(ops.MUL, b.cast(b.cast(top, i32 if digits < 32 else i64), type), 2.0**-digits))


def randn(dt: Any = None) -> Any:
    """Returns a random number from the standard normal distribution."""
    tracing("qd.randn")
    type = default_float() if dt is None else scalar_type(dt)
    if not type.is_float:
        raise QuadrantsTypeError(f"qd.randn makes floats, not {type}.")
    working = f32 if type is f16 else type
    # This is the Box-Muller transform. `1 - random` is never 0, so its logarithm is finite.
    return convert(sqrt(-2 * log(1 - random(working))) * cos(2 * math.pi * random(working)), type)


def clock_counter() -> Any:
    """Returns the processor's cycle counter, as an i64. Only differences within one thread are meaningful."""
    return Scalar(tracing("qd.clock_counter").b.emit(ops.CLOCK, i64))


def global_thread_idx() -> Any:
    """Returns the number of this iteration of the parallel loop, from 0."""
    trace = tracing("qd.global_thread_idx")
    return Scalar(trace.b.cast(trace.b.emit(ops.ITERATION, i64), i32) if trace.parallel else const(i32, 0))


def _bit_count(op: Op) -> Function:
    """Returns the function for an op that counts bits. A Python integer takes the first type that holds it."""

    def on_numbers(x: Any) -> int:
        assert op.evaluate
        type = next((type for type in (type_of(x), BY_NAME["u32"], i64, u64) if type.holds(x)), None)
        if type is None or type.is_float:
            raise QuadrantsTypeError(f"`{op}` needs an integer of at most 64 bits, not {x!r}.")
        return int(op.evaluate(type.convert(x)))

    def on_scalars(x: Scalar) -> Scalar:
        if not x.node.type.is_integer:
            raise QuadrantsTypeError(
                f"`{op}` needs an integer, not {noun(x.node.type)}. "
                + ("For a float's bits, use qd.bit_cast." if x.node.type.is_float else "Convert it with int(...).")
            )
        return Scalar(emit(op, x.node))

    return elementwise(on_numbers)(on_scalars)


_popcnt, _clz = _bit_count(ops.POPCNT), _bit_count(ops.CLZ)


def popcnt(x: Any) -> Any:
    """Returns the number of set bits, as an i32."""
    return _popcnt(x)


def clz(x: Any) -> Any:
    """Returns the number of zeros above the highest set bit, as an i32. For 0, that is the width of the type."""
    return _clz(x)


def ffs(x: Any) -> Any:
    """Returns the position of the lowest set bit, counted from 1, as an i32. For 0, it returns 0."""
    _popcnt(x)  # This raises a clear error if `x` is not an integer.
    # `x ^ (x - 1)` has ones up to and including the lowest set bit of `x`.
    return select(x == 0, 0, _popcnt(x ^ (x - one(x))))


def fns(mask: Any, base: Any, offset: Any) -> Any:
    """Returns the position of a set bit of a 32-bit `mask`, as a u32, or 0xFFFFFFFF if there is no such bit.

    The bit is the `offset`-th set bit from bit `base` on: upwards if `offset` is positive, and downwards if it is
    negative. An `offset` of 0 tests `base` itself.
    """
    if not state.trace:
        raise QuadrantsSyntaxError("qd.math.fns can only be used inside a @qd.kernel or a @qd.func.")
    u32 = BY_NAME["u32"]
    mask, base, offset, ones = convert(mask, u32), convert(base, u32), convert(offset, i32), convert(-1, u32)
    above, below = mask & (ones << base), mask & ~(ones << base << 1)
    bits = select(offset > 0, above, select(offset < 0, below, above & below))
    rank = select(offset < 0, _popcnt(bits) + offset, max(offset, 1) - 1)  # The set bits below the wanted bit.
    # A binary search finds the highest position that has at most `rank` set bits below it.
    position = zero(mask)
    for step in (16, 8, 4, 2, 1):
        position = select(_popcnt(bits & ~(ones << (position + step))) <= rank, position + step, position)
    return select((base < 32) & (rank >= 0) & (rank < _popcnt(bits)), position, ones)
