"""End a padded loop early. In `for k in range(MOST): if k < count[env]: ...`, the first test that fails ends the loop.

Programs pad a loop so that a GPU can run it in parallel, at a fixed size. A trip that fails the test writes nothing,
so the next one would compute the same limit, and fail too. That holds whatever the trips that pass do to the limit.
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
    def __init__(self, branches: set[Node]) -> None:
        super().__init__()
        self.branches = branches

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        made = self.copy(node, args)
        if node in self.branches:
            with self.b.otherwise(made):
                self.b.emit(ops.BREAK)
        return made
