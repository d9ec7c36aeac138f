"""Moves a thread's large local arrays from its stack frame to scratch memory.

A driver reserves a kernel's stack frame for every thread that the GPU can hold, however few are launched. An H100 holds
270,336 threads, so tiles of 35 KiB would take 9.7 GB. This pass gives each moved array one more axis, for the thread's
number in the grid, and limits the loop to as many blocks as have room. The new axis is the last, so that accesses
coalesce as those to local memory do:

    local a[1000]; a[k] = x   =>   scratch a[1000, threads]; a[k, thread] = x

Ensures: at most `LARGEST_FRAME` bytes of a task's arrays stay local.
"""

import math
from dataclasses import replace

from quadrants_codegen.gpu.grid import BLOCK_INDEX, arrays_in, block_dim_of, bytes_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, accesses, axes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32
from quadrants_codegen.passes.decompositions import plain_update
from quadrants_codegen.target import Lowering, compiler_pass

LARGEST_FRAME = 2 << 10
# The budget for the moved arrays of all of a kernel's loops. Each loop gets at least one block, even beyond it.
_KERNEL_BYTES = 256 << 20


@compiler_pass(requires=[Property.LOGICAL])
def move_large_frames(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Moves the largest arrays of each parallel loop, and those of the serial code, which need no axis for threads."""
    serial = arrays_in(kernel.body, Space.LOCAL)  # The arrays that belong to one parallel loop are taken out below.
    if bytes_of(serial) <= LARGEST_FRAME:
        return kernel
    counts = {array: len(nodes) for array, nodes in accesses(kernel.body).items()}
    moved: dict[Node, list[Buffer]] = {}
    for loop in (node for node in kernel.nodes() if node.op is ops.PARALLEL):
        own = [array for array, nodes in accesses([loop]).items() if array in serial and len(nodes) == counts[array]]
        serial = {array: first for array, first in serial.items() if array not in own}
        if large := _arrays_to_move(own):
            moved[loop] = large
    mover = _FrameMover()
    for loop, arrays in moved.items():
        block_dim = block_dim_of([loop], lowering)
        blocks_with_room = _KERNEL_BYTES // len(moved) // bytes_of(arrays) // block_dim
        blocks = max(1, min(blocks_with_room, _most_blocks(loop, block_dim)))
        mover.grids[loop] = blocks, block_dim
        for array in arrays:
            mover.moved_to[array] = replace(array, space=Space.SCRATCH, shape=(*array.shape, blocks * block_dim))
        lowering.remark(loop, f"its large arrays are in global memory, with room for {blocks * block_dim:,} threads")
    mover.moved_to |= {array: replace(array, space=Space.SCRATCH) for array in _arrays_to_move(list(serial))}
    return mover.kernel(kernel)


def _arrays_to_move(arrays: list[Buffer]) -> list[Buffer]:
    """Returns the largest arrays: as many as must move for the rest to fit in a frame."""
    arrays = sorted(arrays, key=lambda array: bytes_of([array]))
    return [array for count, array in enumerate(arrays, 1) if bytes_of(arrays[:count]) > LARGEST_FRAME]


def _most_blocks(loop: Node, block_dim: int) -> int:
    """Returns how many blocks the loop's iterations fill, or a huge number if its bounds are not constants."""
    if any(bound.op is not ops.CONST for bound in loop.args):
        return i32.highest
    return -(-math.prod(max(0, int(end.attr) - int(begin.attr)) for begin, end in axes(loop)) // block_dim)


class _FrameMover(Rewriter):
    """Redirects the accesses of the moved arrays, and limits the number of blocks of their loops."""

    thread: Node  # The number in the grid of the thread that runs the current loop.

    def __init__(self) -> None:
        super().__init__()
        self.moved_to: dict[Buffer, Buffer] = {}
        self.grids: dict[Node, tuple[int, int]] = {}  # For each loop: the number of blocks, and their size.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node in self.grids:
            blocks, block_dim = self.grids[node]
            with b.nested(node.op, args, replace(node.attr, most_blocks=blocks), node.hints):
                self.thread = b(ops.ADD, b(ops.MUL, b.emit(BLOCK_INDEX, i32), block_dim), b.emit(ops.THREAD, i32))
                self.inline(node.regions[0])
            return None
        if node.op.effect not in ops.ACCESSES or node.attr not in self.moved_to:
            return self.copy(node, args)
        home, rank = self.moved_to[node.attr], len(node.attr.shape)
        if len(home.shape) == rank:  # The array belongs to serial code.
            return b.emit(node.op, node.type, args, home, node.hints)
        args = (*args[:rank], self.thread, *args[rank:])
        # No other thread reaches this thread's column, so atomic and volatile accesses can be plain.
        if node.op.effect is Effect.UPDATE:
            return plain_update(b, Node(node.op, node.type, args, home))
        return b.emit(ops.LOAD if node.op is ops.VOLATILE_LOAD else node.op, node.type, args, home, node.hints)
