"""The threads of one block, which one worker runs, and the emulation of their subgroup ops through memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i32, u32, u64
from quadrants_codegen.passes.decompositions import Decomposition, plain_update

SUBGROUP_BITS = 5
SUBGROUP_SIZE = 1 << SUBGROUP_BITS

BARRIERS = (ops.SUBGROUP_BARRIER, ops.BLOCK_BARRIER)


class BlockThreads(NamedTuple):
    """The threads of the block that an iteration runs."""

    block_dim: int
    present: Node  # How many of the threads have an iteration. The last block may have fewer than `block_dim`.
    # The length of the rows in which `each` walks the threads. It is a power of two that divides `present` in every
    # block.
    row: int

    def array(self, name: str, type: Type, shape: tuple[int | None, ...] = ()) -> Buffer:
        """Returns a local array with a copy of `shape` for each thread, whose number is the last index."""
        return Buffer(name, type, Space.LOCAL, (*shape, self.block_dim))

    @contextmanager
    def each(self, b: Builder) -> Iterator[Node]:
        """Emits a loop over the threads, and yields the thread's number.

        A kernel that was written for a GPU finds its place in a tile by `thread // 16` and `thread % 16`. The loop is
        therefore a nest over rows and columns, and builds the number from their bits. LLVM can then see which accesses
        are contiguous.
        """
        zero = const(i32, 0)
        if self.row == 1:
            with b.nested(ops.FOR, (zero, self.present), hints=(Hint.BOOKKEEPING,)) as thread:
                yield thread
            return
        rows = b.nested(ops.FOR, (zero, b(ops.QUOTIENT, self.present, self.row)), hints=(Hint.BOOKKEEPING,))
        with rows as row, b.nested(ops.FOR, (zero, const(i32, self.row)), hints=(Hint.BOOKKEEPING,)) as column:
            yield ((Term(b, row) * self.row) | (Term(b, column) & (self.row - 1))).node


def fail_at(b: Builder, barrier: Node, condition: Node) -> None:
    """Emits the failure of a checked barrier, under a condition."""
    message: Message = barrier.attr
    with b.when(condition):
        b.emit(ops.FAIL, attr=message)


def _distance(lane: Node) -> int | None:
    """Returns d if `lane` is the thread's own lane plus a small constant d, and otherwise None.

    A shuffle from beyond the subgroup may give any value, so the sum need not wrap around.
    """
    if lane.op is ops.ADD and Hint.OWN_LANE in lane.args[0].hints and lane.args[1].op is ops.CONST:
        return int(lane.args[1].attr) if abs(int(lane.args[1].attr)) <= SUBGROUP_SIZE else None
    return None


def decompositions(block_dim: int) -> list[Decomposition]:
    """Returns the decompositions that turn subgroup ops, and atomics on shared memory, into plain loads and stores.

    Each subgroup op gets cells of its own, which no thread writes again before the next barrier or the next trip of a
    loop.
    """
    # The division rounds up.
    subgroups = -(-block_dim // SUBGROUP_SIZE)

    def shuffle(b: Builder, node: Node) -> Node:
        lane, value = node.args
        # There is a margin of one subgroup at each end, so that `own + distance` stays within the array.
        offers = Buffer("offers", node.type, Space.SHARED, ((subgroups + 2) * SUBGROUP_SIZE,))
        own = Term(b, b.emit(ops.THREAD, i32)) + SUBGROUP_SIZE
        b.store(offers, value, [own.node])
        b.emit(ops.SUBGROUP_BARRIER)
        if (distance := _distance(lane)) is not None:  # Neighbouring threads then read neighbouring cells.
            return b.load(offers, [(own + distance).node])
        return b.load(offers, [((own & -SUBGROUP_SIZE) | (Term(b, lane).cast(i32) & (SUBGROUP_SIZE - 1))).node])

    def ballot(b: Builder, node: Node) -> Node:
        votes = Buffer("votes", u32, Space.SHARED, (subgroups,))
        thread = Term(b, b.emit(ops.THREAD, i32))
        cell = [(thread >> SUBGROUP_BITS).node]
        b.store(votes, 0, cell)
        b.emit(ops.SUBGROUP_BARRIER)
        vote = Term(b, node.args[0]).cast(u32) << (thread & SUBGROUP_SIZE - 1).cast(u32)
        b.store(votes, b(ops.OR, b.load(votes, cell), vote.node), cell)
        b.emit(ops.SUBGROUP_BARRIER)
        return b.cast(b.load(votes, cell), u64)

    def is_shared(node: Node) -> bool:
        return node.attr.space is Space.SHARED

    return [
        Decomposition([ops.SHUFFLE], shuffle),
        Decomposition([ops.BALLOT], ballot),
        Decomposition(ops.ATOMICS, plain_update, is_shared),
        Decomposition([ops.VOLATILE_LOAD], lambda b, node: b.load(node.attr, node.args), is_shared),
    ]


# The support matrix asks about one op at a time. In a block, these ops leave no instruction behind.
_VANISHING = Decomposition((*BARRIERS, ops.THREAD), lambda b, node: const(i32, 0))
BLOCK_DECOMPOSITIONS = (*decompositions(SUBGROUP_SIZE), _VANISHING)
