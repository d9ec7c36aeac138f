"""Fail at the operation that gives the first NaN or infinity.

Requires: the frontend's kernel, whose variables have not been forwarded, so that no operation has been folded away.

An operation fails if it gives NaN, or if it gives an infinity although none of its operands is one. So an infinity
that the program wrote, such as the start of a minimum, may go wherever it does not turn into NaN.

Both arms of a `select` are computed, as are those of a short conditional expression. An operation that only an arm
needs is therefore checked at the `select`, and only if that arm is chosen. A composite function counts as one
operation, since its body may make and discard infinities.

A branch after each operation would cost far more than the operation. So the checks of a stretch of plain arithmetic
wait until its end, and run only if one of its results is not finite.
"""

import functools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Message, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Region, const, walk_with_callees
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import ProgramRewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f16, f32, f64, u1
from quadrants_codegen.target import Lowering, compiler_pass

_SIGNS = {ops.ADD: " + ", ops.SUB: " - ", ops.MUL: " * ", ops.DIV: " / ", ops.POW: " ** "}
_CHECKED = frozenset({*_SIGNS, *ops.TRANSCENDENTALS, ops.SQRT, ops.RSQRT, ops.MUL_ADD})
_OPENING = "This gives a number that is not finite: "
_ALWAYS = const(u1, True)


@compiler_pass()
def check_finite(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Checker(kernel.body).kernel(kernel)


def _is_composite_result(node: Node) -> bool:
    return node.op is ops.RESULT and node.args[0].attr.function.derivative is not None


def _may_leave_the_finite(node: Node) -> bool:
    if node.op is ops.CAST:
        return node.type is f16 or (node.type is f32 and node.args[0].type is f64)
    return node.type.is_float and (node.op in _CHECKED or _is_composite_result(node))


def _optional_values(body: Region) -> dict[Node, int]:
    """The values that matter only if a `select` chooses them, each with its place in the program."""
    needed: set[Node] = set()
    optional: dict[Node, int] = {}
    for place, node in reversed(list(enumerate(walk_with_callees(body)))):
        if node not in needed and (node.op.effect is Effect.PURE or _is_composite_result(node)):
            optional[node] = place
        else:
            needed.update(node.args[:1] if node.op is ops.SELECT else node.args)
    return optional


def _may_precede_checks(node: Node) -> bool:
    """Whether a NaN can do no harm here. It must reach no array and no branch, and must not turn into an index."""
    if node.op in (ops.LOAD, ops.STORE):
        is_variable = node.attr.space is Space.LOCAL and all(index.op is ops.CONST for index in node.indices)
        return is_variable or node.op is ops.LOAD
    is_pure = node.op.effect is Effect.PURE
    return is_pure and (node.type.is_float or not any(arg.type.is_float for arg in node.args))


class _Check(NamedTuple):
    node: Node  # The operation in the input. The last three members are nodes of the output.
    op: Op
    operands: tuple[Node, ...]
    result: Node
    matters: Node


class _Checker(ProgramRewriter):
    def __init__(self, body: Region) -> None:
        super().__init__()
        self.optional = _optional_values(body)
        self.waiting: list[_Check] = []

    def inline(self, region: Region) -> None:
        super().inline(region)
        self.emit_waiting()

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not _may_precede_checks(node):
            self.emit_waiting()
        made = self.values[node] = self.copy(node, args)
        if node in self.optional:
            return made
        if node.op is ops.SELECT:
            self.check_chosen(node)
        elif _may_leave_the_finite(node):
            self.check_value(node, _ALWAYS)
        elif node.type.is_float and node.op.combines in _SIGNS:
            assert node.op.combines
            operands = made, args[-1]
            self.waiting.append(_Check(node, node.op.combines, operands, self.b(node.op.combines, *operands), _ALWAYS))
        return made

    def check_chosen(self, select: Node) -> None:
        """Checks the optional values behind a `select`, each under the condition that it reaches the result."""
        b, behind, pending = self.b, set[Node](), [select]
        for node in pending:
            new = {arg for arg in node.args if arg in self.optional} - behind
            behind |= new
            pending += new
        ordered = sorted(behind, key=self.optional.__getitem__)
        if not any(map(_may_leave_the_finite, ordered)):
            return
        matters = defaultdict(lambda: const(u1, False), {select: _ALWAYS})
        for node in (select, *reversed(ordered)):
            shares = [matters[node]] * len(node.args)
            if node.op is ops.SELECT:
                condition = self.values.get(node.args[0], node.args[0])
                shares[1:] = b(ops.AND, matters[node], condition), b(ops.AND, matters[node], b(ops.NOT, condition))
            for arg, share in zip(node.args, shares):
                if arg in behind:
                    matters[arg] = b(ops.OR, matters[arg], share)
        for node in filter(_may_leave_the_finite, ordered):
            self.check_value(node, matters[node])

    def check_value(self, node: Node, matters: Node) -> None:
        sources = node.args[0].args if node.op is ops.RESULT else node.args
        operands = tuple(self.values.get(arg, arg) for arg in sources)
        self.waiting.append(_Check(node, node.op, operands, self.values[node], matters))

    def emit_waiting(self) -> None:
        b, position, checks, self.waiting = self.b, self.b.position, self.waiting, []
        if len(checks) > 1:
            are_finite = functools.reduce(operator.and_, (abs(Term(b, each.result)) < math.inf for each in checks))
            with b.when((~are_finite).node):  # Lanes could not leave a loop from a branch that had `Hint.RARE`.
                for check in checks:
                    self.check(*check)
        elif checks:
            self.check(*checks[0])
        b.position = position

    def check(self, node: Node, op: Op, operands: tuple[Node, ...], result: Node, matters: Node) -> None:
        b, value = self.b, Term(self.b, result)
        b.position = node.position
        is_new_infinity = abs(value).eq(math.inf)
        for operand in operands:
            if operand.type.is_float:
                is_new_infinity &= abs(Term(b, operand)).ne(math.inf)
        with b.when(b(ops.AND, matters, (value.ne(value) | is_new_infinity).node)):
            pieces = [_OPENING, *_formula(node, op, operands), result, "."]
            parts = tuple(piece if isinstance(piece, str) else _field(piece.type) for piece in pieces)
            fields = tuple(piece for piece in pieces if isinstance(piece, Node))
            b.emit(ops.FAIL, args=fields, attr=Message(parts, node.position))


def _formula(node: Node, op: Op, operands: tuple[Node, ...]) -> list[str | Node]:
    """What stands before the result in the message."""
    if op is ops.RESULT:
        return [f"`{node.args[0].attr.function.name}` returns "]
    if op in _SIGNS:
        return [operands[0], _SIGNS[op], operands[1], " = "]
    listed = [piece for operand in operands for piece in (", ", operand)][1:]
    return [f"{node.type if op is ops.CAST else op}(", *listed, ") = "]


def _field(type: Type) -> tuple[Type, str]:
    return type, "g" if type.is_float else ""
