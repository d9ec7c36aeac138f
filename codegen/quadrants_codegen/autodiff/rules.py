"""The partial derivatives of every pure op on floats. Forward mode and reverse mode share this table."""

import functools
import math
from collections.abc import Callable, Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Message, Position
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, const, used_values
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f16, f32, u1

# A partial derivative, as a function of the op's result and of its operands. If it returns a condition, that stands for
# 1 where it holds, and for 0 elsewhere.
Partial = Callable[..., Term | float]


def _apply(op: Op, *operands: Term) -> Term:
    return operands[0].apply(op, *operands)


def _times(x: Term, factor: Term) -> Term:
    """Returns `x * factor`, which is zero wherever `x` is, even if the factor is infinite or NaN.

    The `select` is on the factor and not on the product, which leaves the product free to fuse with a sum.
    """
    if factor.node.op is not ops.CONST or not abs(factor.node.attr) < float("inf"):
        factor = Term(x.b, x.b(ops.SELECT, x.eq(0).node, 0, factor.node, hints=(Hint.ZERO_GUARD,)))
    return x * factor


def _sign(x: Term) -> Term:
    return (x > 0).select(1, (x < 0).select(x.constant(-1), 0))


# The derivatives of `min` and `max`. In a tie, the second operand gets the derivative. It is also the result, unless it
# is NaN.
_CHOICE = (lambda y, a, b: y.ne(b), lambda y, a, b: y.eq(b))

