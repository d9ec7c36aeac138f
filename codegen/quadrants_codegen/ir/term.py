"""Wraps nodes with Python's operators, so that code which builds IR reads like the formula that it computes.

With terms, `x * x + 1` emits the same nodes as `b(ops.ADD, b(ops.MUL, x, x), 1)`.
"""

from collections.abc import Callable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import Type


def _operator(op: Op, swapped: bool = False) -> Callable[["Term", "Term | float"], "Term"]:
    return lambda self, other: self.apply(op, other, self) if swapped else self.apply(op, self, other)


class Term:
    """A value of the IR, together with the builder into which its operators emit.

    Operands are never promoted: a Python number takes the type of the other operand. Float ops do not use fast math.
    `<<` and `>>` are the raw shifts, whose count must be less than the width. Equality is written `eq` and `ne`.
    """

    def __init__(self, b: Builder, node: Node) -> None:
        self.b, self.node, self.type = b, node, node.type

    def apply(self, op: Op, *operands: "Term | float") -> "Term":
        """Emits a pure op on `operands`. This term supplies only the builder, unless it is among the operands."""
        return Term(self.b, self.b(op, *(x.node if isinstance(x, Term) else x for x in operands)))

    def constant(self, value: float, type: Type | None = None) -> "Term":
        """Returns a constant term, which has this term's type unless `type` is given."""
        return Term(self.b, const(type or self.type, value))

    def cast(self, type: Type) -> "Term":
        return Term(self.b, self.b.cast(self.node, type))

    def bitcast(self, type: Type) -> "Term":
        return Term(self.b, self.b.bitcast(self.node, type))

    def select(self, a: "Term | float", b: "Term | float") -> "Term":
        """Emits `a if self else b`. At least one of `a` and `b` must be a term."""
        return self.apply(ops.SELECT, self, a, b)

    def __neg__(self) -> "Term":
        return self.apply(ops.NEG, self)

    def __invert__(self) -> "Term":
        return self.apply(ops.NOT, self)

    def __abs__(self) -> "Term":
        return self.apply(ops.ABS, self)

    __add__, __radd__ = _operator(ops.ADD), _operator(ops.ADD, True)
    __sub__, __rsub__ = _operator(ops.SUB), _operator(ops.SUB, True)
    __mul__, __rmul__ = _operator(ops.MUL), _operator(ops.MUL, True)
    __truediv__, __rtruediv__ = _operator(ops.DIV), _operator(ops.DIV, True)
    __lshift__, __rshift__ = _operator(ops.RAW_SHL), _operator(ops.RAW_SHR)
    __and__, __or__, __xor__ = _operator(ops.AND), _operator(ops.OR), _operator(ops.XOR)
    __lt__, __gt__ = _operator(ops.LT), _operator(ops.LT, True)
    __le__, __ge__ = _operator(ops.LE), _operator(ops.LE, True)
    eq, ne = _operator(ops.EQ), _operator(ops.NE)
