"""The arithmetic, comparison and bitwise operators. Each works on Python numbers, runtime scalars and containers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from quadrants._errors import QuadrantsRuntimeError, QuadrantsTypeError
from quadrants._lang.promotion import promote, to_condition, to_node, to_scalar, type_of
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import Container, Scalar, constant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import Type, u1, u8, unsigned

Function = Callable[..., Any]

_SIGNS = {ops.AND: "&", ops.OR: "|", ops.XOR: "^", ops.NOT: "~"}
_ON_BITS = "To see a float's bits, use qd.bit_cast."
_ADVICE = {
    ops.AND: f"To join comparisons, use `and`, or put each in parentheses. {_ON_BITS}",
    ops.OR: f"To join comparisons, use `or`, or put each in parentheses. {_ON_BITS}",
    ops.XOR: f"For a power, use `**`. {_ON_BITS}",
}


def elementwise(on_numbers: Function) -> Callable[[Function], Function]:
    """Returns a decorator that extends a function of runtime scalars to all operands.

    The extended function maps itself over a container, and calls `on_numbers` if no operand is a runtime value.
    """

    def extend(on_scalars: Function) -> Function:
        @functools.wraps(on_scalars)
        def apply(*operands: Any) -> Any:
            is_runtime = False
            for operand in operands:
                if isinstance(operand, Scalar):
                    is_runtime = True
                elif isinstance(operand, Container):
                    return operand._map(apply, operands)
            return on_scalars(*operands) if is_runtime else on_numbers(*operands)

        return apply

    return extend


def emit(op: Op, *args: Node) -> Node:
    """Emits a pure op, with the fast-math flag if that option is on.

    The type u1 has no arithmetic of its own, so it is computed as u8, and the low bit of the result is kept.
    """
    trace, type = state.trace or tracing(), args[-1].type
    b = trace.b
    if type in op.types:
        return b.emit(op, op.result or type, args, True if type.is_float and trace.config.fast_math else None)
    if type is not u1:
        raise QuadrantsTypeError(f"`{_SIGNS.get(op, op)}` needs integers, not {type}. {_ADVICE.get(op, _ON_BITS)}")
    result = b(op, *(b.cast(arg, u8) for arg in args))
    return result if op.result else b(ops.NE, b(ops.AND, result, 1), 0)


def promoted(*operands: Any) -> list[Node]:
    """Returns the operands as nodes of their common type."""
    type = promote(*operands)
    return [to_node(operand, type) for operand in operands]


def as_floats(*operands: Any) -> list[Node]:
    """Returns the operands as nodes of a common float type.

    An integer first becomes the default float, even beside an f64.
    """
    default = tracing().config.default_fp
    floats = [operand if type_of(operand).is_float else to_scalar(operand, default) for operand in operands]
    return promoted(*floats)


def simple(op: Op, on_numbers: Function, swapped: bool = False) -> Function:
    """Returns the operator that promotes its operands and emits `op`.

    If `swapped`, the op takes them in reverse order.
    """

    def on_scalars(*operands: Any) -> Scalar:
        args = promoted(*operands)
        return Scalar(emit(op, *reversed(args)) if swapped else emit(op, *args))

    general = elementwise(on_numbers)(on_scalars)

    def binary(a: Any, b: Any) -> Any:
        """Applies the operator, with a fast path for two scalars of one type, which need no promotion."""
        if a.__class__ is b.__class__ is Scalar and a.node.type is b.node.type:
            return Scalar(emit(op, b.node, a.node) if swapped else emit(op, a.node, b.node))
        return general(a, b)

    return binary if op.arity == 2 else general


def _number_over_nan(choose: Function) -> Function:
    """Returns a version of Python's `min` or `max` that prefers a number to NaN, as the IR's ops do."""

    def on_numbers(a: Any, b: Any) -> Any:
        if a != a:
            chosen = b
        elif b != b:
            chosen = a
        else:
            chosen = choose(a, b)
        return float(chosen) if promote(a, b).is_float else chosen

    return on_numbers


add, sub, mul = simple(ops.ADD, operator.add), simple(ops.SUB, operator.sub), simple(ops.MUL, operator.mul)
neg, absolute, invert = simple(ops.NEG, operator.neg), simple(ops.ABS, abs), simple(ops.NOT, operator.invert)
bit_and, bit_or = simple(ops.AND, operator.and_), simple(ops.OR, operator.or_)
bit_xor = simple(ops.XOR, operator.xor)
minimum, maximum = simple(ops.MIN, _number_over_nan(min)), simple(ops.MAX, _number_over_nan(max))
eq, ne = simple(ops.EQ, operator.eq), simple(ops.NE, operator.ne)
lt, gt = simple(ops.LT, operator.lt), simple(ops.LT, operator.gt, swapped=True)
le, ge = simple(ops.LE, operator.le), simple(ops.LE, operator.ge, swapped=True)


@elementwise(operator.not_)
def logical_not(x: Any) -> Scalar:
    return Scalar(emit(ops.NOT, to_condition(x)))


@elementwise(lambda condition, a, b: (float if promote(a, b).is_float else constant)(a if condition else b))
def select(condition: Any, a: Any, b: Any) -> Scalar:
    return Scalar(tracing().b(ops.SELECT, to_condition(condition), *promoted(a, b)))


@elementwise(operator.truediv)
def true_divide(a: Any, b: Any) -> Scalar:
    return Scalar(emit(ops.DIV, *as_floats(a, b)))


def _division(op: Op, on_numbers: Function, rounding: Op, is_remainder: bool = False) -> Function:
    """Returns a division or remainder operator. Integers use `op`, and floats round their quotient with `rounding`."""

    def on_scalars(*operands: Any) -> Scalar:
        trace = tracing()
        b, (x, y) = trace.b, promoted(*operands)
        # Fast math is never used here, since the quotient's last bit can decide which way it is rounded.
        if x.type.is_float:
            quotient = b(rounding, b(ops.DIV, x, y))
            return Scalar(b(ops.SUB, x, b(ops.MUL, y, quotient)) if is_remainder else quotient)
        if trace.config.debug:
            trace.check(b(ops.NE, y, 0), "Integer division of ", x, " by zero.")
        return Scalar(emit(op, x, y))

    return elementwise(on_numbers)(on_scalars)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


floor_divide = _division(ops.FLOOR_DIV, operator.floordiv, ops.FLOOR)
modulo = _division(ops.FLOOR_MOD, operator.mod, ops.FLOOR, is_remainder=True)
truncated_divide = _division(ops.TRUNC_DIV, _truncated_quotient, ops.TRUNC)
truncated_modulo = _division(ops.TRUNC_MOD, lambda a, b: a - b * _truncated_quotient(a, b), ops.TRUNC, True)


def _shift(op: Op, on_numbers: Function, is_logical: bool = False) -> Function:
    """Returns a shift operator, whose result has the type of its left operand. A logical shift brings in zeros."""

    def on_scalars(value: Any, count: Any) -> Scalar:
        if promote(value, count).is_float:
            raise QuadrantsTypeError(f"A shift needs integers, not {promote(value, count)}.")
        b = tracing().b
        type, n = type_of(value), to_node(count)
        # A literal that is too large for the default integer may fit in the count's type.
        if not isinstance(value, Scalar) and not type.holds(int(value)):
            type = promote(value, count)
        if n.type.bits > type.bits:  # Narrowing must not bring a count back into range.
            n = b(ops.MIN, b.cast(n, unsigned(n.type.bits)), type.bits)
        working = unsigned(type.bits) if is_logical else type
        return Scalar(b.cast(emit(op, b.cast(to_node(value, type), working), b.cast(n, working)), type))

    return elementwise(on_numbers)(on_scalars)


def _logical_shift(value: int, count: int) -> Any:
    """Shifts a Python integer right, and reads a negative one as unsigned bits of the default integer's width."""
    return value >> count if value >= 0 or not count else value % (1 << type_of(value).bits) >> count


