"""Function inlining: replaces each call by a copy of the function's body.

    def scale(v): return 3 * v
    y[i] = scale(x[i])              =>      y[i] = 3 * x[i]

Parallel loops lose all their calls, since the analyses of atomics and the vectoriser must see every access. A call
stays only to save compile time: if the target has calls, in the serial code of a large kernel, for a large function
with several call sites. A recursive function becomes a loop over a stack of frames (see `recursion`).

Requires: nothing. The calls of composite functions also stay if the target asks for that.
"""

from collections import Counter
from dataclasses import replace

from quadrants_codegen.analysis.effects import CallGraph, effects_of
from quadrants_codegen.analysis.waiting import may_communicate
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Label, Message, Position, Space
from quadrants_codegen.ir.nodes import Kernel, Node, walk_with_callees
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.outline import LARGE_TASK, can_be_called
from quadrants_codegen.passes.recursion import Stack, run_on_stack
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.target import Lowering, compiler_pass

# The size in nodes, after simplifying, below which a function is always inlined. A smaller one costs less to compile
# again than to call.
_LEAST_CALLED = 120


@compiler_pass()
def inline_calls(kernel: Kernel, lowering: Lowering) -> Kernel:
    graph = CallGraph(kernel.body)
    if not graph.functions:
        return kernel
    return replace(kernel, body=_Inliner(_InliningPlan(kernel, graph, lowering)).region(kernel.body))


class _InliningPlan:
    """The inliner's decisions about each function, which are made once and shared by all of its calls."""

    def __init__(self, kernel: Kernel, graph: CallGraph, lowering: Lowering) -> None:
        self.graph, self.lowering = graph, lowering
        self.sites = Counter(function for code in graph for function in code.calls.elements())
        self.cycles = {function: cycle for function in graph.functions if (cycle := graph.cycle(function))}
        self.prepared: dict[Function, Function] = {}  # The answers of `prepare`.
        # The prepared functions whose calls may stay in serial code.
        self.callable: set[Function] = set()
        # A call would hide part of a spin-wait loop from the analysis, which sees one task at a time.
        self.allows_calls = (
            lowering.target.has_calls
            and graph.inlined_size() > LARGE_TASK
            and not may_communicate(list(walk_with_callees(kernel.body)))
        )

    def prepare(self, function: Function) -> Function:
        """Returns the version of a function to inline or to call.

        A function with several call sites has its own calls inlined and is simplified once, rather than in each copy.
        """
        if function not in self.prepared:
            self.prepared[function] = function
            reaches_recursion = any(other in self.cycles for other in self.graph.reached(function))
            if self.sites[function] > 1 and not function.references and not reaches_recursion:
                made = replace(function, body=simplified(_Inliner(self).region(function.body)))
                self.prepared[function] = self.prepared[made] = made
                effects = effects_of(made.body)
                is_worth_calling = self.allows_calls and effects.size >= _LEAST_CALLED
                # A message names the chain of calls that led to it, so a function that has messages needs a copy for
                # each call.
                if is_worth_calling and not effects.messages and can_be_called(effects):
                    self.callable.add(made)
        return self.prepared[function]


class _InlinedCopy:
    """One inlined copy of a function's body, which has its own locals, labels and messages."""

    def __init__(self, site: Position | None, arguments: tuple[Node, ...], references: dict[Buffer, Buffer]) -> None:
        self.site, self.arguments = site, arguments
        self.results: tuple[Node, ...] = ()
        # The answers of `attribute`. Each of the function's references becomes the caller's local.
        self.renamed: dict[object, object] = dict(references.items())
        self.positions: dict[Position | None, Position | None] = {None: site}

    def position(self, position: Position | None) -> Position | None:
        """Returns a position within the function, with this copy's call site added to its callers."""
        if position not in self.positions:
            assert position
            self.positions[position] = position.called_from(self.site)
        return self.positions[position]

    def attribute(self, attr: object) -> object:
        """Returns this copy's version of a buffer, a label or a message."""
        if attr not in self.renamed:
            if isinstance(attr, Buffer):
                is_own = attr.space in (Space.LOCAL, Space.SHARED)
                self.renamed[attr] = Buffer(attr.name, attr.type, attr.space, attr.shape) if is_own else attr
            elif isinstance(attr, Message):
                self.renamed[attr] = Message(attr.parts, self.position(attr.position))
            else:
                self.renamed[attr] = Label()
        return self.renamed[attr]


