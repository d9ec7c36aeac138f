"""The lock-free allocator of sparse blocks, as IR: of the threads that write to an inactive cell, one allocates."""

from collections.abc import Sequence

from quadrants._sparse.arrays import TreeArrayEmitter
from quadrants._sparse.levels import SparseLevel
from quadrants._sparse.pools import FIRST_SLOT, ZERO_SLOT, SparsePool
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Hint, Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32

IS_FREE, IS_TAKEN, IS_GARBAGE = range(3)  # The states of a pool slot.
_ROUNDS_BEFORE_TAKEOVER = 1024  # How often a thread looks at another's claim before it takes the claim over.


def claim(
    arrays: TreeArrayEmitter, level: SparseLevel, entry: Sequence[Node], origin: Sequence[Term], is_exhausted: Buffer
) -> None:
    """Emits a retry loop that ends once the table's `entry` names a pool slot, or else sets `is_exhausted`.

    A thread *claims* the entry by a compare-and-swap to a negative number. The winner takes a pool slot, and publishes
    it in the same trip of the loop, so lanes that run in lockstep never wait for each other. If each thread took a slot
    before it knew whether it had won, a GPU would need a spare slot for each of its threads.

    No thread depends on the winner, since a claim that lasts too long is taken over, by lowering the entry again. The
    first thread to have a slot then publishes it, and the other thread's slot becomes garbage.

    `origin` has the indices of the cell, which are recorded with the slot.
    """
    b, table = arrays.b, level.table
    assert table
    # The entry that the next compare-and-swap expects, the trips spent waiting, and an unpublished slot of this thread.
    expected, rounds, own = (b.variable(name, const(i32, 0)) for name in ("expected", "rounds", "own"))
    with b.nested(ops.LOOP, hints=(Hint.RETRY,)):
        wanted, held = Term(b, b.load(expected)), Term(b, b.load(own))
        # A thread that holds a slot tries to publish it. Any other tries to claim the entry, by lowering it by 1.
        seen = arrays.access(ops.ATOMIC_CAS, table, entry, wanted, (held > ZERO_SLOT).select(held, wanted - 1))
        latest = b.variable("latest", seen.node)
        is_done = b.variable("is_done", ((seen > ZERO_SLOT) | seen.eq(wanted)).node)
        # The claim has succeeded. Publishing fails only if another thread has taken the claim over meanwhile.
        with b.when((seen.eq(wanted) & held.eq(ZERO_SLOT)).node):
            slot = _take_slot(arrays, level, origin)
            seen = arrays.access(ops.ATOMIC_CAS, table, entry, wanted - 1, slot)
            b.store(own, slot.node)
            b.store(latest, seen.node)
            b.store(is_exhausted, slot.eq(ZERO_SLOT).node)
            b.store(is_done, ((seen > ZERO_SLOT) | seen.eq(wanted - 1) | slot.eq(ZERO_SLOT)).node)
        b.exit_if(b.load(is_done))
        waited = (Term(b, b.load(rounds)) + 1) & (_ROUNDS_BEFORE_TAKEOVER - 1)
        b.store(rounds, waited.node)
        may_take_over = waited.eq(0) | (Term(b, b.load(own)) > ZERO_SLOT)
        # While another thread's claim stands, a compare-and-swap that expects 0 only reads the entry.
        b.store(expected, may_take_over.select(Term(b, b.load(latest)), 0).node)


def _take_slot(arrays: TreeArrayEmitter, level: SparseLevel, origin: Sequence[Term]) -> Term:
    """Emits code that takes a zeroed pool slot, and returns the slot, or ZERO_SLOT if the pool is exhausted.

    A thread draws a ticket from an atomic counter. The first tickets index the free list, and later ones give new
    slots.
    """
    b = arrays.b
    assert level.pool
    ticket, free = (
        arrays.counter(ops.ATOMIC_ADD, level, SparsePool.TAKEN, 1),
        arrays.counter(ops.LOAD, level, SparsePool.FREE),
    )
    is_listed, fresh = ticket < free, ticket - free + arrays.counter(ops.LOAD, level, SparsePool.BASE) + FIRST_SLOT
    slot = is_listed.select(arrays.at(ops.LOAD, level.free, is_listed.select(ticket, 0)), fresh)
    exists = slot < level.pool.capacity
    with b.when(exists.node) as branch:
        arrays.at(ops.STORE, level.states, slot, (), IS_TAKEN)
        for number, index in enumerate(origin):
            arrays.access(ops.STORE, level.origins, [slot.node, const(i32, number)], index)
    with b.otherwise(branch):
        # The ticket is given back, so that the pool's `end` stays within its capacity.
        arrays.counter(ops.ATOMIC_ADD, level, SparsePool.TAKEN, -1)
    return exists.select(slot, ZERO_SLOT)