shift_left, shift_right = _shift(ops.SHL, operator.lshift), _shift(ops.SHR, operator.rshift)
logical_shift_right = _shift(ops.SHR, _logical_shift, is_logical=True)


def _real_power(base: Any, exponent: Any) -> Any:
    """Returns `base ** exponent` for Python numbers, with NaN in place of a complex result."""
    result = base**exponent
    return np.nan if isinstance(result, complex) else result


@elementwise(_real_power)
def power(base: Any, exponent: Any) -> Scalar:
    """Emits `base ** exponent`.

    An integer exponent, or a small whole constant under fast math, becomes multiplications.
    """
    trace, known = tracing(), constant(exponent)
    if not type_of(exponent).is_float:
        x = to_node(base)
        return Scalar(_runtime_power(x, known.node) if isinstance(known, Scalar) else _constant_power(x, int(known)))
    x, y = promoted(base, exponent)
    if trace.config.fast_math and not isinstance(known, Scalar):
        # A float such as 2.0 is in this range too.
        if known in range(-4, 5):
            return Scalar(_constant_power(x, int(known)))
        if known == 0.5:
            return Scalar(emit(ops.SQRT, x))
    return Scalar(emit(ops.POW, x, y))


_NEGATIVE_POWER = "An integer cannot be raised to a negative power. Make the base a float."


