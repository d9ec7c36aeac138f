"""The base of every pass: copies a region node by node, and lets a subclass replace some."""

from dataclasses import replace

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Call, Function
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, Node, Region
from quadrants_codegen.ir.ops import Effect

_EXIT = Effect.EXIT


class Rewriter:
    """The input is never changed, so one kernel can be lowered for several targets. Unreachable nodes are dropped."""

    def __init__(self) -> None:
        self.b = Builder()
        self.values: dict[Node, Node] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Emits what replaces `node`, whose operands have become `args`, and returns its value."""
        return self.copy(node, args)

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        if not node.regions:
            return self.b.emit(node.op, node.type, args, node.attr, node.hints)
        made = self.values[node] = Node(node.op, node.type, args, node.attr, (), node.position, node.hints)
        self.b.region.append(made)
        made.regions = tuple(self.region(region) for region in node.regions)
        return made

    def inline(self, region: Region) -> None:
        """Rewrites `region` into the builder's current one."""
        b, values, find, visit = self.b, self.values, self.values.get, self.visit
        for node in region:
            if b.region and b.region[-1].op.effect is _EXIT:
                break
            b.position, args = node.position, node.args
            if len(args) == 2:  # Most nodes have one operand or two, and `map` takes longer than the lookups.
                args = find(args[0], args[0]), find(args[1], args[1])
            elif args:
                args = (find(args[0], args[0]),) if len(args) == 1 else tuple(map(find, args, args))
            if (value := visit(node, args)) is not None:
                values[node] = value

    def region(self, region: Region) -> Region:
        with self.b.into([]) as rewritten:
            self.inline(region)
        return rewritten

    def kernel(self, kernel: Kernel) -> Kernel:
        return replace(kernel, body=self.region(kernel.body))


class ProgramRewriter(Rewriter):
    """Also rewrites each function that is called, once. Composite functions stay as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._functions: dict[Function, Function] = {}

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        if node.op is not ops.CALL or node.attr.function.derivative:
            return super().copy(node, args)
        function, position = node.attr.function, self.b.position
        if function not in self._functions:
            made = self._functions[function] = replace(function)  # A recursive call finds it before it has its body.
            made.body, self.b.position = self.region(function.body), position
        return self.b.emit(ops.CALL, node.type, args, Call(self._functions[function], node.attr.references))
