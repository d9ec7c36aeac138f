"""Merges values of which one is chosen at run time: by `a if c else b`, `and`, `or`, or a func's `return` statements.

Values cannot leave their region in the IR. So each branch stores its value in slots, which are loaded after the
branches.
"""

from collections.abc import Callable, Sequence
from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.dtypes import PUBLIC, TupleType, ValueType
from quadrants._lang.matrix import Matrix
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.promotion import promote, to_node
from quadrants._lang.struct import Struct, StructType
from quadrants._lang.trace import tracing
from quadrants._lang.values import NUMBERS, Scalar, Value, describe, typed
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, slot
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import void

# `choose` keeps the branch if its two sides together have more nodes than this.
_MAX_SPECULATED_NODES = 32


def common_type(values: Sequence[Any]) -> ValueType | None:
    """Returns a type that can hold each of the values, or None.

    There is one if all are scalars, or all are matrices of one shape, or tuples of one length, or structs with the same
    members.
    """
    values = [*map(typed, values)]
    first = values[0]
    if all(isinstance(value, (Scalar, *NUMBERS)) for value in values):
        return PUBLIC[promote(*values)]
    if all(isinstance(value, Matrix) and value.shape == first.shape for value in values):
        return MatrixType(first.shape, promote(*(entry for value in values for entry in value._entries)))
    if all(isinstance(value, (tuple, list)) and len(value) == len(first) for value in values):
        items = [type for column in zip(*values) if (type := common_type(column))]
        return TupleType(items) if len(items) == len(first) else None
    if all(isinstance(value, Struct) and value._members.keys() == first._members.keys() for value in values):
        members = {name: common_type([value._members[name] for value in values]) for name in first._members}
        is_one_type = all(value._struct_type is first._struct_type for value in values)
        return (first._struct_type if is_one_type else None) or StructType(members, {})
    return None


def merge(outcomes: Sequence[tuple[Region, Any]]) -> Callable[[], Any]:
    """Appends to each region the stores of that region's value, in slots that all the regions share.

    Returns a function that emits the loads of those slots, and returns the chosen value.
    """
    b, values = tracing().b, [value for _, value in outcomes]
    if type := common_type(values):
        slots = [slot("chosen", leaf) for leaf in type._leaves()]
        for region, value in outcomes:
            with b.into(region):
                for cell, leaf in zip(slots, type._flatten(value)):
                    b.store(cell, to_node(leaf, cell.type))
        return lambda: type._assemble(Scalar(b.load(cell)) for cell in slots)
    if all(value is values[0] and not isinstance(value, Value) for value in values):
        return lambda: values[0]
    if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
        items = [merge([(region, value[k]) for region, value in outcomes]) for k in range(len(values[0]))]
        return lambda: tuple(item() for item in items)
    if len({value.__class__ for value in values}) == 1 and isinstance(values[0], Value):
        if load := values[0]._merge(outcomes):
            return load
    kinds = " and ".join(dict.fromkeys(map(describe, values)))
    raise QuadrantsTypeError(f"Values that are chosen at run time must be numbers of one shape, not {kinds}.")


def _is_cheap(node: Node) -> bool:
    """Returns whether a node is safe and cheap enough to run even if its side is not chosen."""
    if node.op is ops.LOAD:
        return node.attr.space is Space.LOCAL and all(index.op is ops.CONST for index in node.args)
    may_warn = Hint.SHOULD_FIT in node.hints  # An overflow on the side that is not chosen must not be reported.
    return node.op.effect is Effect.PURE and node.op not in ops.TRANSCENDENTALS and not may_warn


def choose(condition: Node, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Emits `if_true() if condition else if_false()`, in which only the chosen side has its effects.

    If both sides are cheap and have no effects, they are if-converted: both are computed, and a select picks the
    result.
    """
    trace = tracing()
    outcomes = []
    for evaluate in (if_true, if_false):
        with trace.inside([]) as region:
            outcomes.append((region, typed(evaluate())))
    (yes, a), (no, b) = outcomes
    is_plain = all(isinstance(value, (Scalar, Matrix, *NUMBERS)) for value in (a, b))
    if is_plain and isinstance(a, Matrix) != isinstance(b, Matrix):
        # The scalar side is broadcast to the shape of the matrix.
        matrix = a if isinstance(a, Matrix) else b
        outcomes = [(region, matrix._map(lambda x: x, (value,))) for region, value in outcomes]
    if is_plain and len(yes) + len(no) <= _MAX_SPECULATED_NODES and all(map(_is_cheap, yes + no)):
        trace.b.region += yes + no
        return arithmetic.select(Scalar(condition), a, b)
    result = merge(outcomes)
    trace.b.region.append(Node(ops.IF, void, (condition,), None, (yes, no), trace.b.position))
    return result()
