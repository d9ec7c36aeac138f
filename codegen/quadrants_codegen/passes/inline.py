"""Replace calls by the bodies of their functions.

A call stays only where the target has calls, in serial code of a large kernel, if the function is large and is called
from several places. Parallel loops lose all their calls, since the analyses of atomics and of lanes must see every
access. A recursive function becomes a loop over a stack of frames (`recursion`).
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

_LEAST_CALLED = 120  # Nodes, once simplified. A smaller function costs less to compile again than to call.


@compiler_pass()
def inline_calls(kernel: Kernel, lowering: Lowering) -> Kernel:
    graph = CallGraph(kernel.body)
    return (
        replace(kernel, body=_Inliner(_Plan(kernel, graph, lowering)).region(kernel.body))
        if graph.functions
        else kernel
    )


class _Plan:
    """What is decided once for each function."""

    def __init__(self, kernel: Kernel, graph: CallGraph, lowering: Lowering) -> None:
        self.graph, self.lowering = graph, lowering
        self.sites = Counter(function for code in graph for function in code.calls.elements())
        self.cycles = {function: cycle for function in graph.functions if (cycle := graph.cycle(function))}
        self.prepared: dict[Function, Function] = {}
        self.callable: set[Function] = set()
        self.allows_calls = lowering.target.has_calls and graph.inlined_size() > LARGE_TASK
        self.allows_calls = self.allows_calls and not may_communicate(list(walk_with_callees(kernel.body)))

    def prepare(self, function: Function) -> Function:
        """A function that has several calls is simplified once, rather than in each copy."""
        if function not in self.prepared:
            self.prepared[function] = function
            reaches_recursion = any(other in self.cycles for other in self.graph.reached(function))
            if self.sites[function] > 1 and not function.references and not reaches_recursion:
                made = replace(function, body=simplified(_Inliner(self).region(function.body)))
                self.prepared[function] = self.prepared[made] = made
                effects = effects_of(made.body)
                # A message names the chain of calls that led to it, so each call needs its own copy.
                if self.allows_calls and effects.size >= _LEAST_CALLED and can_be_called(effects):
                    self.callable.update([] if effects.messages else [made])
        return self.prepared[function]


class _Copy:
    """One copy of a function's body, which has its own locals, labels and messages."""

    def __init__(self, site: Position | None, arguments: tuple[Node, ...], references: dict[Buffer, Buffer]) -> None:
        self.site, self.arguments = site, arguments
        self.results: tuple[Node, ...] = ()
        self.renamed: dict[object, object] = dict(references.items())
        self.positions: dict[Position | None, Position | None] = {None: site}

    def position(self, position: Position | None) -> Position | None:
        if position not in self.positions:
            assert position
            self.positions[position] = position.called_from(self.site)
        return self.positions[position]

    def attribute(self, attr: object) -> object:
        if attr not in self.renamed:
            if isinstance(attr, Buffer):
                is_own = attr.space in (Space.LOCAL, Space.SHARED)
                self.renamed[attr] = Buffer(attr.name, attr.type, attr.space, attr.shape) if is_own else attr
            else:
                is_message = isinstance(attr, Message)
                self.renamed[attr] = Message(attr.parts, self.position(attr.position)) if is_message else Label()  # type: ignore[attr-defined]
        return self.renamed[attr]


class _Inliner(Rewriter):
    def __init__(self, plan: _Plan) -> None:
        super().__init__()
        self.plan = plan
        self.current: _Copy | None = None
        self.results: dict[Node, tuple[Node, ...]] = {}  # Of each call that has been inlined.
        self.in_parallel = False
        self.open_cycle: tuple[Function, ...] = ()  # Calls of these stay, for `run_on_stack`.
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
        made = self.values[node] = Node(node.op, node.type, args, attr, (), self.b.position, node.hints)
        self.b.region.append(made)
        was_in_parallel = self.in_parallel
        self.in_parallel |= node.op is ops.PARALLEL
        ends_task = bool(self.plan.cycles) and any(inner.op is ops.PARALLEL for inner in walk_with_callees([node]))
        self.stacks = {} if ends_task else self.stacks
        made.regions = tuple(map(self.region, node.regions))
        self.stacks = {} if ends_task else self.stacks
        self.in_parallel = was_in_parallel
        return made

    def call(self, node: Node, call: Call, args: tuple[Node, ...]) -> Node | None:
        self.results.pop(node, None)
        if call.function in self.open_cycle or (
            call.function.derivative and self.plan.lowering.target.keeps_composites
        ):
            return self.b.emit(ops.CALL, node.type, args, call)
        if cycle := self.plan.cycles.get(call.function):
            self.results[node] = self.recursion(cycle, call, args)
            return None
        function = self.plan.prepare(call.function)
        if function in self.plan.callable and not self.in_parallel and not self.open_cycle:
            return self.b.emit(ops.CALL, node.type, args, Call(function))
        self.results[node] = self.expand(
            function, _Copy(self.b.position, args, dict(zip(function.references, call.references)))
        )
        return None

    def expand(self, function: Function, copy: _Copy) -> tuple[Node, ...]:
        outer, self.current = self.current, copy
        self.inline(function.body)
        self.current = outer
        return copy.results

    def recursion(self, cycle: tuple[Function, ...], call: Call, args: tuple[Node, ...]) -> tuple[Node, ...]:
        b, site = self.b, self.b.position
        outer, self.open_cycle = self.open_cycle, cycle
        copies: dict[Function, Function] = {}
        for function in cycle:
            with b.into([]) as body:
                parameters = tuple(b.emit(ops.PARAMETER, type, attr=n) for n, type in enumerate(function.parameters))
                references = {buffer: replace(buffer) for buffer in function.references}
                results = self.expand(function, _Copy(site, parameters, references))
                if not b.has_exited:
                    b.emit(ops.RETURN, args=results)
            copies[function] = replace(function, references=tuple(references.values()), body=body)
        self.open_cycle, b.position = outer, site
        stack_bytes = self.plan.lowering.target.stack_bytes // len(set(self.plan.cycles.values()))
        self.stacks.setdefault(cycle, Stack(stack_bytes))
        return run_on_stack(b, copies, call, args, self.stacks)
