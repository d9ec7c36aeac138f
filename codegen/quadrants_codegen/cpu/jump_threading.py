"""Jump threading for `and`: turns `if a and b:` into nested branches.

    if a: both = b          =>      if a:
    else: both = a                      if b:
    if both: body                           body

The frontend passes the value of `a and b` through a slot, as on the left. Without that slot, vector code needs one mask
fewer, and the body can reuse what `b` has loaded and computed.
"""

from collections import Counter

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, Region, accesses, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass

_LONGEST_CHAIN = 8  # The most operands that are nested, since each one nests the body once more.


@compiler_pass()
def nest_conjunctions(kernel: Kernel, lowering: Lowering) -> Kernel:
    if not any(node.op is ops.IF and _is_conjunction(node) for node in kernel.nodes()):
        return kernel
    return simplify(_JumpThreader(kernel).kernel(kernel), lowering)


def _is_conjunction(branch: Node) -> bool:
    """Returns whether a branch on `a` computes `a and b`, by storing `b` in a slot and, in its `else`, `a`."""
    yes, no = branch.regions
    if not (yes and len(no) == 1 and yes[-1].op is no[0].op is ops.STORE and yes[-1].attr is no[0].attr):
        return False
    return no[0].attr.is_slot and no[0].attr.type is u1 and no[0].args[0] is branch.args[0]


class _JumpThreader(Rewriter):
    """Moves each branch on a conjunction into the branch that computes the conjunction's second operand."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.accesses = accesses(kernel.body)
        self.uses = Counter(arg for node in walk(kernel.body) for arg in node.args)
        self.nested: dict[Node, Node] = {}  # For each branch that computes `b`, the branch that moves inside it.

    def inline(self, region: Region) -> None:
        """Finds the pairs of branches to nest in a region, and then rewrites it.

        The search goes backwards, since a branch loses its `else` once the next branch has moved inside it.
        """
        kept: list[Node] = []  # The nodes that stay in the region, in reverse order.
        depth = 0
        for node in reversed(region):
            may_nest = node.op is ops.IF and len(kept) > 1 and depth < _LONGEST_CHAIN
            if may_nest and self.can_nest(node, load=kept[-1], second=kept[-2]):
                kept.pop()
                self.nested[node] = kept.pop()
                depth += 1
            elif node.op is not ops.LOAD:
                depth = 0
            kept.append(node)
        super().inline(kept[::-1])

    def can_nest(self, first: Node, load: Node, second: Node) -> bool:
        """Returns whether `first` computes a conjunction whose only use, through `load`, is the test of `second`."""
        if not (_is_conjunction(first) and load.op is ops.LOAD and load.attr is first.regions[1][0].attr):
            return False
        # In `a and b and c`, the second branch computes a conjunction too, and already has a branch nested in it.
        is_chained = second in self.nested
        is_plain = second.op is ops.IF and second.args[0] is load and not (first.hints or second.hints)
        # The slot has two stores and this load. A chained branch uses the load twice, since its `else` stores it.
        is_private = len(self.accesses[load.attr]) == 3 and self.uses[load] == (2 if is_chained else 1)
        return is_plain and is_private and (is_chained or not second.regions[1])

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.nested:
            return self.copy(node, args)
        *test, store = node.regions[0]
        with self.b.when(args[0]):
            self.inline(test)
            self.values[self.nested[node].args[0]] = self.values.get(store.args[0], store.args[0])
            super().inline([self.nested[node]])
        return None
