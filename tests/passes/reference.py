"""Interprets IR of any stage, by rewriting what the interpreter does not know in terms of what it does.

The CPU's ops get the meaning that they have for one worker, a vector becomes scalars, and a GPU's task becomes a
parallel loop over its threads.
"""

import contextlib
import io
from dataclasses import replace

import numpy as np

from quadrants._devices.python import PythonTarget
from quadrants_codegen.abi import DETAILS, STATUS
from quadrants_codegen.cpu.ops import PUSH, row_of
from quadrants_codegen.cuda.target import CudaTarget
from quadrants_codegen.gpu.parallel import lower_parallel
from quadrants_codegen.gpu.prints import LOG, read_log
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, ParallelOptions, Space
from quadrants_codegen.ir.interpreter import Fault, Interpreter
from quadrants_codegen.ir.nodes import const, slot, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, i64, u1, u32, u64
from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.target import Lowering
from tests.passes.scalars import Scalars

SEED = 1234567
_PIECE = 5  # Iterations that the pool hands out at once. It divides no row of the cases, so pieces span rows.
_COPY_CELLS = 64


def interpret(kernel, arguments, messages, grid=None):
    """Gives the global arrays by name, the text that was `printed`, and that of the `failure`."""
    values = iter(arguments)
    scalars = [node.type.to_bits(node.type.convert(next(values))) for node in kernel.scalars]
    arrays = {
        buffer: np.array(next(values) if buffer.space is Space.GLOBAL else np.zeros(buffer.shape), buffer.type.dtype)
        for buffer in (*kernel.buffers, *kernel.results)
    }
    assert next(values, None) is None, "there are more arguments than parameters"
    plain = _Plain(arrays, grid).whole(Scalars().kernel(inline_calls(kernel, Lowering(PythonTarget()))))
    failure, views = "", [array.reshape(-1) if array.ndim else array for array in arrays.values()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            Interpreter(replace(plain, buffers=list(arrays))).run(scalars, views, SEED)
        except Fault as fault:
            failure = str(fault)
    if arrays.get(STATUS):
        failure = messages[arrays[STATUS] - 1].render(arrays[DETAILS].tolist())
    logged = "".join(read_log(messages.__getitem__, arrays[LOG][:100].tolist())) if LOG in arrays else ""
    outcome = {buffer.name: array for buffer, array in arrays.items() if buffer.space is Space.GLOBAL}
    outcome |= {buffer.name: arrays[buffer] for buffer in kernel.results}
    return outcome | {"printed": output.getvalue() + logged, "failure": failure}


class _Plain(Rewriter):
    """Each `on_` method gives the meaning of the op of that name."""

    def __init__(self, arrays, grid):
        super().__init__()
        self.arrays, self.grid = arrays, grid
        self.own = {}  # What stands for each of the worker's shared buffers.
        self.row = None  # The bounds of the last axis, if the parallel loop runs once for each row.
        self.claimed = slot("claimed", i64)

    def whole(self, kernel):
        has_loop = any(node.op is ops.PARALLEL for node in kernel.body)
        if not self.grid or (has_loop and len(kernel.body) == 1):
            return self.kernel(kernel)
        if has_loop:  # Each thread of a GPU also runs the code around the loop.
            kernel = lower_parallel.rewrite(kernel, Lowering(CudaTarget()))
        blocks, self.block_dim = self.grid
        bounds = const(i32, 0), const(i32, blocks * self.block_dim)
        with self.b.nested(ops.PARALLEL, bounds, ParallelOptions(self.block_dim)):
            self.inline(kernel.body)
        return replace(kernel, body=self.b.region)

    def visit(self, node, args):
        args = tuple(map(self.word, args))
        if meaning := getattr(self, f"on_{node.op.name}", None):
            return meaning(node, *args)
        if node.op.effect in ops.ACCESSES and node.attr in self.own:
            return self.b.emit(node.op, node.type, args, self.own[node.attr])
        if node.op.effect in ops.ACCESSES and node.attr in self.arrays and len(node.indices) > 1:
            return self.b.emit(
                node.op, node.type, (self.offset(node.attr, args), *args[len(node.indices) :]), node.attr
            )
        return self.copy(node, args)

    def offset(self, buffer, indices):
        """The interpreter gets flat arrays, since a pass may let an index pass the extent of its axis."""
        b, offset = self.b, const(i64, 0)
        for index, extent in zip(indices, self.arrays[buffer].shape):
            offset = b(ops.ADD, b(ops.MUL, offset, extent), b.cast(index, i64))
        return offset

    def word(self, node):
        role, buffer, axis = node.attr if node.op is ops.ARGUMENT else ("", None, 0)
        if role in ("extent", "stride"):
            array = self.arrays[buffer]
            return const(i64, array.shape[axis] if role == "extent" else array.strides[axis] // array.itemsize)
        return const(node.type, 0) if role == "first_message" else node

    def require(self, condition, text):
        with self.b.when(self.b(ops.NOT, condition)):
            self.b.emit(ops.FAIL, attr=Message((text,)))

    def on_parallel(self, node, *bounds):
        b, self.block_dim = self.b, getattr(node.attr, "block_dim", None)
        if row_of([node]):
            *outer, begin, end = bounds
            self.row, self.block_dim = (begin, end), 1
            bounds = (*outer, begin, b(ops.MIN, b(ops.ADD, begin, 1), end))
        for push in (inner for inner in walk([node]) if inner.op is PUSH):
            self.own |= {old: replace(old, space=Space.LOCAL) for old in (push.attr.length, *push.attr.columns)}
        with b.nested(ops.PARALLEL, bounds, ParallelOptions(self.block_dim)):
            self.inline(node.regions[0])

    def on_iteration(self, node):
        length = self.b.cast(self.b(ops.SUB, *self.row[::-1]), i64) if self.row else 1
        return self.b(ops.MUL, self.copy(node, ()), length)

    def on_report(self, node, *fields):
        """The interpreter ends the launch at a failure, so only the cases whose last lane fails can be compared."""
        self.b.emit(ops.FAIL, args=fields, attr=node.attr)

    # ------------------------------------------------------------ the CPU

    def on_row_end(self, node):
        return self.row[1]

    def on_lowest_bit(self, node, bits):
        b = self.b
        return b.cast(b(ops.POPCNT, b(ops.AND, b(ops.NOT, bits), b(ops.SUB, bits, 1))), i64)

    def on_accumulation_range(self, node, first, last):
        """It only tells a later pass something."""

    def on_fork(self, node, iterations):
        """It claims that there is a second worker, so that arrays are copied. That worker never gets a piece."""
        self.iterations = iterations
        self.b.store(self.claimed, 0)
        return const(i64, 2)

    def on_pool(self, node, *args):
        b = self.b
        if node.attr == "next_stripe":
            return b(ops.SELECT, b(ops.LT, *args), args[0], -1)
        claimed = b.load(self.claimed)
        if node.attr == "piece_end":
            return b(ops.MIN, claimed, self.iterations)
        b.store(self.claimed, b(ops.ADD, claimed, _PIECE))
        return b(ops.SELECT, b(ops.LT, claimed, self.iterations), claimed, -1)

    def on_wait(self, node, since):
        return since

    def on_allocate(self, node, begin, end, value):
        self.require(self.b(ops.LT, begin, end), "The arguments of this case must make a copy worth its cost.")
        copy = self.own[node.attr[0]] = Buffer("copy", value.type, Space.LOCAL, (_COPY_CELLS,))
        with self.b.count(begin, end) as cell:
            self.b.store(copy, value, [cell])
        return end

    def on_burn(self, node, fuel):
        """Nothing interrupts the interpreter."""

    def on_return(self, node, *results):
        """A function is compared by what it does to its arrays."""

    def on_first_active(self, node, value):
        return value

    def on_each_lane(self, node):
        self.inline(node.regions[0])

    def on_add_run(self, node, offset, *values):
        for number, value in enumerate(values):
            self.b.access(ops.ATOMIC_ADD, self.own[node.attr], [self.b(ops.ADD, offset, number)], value)

    def on_push(self, node, *values):
        b, length = self.b, self.b.load(self.own[node.attr.length])
        for column, value in zip(node.attr.columns, values):
            b.store(self.own[column], value, [length])
        b.store(self.own[node.attr.length], b(ops.ADD, length, 1))

    # ------------------------------------------------------------ GPUs

    def on_thread(self, node):
        return self.b.cast(self.b(ops.FLOOR_MOD, self.b.emit(ops.ITERATION, i64), self.block_dim), i32)

    def on_block_index(self, node):
        return self.b.cast(self.b(ops.FLOOR_DIV, self.b.emit(ops.ITERATION, i64), self.block_dim), i32)

    def on_block_count(self, node):
        return const(i32, self.grid[0])

    def on_block_dim(self, node):
        return const(i32, self.block_dim)

    def on_member_mask(self, node, mask):
        present = self.b.cast(self.b.emit(ops.BALLOT, u64, (const(u1, True),)), u32)
        self.require(self.b(ops.EQ, mask, present), "The mask does not name the lanes that are here.")