def _constant_power(x: Node, exponent: int) -> Node:
    """Emits the multiplications for a constant exponent, by repeated squaring."""
    if exponent < 0:
        if not x.type.is_float:
            raise QuadrantsRuntimeError(_NEGATIVE_POWER)
        return emit(ops.DIV, const(x.type, 1), _constant_power(x, -exponent))
    if exponent < 2:
        return x if exponent else const(x.type, 1)
    half = _constant_power(x, exponent // 2)
    square = emit(ops.MUL, half, half)
    return emit(ops.MUL, square, x) if exponent % 2 else square


def _runtime_power(x: Node, exponent: Node) -> Node:
    """Emits a loop of repeated squaring.

    An integer to a negative power gives the true value, truncated towards zero.
    """
    trace = tracing()
    b, bits = trace.b, unsigned(max(exponent.type.bits, 8))
    is_negative = emit(ops.LT, exponent, const(exponent.type, 0))
    if trace.config.debug and not x.type.is_float:
        trace.check(b(ops.NOT, is_negative), _NEGATIVE_POWER)
    result, square = b.variable("power", const(x.type, 1)), b.variable("square", x)
    remaining = b.variable("exponent", b.cast(emit(ops.ABS, exponent), bits))
    with b.loop():
        n, factor, so_far = b.load(remaining), b.load(square), b.load(result)
        b.exit_if(b(ops.EQ, n, 0))
        b.store(result, b(ops.SELECT, b(ops.NE, b(ops.AND, n, 1), 0), emit(ops.MUL, so_far, factor), so_far))
        # The last square is never used and may overflow, so it is not stored if `check_finite` would report that.
        squared = emit(ops.MUL, factor, factor)
        b.store(square, b(ops.SELECT, b(ops.EQ, n, 1), factor, squared) if trace.config.check_finite else squared)
        b.store(remaining, b(ops.RAW_SHR, n, 1))
    value = b.load(result)
    if x.type.is_float:
        return b(ops.SELECT, is_negative, b(ops.DIV, 1, value), value)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    return b(ops.SELECT, b(ops.AND, is_negative, b(ops.NE, emit(ops.ABS, x), 1)), 0, value)


def convert(value: Any, type: Type) -> Any:
    """Emits an explicit cast of a scalar, or of each entry of a container."""
    if isinstance(value, Container):
        return value._map(lambda entry: convert(entry, type), (value,))
    return Scalar(to_node(value, type))
