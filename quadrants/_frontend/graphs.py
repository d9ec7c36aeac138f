"""Traces the graph statements: `do_while` loops, parallel sections, checkpoints and `stream_parallel`.

These statements organise a kernel's tasks. None of them raises `trace.depth`, so a `for` inside one is still parallel.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from quadrants._errors import QuadrantsNameError, QuadrantsSyntaxError
from quadrants._frontend.binding import KernelTrace
from quadrants._frontend.expressions import Expressions
from quadrants._lang import graphs
from quadrants._lang.arrays import ArrayView
from quadrants._lang.dtypes import ValueType
from quadrants._lang.iteration import loop_config
from quadrants._lang.promotion import to_condition
from quadrants._lang.trace import Extension, Trace
from quadrants._lang.values import constant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import Type, i32, u1, void
from quadrants_codegen.passes.resume import CHECKPOINT, FROM_THE_TOP, with_resume_points

_NAMES: dict[Any, str] = {
    graphs.do_while: "qd.graph.do_while()",
    graphs.parallel_context: "qd.graph.parallel_context()",
    graphs.parallel: "qd.graph.parallel()",
    graphs.checkpoint: "qd.checkpoint()",
    graphs.stream_parallel: "qd.stream_parallel()",
}
_WITH_CHECKPOINTS = "@qd.kernel(graph=True, checkpoints=True)"
_SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)


class GraphState(Extension):
    """The state of the graph statements in one kernel.

    A kernel has this extension from the start if it is decorated with `graph=True` or `checkpoints=True`.
    """

    trace: KernelTrace

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # Whether the kernel has `graph=True`.
        self.is_enabled = False
        # Under `checkpoints=True`, the kernel argument that names the checkpoint to start at.
        self.resume_label: Node | None = None
        self.open: list[Any] = []  # The enclosing graph statements, each as its function in `_NAMES`.
        # The label of each checkpoint, in order.
        self.labels: list[int] = []
        # The label of the region around the whole body, which a checkpoint leaves when it yields.
        self.end = Label()
        # The kernel's result: the number of the checkpoint that yielded, from 1, or else 0.
        self.yielded = Buffer("result", i32, Space.SCRATCH)

    def restructure(self) -> None:
        """Lets the kernel start at any of its checkpoints, and adds a check that the launch's label is one of them."""
        if self.resume_label is None:
            return
        trace, b, kernel, label = self.trace, self.trace.b, self.trace.kernel, self.resume_label
        body = kernel.body
        if self.labels:
            kernel.results = [self.yielded]
            trace.translation.result = _StatusType(self.labels)
            whole = replace(kernel, body=[Node(ops.LABELLED, void, (), self.end, (body,))])
            body = with_resume_points(whole, label, trace.target, self._warn_of_loss).body
        kernel.body = []
        with b.into(kernel.body):
            b.position = None
            is_known = const(u1, False)
            for known in (FROM_THE_TOP, *self.labels):
                is_known = b(ops.OR, is_known, b(ops.EQ, label, int(known)))
            cause = f" does not match any qd.checkpoint in the kernel `{kernel.name}`, whose labels are {self.labels}."
            trace.check(is_known, "from_checkpoint=", label, cause)
            if self.labels:
                b.store(self.yielded, 0)
            b.region += body

    def _warn_of_loss(self, loop: Node, variable: Buffer) -> None:
        self.trace.b.position = loop.position
        self.trace.warn(
            f"This loop changes the variable `{variable.name}`, which is used after a checkpoint. A launch that "
            "resumes there skips the loop. Keep the value in an array."
        )


class _StatusType(ValueType):
    """The result type of a kernel with checkpoints. It turns `GraphState.yielded` into a `GraphStatus`."""

    def __init__(self, labels: list[int]) -> None:
        self._statuses = [graphs.GraphStatus(False, None), *(graphs.GraphStatus(True, label) for label in labels)]

    def _leaves(self) -> list[Type]:
        return [i32]

    def _flatten(self, value: Any) -> list[Any]:
        return [self._statuses.index(value)]

    def _assemble(self, leaves: Iterator[Any]) -> Any:
        return self._statuses[next(leaves)]


