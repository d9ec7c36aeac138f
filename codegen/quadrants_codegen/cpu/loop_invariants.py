"""Move each pure op out of every loop that does not change its operands.

Requires: obstacles found. Ensures, in a serial task and in a row that may get lanes: what is fixed in a loop stands
before it, where analyses expect it, and where a module that skips LLVM's own hoisting needs it. A rare branch keeps its
code.
"""

from quadrants_codegen.cpu.ops import is_row
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, parallel_loop
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK])
def hoist_invariants(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Hoister(is_serial=not parallel_loop(kernel.body)).kernel(kernel)


class _Hoister(Rewriter):
    def __init__(self, is_serial: bool) -> None:
        super().__init__()
        self.is_serial = is_serial
        self.before: list[Region] = []  # For each loop around this place that ops may leave, where it will stand.
        self.depths: dict[Node, int] = {}  # How many of those loops are around each value, in the input.
        self.least = 0  # The depth that nothing may leave.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b, before = self.b, self.before
        if not before and not (
            node.op in ops.LOOPS if self.is_serial else is_row(node) and node.attr.why_scalar is None
        ):
            return self.copy(node, args)
        if node.op in (ops.FOR, ops.LOOP):
            before.append(b.region)
            self.depths[node] = len(before)
            with b.into([]) as loop:
                self.copy(node, args)
            before.pop().extend(loop)
            return None
        if node.op.effect is Effect.PURE:
            depth = self.depths[node] = max(self.least, *[self.depths.get(arg, 0) for arg in node.args])
            if depth >= len(before):
                return self.copy(node, args)
            with b.into(before[depth]):
                return self.copy(node, args)
        self.depths[node], least = len(before), self.least
        self.least = len(before) if Hint.RARE in node.hints else least
        made = self.copy(node, args)
        self.least = least
        return made
