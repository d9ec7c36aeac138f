"""Privatisation: gives each block a copy, in shared memory, of a small array that the loop only accumulates into.

In a histogram, many threads make atomics on a few cells of global memory. Atomics on shared memory are much cheaper:

    parallel i:                         clear `copy`; barrier
        atomic_add bins[x[i]], 1   =>   parallel i: atomic_add copy[x[i]], 1
                                        barrier; for each changed cell k: atomic_add bins[k], copy[k]

Requires: atomics relaxed.
Ensures: the block clears its copy before the loop, and afterwards applies one atomic for each cell that has changed. If
the array's size is known only at launch, the original atomics remain in a branch, for an array that does not fit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from quadrants_codegen.analysis.sharing import Sharing, combining_op
from quadrants_codegen.gpu.grid import block_dim_of, bytes_of
from quadrants_codegen.gpu.lockstep import spare_shared_bytes
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, accesses, const, extent, parallel_loop
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, i64, unsigned
from quadrants_codegen.passes.atomics import identity, is_identity, remark_on
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_BYTES = 8 << 10  # For all the copies of a block together. With more, a multiprocessor would hold fewer blocks.
_GUESSED_CELLS = 1024  # The size of the copy for an array whose size is known only at launch.
_MOST_THREADS = 1 << 18  # About what the largest GPUs run at once. Each further block would only add a merge.


class _SharedCopy(NamedTuple):
    """A block's private copy of an array, flattened to one axis, and the op that accumulates into it."""

    cells: Buffer
    op: Op


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def privatise_in_shared(kernel: Kernel, lowering: Lowering) -> Kernel:
    task = kernel.body
    loop = parallel_loop(task)
    if not loop or not any(map(combining_op, kernel.nodes())):
        return kernel
    sharing = lowering.sharing(kernel, loop)
    copies = {}
    room = min(_MOST_BYTES, spare_shared_bytes(task, lowering))
    for array, nodes in accesses(task).items():
        if not (op := _accumulating_op(array, nodes, sharing, lowering)):
            continue
        cells = Buffer(array.name, array.type, Space.SHARED, (_GUESSED_CELLS if None in array.shape else array.cells,))
        if cells.cells and bytes_of([cells]) <= room:
            room -= bytes_of([cells])
            copies[array] = _SharedCopy(cells, op)
            limit = f", if the array has at most {cells.cells:,} cells" if None in array.shape else ""
            for atomic in nodes:
                remark_on(atomic, f"goes to a copy in shared memory{limit}", lowering)
    return _SharedPrivatiser(copies, block_dim_of(task, lowering)).kernel(kernel) if copies else kernel


def _accumulating_op(array: Buffer, nodes: list[Node], sharing: Sharing, lowering: Lowering) -> Op | None:
    """Returns the one op by which the loop updates the array, or None if a private copy would be wrong or useless.

    `nodes` are all of the task's accesses to the array, and none may be outside the loop.
    """
    op, rules = combining_op(nodes[0]), lowering.target.rules
    if not op or array.space is Space.SHARED or nodes != sharing.accesses.get(array) or not array.shape:
        return None
    if any(combining_op(node) is not op or sharing.reason_not_to_delay(node) for node in nodes):
        return None
    # An array that is indexed by the loop's index is as long as the loop, so few iterations share a cell.
    if any(index in sharing.affine for node in nodes for index in node.indices):
        return None
    # With a compare-and-swap of the right width, every atomic can be legalised in shared memory.
    has_atomics = array.type.bits >= 32 and (ops.ATOMIC_CAS, unsigned(array.type.bits), Space.SHARED) in rules
    return op if has_atomics else None


class _SharedPrivatiser(Rewriter):
    """Redirects the atomics to the copies, and adds the code that clears the copies and merges them."""

    def __init__(self, copies: dict[Buffer, _SharedCopy], block_dim: int) -> None:
        super().__init__()
        self.copies, self.block_dim = copies, block_dim
        self.sizes: dict[Buffer, Node] = {}  # The number of cells in each copy, which is 0 if the array does not fit.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.PARALLEL:
            self.loop(node, args)
        elif node.op.effect in ops.ACCESSES and node.attr in self.copies:
            self.update(node, args)
        else:
            return self.copy(node, args)
        return None

    def loop(self, loop: Node, args: tuple[Node, ...]) -> None:
        """Emits the parallel loop, with the clearing of the copies before it and their merging after it."""
        b = self.b
        for array, (cells, op) in self.copies.items():
            size = const(i64, 1)
            for axis in range(len(array.shape)):
                size = b(ops.MUL, size, extent(array, axis))
            self.sizes[array] = b.cast(b(ops.SELECT, b(ops.LE, size, cells.cells), size, 0), i32)
            with self.each_cell(array) as offset:
                b.store(cells, identity(op, array.type), [offset])
        b.emit(ops.BLOCK_BARRIER)
        most_blocks = min(loop.attr.most_blocks or _MOST_THREADS, _MOST_THREADS // self.block_dim)
        self.copy(loop, args).attr = replace(loop.attr, most_blocks=most_blocks)
        b.emit(ops.BLOCK_BARRIER)
        for array, (cells, op) in self.copies.items():
            with self.each_cell(array) as offset:
                total = b.load(cells, [offset])
                with b.when(b(ops.NOT, is_identity(b, op, total))):
                    b.access(ops.ATOMIC_OF[op], array, self.indices(array, offset), total)

    @contextmanager
    def each_cell(self, array: Buffer) -> Iterator[Node]:
        """Opens a loop in which the block's threads share out the cells of the array's copy. Yields the offset."""
        b = self.b
        position = b.variable("cell", b.emit(ops.THREAD, i32))
        with b.nested(ops.LOOP, hints=(Hint.BOOKKEEPING,)):
            offset = b.load(position)
            b.exit_if(b(ops.LE, self.sizes[array], offset))
            b.store(position, b(ops.ADD, offset, self.block_dim))
            yield offset

    def indices(self, array: Buffer, offset: Node) -> list[Node]:
        """Returns the indices in the array of the cell that has this offset in the copy."""
        b, indices = self.b, []
        for axis in range(len(array.shape) - 1, 0, -1):
            length = b(ops.MAX, b.cast(extent(array, axis), i32), 1)
            rows = b(ops.QUOTIENT, offset, length)
            indices.append(b(ops.SUB, offset, b(ops.MUL, rows, length)))
            offset = rows
        return [offset, *reversed(indices)]

    def update(self, atomic: Node, args: tuple[Node, ...]) -> None:
        """Emits an atomic on the copy, and the original atomic for a launch in which the array does not fit."""
        b, array = self.b, atomic.attr
        with b.when(b(ops.NE, self.sizes[array], 0)) as fits:
            offset = const(i32, 0)
            for axis, index in enumerate(args[:-1]):
                offset = b(ops.ADD, b(ops.MUL, offset, b.cast(extent(array, axis), i32)), b.cast(index, i32))
            b.access(atomic.op, self.copies[array].cells, [offset], args[-1])
        if None in array.shape:
            with b.otherwise(fits):
                self.copy(atomic, args)