class _Inliner(Rewriter):
    """Copies a region, and expands the calls in it."""

    def __init__(self, plan: _InliningPlan) -> None:
        super().__init__()
        self.plan = plan
        # The innermost copy that is being emitted.
        self.current: _InlinedCopy | None = None
        self.results: dict[Node, tuple[Node, ...]] = {}  # The results of each call that has been inlined.
        self.in_parallel = False
        # The recursive functions that are being copied. Their calls stay, for `run_on_stack`.
        self.open_cycle: tuple[Function, ...] = ()
        self.stacks: dict[tuple[Function, ...], Stack] = {}  # The calls in one task share a stack for each cycle.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        op, attr, copy = node.op, node.attr, self.current
        if copy:
            self.b.position = copy.position(node.position)
            if type(attr) in (Buffer, Label, Message):
                attr = copy.attribute(attr)
        if op is ops.CALL:
            references = tuple(map(copy.attribute, attr.references)) if copy else attr.references
            return self.call(node, Call(attr.function, references), args)  # type: ignore[arg-type]
        if op is ops.RESULT and node.args[0] in self.results:
            return self.results[node.args[0]][attr]  # type: ignore[no-any-return]
        if copy and op is ops.PARAMETER:
            return copy.arguments[attr]  # type: ignore[no-any-return]
        if copy and op is ops.RETURN:
            copy.results = args
            return None
        if not node.regions:
            return self.b.emit(op, node.type, args, attr, node.hints)
        return self.construct(node, args, attr)

    def construct(self, node: Node, args: tuple[Node, ...], attr: object) -> Node:
        """Copies a node that holds regions."""
        made = self.values[node] = Node(node.op, node.type, args, attr, (), self.b.position, node.hints)
        self.b.region.append(made)
        was_in_parallel = self.in_parallel
        self.in_parallel |= node.op is ops.PARALLEL
        ends_task = bool(self.plan.cycles) and any(inner.op is ops.PARALLEL for inner in walk_with_callees([node]))
        if ends_task:  # The code before the node, inside it and after it will be different tasks.
            self.stacks = {}
        made.regions = tuple(map(self.region, node.regions))
        if ends_task:
            self.stacks = {}
        self.in_parallel = was_in_parallel
        return made

    def call(self, node: Node, call: Call, args: tuple[Node, ...]) -> Node | None:
        """Inlines a call and records its results, or else emits the call and returns it."""
        self.results.pop(node, None)  # An earlier copy of the enclosing function may have inlined this same node.
        is_kept_composite = call.function.derivative and self.plan.lowering.target.keeps_composites
        if is_kept_composite or call.function in self.open_cycle:
            return self.b.emit(ops.CALL, node.type, args, call)
        if cycle := self.plan.cycles.get(call.function):
            self.results[node] = self.recursion(cycle, call, args)
            return None
        function = self.plan.prepare(call.function)
        if function in self.plan.callable and not self.in_parallel and not self.open_cycle:
            return self.b.emit(ops.CALL, node.type, args, Call(function))
        references = dict(zip(function.references, call.references))
        self.results[node] = self.expand(function, _InlinedCopy(self.b.position, args, references))
        return None

    def expand(self, function: Function, copy: _InlinedCopy) -> tuple[Node, ...]:
        """Emits a copy of a function's body, and returns its results."""
        outer, self.current = self.current, copy
        self.inline(function.body)
        self.current = outer
        return copy.results

    def recursion(self, cycle: tuple[Function, ...], call: Call, args: tuple[Node, ...]) -> tuple[Node, ...]:
        """Emits a call of a recursive function as a loop over a stack of frames, and returns its results.

        Each function of the cycle is first copied, with its calls of all other functions inlined.
        """
        b, site = self.b, self.b.position
        outer, self.open_cycle = self.open_cycle, cycle
        copies: dict[Function, Function] = {}
        for function in cycle:
            with b.into([]) as body:
                parameters = tuple(b.emit(ops.PARAMETER, type, attr=n) for n, type in enumerate(function.parameters))
                references = {buffer: replace(buffer) for buffer in function.references}
                results = self.expand(function, _InlinedCopy(site, parameters, references))
                if not b.has_exited:
                    b.emit(ops.RETURN, args=results)
            copies[function] = replace(function, references=tuple(references.values()), body=body)
        self.open_cycle = outer
        b.position = site
        # The kernel's cycles share the target's memory equally.
        stack_bytes = self.plan.lowering.target.stack_bytes // len(set(self.plan.cycles.values()))
        self.stacks.setdefault(cycle, Stack(stack_bytes))
        return run_on_stack(b, copies, call, args, self.stacks)
