"""Integer arithmetic on bit planes, as circuits of bitwise operations, for `bit_slicing`.

Plane k is a word whose bit t is bit k of the value in lane t. The builder folds operations on constants, so the upper
planes of a small number cost nothing.
"""

import functools
import operator
from collections.abc import Callable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, u1, u32, unsigned

Planes = list[Term]  # There is a plane for each bit of the value's type, the lowest first.


def broadcast(value: Term, zero: Term) -> Planes:
    """Returns the planes of a value that is the same in all lanes. `zero` has the type of a word."""
    bits = value.cast(u32 if value.type is u1 else unsigned(value.type.bits))
    # Negating a bit gives a word of all zeros or of all ones.
    return [zero - (bits >> k & 1).cast(zero.type) for k in range(value.type.bits)]


def select(mask: Term, a: Planes, b: Planes) -> Planes:
    """Returns `a` in the lanes of `mask`, and `b` in the others."""
    return [x if x.node is y.node else y ^ (mask & (x ^ y)) for x, y in zip(a, b)]


def add(a: Planes, b: Planes, carries_in: bool = False) -> Planes:
    """Returns `a + b`, plus 1 if `carries_in`, by a ripple-carry adder."""
    carry = a[0].constant(-1 if carries_in else 0)
    result = []
    for x, y in zip(a, b):
        half = x ^ y
        result.append(half ^ carry)
        carry = (x & y) | (half & carry)
    return result


def total(a: Planes, mask: Term, type: Type) -> Term:
    """Returns the sum of `a` over the lanes of `mask`, as one number of the given type."""
    counts = (plane.apply(ops.POPCNT, plane & mask).cast(type) << k for k, plane in enumerate(a))
    return functools.reduce(operator.add, counts)


def _inverted(a: Planes) -> Planes:
    return [~plane for plane in a]


def _any(a: Planes) -> Term:
    """Returns the mask of the lanes in which `a` is not zero."""
    return functools.reduce(operator.or_, a)


def _differs(a: Planes, b: Planes) -> Term:
    return _any([x ^ y for x, y in zip(a, b)])


def _is_less(type: Type, a: Planes, b: Planes) -> Term:
    """Returns the mask of the lanes in which `a < b`.

    The highest bit in which they differ decides, and a sign bit counts in reverse.
    """
    is_less = a[0].constant(0)
    for k, (x, y) in enumerate(zip(a, b)):
        (is_less,) = select(x ^ y, [x if type.is_signed and k == type.bits - 1 else y], [is_less])
    return is_less


def _cast(node: Node, a: Planes) -> Planes:
    if node.type is u1:
        return [_any(a)]
    extension = a[-1] if node.args[0].type.is_signed else a[0].constant(0)
    return (a + [extension] * node.type.bits)[: node.type.bits]


def _multiply(a: Planes, b: Planes) -> Planes:
    """Returns the low bits of `a * b`, by shifting and adding."""
    zeros = [a[0].constant(0)] * len(a)
    return functools.reduce(add, (zeros[:k] + [x & y for x in a[: len(a) - k]] for k, y in enumerate(b)))


# The circuit for each op. It takes the node and the planes of its operands, and returns the planes of the result.
CIRCUITS: dict[Op, Callable[..., Planes]] = {
    ops.ADD: lambda _, a, b: add(a, b),
    ops.SUB: lambda _, a, b: add(a, _inverted(b), carries_in=True),
    ops.NEG: lambda _, a: add([a[0].constant(0)] * len(a), _inverted(a), carries_in=True),
    ops.MUL: lambda _, a, b: _multiply(a, b),
    ops.AND: lambda _, a, b: [*map(operator.and_, a, b)],
    ops.OR: lambda _, a, b: [*map(operator.or_, a, b)],
    ops.XOR: lambda _, a, b: [*map(operator.xor, a, b)],
    ops.NOT: lambda _, a: _inverted(a),
    ops.EQ: lambda _, a, b: [~_differs(a, b)],
    ops.NE: lambda _, a, b: [_differs(a, b)],
    ops.LT: lambda node, a, b: [_is_less(node.args[0].type, a, b)],
    ops.LE: lambda node, a, b: [~_is_less(node.args[0].type, b, a)],
    ops.MIN: lambda node, a, b: select(_is_less(node.type, a, b), a, b),
    ops.MAX: lambda node, a, b: select(_is_less(node.type, a, b), b, a),
    ops.SELECT: lambda _, condition, a, b: select(condition[0], a, b),
    ops.CAST: _cast,
}