class GraphStatements(Expressions):
    """The part of the statement visitor that traces graph statements. Each `run` parameter emits a statement's body."""

    def graph_function(self, node: ast.expr) -> Any:
        """Returns the function in `_NAMES` that an expression calls, or None. A deprecated name gives a warning."""
        callee = self._peek(node.func) if isinstance(node, ast.Call) else None
        if not inspect.isfunction(callee):
            return None
        if new := graphs.DEPRECATED.get(callee):
            self.at(node)
            self.trace.warn(f"qd.{callee.__name__}() is deprecated; use {_NAMES[new]} instead.", DeprecationWarning)
        return new or (callee if callee in _NAMES else None)

    def graph_loop(self, call: ast.expr, run: Callable[[], object]) -> None:
        """Emits `while qd.graph.do_while(flag):` as a loop that tests the flag after each trip."""
        b, trace = self.b, self.trace
        end = Label()
        with self._opened(graphs.do_while, call) as (_, arguments), b.labelled(end), b.loop():
            flag = self._flag(arguments["condition"], "qd.graph.do_while(...)")
            trace.open_exits += 1  # A list must not grow in the body, which runs an unknown number of times.
            try:
                run()
            finally:
                trace.open_exits -= 1
            self.at(call)
            b.exit_if(b(ops.NOT, flag()), ops.LEAVE, end)

    def graph_with(self, function: Any, node: ast.With, run: Callable[[], object]) -> None:
        """Traces a `with` statement that calls `function`, which is one of `_NAMES`."""
        call = node.items[0].context_expr
        if len(node.items) > 1:
            raise QuadrantsSyntaxError("In a kernel, 'with' only supports a single context manager.")
        if node.items[0].optional_vars:
            raise QuadrantsSyntaxError(f"{_NAMES[function]} has no value, so 'with ... as ...' is not supported.")
        with self._opened(function, call) as (graph, arguments):
            if function is graphs.checkpoint:
                return self._checkpoint(graph, node, arguments, run)
            if function is graphs.parallel_context:
                self._check_sections(node.body)
            if function is graphs.stream_parallel:
                graph.trace.translation.uses_stream_parallel = True
                self._check_stream_sections(node)
            run()

    @contextmanager
    def _opened(self, function: Any, call: ast.expr) -> Iterator[tuple[GraphState, dict[str, ast.expr]]]:
        """Checks that a graph statement may stand here, and marks it as open.

        Yields the state and the call's arguments.
        """
        assert isinstance(call, ast.Call)
        self.at(call)
        graph = self.trace.extension(GraphState)
        if problem := self._misplacement(function, graph):
            raise QuadrantsSyntaxError(f"{_NAMES[function]} {problem}.")
        graph.open.append(function)
        try:
            yield graph, _arguments(function, call)
        finally:
            graph.open.pop()

    def _misplacement(self, function: Any, graph: GraphState) -> str | None:
        """Returns the reason why this graph statement cannot stand at the current position, or None if it can."""
        trace, is_checkpoint = self.trace, function is graphs.checkpoint
        if function is graphs.parallel:
            if graphs.parallel in graph.open:
                return "sections cannot be nested inside one another"
            if graph.open[-1:] != [graphs.parallel_context]:
                return "can only be used directly inside a qd.graph.parallel_context() region"
            return None
        if trace.calls and function is not graphs.do_while:
            return "can only be used inside @qd.kernel, not @qd.func"
        if function is graphs.stream_parallel:
            if graph.is_enabled or graph.resume_label:
                return "is not compatible with graph=True kernels. Use qd.graph.parallel() in those"
            if function in graph.open:
                return "blocks cannot be nested. Nested stream_parallel blocks would have no stream of their own"
            return None
        if not graph.is_enabled:
            return "requires @qd.kernel(graph=True)" + (", with checkpoints=True too" if is_checkpoint else "")
        if graphs.parallel in graph.open:
            return "cannot appear inside a qd.graph.parallel() section, whose body must be straight-line work"
        if function is graphs.parallel_context:
            return f"is not supported in a {_WITH_CHECKPOINTS} kernel" if graph.resume_label else None
        if is_checkpoint and not graph.resume_label:
            return f"is in a kernel that is not decorated with `checkpoints=True`. Write {_WITH_CHECKPOINTS}"
        if is_checkpoint and function in graph.open:
            return "cannot be nested inside another qd.checkpoint()"
        if is_checkpoint and trace.kernel.results:
            return "makes the kernel return a qd.GraphStatus, so it cannot return a value. Store that in an array"
        if trace.depth:
            return (
                "must be at the kernel top level or directly nested inside another qd.graph.do_while(); it cannot "
                "appear inside a for-loop, a plain `while`, a runtime `if` or a real func"
            )
        return None

    def _flag(self, node: ast.expr, user: str) -> Callable[[], Node]:
        """Checks that `node` names a flag array, and returns a function that emits a test of that flag.

        `user` is the text of the statement that needs the flag, for messages.
        """
        if not isinstance(node, (ast.Name, ast.Attribute)):
            raise QuadrantsSyntaxError(
                f"{user} must reference a kernel ndarray argument, such as `flag` or `self.flag`. Other expressions "
                "are not supported."
            )
        array = None
        with suppress(QuadrantsNameError, AttributeError):
            array = self.value(node)
        self.at(node)
        if not isinstance(array, ArrayView) or array._buffer.strides is not None or array.element_shape:
            raise QuadrantsSyntaxError(
                f"{user} got '{ast.unparse(node)}', which does not resolve to an ndarray kernel parameter of "
                f"'{self.trace.kernel.name}'. A flag is an i32 ndarray of shape (), in a parameter or a member of one."
            )
        return lambda: to_condition(array[(0,) * array.ndim] != 0)

    def _check_sections(self, body: list[ast.stmt]) -> None:
        """Raises unless the body of a `parallel_context` holds only sections, perhaps under static `if` or `for`."""
        for statement in body:
            if isinstance(statement, (ast.If, ast.For)):
                if self.is_static(statement.test if isinstance(statement, ast.If) else statement.iter):
                    self._check_sections([*statement.body, *statement.orelse])
                    continue
            if not _does_nothing(statement) and not self._is_with(statement, graphs.parallel):
                self.at(statement)
                raise QuadrantsSyntaxError(
                    "A qd.graph.parallel_context() region may contain only 'with qd.graph.parallel():' blocks, which "
                    "may stand under a static `if` or `for`. Put other work before the region or after it."
                )

    def _is_with(self, statement: ast.stmt, function: Any) -> bool:
        """Returns whether the statement is `with function():`."""
        return isinstance(statement, ast.With) and self.graph_function(statement.items[0].context_expr) is function

    def _check_stream_sections(self, section: ast.With) -> None:
        """Raises if a `stream_parallel` at the kernel's top level has any other kind of statement beside it."""
        body = self.source.tree.body
        if section not in body:
            return
        for statement in body:
            if not _does_nothing(statement) and not self._is_with(statement, graphs.stream_parallel):
                self.at(statement)
                raise QuadrantsSyntaxError(
                    "In a kernel that uses qd.stream_parallel(), all top-level statements must be such blocks. "
                    "Move this one into a block, or into another kernel."
                )

    def _checkpoint(
        self, graph: GraphState, node: ast.With, given: dict[str, ast.expr], run: Callable[[], object]
    ) -> None:
        """Emits a point at which a launch can resume, the body, and an exit from the kernel if `yield_on` is set."""
        b, label = self.b, self._label(given["cp_id"])
        if label in graph.labels:
            raise QuadrantsSyntaxError(
                f"The cp_id {label!r} is already used by another checkpoint of this kernel. Each must be unique."
            )
        flag = self._flag(given["yield_on"], "qd.checkpoint(yield_on=...)")
        for statement in node.body:
            if (
                isinstance(statement, _SIMPLE_STATEMENTS)
                and not _does_nothing(statement)
                and not self._calls(statement, loop_config)
            ):
                self.at(statement)
                raise QuadrantsSyntaxError(
                    f"A qd.checkpoint() body cannot contain a bare top-level {type(statement).__name__} statement. Put "
                    "it in `for _ in range(1):`, or under `if qd.static(True):` if it calls a func with parallel loops."
                )
        graph.labels.append(label)
        b.emit(CHECKPOINT, args=(const(i32, label),))
        run()
        self.at(given["yield_on"])
        with b.when(flag()):
            b.store(graph.yielded, len(graph.labels))
            b.emit(ops.LEAVE, attr=graph.end)

    def _calls(self, statement: ast.stmt, function: Any) -> bool:
        call = statement.value if isinstance(statement, ast.Expr) else None
        return isinstance(call, ast.Call) and self._peek(call.func) is function

    def _label(self, node: ast.expr) -> int:
        """Evaluates the `cp_id` of a checkpoint, which must be a constant int."""
        label = None
        with suppress(QuadrantsNameError):
            label = constant(self.value(node))
        self.at(node)
        if not is_label(label):
            raise QuadrantsSyntaxError(
                "The cp_id of a qd.checkpoint() must be an int literal or an IntEnum value, or another int that is "
                f"known while compiling and less than 2**31 in magnitude. `{ast.unparse(node)}` is not."
            )
        return label  # type: ignore[return-value]


def is_label(value: Any) -> bool:
    """Returns whether `value` can be the label of a checkpoint."""
    return isinstance(value, int) and not isinstance(value, bool) and FROM_THE_TOP < value <= i32.highest


def _does_nothing(statement: ast.stmt) -> bool:
    """Returns whether a statement is `pass` or a docstring."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _arguments(function: Any, call: ast.Call) -> dict[str, ast.expr]:
    """Returns the unevaluated argument for each parameter of a graph function, or raises if the call is malformed."""
    signature, name = inspect.signature(function), _NAMES[function]
    usage = f"{name[:-2]}({', '.join(signature.parameters)})"
    if not signature.parameters and (call.args or call.keywords):
        raise QuadrantsSyntaxError(f"{name} takes no arguments.")
    try:
        given = signature.bind_partial(*call.args, **{str(item.arg): item.value for item in call.keywords}).arguments
    except TypeError as error:
        raise QuadrantsSyntaxError(f"In this call of {usage}: {error}.") from None
    for parameter in signature.parameters:
        if parameter not in given:
            raise QuadrantsSyntaxError(f"{name} is missing required argument `{parameter}`. Write {usage}.")
    return given
