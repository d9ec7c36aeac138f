"""Decompositions, which express an op in terms of other ops, for targets that have no rule for it.

For example, a target without `atomic_sub` gets `atomic_add` of the negated value. `legalize` uses the first entry of
`DECOMPOSITIONS` that applies to a node, and then legalises the result in turn.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f16, f32, f64, i32, u1, u32, unsigned
from quadrants_codegen.maths import FUNCTIONS

Build = Callable[[Builder, Node], Node]


class Decomposition(NamedTuple):
    """A way to rewrite some ops. If `applies` accepts a node, `build` emits its replacement and returns the value."""

    ops: Collection[Op]
    build: Build
    applies: Callable[[Node], bool] = lambda node: True
    status: str = "emulated"  # What the support matrix shows for it.


def formula(function: Callable[..., Term]) -> Build:
    """Turns a function of `Term`s, one for each operand, into the `build` of a decomposition."""
    return lambda b, node: function(*(Term(b, arg) for arg in node.args)).node


# ---------------------------------------------------------------- integers


def _trunc_div(a: Term, b: Term) -> Term:
    """Divides, without giving the hardware the divisors 0 and -1, on which it may trap."""
    zero = b.eq(0)
    flips = b.eq(-1) if b.type.is_signed else b.constant(False, u1)
    quotient = a.apply(ops.QUOTIENT, a, (zero | flips).select(1, b))
    return zero.select(0, flips.select(-a, quotient))


def _trunc_mod(a: Term, b: Term) -> Term:
    return b.eq(0).select(0, a - _trunc_div(a, b) * b)


def _exponent_of_two(b: Term) -> int | None:
    """Returns k if the term is the constant `2 ** k`, and otherwise None."""
    divisor = int(b.node.attr) if b.node.op is ops.CONST else 0
    return divisor.bit_length() - 1 if divisor > 0 and divisor.bit_count() == 1 else None


def _floor_div(a: Term, b: Term) -> Term:
    """Divides towards zero, and subtracts 1 if the exact quotient is negative and not whole."""
    if (shift := _exponent_of_two(b)) is not None:
        return a >> shift
    quotient = _trunc_div(a, b)
    if not a.type.is_signed:
        return quotient
    return quotient - (b.ne(0) & (quotient * b).ne(a) & ((a ^ b) < 0)).cast(a.type)


def _floor_mod(a: Term, b: Term) -> Term:
    """Takes C's remainder, and adds the divisor if their signs differ, which makes `rest ^ b` negative."""
    if _exponent_of_two(b) is not None:
        return a & (b - 1)
    rest = _trunc_mod(a, b)
    return (rest.ne(0) & ((rest ^ b) < 0)).select(rest + b, rest) if a.type.is_signed else rest


def _shift(b: Builder, node: Node) -> Node:
    """Shifts by any count, without giving the hardware one outside [0, width), whose result is undefined."""
    value, count = (Term(b, arg) for arg in node.args)
    last = value.type.bits - 1
    fits = count.bitcast(unsigned(last + 1)) <= last  # A negative count becomes a huge one.
    if node.op is ops.SHR and value.type.is_signed:
        return (value >> fits.select(count, last)).node  # Shifting by `last` leaves only copies of the sign bit.
    return fits.select(value << (count & last) if node.op is ops.SHL else value >> (count & last), 0).node


def _count_in_32_bits(b: Builder, node: Node) -> Node:
    """Computes `popcnt` or `clz` of a narrower or wider integer with the 32-bit op."""
    bits = node.args[0].type.bits
    x = Term(b, node.args[0]).bitcast(unsigned(bits))
    low = x.apply(node.op, x.cast(u32))
    if bits < 32:
        return (low - (32 - bits) if node.op is ops.CLZ else low).node
    high = x.apply(node.op, (x >> 32).cast(u32))
    return (high.eq(32).select(low + 32, high) if node.op is ops.CLZ else low + high).node


# ---------------------------------------------------------------- floats


def _through_f32(b: Builder, node: Node) -> Node:
    """Computes an f16 op in f32, and rounds the result."""
    return b.cast(b(node.op, *(b.cast(arg, f32) for arg in node.args), attr=node.attr), f16)


def _trunc(x: Term) -> Term:
    return (x < 0).select(x.apply(ops.CEIL, x), x.apply(ops.FLOOR, x))


def _round(x: Term) -> Term:
    whole = x.apply(ops.TRUNC, x)
    return (abs(x - whole) >= 0.5).select(whole + (x < 0).select(x.constant(-1), 1), whole)


