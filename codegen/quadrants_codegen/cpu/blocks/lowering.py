"""Block lowering: rewrites a parallel loop whose threads cooperate as a parallel loop over their blocks.

    parallel i (blocks of 4)        =>      parallel block
        shared[thread] = x[i]                   for thread in range(4): local[thread] = x[4 * block + thread]
        barrier                                 for thread in range(4): x[4 * block + thread] = local[3 - thread]
        x[i] = shared[3 - thread]

One iteration now runs a whole block, so shared memory becomes a local array, and its atomics become plain updates.
Usually the block is split at its barriers into loops over its threads (`fission.py`). If a thread may be waiting for
another in a loop, the threads run as coroutines instead (`coroutines.py`).

Requires: random numbers are lowered, and indices are logical.
Ensures: no shared buffer, barrier or subgroup op remains in a parallel loop.
"""

import math
from dataclasses import dataclass, replace

from quadrants_codegen.analysis.waiting import Peers, waiting_loops
from quadrants_codegen.cpu.blocks.coroutines import as_coroutines
from quadrants_codegen.cpu.blocks.fission import in_phases
from quadrants_codegen.cpu.blocks.threads import BARRIERS, SUBGROUP_SIZE, BlockThreads, decompositions
from quadrants_codegen.gpu.grid import block_dim_of, check_memory
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import ParallelOptions, Space
from quadrants_codegen.ir.extents import count_iterations, extents_of
from quadrants_codegen.ir.nodes import (
    Hint,
    Kernel,
    Node,
    Property,
    accesses,
    axes,
    const,
    walk,
)
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u64
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.passes.yields import YIELD, relocated
from quadrants_codegen.target import Lowering, compiler_pass

_SUBGROUP_OPS = (ops.LANE, ops.SHUFFLE, ops.BALLOT)
_SIGNS_OF_WAITING = (ops.BLOCK_FENCE, ops.GRID_FENCE, ops.VOLATILE_LOAD)
_MOST_UNROLLED = 400  # The most nodes that an unrolled loop may have.
_SHORTEST_ROW = 8  # A shorter row of threads would not fill a vector.


@dataclass(frozen=True)
class OverBlocks(ParallelOptions):
    """The attribute of a parallel loop in which each iteration is a whole block.

    Such a loop is not vectorised itself. Its inner loops over threads are the ones to vectorise.
    """


@compiler_pass(requires=[Property.TASK, Property.LOGICAL, Property.NO_RANDOM])
def lower_blocks(kernel: Kernel, lowering: Lowering) -> Kernel:
    loops = {node for node in kernel.nodes() if node.op is ops.PARALLEL and _cooperates(node)}
    return simplify(_BlockLowerer(loops, lowering).kernel(kernel), lowering) if loops else kernel


def _cooperates(loop: Node) -> bool:
    """Returns whether a loop's threads use barriers, subgroups or shared memory, or may wait within their block."""
    used = {node.op for node in walk([loop])}
    if not used.isdisjoint(BARRIERS + _SUBGROUP_OPS) or any(b.space is Space.SHARED for b in accesses([loop])):
        return True
    return bool(loop.attr.block_dim and not used.isdisjoint(_SIGNS_OF_WAITING) and waiting_loops([loop], Peers.BLOCK))


def _factor(value: Node, depth: int = 8) -> int:
    """Returns a known factor of `value`.

    Since integers wrap, only its powers of two are certain. For 0 it returns 0.
    """
    if value.op is ops.CONST:
        return int(value.attr)
    if depth and value.op in (ops.MUL, ops.ADD, ops.SUB, ops.CAST) and value.args[0].type.is_integer:
        factors = [_factor(arg, depth - 1) for arg in value.args]
        return math.prod(factors) if value.op is ops.MUL else math.gcd(*factors)
    return 1


def _row_length(loop: Node, block_dim: int) -> int:
    """Returns the length of the rows in which to walk a block's threads (see `BlockThreads.each`), or 1 for no rows.

    The length is the largest power of two that divides the size of every block, and each large constant by which the
    body may divide a thread's number.
    """
    # These are known factors of the axes' lengths. With several axes, a thread's number is divided by the last length.
    lengths = [math.gcd(_factor(begin), _factor(end)) for begin, end in axes(loop)]
    divisors = lengths[-1:] if len(lengths) > 1 else []
    for node in walk([loop]):
        if node.op in _SUBGROUP_OPS:
            divisors.append(SUBGROUP_SIZE)
        elif node.op.effect is Effect.PURE and node.type.is_integer and node.args[-1].op is ops.CONST:
            number = int(node.args[-1].attr)
            kinds = {ops.FLOOR_DIV: number, ops.FLOOR_MOD: number, ops.AND: number + 1, ops.SHR: 1 << (number & 63)}
            divisors.append(kinds.get(node.op, 0))
    row = math.gcd(block_dim, math.prod(lengths), *(n for n in divisors if n % _SHORTEST_ROW == 0))
    # `row & -row` is the largest power of two that divides `row`.
    return row & -row if row % _SHORTEST_ROW == 0 else 1


