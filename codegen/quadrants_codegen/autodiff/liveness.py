"""Adjoint liveness analysis: finds the nodes that the reverse sweep has work for, and the primal values that it reads.

The reverse of `y[i] = sin(x[i]) + 1` is `x.grad[i] += cos(x[i]) * y.grad[i]`. It reads `x[i]`, but neither the sine nor
the sum, so those two are not recomputed.
"""

from collections.abc import Callable, Iterator, Sequence

from quadrants_codegen.autodiff.activity import ValueOrBuffer
from quadrants_codegen.autodiff.rules import differentiable_operands, values_used
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Effect

BARRIERS = (ops.BLOCK_BARRIER, ops.SUBGROUP_BARRIER, ops.BLOCK_FENCE, ops.GRID_FENCE)


class AdjointLiveness:
    """The result of the analysis for one kernel.

    The *reverse sweep* is the part of an adjoint that goes through the primal's nodes backwards, and propagates the
    adjoints. `swept` holds the nodes that it visits: those with work to do, the barriers of their parallel loops, and
    the constructs around them.
    """

    def __init__(self, structure: Structure, active: set[ValueOrBuffer]) -> None:
        self.structure, self.active = structure, active
        self.swept = {node for node in structure.paths if self._has_work(node)}
        loops = set(map(structure.parallel, self.swept))
        self.swept |= {node for node in structure.paths if node.op in BARRIERS and structure.parallel(node) in loops}
        self.swept |= {owner for node in self.swept for owner, _ in structure.paths[node]}

    def _has_work(self, node: Node) -> bool:
        """Returns whether the reverse of a node changes any adjoint.

        A sum leaves its cell's adjoint as it is, so only an active operand gives it work. Any other write to an active
        buffer must clear the cell's adjoint, even if it writes a constant.
        """
        if node.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB):
            return node.attr in self.active and node.args[-1] in self.active
        return node.attr in self.active if node.op.effect in (Effect.WRITE, Effect.UPDATE) else node in self.active

    def of(self, node: Node) -> Iterator[Node]:
        """Yields the primal values that the reverse of one node reads."""
        if node.op.effect is Effect.PURE:
            values = (node, *node.args)
            for position in differentiable_operands(node):
                if node.args[position] in self.active:
                    yield from (values[number] for number in values_used(node.op, position))
        elif node.op.effect in ops.ACCESSES:
            yield from node.indices
        elif node.op is ops.SHUFFLE:
            yield node.args[0]
        # The node stands for its operands: a condition, the bounds of a loop, or the arguments of a call.
        elif node.regions or node.op is ops.CALL:
            yield node

    def slice(self, sources: Callable[[Node], Sequence[Node]], within: Node | None = None) -> set[Node]:
        """Returns the nodes to recompute for the reverse of the whole kernel, or of one trip of the loop `within`.

        `sources` gives the nodes from which the adjoint computes a node, as for `Structure.slice`.
        """
        structure = self.structure
        swept = [node for node in self.swept if within is None or structure.contains(within, node)]
        return structure.slice([value for node in swept for value in self.of(node)], sources, within)
