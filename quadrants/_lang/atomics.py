"""The atomic functions, such as `qd.atomic_add`, and the augmented assignments that are atomic, such as `+=`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.places import Cell
from quadrants._lang.promotion import to_assigned, to_node, type_of
from quadrants._lang.references import takes_place
from quadrants._lang.trace import tracing
from quadrants._lang.values import Described, Place, Scalar, advice_for, constant, describe, noun, place_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import Type, i64, u1, u32, u64

# On a bool, each of these ops can only set the cell to the given value, which a plain store does atomically.
_LATCHES = {ops.ATOMIC_OR: True, ops.ATOMIC_MAX: True, ops.ATOMIC_AND: False, ops.ATOMIC_MIN: False}
_ARITHMETIC = (ops.ATOMIC_ADD, ops.ATOMIC_SUB, ops.ATOMIC_MUL)


def _target(op: Op, x: Any) -> Place:
    tracing(f"qd.{op}")
    place = place_of(x)
    if place is None:
        raise QuadrantsSyntaxError(f"{op} needs a variable or an array's element, not {describe(x)}.{advice_for(x)}")
    return place


class NoOldValue(Described):
    """The result of an atomic on a bool that other threads share.

    The old value is not known, so any use of it raises.
    """

    _kind = "NoOldValue"  # The frontend replaces any message that has this name by `CAUSE`.
    CAUSE = "An atomic on a bool that threads share returns no old value. To use that value, store flags as qd.i32."

    def __bool__(self) -> bool:
        raise QuadrantsTypeError(self.CAUSE)

    def __eq__(self, other: object) -> bool:
        return bool(self)


def _apply(op: Op, cell: Cell, *operands: Any) -> Any:
    """Emits an atomic on one cell, and returns the old value.

    A cell that no other thread can reach gets a load and a store.
    """
    trace = tracing()
    b, buffer = trace.b, cell.buffer
    if buffer.type is u1 and op in _LATCHES and not cell.is_private:
        with b.when(b(ops.EQ, to_assigned(operands[0], u1), _LATCHES[op])):
            b.store(buffer, _LATCHES[op], cell.indices)
        return NoOldValue()
    if op is ops.VOLATILE_LOAD and cell.is_private:
        raise QuadrantsTypeError(f"No other thread can write `{buffer.name}`, so it needs no volatile_load.")
    if buffer.type not in op.types and not (buffer.type is u1 and cell.is_private and op.combines):
        wanted = "a number" if buffer.type is u1 else "an integer"
        advice = (
            "Store flags as qd.i32, and start a count at 0"
            if buffer.type is u1
            else "Store its bits as an integer, with qd.bit_cast"
        )
        raise QuadrantsTypeError(
            f"{op} needs {wanted} as its target, but `{buffer.name}` holds {noun(buffer.type)}. {advice}."
        )
    if trace.config.debug and op in _ARITHMETIC and _may_wrap_in_conversion(operands[0], buffer.type):
        return _apply_with_wide_check(op, cell, operands[0])
    values = [cell.converted(operand) for operand in operands]
    if not (cell.is_private and op.combines):
        return Scalar(b.access(op, buffer, cell.indices, *values))
    old = b.load(buffer, cell.indices)
    b.store(buffer, arithmetic.emit(op.combines, old, values[0]), cell.indices)
    return Scalar(old)


def _may_wrap_in_conversion(operand: Any, type: Type) -> bool:
    """Returns whether an integer operand may be out of the range of `type`. Types u32 and u64 wrap by design."""
    own, known = type_of(operand), constant(operand)
    if not (own.is_integer and type.is_integer) or own in (u32, u64) or type in (u32, u64):
        return False
    extremes = (own.lowest, own.highest) if isinstance(known, Scalar) else (int(known),)
    return not all(map(type.holds, extremes))


def _apply_with_wide_check(op: Op, cell: Cell, operand: Any) -> Scalar:
    """Emits an arithmetic atomic in debug mode, for an operand that the cell's type may not hold.

    For `x += -1` on a u8, the operand becomes 255, and adding that wraps around to the right result. So neither step is
    checked for overflow. The result is also computed in i64, and the narrowing of that result is checked instead.
    """
    assert op.combines
    trace = tracing()
    b, buffer = trace.b, cell.buffer
    start = len(b.region)
    value = cell.converted(operand)
    old = b.load(buffer, cell.indices) if cell.is_private else b.access(op, buffer, cell.indices, value)
    trace.may_wrap.update(b.region[start:])
    new = b.cast(arithmetic.emit(op.combines, b.cast(old, i64), to_node(operand, i64)), buffer.type)
    if cell.is_private:
        b.store(buffer, new, cell.indices)
    return Scalar(old)


@dataclass(frozen=True)
class AtomicUpdate:
    """The function that an atomic passes to `Place.update`, which applies `op` to one cell.

    A place that is not a `Cell`, such as a quantised one, can read `op` and implement the atomic in its own way.
    """

    op: Op
    # Whether it was written as `+=` or its kin, and not as a call.
    is_assignment: bool = False

    def __call__(self, cell: Cell, *operands: Any) -> Any:
        if self.is_assignment and self.op is ops.ATOMIC_MUL:
            if cell.buffer.type.is_integer and type_of(operands[0]).is_float:
                return _scale(cell, operands[0])
        return _apply(self.op, cell, *operands)


def _atomic(op: Op, x: Any, *operands: Any) -> Any:
    return _target(op, x).update(AtomicUpdate(op), *operands)


def augment(op: Op, place: Place, operand: Any) -> None:
    """Emits an augmented assignment such as `+=`, whose old value is not used."""
    place.update(AtomicUpdate(op, is_assignment=True), operand)


def _scale(cell: Cell, factor: Any) -> None:
    """Emits `cell *= factor` for an integer cell and a float factor.

    The product is computed as a float, and truncated.
    """
    b, buffer = tracing().b, cell.buffer
    if cell.is_private:
        return cell.store(arithmetic.mul(cell.load(), factor))
    # No atomic op does this, so a compare-and-swap is repeated until no other thread has changed the cell.
    with b.loop():
        old = b.access(ops.VOLATILE_LOAD, buffer, cell.indices)
        new = to_assigned(arithmetic.mul(Scalar(old), factor), buffer.type)
        b.exit_if(b(ops.EQ, b.access(ops.ATOMIC_CAS, buffer, cell.indices, old, new), old))


def _binary(op: Op, effect: str) -> Callable[[Any, Any], Any]:
    """Returns the public function for an atomic with one operand. `effect` goes into its docstring."""

    def function(x: Any, y: Any) -> Any:
        return _atomic(op, x, y)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"Sets `x` to {effect} in one step, and returns its old value."
    return takes_place(function)


atomic_add, atomic_sub = _binary(ops.ATOMIC_ADD, "`x + y`"), _binary(ops.ATOMIC_SUB, "`x - y`")
atomic_mul, atomic_exchange = _binary(ops.ATOMIC_MUL, "`x * y`"), _binary(ops.ATOMIC_EXCHANGE, "`y`")
atomic_min, atomic_max = _binary(ops.ATOMIC_MIN, "`min(x, y)`"), _binary(ops.ATOMIC_MAX, "`max(x, y)`")
atomic_and, atomic_or = _binary(ops.ATOMIC_AND, "`x & y`"), _binary(ops.ATOMIC_OR, "`x | y`")
atomic_xor = _binary(ops.ATOMIC_XOR, "`x ^ y`")


@takes_place
def atomic_cas(x: Any, expected: Any, desired: Any) -> Any:
    """Sets `x` to `desired` if it has the bits of `expected`, in one step, and returns its old value."""
    return _atomic(ops.ATOMIC_CAS, x, expected, desired)


@takes_place
def volatile_load(target: Any) -> Any:
    """Reads memory afresh each time, so that a loop can wait for another thread's write."""
    return _atomic(ops.VOLATILE_LOAD, target)