def _is_worth_unrolling(loop: Node) -> bool:
    """Returns whether a loop is a short, straight one over shared memory, with constant bounds.

    Such a loop would keep the loop over threads from being innermost, and so from being vectorised.
    """
    if loop.op is not ops.FOR or any(bound.op is not ops.CONST for bound in loop.args):
        return False
    begin, end = (int(bound.attr) for bound in loop.args)
    trips = end - begin
    body = loop.regions[0]
    is_straight = all(node.op.effect in (Effect.PURE, Effect.READ, Effect.WRITE) for node in body)
    return is_straight and trips * len(body) <= _MOST_UNROLLED and any(b.space is Space.SHARED for b in accesses(body))


class _BlockLowerer(Rewriter):
    """Replaces each of the given parallel loops by a loop over its blocks."""

    def __init__(self, loops: set[Node], lowering: Lowering) -> None:
        super().__init__()
        self.loops, self.lowering = loops, lowering

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Copies a node, or emits the loop over blocks if the node is one of the given loops."""
        if node not in self.loops:
            return self.copy(node, args)
        b, lowering = self.b, self.lowering
        check_memory([node], Space.SHARED, lowering.target.shared_bytes, lowering.target.name)
        block_dim = block_dim_of([node], lowering)
        extents = extents_of(b, args)
        total = count_iterations(b, args, extents)
        blocks = b(ops.QUOTIENT, b(ops.ADD, total, block_dim - 1), block_dim)
        waiting = set(waiting_loops([node], Peers.BLOCK))
        with b.nested(ops.PARALLEL, (const(i64, 0), blocks), OverBlocks(1, node.attr.threads)):
            first = b(ops.MUL, b.emit(ops.INDEX, i64, attr=0), block_dim)
            # Every block is full if `block_dim` divides the number of iterations. A factor that is not a power of two
            # may not survive wrapping, so it is trusted only if that number is a constant.
            is_full = math.prod(math.gcd(*map(_factor, axis)) for axis in axes(node)) % block_dim == 0
            is_full &= block_dim.bit_count() == 1 or total.op is ops.CONST
            count = const(i32, block_dim) if is_full else b.cast(b(ops.MIN, b(ops.SUB, total, first), block_dim), i32)
            threads = BlockThreads(block_dim, count, _row_length(node, block_dim))
            thread_body = _ThreadBody(self.values, block_dim, first, list(zip(args[::2], extents)), waiting)
            run_block = as_coroutines if waiting else in_phases
            body = run_block(thread_body.region(node.regions[0]), threads)
            shared = [buffer for buffer in accesses(body) if buffer.space is Space.SHARED]
            b.region += relocated(body, {buffer: replace(buffer, space=Space.LOCAL) for buffer in shared}, ())
        way = "thread by thread, since one may wait for another" if waiting else "as loops from barrier to barrier"
        lowering.remark(node, f"each block of {block_dim} runs {way}")
        return None


class _ThreadBody(Rewriter):
    """Rewrites the body of one thread, so that it depends on other threads only through `thread`, barriers and `yield`.

    Indices are computed from the thread's number, subgroup ops go through memory, and each waiting loop yields.
    """

    def __init__(
        self, values: dict[Node, Node], block_dim: int, first: Node, ranges: list[tuple[Node, Node]], waiting: set[Node]
    ) -> None:
        super().__init__()
        self.values = dict(values)
        self.first, self.ranges, self.waiting = first, ranges, waiting
        self.block_dim = block_dim
        self.decompositions = decompositions(block_dim)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op.effect is Effect.POSITION and node.op is not ops.THREAD:
            return self.position(node)
        if node in self.waiting:
            with b.loop():
                b.emit(YIELD)
                self.inline(node.regions[0])
            return None
        if _is_worth_unrolling(node):
            for index in range(*(int(bound.attr) for bound in args)):
                self.values[node] = const(node.type, index)
                self.inline(node.regions[0])
            return None
        for decomposition in self.decompositions:
            if node.op in decomposition.ops and decomposition.applies(node):
                return decomposition.build(b, Node(node.op, node.type, args, node.attr))
        return self.copy(node, args)

    def position(self, node: Node) -> Node:
        """Computes a `lane`, `iteration` or `index` node from the thread's number and the block's first iteration."""
        b = self.b
        thread = Term(b, b.emit(ops.THREAD, i32))
        if node.op is ops.LANE:
            return b(ops.AND, thread.node, SUBGROUP_SIZE - 1, hints=(Hint.OWN_LANE,))
        first = Term(b, self.first).cast(u64)
        thread = thread.cast(u64)
        if self.block_dim.bit_count() == 1:  # This form shows LLVM which bits come from the thread's number.
            offset = first | (thread & (self.block_dim - 1))
        else:
            offset = first + thread
        if node.op is ops.ITERATION:
            return offset.cast(i64).node
        extents = [offset.apply(ops.MAX, Term(b, extent).cast(u64), 1) for _, extent in self.ranges]
        for extent in extents[node.attr + 1 :]:
            offset = offset.apply(ops.QUOTIENT, offset, extent)
        if node.attr:
            offset -= offset.apply(ops.QUOTIENT, offset, extents[node.attr]) * extents[node.attr]
        return b(ops.ADD, self.ranges[node.attr][0], offset.cast(node.type).node)
