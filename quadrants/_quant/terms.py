"""NumPy arrays with the operators of the IR's `Term`, so that one formula serves both kernels and the host."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import BY_DTYPE, Type, u32

# The `evaluate` functions of these ops take only scalars. Those of the other ops take arrays too.
_ON_ARRAYS: dict[Op, Callable[..., Any]] = {
    ops.SELECT: np.where,
    ops.MIN: np.minimum,
    ops.MAX: np.maximum,
    # Halves round away from zero, unlike in `np.round`.
    ops.ROUND: lambda x: np.trunc(x) + np.copysign((abs(x - np.trunc(x)) >= 0.5).astype(x.dtype), x),
}

_number: Callable[[Type, Any], Any] = functools.lru_cache(maxsize=1024)(Type.convert)


class HostTerm(Term):
    """A term whose operators compute at once with NumPy, where a `Term` emits nodes. Use it under `np.errstate`."""

    def __init__(self, values: Any) -> None:
        """`values` is a NumPy array or scalar."""
        self.values, self.type = values, BY_DTYPE[values.dtype]

    def apply(self, op: Op, *operands: Term | float) -> "HostTerm":
        # A plain number takes the type of the last term, since the first may be the condition of a `select`.
        type = [operand.type for operand in operands if isinstance(operand, Term)][-1]
        evaluate = _ON_ARRAYS.get(op) or op.evaluate
        assert evaluate
        return HostTerm(evaluate(*[x.values if isinstance(x, HostTerm) else _number(type, x) for x in operands]))

    def constant(self, value: float, type: Type | None = None) -> "HostTerm":
        return HostTerm(_number(type or self.type, value))

    def cast(self, type: Type) -> "HostTerm":
        return self if type is self.type else HostTerm(self.values.astype(type.dtype))

    def bitcast(self, type: Type) -> "HostTerm":
        return HostTerm(self.values.view(type.dtype))


def minimum(a: Term, b: Term | float) -> Term:
    return a.apply(ops.MIN, a, b)


def maximum(a: Term, b: Term | float) -> Term:
    return a.apply(ops.MAX, a, b)


def bits_of(value: Term) -> Term:
    """Returns the bits of an f32. Differentiation treats them as a constant, as it does an array without a gradient."""
    bits = value.bitcast(u32)
    if not isinstance(bits, HostTerm) and bits.node.op is ops.BITCAST:
        bits.node.hints = (Hint.NO_GRADIENT,)
    return bits
