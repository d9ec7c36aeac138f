"""Keeps a variable that the kernel returns in the result's own cell, which the host zeroes before each launch.

On a GPU, serial code before or after a parallel loop costs a launch of its own. Here the pass saves two launches:

    total = 0.0
    parallel i: total += x[i]   =>   parallel i: result += x[i]
    result = total

Requires: slots forwarded.
Ensures: if a parallel loop writes the variable, neither its first store of zero nor its copy to the result remains.
"""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, Property, accesses, walk, writes
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.LOGICAL])
def accumulate_in_results(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Moves each slot that a parallel loop writes, and whose final value a result gets, into that result's cell."""
    if not kernel.results:
        return kernel
    uses, outermost = accesses(kernel.body), set(kernel.body)
    shared = {node.attr for loop in kernel.nodes() if loop.op is ops.PARALLEL for node in walk([loop]) if writes(node)}
    result_cells: dict[Buffer, tuple[Buffer, tuple[Node, ...]]] = {}
    dropped: set[Node] = set()
    for store in (store for result in kernel.results for store in _sole_stores(uses.get(result, []), outermost)):
        load = store.args[-1]
        if load.op is not ops.LOAD or not load.attr.is_slot or load.attr not in shared or load.attr in result_cells:
            continue
        nodes = uses[load.attr]
        if any(map(writes, nodes[nodes.index(load) :])):  # A later write to the slot would change the result.
            continue
        result_cells[load.attr] = store.attr, store.indices
        dropped.add(store)
        if nodes[0] in outermost and _stores_zero(nodes[0]):
            dropped.add(nodes[0])
        lowering.remark(store, f"`{load.attr.name}` is kept in the cell that returns it")
    return simplify(_ResultMover(result_cells, dropped).kernel(kernel), lowering) if result_cells else kernel


def _sole_stores(nodes: list[Node], outermost: set[Node]) -> list[Node]:
    """Returns a result's accesses if all are unconditional stores to distinct, constant cells, and otherwise []."""
    if any(node.op is not ops.STORE or node not in outermost for node in nodes):
        return []
    if any(index.op is not ops.CONST for node in nodes for index in node.indices):
        return []
    cells = {tuple(int(index.attr) for index in node.indices) for node in nodes}
    return nodes if len(cells) == len(nodes) else []


def _stores_zero(node: Node) -> bool:
    """Returns whether a node stores a constant whose bits are all zero, which those of -0.0 are not."""
    return node.op is ops.STORE and node.args[-1].op is ops.CONST and not node.attr.type.to_bits(node.args[-1].attr)


class _ResultMover(Rewriter):
    """Redirects the accesses of each chosen slot to its cell of a result, and removes the `dropped` stores."""

    def __init__(self, result_cells: dict[Buffer, tuple[Buffer, tuple[Node, ...]]], dropped: set[Node]) -> None:
        super().__init__()
        self.result_cells, self.dropped = result_cells, dropped

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node in self.dropped:
            return None
        if node.op.effect in ops.ACCESSES and node.attr in self.result_cells:
            result, indices = self.result_cells[node.attr]
            return self.b.emit(node.op, node.type, (*indices, *args), result, node.hints)
        return self.copy(node, args)
