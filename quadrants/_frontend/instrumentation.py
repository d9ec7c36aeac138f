"""What is added to a whole kernel so that it can tell where it went wrong: notes of loops' indices, and checks."""

from collections.abc import Sequence
from typing import Any

from quadrants._lang.matrix import Matrix, MatrixPlace
from quadrants._lang.places import Cell
from quadrants._lang.text import Text, message_of
from quadrants._lang.trace import Trace
from quadrants._lang.values import NUMBERS, Scalar
from quadrants_codegen.analysis.effects import CallGraph
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint, Node, Region, walk
from quadrants_codegen.ir.types import void
from quadrants_codegen.target import Lowering


def note_indices(trace: Trace, names: Sequence[str], indices: Sequence[Any], function: str) -> None:
    """Remembers a loop's variables, at the start of its body. `insert_notes` decides whether the IR needs them."""
    trace.notes.append((trace.b.region, len(trace.b.region), [*zip(names, indices)], function if trace.calls else ""))


def insert_notes(trace: Trace) -> None:
    """Only a loop that can fail gets its note, so that the IR of any other is the same with and without them."""
    anything_fails = trace.config.check_finite or trace.target.checks_accesses
    if not (anything_fails or trace.can_fail):
        return
    graph = CallGraph(trace.kernel.body)
    direct = {each for each, code in graph.functions.items() if ops.FAIL in code.ops or graph.cycle(each)}
    failing = {each for each in graph.functions if each in direct or not direct.isdisjoint(graph.reached(each))}

    def can_fail(body: Region) -> bool:
        return any(
            node.op is ops.FAIL or (node.op is ops.CALL and node.attr.function in failing) for node in walk(body)
        )

    for body, place, variables, function in reversed(trace.notes):
        if anything_fails or can_fail(body):
            pieces = [(piece, "") for name, index in variables for piece in (", ", f"{name} = ", index)][1:]
            fields, message = message_of(Text.of([*pieces, (f" in `{function}`" if function else "", "")]))
            body.insert(place, Node(ops.NOTE, void, fields, message))


def is_arithmetic(operands: Sequence[Any]) -> bool:
    """Whether an operator on these is only arithmetic. On a struct, a tile or a quantised place it runs other code."""
    first_cells = (each.at((0,) * len(each.shape)) if isinstance(each, MatrixPlace) else each for each in operands)
    return all(isinstance(each, (Scalar, Matrix, Cell, ops.Op, list, tuple, *NUMBERS)) for each in first_cells)


def expect_to_fit(nodes: Sequence[Node]) -> None:
    """Marks integer arithmetic as the program's own. That of the compiler and its libraries may be meant to wrap."""
    for node in nodes:
        if node.type.is_integer and (node.op.effect is ops.Effect.PURE or node.op.combines):
            node.hints = node.hints if Hint.SHOULD_FIT in node.hints else (*node.hints, Hint.SHOULD_FIT)


def insert_checks(trace: Trace) -> None:
    """They are part of the frontend's IR, so the kernel cache tells a checked kernel from a plain one."""
    kernel, lowering = trace.kernel, Lowering(trace.target)
    # A warm start without these options should not wait for the imports.
    if trace.config.debug:
        from quadrants_codegen.passes.overflows import flag_overflows

        flagged = flag_overflows(kernel, lowering)
        kernel.body, kernel.warnings = flagged.body, flagged.warnings
    if trace.config.check_finite:
        from quadrants_codegen.passes.finiteness import check_finite

        kernel.body = check_finite(kernel, lowering).body
