"""Accumulates in a register what an inner loop adds to one cell under a branch, and applies the sum after the loop.

    for j in neighbours:        =>      total = 0
        if is_close(j):                 for j in neighbours:
            force[i] += f                   if is_close(j): total += f
                                        force[i] += total

The loop then stores nothing under its branch and carries only reductions, so `vectorise_inner.py` can vectorise it.

Requires: indices are logical.
"""

from quadrants_codegen.cpu.blocks.lowering import OverBlocks
from quadrants_codegen.cpu.ops import WAIT
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, is_source_loop, parallel_loop, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import f16
from quadrants_codegen.passes.atomics import reduce_in_registers
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def reduce_inner_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    loop = parallel_loop(kernel.body)
    if not loop or isinstance(loop.attr, OverBlocks):
        return kernel
    reducer = _InnerReducer(kernel, lowering, loop)
    is_needed = any(map(reducer.candidates, filter(is_source_loop, walk(loop.regions[0]))))
    return reducer.kernel(kernel) if is_needed else kernel


def _may_delay(loop: Node) -> bool:
    """Returns whether a loop's atomics may be delayed until its end.

    A jump past the end would lose the sum, and a thread that the loop waits for may need to see the sum first.
    """
    nodes = list(walk([loop]))
    labels = {node.attr for node in nodes if node.op is ops.LABELLED}
    escapes = any(node.op is ops.LEAVE and node.attr not in labels for node in nodes)
    return not escapes and not any(node.op in (ops.FAIL, ops.QUIT, WAIT) for node in nodes)


class _InnerReducer(Rewriter):
    """Rewrites inner loops from the outermost inwards, so that a nest of loops applies its sum only once."""

    def __init__(self, kernel: Kernel, lowering: Lowering, loop: Node) -> None:
        super().__init__()
        self.source, self.lowering, self.may_reassociate = kernel, lowering, loop.attr.fast_math
        self.is_inside = False  # Whether the current node is within the parallel loop.
        self.done: set[Node] = set()  # The loops that are already the result of this rewrite.

    def candidates(self, loop: Node) -> set[Node]:
        """Returns the atomics within a loop's branches and inner loops that may be accumulated in registers.

        An update that every trip makes is left to `eliminate_redundant_loads`, whose final store needs no branch.
        """
        nested = walk([node for node in loop.regions[0] if node.regions])
        atomics = (node for node in nested if node.op.effect is Effect.UPDATE and node.attr.space is Space.GLOBAL)
        may_move = (node for node in atomics if Hint.OWNED not in node.hints and node.type is not f16)
        return {node for node in may_move if self.may_reassociate or not node.type.is_float}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.PARALLEL:
            self.is_inside = True
            made = self.copy(node, args)
            self.is_inside = False
            return made
        is_new = self.is_inside and node.op in ops.LOOPS and node not in self.done
        atomics = self.candidates(node) if is_new else set()
        if not atomics or not _may_delay(node):
            return self.copy(node, args)
        rewritten = reduce_in_registers([node], self.lowering.sharing(self.source, node), self.lowering, atomics)
        self.done.update(rewritten)
        self.inline(rewritten)
        return None
