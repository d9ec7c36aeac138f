"""Instrumentation for the `check_finite` option: fails at the operation that gives the first NaN or infinity.

    z = x / y       =>      z = x / y
                            if isnan(z) or (isinf(z) and not isinf(x) and not isinf(y)):
                                fail "... {x} / {y} = {z}."

An infinity that the program wrote itself, such as the start of a minimum, may thus flow anywhere, as long as it does
not turn into NaN.

Both arms of a `select` are computed, as are those of a short conditional expression. An operation that only one arm
needs is therefore checked at the `select`, and only if that arm is chosen. A composite function counts as one
operation, since its body may make and discard infinities.

A branch after each operation would cost far more than the operation. So the checks of a run of plain arithmetic are
deferred to its end, where they run only if one of its results is not finite.

Requires: the frontend's kernel. Its slots have not been forwarded yet, so no operation has been folded away.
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
    return _FinitenessChecker(kernel.body).kernel(kernel)


def _is_composite_result(node: Node) -> bool:
    return node.op is ops.RESULT and node.args[0].attr.function.derivative is not None


def _may_become_non_finite(node: Node) -> bool:
    """Returns whether a node can give NaN or an infinity from finite operands."""
    if node.op is ops.CAST:
        return node.type is f16 or (node.type is f32 and node.args[0].type is f64)
    return node.type.is_float and (node.op in _CHECKED or _is_composite_result(node))


def _optional_values(body: Region) -> dict[Node, int]:
    """Returns the values that matter only if a `select` chooses them, each with its position in program order."""
    needed: set[Node] = set()
    optional: dict[Node, int] = {}
    for place, node in reversed(list(enumerate(walk_with_callees(body)))):  # Users are seen before their operands.
        if node not in needed and (node.op.effect is Effect.PURE or _is_composite_result(node)):
            optional[node] = place
        else:
            needed.update(node.args[:1] if node.op is ops.SELECT else node.args)
    return optional


def _may_precede_checks(node: Node) -> bool:
    """Returns whether the deferred checks may wait until after a node, because a NaN can do no harm in it.

    A NaN must not reach an array or a branch, and must not turn into an index.
    """
    if node.op in (ops.LOAD, ops.STORE):
        is_variable = node.attr.space is Space.LOCAL and all(index.op is ops.CONST for index in node.indices)
        return is_variable or node.op is ops.LOAD
    is_pure = node.op.effect is Effect.PURE
    return is_pure and (node.type.is_float or not any(arg.type.is_float for arg in node.args))


class _DeferredCheck(NamedTuple):
    """The check of one operation, which has not been emitted yet."""

    node: Node  # The operation, in the input. The other nodes here are in the output.
    op: Op
    operands: tuple[Node, ...]
    result: Node
    # The condition under which the result is used.
    matters: Node


class _FinitenessChecker(ProgramRewriter):
    """Copies the code, and collects checks until it reaches a node before which they must run."""

    def __init__(self, body: Region) -> None:
        super().__init__()
        self.optional = _optional_values(body)
        self.deferred: list[_DeferredCheck] = []

    def inline(self, region: Region) -> None:
        super().inline(region)
        self.emit_deferred()

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not _may_precede_checks(node):
            self.emit_deferred()
        made = self.values[node] = self.copy(node, args)
        if node in self.optional:
            return made
        if node.op is ops.SELECT:
            self.check_chosen(node)
        elif _may_become_non_finite(node):
            self.check_value(node, _ALWAYS)
        elif node.type.is_float and node.op.combines in _SIGNS:
            # An atomic gives the cell's old value, so the new value is computed again for the check.
            assert node.op.combines
            operands = made, args[-1]
            self.deferred.append(
                _DeferredCheck(node, node.op.combines, operands, self.b(node.op.combines, *operands), _ALWAYS)
            )
        return made

    def check_chosen(self, select: Node) -> None:
        """Defers a check of each optional value behind a `select`, under the condition that it reaches the result."""
        b = self.b
        behind: set[Node] = set()  # The optional values from which the `select` is computed.
        pending = [select]
        for node in pending:  # The list grows.
            new = {arg for arg in node.args if arg in self.optional} - behind
            behind |= new
            pending += new
        ordered = sorted(behind, key=self.optional.__getitem__)
        if not any(map(_may_become_non_finite, ordered)):
            return
        # A value matters if some user of it matters and, where that user is a `select`, chooses it. These conditions
        # are passed backwards, from each user to its operands.
        matters = defaultdict(lambda: const(u1, False), {select: _ALWAYS})
        for node in (select, *reversed(ordered)):
            needs = [matters[node]] * len(node.args)
            if node.op is ops.SELECT:
                condition = self.values.get(node.args[0], node.args[0])
                needs[1:] = b(ops.AND, matters[node], condition), b(ops.AND, matters[node], b(ops.NOT, condition))
            for arg, is_needed in zip(node.args, needs):
                if arg in behind:
                    matters[arg] = b(ops.OR, matters[arg], is_needed)
        for node in filter(_may_become_non_finite, ordered):
            self.check_value(node, matters[node])

    def check_value(self, node: Node, matters: Node) -> None:
        """Defers a check of one node, which applies only if `matters` holds."""
        sources = node.args[0].args if node.op is ops.RESULT else node.args
        operands = tuple(self.values.get(arg, arg) for arg in sources)
        self.deferred.append(_DeferredCheck(node, node.op, operands, self.values[node], matters))

    def emit_deferred(self) -> None:
        """Emits the deferred checks. If there are several, one cheap test skips them if all results are finite."""
        b, position = self.b, self.b.position
        checks, self.deferred = self.deferred, []
        if len(checks) > 1:
            are_finite = functools.reduce(operator.and_, (abs(Term(b, each.result)) < math.inf for each in checks))
            # The branch does not get `Hint.RARE`, since vector lanes could not leave a loop from a rare branch.
            with b.when((~are_finite).node):
                for check in checks:
                    self.check(*check)
        elif checks:
            self.check(*checks[0])
        b.position = position

    def check(self, node: Node, op: Op, operands: tuple[Node, ...], result: Node, matters: Node) -> None:
        """Emits the exact test of one operation, and the `fail` that shows its operands."""
        b = self.b
        value = Term(b, result)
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
    """Returns the part of the message that comes before the result, such as `x / y = `, as text and fields."""
    if op is ops.RESULT:
        return [f"`{node.args[0].attr.function.name}` returns "]
    if op in _SIGNS:
        return [operands[0], _SIGNS[op], operands[1], " = "]
    listed = [piece for operand in operands for piece in (", ", operand)][1:]
    return [f"{node.type if op is ops.CAST else op}(", *listed, ") = "]


def _field(type: Type) -> tuple[Type, str]:
    return type, "g" if type.is_float else ""
