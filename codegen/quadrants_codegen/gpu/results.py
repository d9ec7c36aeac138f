"""Keep a variable that the kernel returns in the result's own cell, which the host zeroes before each launch.

On a GPU, serial code between parallel loops costs a launch of its own. `total = 0.0` before a loop and `return total`
after it would each be such a task. Requires: slots forwarded. Ensures: neither remains, if the variable is one that
a parallel loop writes.
"""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, Property, accesses, walk, writes
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.LOGICAL])
def accumulate_in_results(kernel: Kernel, lowering: Lowering) -> Kernel:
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
        if any(map(writes, nodes[nodes.index(load) :])):
            continue
        result_cells[load.attr] = store.attr, store.indices
        dropped.update([store, nodes[0]] if nodes[0] in outermost and _stores_zero(nodes[0]) else [store])
        lowering.remark(store, f"`{load.attr.name}` is kept in the cell that returns it")
    return simplify(_ResultMover(result_cells, dropped).kernel(kernel), lowering) if result_cells else kernel


def _sole_stores(nodes: list[Node], outermost: set[Node]) -> list[Node]:
    """A result's accesses, if they always run and each stores a cell of its own."""
    is_plain = all(node.op is ops.STORE and node in outermost for node in nodes)
    is_constant = all(index.op is ops.CONST for node in nodes for index in node.indices)
    cells = {tuple(int(index.attr) for index in node.indices) for node in nodes if is_constant}
    return nodes if is_plain and len(cells) == len(nodes) else []


def _stores_zero(node: Node) -> bool:
    """-0.0 does not count, since its bits are not zeros."""
    return node.op is ops.STORE and node.args[-1].op is ops.CONST and not node.attr.type.to_bits(node.args[-1].attr)


class _ResultMover(Rewriter):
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
