"""Type promotion and implicit conversions: the rules for the type of an operation, and for converting its operands.

As in upstream, a literal has the default integer or float type. However, it is converted from its exact value, so that
`x * 0.1` with an f64 `x` loses nothing.
"""

from typing import Any

import numpy as np

from quadrants import _session
from quadrants._errors import QuadrantsTypeError
from quadrants._lang.trace import tracing
from quadrants._lang.values import NUMBERS, Scalar, advice_for, describe, noun
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import ALL, Type, f64, i32, i64, u1, u64

_RANK = {type: rank for rank, type in enumerate(ALL)}  # The later type wins.


def type_of(value: Any) -> Type:
    """Returns the type of a runtime scalar, or the default type for a Python number. Raises for any other object."""
    if isinstance(value, Scalar):
        return value.node.type
    if isinstance(value, (bool, np.bool_)):
        return u1
    if isinstance(value, (int, np.integer)):
        return _session.config().default_ip
    if isinstance(value, (float, np.floating)):
        return _session.config().default_fp
    raise QuadrantsTypeError(f"A number is needed here, not {describe(value)}.{advice_for(value)}")


def promote(*values: Any) -> Type:
    """Returns the common type of the values, which is the highest in rank among their types."""
    best = u1
    for value in values:
        type = value.node.type if value.__class__ is Scalar else type_of(value)
        if _RANK[type] > _RANK[best]:
            best = type
    return best


def type_to_hold(number: Any) -> Type:
    """Returns the type for a number that a launch passes without an annotation.

    That is the default type, or a wider one for an integer that needs it.
    """
    # The 0 makes a bool count as an integer.
    own = promote(number, 0)
    return own if own.is_float else next((type for type in (own, i64) if type.holds(int(number))), u64)


def to_node(value: Any, type: Type | None = None) -> Node:
    """Converts a scalar implicitly to `type`, or to its own type if none is given, and returns the node."""
    if isinstance(value, Scalar):
        if type is None or value.node.type is type:
            return value.node
        if value.literal is None or not type.is_float:
            return tracing().b.cast(value.node, type)
        value = value.literal
    own = type_of(value)
    type = type or own
    if own.is_integer and type.is_integer and not own.holds(value := int(value)) and not type.holds(value):
        wider = next((f"qd.{wide}({value})" for wide in (i64, u64) if wide.holds(value)), "a float")
        raise QuadrantsTypeError(f"The integer literal {value} does not fit in {type}. Write it as {wider}.")
    if own.is_float and not type.is_float:
        return tracing().b.cast(const(f64, value), type)
    return const(type, value)


def to_scalar(value: Any, type: Type | None = None) -> Scalar:
    """Converts as `to_node` does, and returns a `Scalar` that remembers the exact value of a float literal."""
    node = to_node(value, type)
    literal = value.literal if isinstance(value, Scalar) else value  # `to_node` refuses all but numbers.
    return Scalar(node, None, None if literal is None or not node.type.is_float else float(literal))


def to_assigned(value: Any, type: Type) -> Node:
    """Converts as `to_node` does, with a warning if a fraction may be dropped."""
    if not type.is_float and type_of(value).is_float:
        known = value.literal if isinstance(value, Scalar) else value
        if known is None or not float(known).is_integer():
            tracing().warn(
                f"Assigning {type_of(value)} to {noun(type)} may lose precision: a variable keeps the type of its "
                "first value. Start it as a float (0.0), or say that you mean this with int(...)."
            )
    return to_node(value, type)


def to_condition(value: Any) -> Node:
    """Returns a scalar as a u1 node. An integer is compared with zero, and a float is refused."""
    if not isinstance(value, (Scalar, *NUMBERS)):
        raise QuadrantsTypeError(f"A condition must be one number, not {describe(value)}. Use any() or all().")
    if type_of(value).is_float:
        raise QuadrantsTypeError(f"A condition cannot be an {type_of(value)}. Compare it, as in `x != 0`.")
    if not isinstance(value, Scalar):
        return const(u1, bool(value))
    return value.node if value.node.type is u1 else tracing().b(ops.NE, value.node, 0)


def to_index(value: Any) -> Node:
    """Returns a scalar as an integer node. A float is refused."""
    if value.__class__ is Scalar and value.node.type.is_integer:
        return value.node
    if not isinstance(value, (Scalar, *NUMBERS)) or type_of(value).is_float:
        hint = " Use // to divide, or convert with int(...)." if isinstance(value, (Scalar, *NUMBERS)) else ""
        raise QuadrantsTypeError(f"An index must be an integer, not {describe(value)}.{hint}")
    type = type_of(value)
    if type is u1:
        return to_node(value, _session.config().default_ip)
    return to_node(value, type if isinstance(value, Scalar) or type.holds(int(value)) else i64)


def entry_indices(index: tuple[Any, ...]) -> tuple[Node, ...]:
    """Returns the index of a vector's or a matrix's entry as i32 nodes."""
    return tuple([const(i32, k) if k.__class__ is int else to_node(k, i32) for k in index])