# For each op, the derivative by each operand. None is a derivative of zero.
PARTIALS: dict[Op, tuple[Partial | None, ...]] = {
    ops.ADD: (lambda y, a, b: 1, lambda y, a, b: 1),
    ops.SUB: (lambda y, a, b: 1, lambda y, a, b: -1),
    ops.MUL: (lambda y, a, b: b, lambda y, a, b: a),
    ops.DIV: (lambda y, a, b: 1 / b, lambda y, a, b: -y * (1 / b)),
    ops.MUL_ADD: (lambda y, a, b, c: b, lambda y, a, b, c: a, lambda y, a, b, c: 1),
    ops.NEG: (lambda y, x: -1,),
    ops.ABS: (lambda y, x: _sign(x),),
    ops.MIN: _CHOICE,
    ops.MAX: _CHOICE,
    ops.SELECT: (None, lambda y, condition, a, b: condition, lambda y, condition, a, b: ~condition),
    ops.CAST: (lambda y, x: 1,),
    ops.SQRT: (lambda y, x: 0.5 / y,),
    ops.RSQRT: (lambda y, x: -0.5 * y * y * y,),
    ops.EXP: (lambda y, x: y,),
    ops.LOG: (lambda y, x: 1 / x,),
    ops.EXP2: (lambda y, x: y * math.log(2),),
    ops.EXPM1: (lambda y, x: _apply(ops.EXP, x),),
    ops.LOG10: (lambda y, x: math.log10(math.e) / x,),
    ops.LOG1P: (lambda y, x: 1 / (1 + x),),
    ops.SINH: (lambda y, x: _apply(ops.COSH, x),),
    ops.COSH: (lambda y, x: _apply(ops.SINH, x),),
    ops.CBRT: (lambda y, x: 1 / (3 * y * y),),
    ops.HYPOT: (lambda y, a, b: a / y, lambda y, a, b: b / y),
    ops.ERF: (lambda y, x: 2 / math.sqrt(math.pi) * _apply(ops.EXP, -x * x),),
    ops.SIN: (lambda y, x: _apply(ops.COS, x),),
    ops.COS: (lambda y, x: -_apply(ops.SIN, x),),
    ops.TAN: (lambda y, x: 1 + y * y,),
    ops.TANH: (lambda y, x: 1 - y * y,),
    ops.ASIN: (lambda y, x: 1 / _apply(ops.SQRT, (1 - x) * (1 + x)),),
    ops.ACOS: (lambda y, x: -1 / _apply(ops.SQRT, (1 - x) * (1 + x)),),
    ops.ATAN2: (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    ops.POW: (lambda y, a, b: _times(b, _apply(ops.POW, a, b - 1)), lambda y, a, b: _times(y, _apply(ops.LOG, a))),
    **dict.fromkeys((ops.FLOOR, ops.CEIL, ops.TRUNC, ops.ROUND), (None,)),
}
# The ops whose partial derivatives take no arithmetic.
_EXACT = (ops.ADD, ops.SUB, ops.MUL, ops.MUL_ADD, ops.NEG, ops.ABS, ops.MIN, ops.MAX, ops.SELECT, ops.CAST)


def differentiable_operands(node: Node) -> list[int]:
    """Returns the positions of the operands of a pure op on which its result depends differentiably."""
    partials = PARTIALS.get(node.op, ()) if node.type.is_float else ()
    return [number for number, partial in enumerate(partials) if partial and node.args[number].type.is_float]


@functools.cache
def values_used(op: Op, position: int) -> tuple[int, ...]:
    """Returns the numbers of the primal values that the partial derivative by one operand reads.

    The op's result has the number 0, and its operands follow from 1. They are found by running the rule on
    placeholders.
    """
    b, partial = Builder(), PARTIALS[op][position]
    assert partial
    values = [Node(ops.PARAMETER, u1 if op is ops.SELECT and n == 1 else f32) for n in range(1 + len(PARTIALS[op]))]
    found = partial(*(Term(b, value) for value in values))
    used = used_values(b.region) | ({found.node} if isinstance(found, Term) else set())
    return tuple(number for number, value in enumerate(values) if value in used)


def zero(type: Type) -> Node:
    """Returns the start of a sum. It is -0.0, since a compiler may drop an addition of that, but not one of +0.0."""
    return const(type, -0.0)


class Calculus:
    """Emits the sums and the chain rule's products, for both modes. With `is_fast`, they may be reassociated."""

    def __init__(self, b: Builder, is_fast: bool, checks_nan: bool) -> None:
        self.b, self.is_fast, self.checks_nan = b, is_fast, checks_nan

    def add(self, first: Node | None, second: Node) -> Node:
        """Returns the sum of two derivatives. None stands for zero."""
        return second if first is None else self.b(ops.ADD, first, second, attr=self.is_fast or None)

    def chain(self, op: Op, position: int, result: Node, operands: Sequence[Node], seed: Node) -> Node:
        """Returns `seed`, a tangent or an adjoint, times the op's partial derivative by the operand at `position`.

        The product is zero wherever `seed` is.
        """
        b, partial, start = self.b, PARTIALS[op][position], len(self.b.region)
        assert partial
        if seed.type is f16 and op not in _EXACT:  # A partial derivative may overflow f16 although the product fits.
            result, seed, *operands = (b.cast(x, f32) if x.type is f16 else x for x in (result, seed, *operands))
            return b.cast(self.chain(op, position, result, operands, seed), f16)
        factor, term = partial(*(Term(b, value) for value in (result, *operands))), Term(b, seed)
        if not isinstance(factor, Term):
            # The only plain numbers in `PARTIALS` are 1 and -1.
            return seed if factor == 1 else (-term).node
        if factor.type is u1:
            return factor.select(term, Term(b, zero(seed.type))).node
        product = _times(term, factor).node
        if self.is_fast:
            for node in b.region[start:]:
                if node.type.is_float and node.op is not ops.SELECT:
                    node.attr = True  # This marks arithmetic as fast math.
        if self.checks_nan:  # To pass on a NaN in `seed` is no fault of this op.
            fail_on_nan(b, b(ops.AND, b(ops.NE, product, product), b(ops.EQ, seed, seed)), op, b.position)
        return product


def fail_on_nan(b: Builder, is_nan: Node, op: Op, position: Position | None) -> None:
    """Emits code that fails the launch, and blames the op at `position`, if `is_nan` holds."""
    with b.when(is_nan):
        b.emit(ops.FAIL, attr=Message((f"The derivative of this `{op.name}` is NaN.",), position))
