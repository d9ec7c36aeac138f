"""Loop-invariant code motion: moves each pure op out of every loop that does not change its operands.

    for i in row:               =>      square = a * a
        y[i] = a * a + i                for i in row:
                                            y[i] = square + i

Later analyses expect invariants to stand before their loop, and a module that skips LLVM's optimiser has no other pass
that would move them. Code in a rare branch stays there.

Requires: legality is checked.
Ensures: invariants are hoisted in a serial task and in a legal row.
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
    """Emits each pure op at the loop depth of its deepest operand."""

    def __init__(self, is_serial: bool) -> None:
        super().__init__()
        self.is_serial = is_serial
        # For each enclosing loop that ops may leave, the region to which that loop will be appended.
        self.before: list[Region] = []
        # How many of those loops enclose each value of the input, once it has been hoisted.
        self.depths: dict[Node, int] = {}
        self.least = 0  # No op moves to a lower depth than this, which is that of the innermost rare branch.

    def starts_hoisting(self, node: Node) -> bool:
        """Returns whether a node is an outermost loop to hoist from: any loop of a serial task, or a legal row."""
        if self.is_serial:
            return node.op in ops.LOOPS
        return is_row(node) and node.attr.why_scalar is None

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Copies a node, either in place or, if it is pure and invariant, in front of a loop around it."""
        b, before = self.b, self.before
        if not before and not self.starts_hoisting(node):
            return self.copy(node, args)
        if node.op in (ops.FOR, ops.LOOP):
            before.append(b.region)
            self.depths[node] = len(before)
            # The loop is built aside and appended afterwards, so that what is hoisted meanwhile lands in front of it.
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
        self.depths[node] = len(before)
        least = self.least
        if Hint.RARE in node.hints:
            self.least = len(before)
        made = self.copy(node, args)
        self.least = least
        return made
