"""Traces statements: assignments, branches, loops and their exits."""

import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, NoReturn

from quadrants._errors import QuadrantsSyntaxError, counted
from quadrants._frontend.exits import EarlyExit, Unreachable
from quadrants._frontend.graphs import GraphStatements
from quadrants._frontend.instrumentation import note_indices
from quadrants._frontend.mistakes import refusal, warn_of_operands
from quadrants._frontend.protocols import Accessor, special_method, truth
from quadrants._frontend.source import Source
from quadrants._lang.atomics import augment
from quadrants._lang.choice import common_type
from quadrants._lang.dtypes import value_type
from quadrants._lang.functions import as_annotated
from quadrants._lang.graphs import do_while
from quadrants._lang.iteration import index_space
from quadrants._lang.loops import open_loop
from quadrants._lang.matrix import Vector, make
from quadrants._lang.places import Cell, declare, load
from quadrants._lang.promotion import to_condition
from quadrants._lang.struct import StructPlace
from quadrants._lang.text import Text, emit_message
from quadrants._lang.trace import LoopOptions, Trace
from quadrants._lang.typing_forms import normalised
from quadrants._lang.values import NUMBERS, Place, Scalar, Value, is_array, place_of
from quadrants._services import Services
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, Region, const, is_const
from quadrants_codegen.ir.types import u1, void

_ATOMIC_ASSIGNMENTS: dict[type, ops.Op] = {
    ast.Add: ops.ATOMIC_ADD,
    ast.Sub: ops.ATOMIC_SUB,
    ast.Mult: ops.ATOMIC_MUL,
    ast.BitAnd: ops.ATOMIC_AND,
    ast.BitOr: ops.ATOMIC_OR,
    ast.BitXor: ops.ATOMIC_XOR,
}
_IN_PLACE_METHODS: dict[type, str] = {
    ast.Add: "__iadd__",
    ast.Sub: "__isub__",
    ast.Mult: "__imul__",
    ast.Div: "__itruediv__",
    ast.FloorDiv: "__ifloordiv__",
    ast.Mod: "__imod__",
    ast.Pow: "__ipow__",
    ast.MatMult: "__imatmul__",
    ast.LShift: "__ilshift__",
    ast.RShift: "__irshift__",
    ast.BitAnd: "__iand__",
    ast.BitOr: "__ior__",
    ast.BitXor: "__ixor__",
}
# The Python frames that the walk may need for each nested call, branch or loop.
_FRAMES_PER_LEVEL = 32
# Each `elif` nests one level deeper. Past this depth, the rest of the chain starts again at the outer level, to keep
# the IR shallow.
_MAX_ELIF_NESTING = 16


class _LoopExits(NamedTuple):
    """The functions that emit `break` and `continue` for one open loop."""

    on_break: Callable[[], object]
    on_continue: Callable[[], object]


