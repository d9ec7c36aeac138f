"""Prints the table of partial derivatives as Python expressions, for the support matrices."""

from quadrants_codegen.autodiff.rules import PARTIALS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f64

# For each op: how Python writes it, its precedence, and the precedence that each operand needs to go without
# parentheses.
_NOTATION = {
    ops.SELECT: ("{1} if {0} else {2}", 0, (1, 1, 0)),
    ops.EQ: ("{} == {}", 1, (2, 2)),
    ops.NE: ("{} != {}", 1, (2, 2)),
    ops.LT: ("{} < {}", 1, (2, 2)),
    ops.ADD: ("{} + {}", 2, (2, 3)),
    ops.SUB: ("{} - {}", 2, (2, 3)),
    ops.MUL: ("{} * {}", 3, (3, 4)),
    ops.DIV: ("{} / {}", 3, (3, 4)),
    ops.NEG: ("-{}", 4, (4,)),
}


def derivatives_as_text(op: Op) -> list[str]:
    """Returns the partial derivative by each operand, in terms of the result `y`, and of `x` or of `a` and `b`."""
    b, partials = Builder(), PARTIALS[op]
    names = {Node(ops.PARAMETER, f64): name for name in ("yx" if len(partials) == 1 else "yab")}

    def text(node: Node, needed: int = 0) -> str:
        if node in names or node.op is ops.CONST:
            return names.get(node) or f"{node.attr:.9g}"
        if node.op not in _NOTATION:
            return f"{node.op.name}({', '.join(map(text, node.args))})"
        pattern, precedence, of_operands = _NOTATION[node.op]
        return (pattern if precedence >= needed else f"({pattern})").format(*map(text, node.args, of_operands))

    found = (partial(*(Term(b, value) for value in names)) if partial else 0 for partial in partials)
    return [text(each.node) if isinstance(each, Term) else str(each) for each in found]
