"""The CPU's rule table, which says what LLVM code each op becomes, and its decomposition of integer division."""

from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import NUMBERS, void
from quadrants_codegen.llvm.emitter import LlvmEmitter
from quadrants_codegen.llvm.rules import (
    ARITHMETIC,
    INTEGER_ATOMICS,
    WIDE_FLOATS,
    atomic_rmw,
    compare_exchange,
    intrinsic,
    rules_for,
    volatile_load,
)
from quadrants_codegen.passes.decompositions import Decomposition
from quadrants_codegen.target import Key, Rule

_GLOBAL = (Space.GLOBAL,)


def _method(instruction: str) -> Rule:
    """Returns a rule that calls the emitter's method for the op, since the op's code depends on the emitter."""

    def emit(e: LlvmEmitter, node: Node, args: list[str]) -> Any:
        return getattr(e, f"emit_{node.op.name}")(node, args)

    return Rule(instruction, emit)


def _min_max(quick: str, reducible: str) -> Rule:
    """Returns the rule for a float `min` or `max`, which uses one intrinsic for vectors and another for scalars.

    LLVM 22 can abort the process when it vectorises a loop that reduces by `minnum` or `maxnum`: its two cost models
    then disagree, which an assertion forbids. Scalars, which LLVM may vectorise, therefore get the intrinsic
    `reducible`, which means the same but takes another path through LLVM. Our own vectors keep `quick`, which is one
    instruction on Arm.
    """
    on_vectors, on_scalars = intrinsic(quick), intrinsic(reducible, flags="nsz ")

    def emit(e: LlvmEmitter, node: Node, args: list[str]) -> Any:
        rule = on_vectors if node.type.lanes else on_scalars
        return rule.emit(e, node, args)

    return Rule(on_vectors.instruction, emit)


RULES: dict[Key, Rule] = dict(ARITHMETIC)
RULES |= rules_for(ops.MIN, WIDE_FLOATS, _min_max("minnum", "minimumnum"))
RULES |= rules_for(ops.MAX, WIDE_FLOATS, _min_max("maxnum", "maximumnum"))
# Atomic minima and maxima get no rule. They become compare-and-swap loops, which seldom have to write.
for _op, _types, _operation in INTEGER_ATOMICS:
    if _op not in (ops.ATOMIC_MIN, ops.ATOMIC_MAX):
        RULES |= rules_for(_op, _types, atomic_rmw(_operation), _GLOBAL)
RULES |= rules_for(ops.ATOMIC_EXCHANGE, NUMBERS, atomic_rmw("xchg"), _GLOBAL)
RULES |= rules_for(ops.ATOMIC_CAS, NUMBERS, Rule("cmpxchg", compare_exchange), _GLOBAL)
RULES |= rules_for(ops.VOLATILE_LOAD, NUMBERS, Rule("load atomic volatile", volatile_load), _GLOBAL)
RULES |= rules_for(ops.GRID_FENCE, [void], _method("fence seq_cst"))
RULES |= rules_for(ops.BLOCK_FENCE, [void], _method("fence syncscope"))
RULES |= rules_for(
    ops.CLOCK, [void], Rule("llvm.readcyclecounter", lambda e, *_: e.call("i64", "llvm.readcyclecounter"))
)
RULES |= rules_for(ops.LANE, [void], _method("lane"))
RULES |= rules_for(ops.LANE_REDUCE, NUMBERS, _method("shufflevector"))


def _divide(b: Builder, node: Node) -> Node:
    """Expands an integer division or remainder into a `quotient`, whose divisor is never 0 or -1, and corrections.

    Unlike the shared decomposition, this one guards the `quotient` by the divisor alone. The vectoriser can then still
    see how the result follows a row's index.
    """
    x, y = (Term(b, arg) for arg in node.args)
    is_trivial = y.eq(0) | y.eq(-1) if y.type.is_signed else y.eq(0)
    divisor = is_trivial.select(1, y)
    whole = x.apply(ops.QUOTIENT, x, divisor)
    # For a divisor of 0 or -1, `whole` is x, and multiplying by the divisor gives 0 or -x.
    quotient = whole * is_trivial.select(y, 1)
    rest = x - whole * divisor
    if y.type.is_signed and node.op in (ops.FLOOR_DIV, ops.FLOOR_MOD):
        # Truncation has rounded up if the remainder and the divisor have opposite signs.
        is_past = (y < 0).select(-rest, rest) < 0
        quotient = quotient - is_past.cast(x.type)
        rest = rest + is_past.select(y, 0)
    return (quotient if node.op in (ops.FLOOR_DIV, ops.TRUNC_DIV) else rest).node


def _is_not_a_shift(node: Node) -> bool:
    divisor = node.args[1]
    return not (divisor.op is ops.CONST and divisor.attr > 0 and int(divisor.attr).bit_count() == 1)


DECOMPOSITIONS = [Decomposition([ops.FLOOR_DIV, ops.FLOOR_MOD, ops.TRUNC_DIV, ops.TRUNC_MOD], _divide, _is_not_a_shift)]