class Statements(GraphStatements):
    """A visitor that traces the body of one kernel or func. `on_return` is called with the value of each `return`."""

    def __init__(
        self, source: Source, trace: Trace, on_return: Callable[[Any], None], is_library: bool = False
    ) -> None:
        super().__init__(source, trace, is_library)
        self._on_return, self._exit = on_return, EarlyExit(trace)
        # The parallel loop that was open at the call. A `return` may not leave any other.
        self._callers_loop = trace.parallel
        self._loops: list[_LoopExits] = []

    def run_function(self, on_end: Callable[[], bool] = lambda: True) -> tuple[bool, bool]:
        """Traces the body, and returns whether its end can be reached, and whether a `return` needed a jump.

        A `return` needs a jump if it depends on a runtime condition. `on_end` emits what happens at the end of the
        body, and returns whether that still counts as reaching the end.
        """
        with self._exit:
            reaches_end = self._run_region(self.source.tree.body) and on_end()
        return reaches_end, self._exit.is_labelled

    def _run(self, body: list[ast.stmt]) -> None:
        """Traces a list of statements in a scope of their own. Raises `Unreachable` if their end cannot be reached."""
        trace = self.trace
        trace.count_statements(len(body))
        trace.func_nesting = max(trace.func_nesting, len(trace.calls) + trace.depth)
        if (growth := len(trace.calls) + trace.depth - trace.deepest_nesting) > 0:
            # Raise the limit only by what the walk needs. With a high limit, runaway recursion in a helper would crash
            # Python.
            sys.setrecursionlimit(sys.getrecursionlimit() + growth * _FRAMES_PER_LEVEL)
            trace.deepest_nesting += growth
        with self.names.scope():
            for statement in body:
                self.at(statement)
                self.reference(statement)

    def _run_region(self, body: list[ast.stmt]) -> bool:
        """Traces a list of statements, and returns whether their end can be reached."""
        try:
            self._run(body)
        except Unreachable:
            return False
        return True

    def condition(self, test: ast.expr) -> Node:
        """Evaluates the test of an `if`, a `while` or an `assert`, and returns it as a u1 node."""
        value = self.value(test)
        self.at(test)
        value = truth(value)
        if is_array(value) or isinstance(value, (Value, *NUMBERS)):
            return to_condition(value)
        return const(u1, bool(value))

    # ------------------------------------------------------------ simple statements

    def Expr(self, node: ast.Expr) -> None:
        self.reference(node.value)

    def Pass(self, node: ast.Pass) -> None:
        pass

    def Assign(self, node: ast.Assign) -> None:
        is_static, value = self.is_static(node.value), self.value(node.value)
        for target in node.targets:
            if not is_static:
                self.assign(target, value)
                continue
            for single, share in self.targets(target, value):
                if isinstance(single, ast.Name) and self.names.is_in_innermost_scope(single.id):
                    raise QuadrantsSyntaxError(f"`{single.id}` already exists, so qd.static cannot define it again.")
                # `x = qd.static(a[i])` makes `x` another name for that place.
                self.alias(single, place_of(share) or share)

    def AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None or not isinstance(node.target, ast.Name):
            raise QuadrantsSyntaxError("An annotation declares a variable, which needs a plain name and a first value.")
        name, value, annotation = node.target.id, self.value(node.value), normalised(self.value(node.annotation))
        self.at(node)
        if self.is_static(node.value) and not value_type(annotation):
            return self.alias(node.target, value)
        if type := value_type(annotation):
            value = type._filled(value) if isinstance(value, NUMBERS) else as_annotated(value, type)
            if name in self.names.locals:
                earlier, later = common_type([load(self.names.locals[name])]), common_type([value])
                if not earlier or not later or earlier._leaves() != later._leaves():
                    raise QuadrantsSyntaxError(f"`{name}` is already a variable of another type than {type}.")
        self.assign(node.target, value)

    def AugAssign(self, node: ast.AugAssign) -> None:
        """Traces `x += y` and its kin: as the user's in-place method, as an atomic, or else as a load and a store."""
        target = self.target(node.target)
        target = (target.direct() or target) if isinstance(target, Accessor) else target
        # An in-place method may change its receiver, so a getter's result is copied to a variable.
        current = declare("item", target.load()) if isinstance(target, Accessor) else target
        if in_place := special_method(current, _IN_PLACE_METHODS[type(node.op)]):
            operand = self.value(node.value)
            self.at(node)
            result = in_place(operand)
            # A Python object that returns itself has been updated already.
            if isinstance(target, Place) or result is not target:
                self.place(node.target, target).store(result)
            return
        place = self.place(node.target, target)
        if type(node.op) in _ATOMIC_ASSIGNMENTS and not isinstance(place, (Accessor, StructPlace)):
            operand = self.value(node.value)
            self.at(node)
            if isinstance(place, Cell) and place.buffer.type is u1 and place.is_private and not self.is_library:
                # A bool variable converts the operand to a bool, so `+=` deserves the warning about `bool + bool`.
                any_bool = Scalar(const(u1, True))
                warn_of_operands(self.trace, node.op, any_bool, any_bool)
            self.compute(augment, _ATOMIC_ASSIGNMENTS[type(node.op)], place, operand)
        else:
            place.store(self.operate(node, node.op, load(current), self.value(node.value)))

    def Assert(self, node: ast.Assert) -> None:
        with self.b.when(self.b(ops.NOT, self.condition(node.test))), self.trace.inside(self.b.region):
            message = self.value(node.msg) if node.msg else f"Assertion failed: {ast.unparse(node.test)}"
            self.at(node)
            emit_message(ops.FAIL, Text.of([(message, "")]))

    def With(self, node: ast.With) -> None:
        context = node.items[0].context_expr
        if (function := self.graph_function(context)) not in (None, do_while):
            return self.graph_with(function, node, lambda: self._run(node.body))
        modules = [self._peek(name) for name in ast.walk(context) if isinstance(name, ast.Name)]
        if any(module is Services.package for module in modules):
            self.value(context)  # A context of upstream's that is not supported raises an error that names it.
        raise refusal(node)

    # ------------------------------------------------------------ branches

    def If(self, node: ast.If) -> None:
        """Traces a whole chain of `if` and `elif` without recursion. A test under `qd.static` picks its branch now."""
        b, trace = self.b, self.trace
        rest: list[ast.stmt] = [node]
        region, start = b.region, len(b.region)
        open_elses = 0  # How many `else` regions are open.
        reaches_end = False  # Whether any branch reaches its end.
        with ExitStack() as scopes, ExitStack() as else_regions:
            while len(rest) == 1 and isinstance(rest[0], ast.If):
                link = rest[0]
                if self.is_static(link.test):
                    rest = link.body if self.value(link.test) else link.orelse
                    if rest is link.body:
                        break
                    continue
                if open_elses == _MAX_ELIF_NESTING:
                    # `undecided` is set to False before the chain, and to True here, in the innermost `else`. The chain
                    # is then closed, and its remaining tests follow under `if undecided:`.
                    undecided = b.variable("undecided", const(u1, True))
                    else_regions.close()
                    region.insert(start, Node(ops.STORE, void, (const(u1, False),), undecided, (), b.position))
                    else_regions.enter_context(trace.inside(self._branch(b.load(undecided))[0]))
                    open_elses = 0
                if_true, if_false = self._branch(self.condition(link.test))
                with trace.inside(if_true):
                    reaches_end |= self._run_region(link.body)
                # The next test lies in the `else` region, so a name that it defines with `:=` must end with the chain.
                scopes.enter_context(self.names.scope())
                else_regions.enter_context(trace.inside(if_false))
                rest = link.orelse
                open_elses += 1
            reaches_end |= self._run_region(rest)
        if not reaches_end:
            raise Unreachable

    def _branch(self, condition: Node) -> tuple[Region, ...]:
        """Emits an empty `if`, and returns its two regions."""
        node = Node(ops.IF, void, (condition,), None, ([], []), self.b.position)
        self.b.region.append(node)
        return node.regions

    # ------------------------------------------------------------ loops

    def _run_body(self, node: ast.For | ast.While, loop: _LoopExits) -> None:
        """Traces a loop's body, in which `break` and `continue` call the functions of `loop`."""
        if node.orelse:
            raise QuadrantsSyntaxError("A loop in a kernel cannot have an `else`. Set a flag before the `break`.")
        self._loops.append(loop)
        try:
            self._run(node.body)
        finally:
            self._loops.pop()

    def While(self, node: ast.While) -> None:
        if self.graph_function(node.test) is do_while:
            return self.graph_loop(node.test, lambda: self._run_body(node, _GRAPH_LOOP))
        b, breaks = self.b, []
        with b.loop(), self.trace.inside(b.region), self.names.scope(), suppress(Unreachable):
            condition = self.condition(node.test)
            if not is_const(condition, 1):
                breaks.append(self._break_unless(condition))
            self._run_body(node, _LoopExits(lambda: breaks.append(b.emit(ops.BREAK)), lambda: b.emit(ops.CONTINUE)))
        # Nothing leads from the loop to the code after it.
        if not breaks:
            raise Unreachable

    def _break_unless(self, condition: Node) -> Node:
        with self.b.when(self.b(ops.NOT, condition)):
            return self.b.emit(ops.BREAK)

    def For(self, node: ast.For) -> None:
        """Unrolls a loop over `qd.static(...)`, and emits any other as a parallel or a serial loop."""
        # A pending `qd.loop_config` is for this loop, and not for a loop in a func that computes a bound.
        options, self.trace.loop_options = self.trace.loop_options, LoopOptions()
        is_static, iterable = self.is_static(node.iter), self.value(node.iter)
        self.trace.loop_options = options
        self.at(node.iter)
        if is_static:
            return self._unrolled_for(node, iterable)
        if is_array(iterable):
            self.name_storage(iterable, node.iter)
        b = self.b
        space = index_space(iterable)
        outer = self.trace.parallel
        with EarlyExit(self.trace) as after, open_loop(space) as indices, self.names.scope(), suppress(Unreachable):
            self._declare_indices(node.target, indices, space.is_grouped)
            if is_array(iterable) and isinstance(node.target, ast.Name):
                self.indexed_arrays[self.names.locals[node.target.id]] = ast.unparse(node.iter)
            # A loop over several axes is a nest in the IR, and `break` must leave all of it.
            on_break = after.take if len(space.bounds) > 1 or space.opener else lambda: b.emit(ops.BREAK)
            is_parallel = self.trace.parallel is not outer
            self._run_body(node, _LoopExits(_refuse_break if is_parallel else on_break, lambda: b.emit(ops.CONTINUE)))

    def _declare_indices(self, target: ast.expr, indices: Sequence[Any], is_grouped: bool) -> None:
        """Declares a loop's variables, with `indices` as their values."""
        self.at(target)
        targets = target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]
        is_empty = not indices
        if is_grouped:
            indices = [Vector(list(indices)) if indices else make([], (0,))]
        if len(targets) != len(indices):
            if is_grouped:
                hint = ""
            elif len(targets) > len(indices):
                hint = " To loop over several ranges at once, use qd.ndrange(...)."
            else:
                hint = " To get them all in one vector, use qd.grouped(...)."
            raise QuadrantsSyntaxError(
                f"This loop has {counted(len(indices), 'index', 'indices')}, but names {len(targets)}.{hint}"
            )
        for single, index in zip(targets, indices):
            name = getattr(single, "id", "_")
            if name != "_" and name in self.names.locals:
                raise QuadrantsSyntaxError(f"`{name}` is already a variable here. Give the loop's index another name.")
            self.alias(single, index if is_empty else declare(name, index))
        if not self.is_library and not is_empty:
            note_indices(self.trace, [getattr(single, "id", "_") for single in targets], indices, self.source.name)

    def _unrolled_for(self, node: ast.For, iterable: Any) -> None:
        """Traces the body once for each item of a compile-time iterable."""
        limit = self.trace.config.unrolling_limit
        with EarlyExit(self.trace) as after, closing(self.unroll(iterable)) as items:
            for count, item in enumerate(items):
                if limit and count == limit and not self.is_library:
                    self.at(node.iter)
                    self.trace.warn(
                        f"This loop is unrolled more than {limit} times, which makes compiling slow. Drop qd.static, "
                        "or raise the limit with qd.init(unrolling_limit=...); 0 turns this warning off.",
                        SyntaxWarning,
                    )
                with EarlyExit(self.trace) as following, self.names.scope():
                    self.alias(node.target, item)
                    self._run_body(node, _LoopExits(after.take, following.take))

    def Break(self, node: ast.Break) -> NoReturn:
        self._loops[-1].on_break()
        raise Unreachable

    def Continue(self, node: ast.Continue) -> NoReturn:
        self._loops[-1].on_continue()
        raise Unreachable

    def Return(self, node: ast.Return) -> NoReturn:
        if self.trace.parallel is not self._callers_loop:
            raise QuadrantsSyntaxError(f"A parallel loop cannot be left with `return`. {_PARALLEL_EXIT_ADVICE}")
        value = self.value(node.value) if node.value else None
        self.at(node)
        self._on_return(value)
        self._exit.take()
        raise Unreachable


_PARALLEL_EXIT_ADVICE = "Use `continue` to end one iteration, or put qd.loop_config(serialize=True) before the loop."


def _refuse_break() -> NoReturn:
    raise QuadrantsSyntaxError(
        f"The outermost loop is parallel, so it cannot be left with `break`. {_PARALLEL_EXIT_ADVICE}"
    )


def _refuse_in_graph_loop(statement: str) -> NoReturn:
    raise QuadrantsSyntaxError(
        f"A qd.graph.do_while() body may not contain a {statement} statement. To end the loop, set its flag to 0."
    )


_GRAPH_LOOP = _LoopExits(lambda: _refuse_in_graph_loop("Break"), lambda: _refuse_in_graph_loop("Continue"))
