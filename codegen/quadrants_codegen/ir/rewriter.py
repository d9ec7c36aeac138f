"""The base class of passes, which copies a region node by node and lets a subclass replace some nodes.

For example, this pass replaces each `neg x` by `0 - x`:

    class NegToSub(Rewriter):
        def visit(self, node, args):
            if node.op is ops.NEG:
                return self.b(ops.SUB, 0, args[0])
            return self.copy(node, args)
"""

from dataclasses import replace

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Call, Function
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, Node, Region
from quadrants_codegen.ir.ops import Effect

_EXIT = Effect.EXIT


class Rewriter:
    """Builds a new copy of some IR, calling `visit` for each node. Nodes that follow an exit are dropped.

    The input is never changed, so one kernel can be lowered for several targets. The copy is emitted through the
    builder `b`, and so is constant-folded.
    """

    def __init__(self) -> None:
        self.b = Builder()
        # Maps each value of the input to its replacement in the output.
        self.values: dict[Node, Node] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Emits the replacement of `node`, and returns its value if it has one. `args` are the rewritten operands."""
        return self.copy(node, args)

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Emits `node` unchanged, but with the operands `args` and with its regions rewritten."""
        if not node.regions:
            return self.b.emit(node.op, node.type, args, node.attr, node.hints)
        # The copy is recorded before its regions are rewritten, since the body of a `for` uses it as the index.
        made = self.values[node] = Node(node.op, node.type, args, node.attr, (), node.position, node.hints)
        self.b.region.append(made)
        made.regions = tuple(self.region(region) for region in node.regions)
        return made

    def inline(self, region: Region) -> None:
        """Rewrites the nodes of `region`, and appends them to the builder's current region."""
        b, values, find, visit = self.b, self.values, self.values.get, self.visit
        for node in region:
            if b.region and b.region[-1].op.effect is _EXIT:
                break
            b.position = node.position
            args = node.args  # An operand without a replacement, such as a leaf, stays as it is.
            if len(args) == 2:  # Most nodes have one operand or two, and `map` takes longer than the lookups.
                args = find(args[0], args[0]), find(args[1], args[1])
            elif args:
                args = (find(args[0], args[0]),) if len(args) == 1 else tuple(map(find, args, args))
            if (value := visit(node, args)) is not None:
                values[node] = value

    def region(self, region: Region) -> Region:
        """Rewrites the nodes of `region` into a new region, and returns that."""
        with self.b.into([]) as rewritten:
            self.inline(region)
        return rewritten

    def kernel(self, kernel: Kernel) -> Kernel:
        return replace(kernel, body=self.region(kernel.body))


class ProgramRewriter(Rewriter):
    """A rewriter that also rewrites each function that is called, once. Composite functions stay as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._functions: dict[Function, Function] = {}

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        if node.op is not ops.CALL or node.attr.function.derivative:
            return super().copy(node, args)
        function, position = node.attr.function, self.b.position
        if function not in self._functions:
            # The copy is recorded before it has its new body, so that a recursive call finds it.
            made = self._functions[function] = replace(function)
            made.body = self.region(function.body)
            self.b.position = position
        return self.b.emit(ops.CALL, node.type, args, Call(self._functions[function], node.attr.references))