def _cast_through_f32(b: Builder, node: Node) -> Node:
    """Casts to or from f16 in two steps, by way of f32."""
    x = Term(b, node.args[0])
    near = x.cast(f32)
    if x.type is f64:  # Rounding the first step to odd avoids double rounding, which is wrong just beside a tie.
        inexact = (near.cast(f64) < x) | (near.cast(f64) > x)
        # To round to odd is to round towards zero, and then to set the lowest bit if anything was lost.
        bits = near.bitcast(i32) - (abs(near.cast(f64)) > abs(x)).cast(i32)
        near = inexact.select((bits | 1).bitcast(f32), near)
    return near.cast(node.type).node


def _is_indirect_f16_cast(node: Node) -> bool:
    types = node.type, node.args[0].type
    return f16 in types and f32 not in types


# ---------------------------------------------------------------- atomics


def updated(b: Builder, atomic: Node, old: Node) -> Node:
    """Emits the value that an atomic leaves in a cell that held `old`."""
    if atomic.op.combines:
        return b(atomic.op.combines, old, atomic.values[0])
    if atomic.op is ops.ATOMIC_EXCHANGE:
        return atomic.values[0]
    return b(ops.SELECT, same_bits(b, old, atomic.values[0]), atomic.values[1], old)


def same_bits(b: Builder, x: Node, y: Node) -> Node:
    """Emits a comparison of two values' bits. Unlike `eq`, it matches a NaN with itself, and tells -0.0 from 0.0."""
    bits = unsigned(x.type.bits)
    return b(ops.EQ, b.bitcast(x, bits), b.bitcast(y, bits))


def plain_update(b: Builder, atomic: Node) -> Node:
    """Emits an atomic as a load and a store, which is right for a cell that no other thread touches."""
    old = b.load(atomic.attr, atomic.indices)
    b.store(atomic.attr, updated(b, atomic, old), atomic.indices)
    return old


def cas_loop(b: Builder, atomic: Node) -> Node:
    """Emits an atomic as a compare-and-swap loop, which retries until no other thread has changed the cell meanwhile.

    The loop compares bits, not values, so that it also ends when the cell holds NaN.
    """
    buffer, indices = atomic.attr, atomic.indices
    guess = b.variable("guess", b.access(ops.VOLATILE_LOAD, buffer, indices))
    with b.nested(ops.LOOP, hints=(Hint.RETRY,)):
        old = b.load(guess)
        new = updated(b, atomic, old)
        b.exit_if(same_bits(b, new, old))  # There is nothing to write, as is usual for min and max.
        seen = b.access(ops.ATOMIC_CAS, buffer, indices, old, new)
        b.exit_if(same_bits(b, seen, old))
        b.store(guess, seen)
    return b.load(guess)


def _is_local(node: Node) -> bool:
    return node.attr.space is Space.LOCAL


_FLOAT_FUNCTIONS = (ops.MUL_ADD, ops.FLOOR, ops.CEIL, ops.TRUNC, ops.ROUND, ops.SQRT, ops.RSQRT, *ops.TRANSCENDENTALS)

DECOMPOSITIONS = [
    Decomposition([ops.TRUNC_DIV], formula(_trunc_div)),
    Decomposition([ops.TRUNC_MOD], formula(_trunc_mod)),
    Decomposition([ops.FLOOR_DIV], formula(_floor_div)),
    Decomposition([ops.FLOOR_MOD], formula(_floor_mod)),
    Decomposition([ops.SHL, ops.SHR], _shift),
    Decomposition([ops.POPCNT, ops.CLZ], _count_in_32_bits, lambda node: node.args[0].type.bits != 32),
    Decomposition(
        [ops.ABS], lambda b, node: node.args[0], lambda node: not node.type.is_signed and node.type.is_integer
    ),
    Decomposition([ops.DIV, ops.MIN, ops.MAX, *_FLOAT_FUNCTIONS], _through_f32, lambda node: node.type is f16),
    Decomposition([ops.CAST], _cast_through_f32, _is_indirect_f16_cast),
    *(Decomposition([op], formula(function)) for op, function in FUNCTIONS.items()),
    Decomposition([ops.TRUNC], formula(_trunc)),
    Decomposition([ops.ROUND], formula(_round)),
    Decomposition([ops.RSQRT], lambda b, node: b(ops.DIV, 1, b(ops.SQRT, *node.args), attr=node.attr)),
    Decomposition([ops.MUL_ADD], formula(lambda x, y, z: x * y + z)),
    Decomposition([ops.VOLATILE_LOAD], lambda b, node: b.load(node.attr, node.args), _is_local),
    Decomposition(ops.ATOMICS, plain_update, _is_local),
    Decomposition(
        [ops.ATOMIC_SUB],
        lambda b, node: b.access(ops.ATOMIC_ADD, node.attr, node.indices, b(ops.NEG, *node.values)),
    ),
    Decomposition(set(ops.ATOMICS) - {ops.ATOMIC_CAS}, cas_loop, status="CAS loop"),
]
