"""Loop normalisation: turns a `range` into a counter that rises by one, and a formula for the loop's index.

For example, `range(10, 0, -3)` becomes a counter `k` in `range(4)`, with the index `10 - 3 * k`. The count is exact,
whatever the types and the sizes of the bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from quadrants._lang.promotion import to_node
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar, constant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import Type, i32, i64, u1, u64


class RangeAxis(NamedTuple):
    """The bounds of a counter that rises by one, and the function that gives the loop's index from that counter."""

    bounds: tuple[Node, Node]
    index_of: Callable[[Scalar], Scalar]


class _Integer(NamedTuple):
    """A value of any integer type. No one type holds both i64 and u64, so the sign is kept beside the low 64 bits."""

    bits: Node  # A u64.
    is_negative: Node
    fits_i64: bool


def counter_type(bounds: Sequence[Any]) -> Type:
    """Returns i32 if that can hold each of the bounds, and otherwise i64."""
    fits = (i32.holds(bound.node.type.highest if isinstance(bound, Scalar) else int(bound)) for bound in bounds)
    return i32 if all(fits) else i64


def axis(begin: Any, end: Any) -> tuple[Node, Node]:
    """Returns `begin` and `end` as the bounds of a counter. Both must fit in an i64."""
    type = counter_type([begin, end])
    return to_node(begin, type), to_node(end, type)


def range_axis(begin: Any, end: Any, step: Any = 1, is_reversed: bool = False) -> RangeAxis:
    """Returns the axis whose indices are `range(begin, end, step)`, or the reverse of that."""
    is_unit = not isinstance(step, Scalar) and step == 1
    if is_unit and not is_reversed and _fits_i64(begin) and _fits_i64(end):
        return RangeAxis(axis(begin, end), lambda counter: counter)
    trace, type = tracing(), counter_type([begin, end, step])
    b, (start, stop, stride) = trace.b, map(_integer, (begin, end, step))
    moves = b(ops.NE, stride.bits, 0)
    if trace.config.debug:
        trace.check(moves, "The step of this range is zero.")
    low, high = _select(stride.is_negative, stop, start), _select(stride.is_negative, start, stop)
    has_steps = b(ops.AND, moves, _is_less(low, high))
    # A range that is not empty has `(high - low - 1) // abs(step) + 1` trips. That is computed in u64.
    distance = b(ops.SUB, b(ops.SUB, high.bits, low.bits), 1)
    if not high.fits_i64:  # Only the distance from a negative bound to a large u64 can overflow a u64.
        crosses_zero = b(ops.AND, low.is_negative, b(ops.NOT, high.is_negative))
        is_too_long = b(ops.AND, crosses_zero, b(ops.LT, low.bits, high.bits))
        if is_unit and not is_reversed:
            distance = b(ops.SELECT, is_too_long, u64.highest, distance)
        elif any(_may_be_negative(bound) for bound in (start, stop)):
            trace.check(b(ops.NOT, is_too_long), "The bounds of this range are more than 2**64 apart.")
    magnitude = b(ops.SELECT, stride.is_negative, b(ops.SUB, 0, stride.bits), stride.bits)
    later_steps = distance if is_unit else b(ops.FLOOR_DIV, distance, magnitude)
    # No loop could finish 2**63 trips, so the count may saturate there.
    count = b(ops.ADD, b(ops.MIN, later_steps, i64.highest - 1), 1)
    first, increment = start.bits, stride.bits
    if is_reversed:
        first, increment = b(ops.ADD, first, b(ops.MUL, later_steps, increment)), b(ops.SUB, 0, increment)
    first, increment = b.cast(first, type), b.cast(increment, type)
    return RangeAxis(
        (const(i64, 0), b(ops.SELECT, has_steps, b.cast(count, i64), 0)),
        lambda counter: Scalar(b(ops.ADD, first, b(ops.MUL, b.cast(counter.node, type), increment))),
    )


def _fits_i64(value: Any) -> bool:
    known = constant(value)
    return known.node.type is not u64 if isinstance(known, Scalar) else int(known) <= i64.highest


def _integer(value: Any) -> _Integer:
    b, fits = tracing().b, _fits_i64(value)
    node = to_node(value, i64 if fits else u64)
    is_unsigned = not fits or (isinstance(value, Scalar) and not value.node.type.is_signed)
    return _Integer(b.cast(node, u64), const(u1, False) if is_unsigned else b(ops.LT, node, 0), fits)


def _may_be_negative(value: _Integer) -> bool:
    return value.is_negative.op is not ops.CONST or bool(value.is_negative.attr)


def _select(condition: Node, x: _Integer, y: _Integer) -> _Integer:
    if condition.op is ops.CONST:
        return x if condition.attr else y
    b = tracing().b
    return _Integer(
        b(ops.SELECT, condition, x.bits, y.bits),
        b(ops.SELECT, condition, x.is_negative, y.is_negative),
        x.fits_i64 and y.fits_i64,
    )


def _is_less(x: _Integer, y: _Integer) -> Node:
    b = tracing().b
    if x.fits_i64 and y.fits_i64:
        return b(ops.LT, b.cast(x.bits, i64), b.cast(y.bits, i64))
    signs_differ = b(ops.XOR, x.is_negative, y.is_negative)
    return b(ops.SELECT, signs_differ, x.is_negative, b(ops.LT, x.bits, y.bits))
