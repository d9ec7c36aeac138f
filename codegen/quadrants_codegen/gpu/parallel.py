"""Rewrites `parallel` as a grid-stride loop, in which each thread steps through the iterations by the grid's size.

    parallel i in 0..n:        i = block_index * block_dim + thread
        body(i)           =>   while i < n: body(i); i += block_count * block_dim

Neighbouring threads take neighbouring iterations, so that accesses coalesce. Any number of blocks gives the right
answer.

A loop with several axes must divide to find its indices, and GPUs divide integers in software. So the stride is rounded
to whole steps of the first axis where that is allowed. A thread then keeps to one *column*: it finds its indices once,
and only the first of them changes from trip to trip.

Requires: exits lowered.
Ensures: no `parallel`, `index` or `iteration` remains. The result may have labelled regions again.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from quadrants_codegen.analysis.sharing import communicates
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.gpu.grid import BLOCK_COUNT, BLOCK_INDEX, arrays_in, block_dim_of
from quadrants_codegen.gpu.lockstep import Lockstep
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.extents import count_iterations, extents_of
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, accesses, axes, const, parallel_loop, slot, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import Type, i32, i64, u1, u32, u64
from quadrants_codegen.target import Lowering, compiler_pass

_LARGE_BODY = 500  # In nodes. Beyond this a division hardly counts, and a column would only cost registers.


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE], ensures=[Property.NO_PARALLEL], breaks=[Property.NO_LEAVE])
def lower_parallel(kernel: Kernel, lowering: Lowering) -> Kernel:
    if not (loop := parallel_loop(kernel.body)):
        return kernel
    outer_buffers = accesses([node for node in kernel.body if node is not loop])
    by_columns = _suits_columns(loop)
    if by_columns:
        lowering.remark(loop, "each thread keeps to one column, and steps along the first axis")
    return _GridStrideLoop(block_dim_of(kernel.body, lowering), outer_buffers, by_columns).kernel(kernel)


def _suits_columns(loop: Node) -> bool:
    """Returns whether each thread should keep to one column.

    Columns change which iterations share a block and which come first, so the loop must not be able to observe either.
    """
    nodes = list(walk([loop]))
    if len(axes(loop)) == 1 or len(nodes) > _LARGE_BODY or any(node.op in (ops.LANE, ops.THREAD) for node in nodes):
        return False
    return not communicates(loop) and not waiting_loops([loop])


class _GridStrideLoop(Rewriter):
    """Replaces the parallel loop by one of three forms of grid-stride loop: plain, by columns or by blocks."""

    iteration: Node  # The number of the current iteration, as a u64.
    indices: list[Node]  # The loop's indices in that iteration.

    def __init__(self, block_dim: int, outer_buffers: Container[Buffer], keeps_columns: bool) -> None:
        super().__init__()
        self.block_dim, self.keeps_columns = block_dim, keeps_columns
        self.outer_buffers = outer_buffers  # The code around the loop uses these buffers, so they outlive a trip.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.INDEX:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is ops.ITERATION:
            return self.b.cast(self.iteration, i64)
        if node.op is not ops.PARALLEL:
            return self.copy(node, args)
        b = self.b
        self.begins, self.extents = args[::2], extents_of(b, args)
        self.total = b.cast(count_iterations(b, args, self.extents), u64)
        # `first` is this block's first iteration, and `stride` is the number of threads in the grid.
        first, stride = (b(ops.MUL, b.cast(b.emit(op, i32), u64), self.block_dim) for op in (BLOCK_INDEX, BLOCK_COUNT))
        if node.attr.most_blocks:  # The host may start more blocks than this, if it cannot count the iterations.
            stride = b(ops.MIN, stride, node.attr.most_blocks * self.block_dim)
            first = b(ops.SELECT, b(ops.LT, first, stride), first, self.total)  # A surplus block starts at the end.
        shares_memory = any(buffer not in self.outer_buffers for buffer in arrays_in([node], Space.SHARED))
        if shares_memory or any(inner.op is ops.BLOCK_BARRIER for inner in walk([node])):
            self.by_blocks(node, first, stride, shares_memory)
        elif self.keeps_columns:
            self.by_columns(node, args, first, stride)
        else:
            with self.strides(first, stride, self.total) as iteration:
                self.body(node, iteration)
        return None

    @contextmanager
    def strides(self, first: Node, stride: Node, end: Node) -> Iterator[Node]:
        """Opens a loop over the thread's iterations below `end`, and yields the iteration's number."""
        b = self.b
        position = b.variable("iteration", b(ops.ADD, first, b.cast(b.emit(ops.THREAD, i32), u64)))
        with b.loop():
            iteration = b.load(position)
            b.exit_if(b(ops.LE, end, iteration))
            b.store(position, b(ops.ADD, iteration, stride))
            yield iteration

    def by_columns(self, loop: Node, bounds: tuple[Node, ...], first: Node, stride: Node) -> None:
        """Emits an outer loop over the thread's columns, and an inner loop along the first axis.

        The outer loop repeats only if there are more columns than threads in the grid.
        """
        b, type = self.b, bounds[0].type
        columns = b.cast(count_iterations(b, bounds[2:], self.extents[1:]), u64)
        # `rows` is how many whole steps of the first axis the grid covers at once. The division is a 32-bit one, which
        # is far quicker.
        threads, width = (b.cast(b(ops.MIN, count, u32.highest), u32) for count in (stride, columns))
        rows = b.cast(b(ops.MAX, b(ops.QUOTIENT, threads, b(ops.MAX, width, 1)), 1), u64)
        rows = b(ops.MIN, b(ops.MIN, rows, type.highest), b.cast(self.extents[0], u64))
        step, covered = b.cast(rows, type), b(ops.MUL, rows, columns)
        with self.strides(first, stride, covered) as start:
            top, *others = self.indices_of(start)
            row, iteration = b.variable("row", top), b.variable("iteration", start)
            is_done = b.variable("is_done", const(u1, False))
            with b.loop():
                b.exit_if(b.load(is_done))
                self.iteration, self.indices = b.load(iteration), [b.load(row), *others]
                b.store(iteration, b(ops.ADD, self.iteration, covered))
                # This tests `end <= row + step`, in a form that cannot wrap.
                b.store(is_done, b(ops.LE, b(ops.SUB, bounds[1], step), self.indices[0]))
                # This sum may wrap in the last trip, but then nothing uses it.
                b.store(row, b(ops.ADD, self.indices[0], step, hints=(Hint.NO_WRAP,)))
                self.inline(loop.regions[0])

    def by_blocks(self, loop: Node, first: Node, stride: Node, shares_memory: bool) -> None:
        """Emits a loop whose trips all threads of a block make together, also those that have no iteration left.

        `shares_memory` says whether the body has shared arrays of its own.
        """
        b, lockstep = self.b, Lockstep()
        position = b.variable("first_iteration", first)
        with b.into([]) as rounds, b.loop():
            base = b.load(position)
            b.exit_if(b(ops.LE, self.total, base))
            b.store(position, b(ops.ADD, base, stride))
            with b.into([]) as body:
                iteration = b(ops.ADD, base, b.cast(b.emit(ops.THREAD, i32), u64))
                b.exit_if(b(ops.LE, self.total, iteration), ops.CONTINUE)
                self.body(loop, iteration)
            b.region += lockstep.body(body)
            if shares_memory:  # The next trip uses the same cells of shared memory.
                b.emit(ops.BLOCK_BARRIER)
        b.region += lockstep.prologue() + rounds

    def body(self, loop: Node, iteration: Node) -> None:
        self.iteration, self.indices = iteration, self.indices_of(iteration)
        self.inline(loop.regions[0])

    def indices_of(self, iteration: Node) -> list[Node]:
        """Returns the loop's indices for the iteration with this number."""
        b = self.b
        if len(self.extents) == 1:
            offsets = [iteration]
        else:  # GPUs divide 64-bit integers in software, many times slower than 32-bit ones.
            slots = [slot("offset", u64) for _ in self.extents]
            with b.when(b(ops.LE, self.total, u32.highest)) as is_small:
                for cell, offset in zip(slots, self.unravel(iteration, u32)):
                    b.store(cell, offset)
            with b.otherwise(is_small):
                for cell, offset in zip(slots, self.unravel(iteration, u64)):
                    b.store(cell, offset)
            offsets = [b.load(cell) for cell in slots]
        return [b(ops.ADD, begin, b.cast(offset, begin.type)) for begin, offset in zip(self.begins, offsets)]

    def unravel(self, iteration: Node, type: Type) -> list[Node]:
        """Returns an iteration's offset along each axis, as u64. The divisions are done in `type`."""
        b = self.b
        rest, offsets = b.cast(iteration, type), []
        for extent in reversed(self.extents[1:]):
            divisor = b(ops.MAX, b.cast(extent, type), 1)
            rows = b(ops.QUOTIENT, rest, divisor)
            offsets.append(b(ops.SUB, rest, b(ops.MUL, rows, divisor)))
            rest = rows
        return [b.cast(offset, u64) for offset in (rest, *reversed(offsets))]
