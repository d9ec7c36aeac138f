"""The grid of blocks that runs a task: the ops that locate a thread in it, its size, and its limits on memory."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from quadrants_codegen.analysis.sharing import communicates
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, Region, accesses, axes, const, parallel_loop
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import i32, i64, void
from quadrants_codegen.target import Lowering, Unsupported

# Every GPU target has rules for these, and for `thread`.
BLOCK_INDEX = Op("block_index", Effect.POSITION, 0, (void,), i32)
BLOCK_COUNT = Op("block_count", Effect.POSITION, 0, (void,), i32)

DEFAULT_BLOCK_DIM = 128

# One instruction of the small program by which the host counts a loop's iterations. It is ("const", value),
# ("argument", word, bits, is_signed), or an op's name followed by the numbers of the earlier steps that are its
# operands.
Step = tuple[Any, ...]

# The count only sizes a grid, and any grid gives the right answer, so these may ignore wrapping and rounding.
_ESTIMATES: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "cast": int,
    "floor_div": lambda a, b: a // b if b else 0,
    "trunc_div": lambda a, b: a // b if b else 0,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "select": lambda condition, a, b: a if condition else b,
}


class Grid(NamedTuple):
    """What the host needs in order to choose the number of blocks for a task.

    A `Grid` is plain data, since it is kept on disk with the code. A serial task is one iteration in a block of one
    thread.
    """

    block_dim: int
    steps: tuple[Step, ...]  # These compute the number of iterations. There are none if that depends on device memory.
    communicates: bool  # Whether a block may wait for an earlier one, which must then not be queued behind it.

    def iterations(self, words: Sequence[int]) -> int | None:
        """Estimates the number of iterations of a launch with these words. Returns None if the host cannot tell."""
        values: list[int] = []
        for name, *operands in self.steps:
            if name == "const":
                values.append(operands[0])
            elif name == "argument":
                word, bits, is_signed = operands
                value = words[word]
                if is_signed:
                    value -= value >> (bits - 1) << bits  # The word is zero-extended, so this extends its sign.
                values.append(value)
            else:
                values.append(_ESTIMATES[name](*[values[operand] for operand in operands]))
        return values[-1] if values else None


def block_dim_of(task: Region, lowering: Lowering) -> int:
    """Returns the number of threads in each block of a task. Raises `Unsupported` if the target allows fewer."""
    loop, target = parallel_loop(task), lowering.target
    block_dim: int = (loop.attr.block_dim or min(DEFAULT_BLOCK_DIM, target.max_block_dim)) if loop else 1
    if loop and block_dim > target.max_block_dim:
        cause = f"block_dim is {block_dim}, but {target.name} allows {target.max_block_dim} threads in a block."
        raise Unsupported(cause, loop.position)
    return block_dim


def plan_grid(task: Region, lowering: Lowering) -> Grid:
    """Returns the `Grid` of a task whose parallel loop has not been lowered yet."""
    loop, block_dim = parallel_loop(task), block_dim_of(task, lowering)
    if loop is None:
        return Grid(1, (("const", 1),), False)
    b = Builder()
    total = const(i64, 1)
    for begin, end in axes(loop):
        total = b(ops.MUL, total, b(ops.MAX, b(ops.SUB, b.cast(end, i64), b.cast(begin, i64)), 0))
    if loop.attr.most_blocks:
        total = b(ops.MIN, total, loop.attr.most_blocks * block_dim)
    steps: list[Step] = []
    known = _add_steps(total, steps, {}, lowering) is not None
    waits = communicates(loop)
    if waits and loop.attr.most_blocks:
        # A block may then run several groups of iterations, so the device must start no more blocks than it holds at
        # once. That is what it does for a grid without steps.
        known = False
    return Grid(block_dim, tuple(steps) if known else (), waits)


def _add_steps(node: Node, steps: list[Step], done: dict[Node, int | None], lowering: Lowering) -> int | None:
    """Appends to `steps` those that compute `node`. Returns the last one's number, or None if the host cannot do it.

    `done` records the answer for each node, so that a value with several uses is computed once.
    """
    if node not in done:
        step: Step = (None,)  # A None in a step marks it as unknown, and so each step that uses it.
        if node.type.is_float:
            pass
        elif node.op is ops.CONST:
            step = ("const", int(node.attr))
        elif node.op is ops.ARGUMENT:
            step = ("argument", lowering.words[node.attr], node.type.bits, node.type.is_signed)
        # Such a `select` empties the loop after a failure or a `leave`. The estimate takes the usual bound.
        elif node.op is ops.SELECT and Hint.RARE in node.hints:
            return _add_steps(node.args[2], steps, done, lowering)
        elif node.op.name in _ESTIMATES:
            step = (node.op.name, *(_add_steps(arg, steps, done, lowering) for arg in node.args))
        steps.append(step)
        done[node] = None if None in step else len(steps) - 1
    return done[node]


def padded_words(buffer: Buffer) -> int:
    """Returns the size of an array in whole 8-byte words. The padding keeps the next shared array aligned."""
    return max(1, -(-buffer.cells * buffer.type.size // 8))


def arrays_in(region: Region, space: Space) -> dict[Buffer, Node]:
    """Returns the arrays of one memory space that a region uses, each with its first access. Slots are left out."""
    return {
        buffer: nodes[0] for buffer, nodes in accesses(region).items() if buffer.space is space and not buffer.is_slot
    }


def bytes_of(arrays: Iterable[Buffer]) -> int:
    return sum(8 * padded_words(buffer) for buffer in arrays)


def check_memory(task: Region, space: Space, limit: int, backend: str) -> None:
    """Raises `Unsupported` if the task's shared or local arrays take more than `limit` bytes.

    Without this check, drivers crash, or refuse the code without saying why.
    """
    arrays = arrays_in(task, space)
    if (size := bytes_of(arrays)) > limit:
        user = "this loop" if space is Space.SHARED else "each thread"
        cause = f"{user} needs {size:,} bytes of {space.value} memory, but {backend} allows {limit:,}."
        raise Unsupported(cause, arrays[max(arrays, key=padded_words)].position)
