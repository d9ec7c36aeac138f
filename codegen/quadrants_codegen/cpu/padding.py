"""Ends a padded loop at the first trip that fails its test.

    for k in range(MOST):       =>      for k in range(MOST):
        if k < count[env]:                  if k < count[env]:
            work(k)                             work(k)
                                            else:
                                                break

Programs pad a loop to a fixed size so that a GPU can run it in parallel. A trip that fails the test writes nothing, so
the next trip would compute the same limit and fail too. That holds even if the trips that pass change the limit.
"""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass()
def end_padded_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    branches = {node.regions[0][-1] for node in kernel.nodes() if node.op is ops.FOR and _is_padded(node)}
    return _BreakInserter(branches).kernel(kernel) if branches else kernel


def _is_padded(loop: Node) -> bool:
    """Returns whether a loop only computes a limit that is independent of its index, and runs `if index < limit`."""
    if not loop.regions[0]:
        return False
    *opening, branch = loop.regions[0]
    if branch.op is not ops.IF or branch.regions[1] or (test := branch.args[0]).op not in (ops.LT, ops.LE):
        return False
    varying = {loop}
    for node in opening:
        if node.op.effect is not Effect.PURE and node.op is not ops.LOAD:
            return False
        if not varying.isdisjoint(node.args):
            varying.add(node)
    return test.args[0] is loop and test.args[1] not in varying


class _BreakInserter(Rewriter):
    """Adds `else: break` to the given branches."""

    def __init__(self, branches: set[Node]) -> None:
        super().__init__()
        self.branches = branches

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        made = self.copy(node, args)
        if node in self.branches:
            with self.b.otherwise(made):
                self.b.emit(ops.BREAK)
        return made
