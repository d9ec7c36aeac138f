"""Instrumentation: code that is added to a traced kernel so that it can report what went wrong.

A `note` node lets a failure name the indices of the loops around it. The debugging options add checks for integer
overflow and for floats that are not finite.
"""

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
    """Records a loop's indices at the start of its body. `insert_notes` later decides whether the IR needs them."""
    trace.notes.append((trace.b.region, len(trace.b.region), [*zip(names, indices)], function if trace.calls else ""))


def insert_notes(trace: Trace) -> None:
    """Inserts a `note` of its indices into each loop that can fail. The IR of the other loops does not change."""
    anything_fails = trace.config.check_finite or trace.target.checks_accesses
    if not (anything_fails or trace.can_fail):
        return
    graph = CallGraph(trace.kernel.body)
    # A recursive function can fail too, since its stack may be too small.
    direct = {each for each, code in graph.functions.items() if ops.FAIL in code.ops or graph.cycle(each)}
    failing = {each for each in graph.functions if each in direct or not direct.isdisjoint(graph.reached(each))}

    def can_fail(body: Region) -> bool:
        return any(
            node.op is ops.FAIL or (node.op is ops.CALL and node.attr.function in failing) for node in walk(body)
        )

    # Going backwards, an insertion never moves the position of a note that is still to come.
    for body, start, variables, function in reversed(trace.notes):
        if anything_fails or can_fail(body):
            pieces = [(piece, "") for name, index in variables for piece in (", ", f"{name} = ", index)][1:]
            fields, message = message_of(Text.of([*pieces, (f" in `{function}`" if function else "", "")]))
            body.insert(start, Node(ops.NOTE, void, fields, message))


def is_arithmetic(operands: Sequence[Any]) -> bool:
    """Returns whether an operator on these operands emits only arithmetic.

    Structs, tiles and quantised places emit more.
    """
    first_cells = (each.at((0,) * len(each.shape)) if isinstance(each, MatrixPlace) else each for each in operands)
    return all(isinstance(each, (Scalar, Matrix, Cell, ops.Op, list, tuple, *NUMBERS)) for each in first_cells)


def expect_to_fit(nodes: Sequence[Node]) -> None:
    """Marks the integer arithmetic in `nodes` for overflow checks.

    Unmarked code, such as a library's, may wrap around.
    """
    for node in nodes:
        if node.type.is_integer and (node.op.effect is ops.Effect.PURE or node.op.combines):
            if Hint.SHOULD_FIT not in node.hints:
                node.hints += (Hint.SHOULD_FIT,)


def insert_checks(trace: Trace) -> None:
    """Adds the checks that `debug` and `check_finite` ask for.

    The checks become part of the frontend's IR, so the kernel cache tells a checked kernel from a plain one.
    """
    kernel, lowering = trace.kernel, Lowering(trace.target)
    # A warm start without these options should not wait for the imports.
    if trace.config.debug:
        from quadrants_codegen.passes.overflows import flag_overflows

        flagged = flag_overflows(kernel, lowering)
        kernel.body, kernel.warnings = flagged.body, flagged.warnings
    if trace.config.check_finite:
        from quadrants_codegen.passes.finiteness import check_finite

        kernel.body = check_finite(kernel, lowering).body
