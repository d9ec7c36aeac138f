"""Row formation: gives each parallel loop an inner loop along its last axis, the *row*, which the vectoriser works on.

    parallel i, j       =>      parallel i, first
        body(i, j)                  for j in range(first, row_end) {Row}
                                        body(i, j)

Requires: the passes that all targets share have run, and no `leave` remains.
Ensures: the region of the `parallel` runs once for each row, and in it `index` and `iteration` refer to the row's first
iteration. The region holds one `for` whose attribute is a `Row`.
"""

from dataclasses import replace

from quadrants_codegen.cpu.ops import ROW_END, Row, row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, Property, axes, parallel_loop
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.passes.atomics import reduce_in_registers
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def form_rows(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _RowFormer().kernel(kernel)


class _RowFormer(Rewriter):
    """Wraps the parallel loop's body in a row, and computes `index` and `iteration` from the row's counter."""

    indices: list[Node]
    iteration: Node

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.INDEX:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is ops.ITERATION:
            return self.iteration
        if node.op is not ops.PARALLEL:
            return self.copy(node, args)
        b = self.b
        with b.nested(ops.PARALLEL, args, node.attr):
            *outer, begin = (b.emit(ops.INDEX, first.type, attr=axis) for axis, (first, _) in enumerate(axes(node)))
            origin = b(ops.SUB, b.emit(ops.ITERATION, i64), b.cast(begin, i64))
            with b.nested(ops.FOR, (begin, b.emit(ROW_END, begin.type)), Row()) as index:
                self.indices = [*outer, index]
                self.iteration = b(ops.ADD, origin, b.cast(index, i64))
                self.inline(node.regions[0])
        return None


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def reduce_rows(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Accumulates in a register for each atomic whose cell depends on the outer axes alone, as in `sums[i] += x[i, j]`.

    The atomic is then applied once, after the row.
    """
    loop, row = parallel_loop(kernel.body), row_of(kernel.body)
    if not (loop and row and len(axes(loop)) > 1):
        return kernel
    return replace(kernel, body=reduce_in_registers(kernel.body, lowering.sharing(kernel, row), lowering))
