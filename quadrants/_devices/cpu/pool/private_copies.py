"""The runtime's part in privatisation: each worker accumulates into its own copy of an array, and then merges it.

The array is merged in *stripes*, each under a lock. Workers begin at evenly spaced stripes, so they seldom wait.
"""

from quadrants._devices.cpu.pool.allocation import allocate
from quadrants._devices.cpu.pool.common import divide, divide_up
from quadrants._devices.cpu.pool.structures import CACHE_LINE, STRIPE_LOCKS, Worker
from quadrants._devices.cpu.pool.waiting import lock, unlock
from quadrants_codegen.cpu.host import HostFunction, Record, WordTable, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i64, vector

_WORDS_PER_LINE = CACHE_LINE // 8


def _stripe_lock(worker: Record, number: Term) -> Term:
    return worker.follow("launch").address_of("stripe_locks") + number


@host_function(Worker, i64, i64, i64, result=i64)
def qd_allocate_copy(f: HostFunction, worker: Record, original: Term, size: Term, pattern: Term) -> Term:
    """Returns a private copy of `size` bytes that is filled with an 8-byte pattern. A size of 0 gives the original.

    If there is no memory, a helper gets 0, and leaves the loop to the others. Worker 0 then gets the original, and
    takes the locks of all stripes, so that nobody merges into the array while worker 0 updates it.
    """
    f.return_if(size.eq(0), original)
    lines = divide_up(size, CACHE_LINE)
    copy = allocate(f, worker, lines * CACHE_LINE)
    with f.when(copy.eq(0)):
        f.return_if(worker["number"].ne(0), 0)
        with f.when(~worker["has_all_stripes"]), f.count(0, STRIPE_LOCKS) as number:
            lock(f, _stripe_lock(worker, number))
        worker["has_all_stripes"] = True
        f.return_(original)

    for word in range(_WORDS_PER_LINE):
        WordTable(f, copy)[word] = pattern
    first_line = f.peek(copy, vector(i64, _WORDS_PER_LINE))
    with f.count(1, lines) as line:
        f.poke(copy + line * CACHE_LINE, first_line)
    return copy


def release_all_stripes(f: HostFunction, worker: Record) -> None:
    """Releases the locks that `qd_allocate_copy` took, if it took any."""
    with f.when(worker["has_all_stripes"]):
        with f.count(0, STRIPE_LOCKS) as number:
            unlock(f, _stripe_lock(worker, number))
        worker["has_all_stripes"] = False


@host_function(Worker, i64, i64, result=i64)
def qd_next_stripe(f: HostFunction, worker: Record, merged: Term, stripes: Term) -> Term:
    """Unlocks the worker's previous stripe, and locks and returns its next one. Returns -1 after the last.

    `merged` is the number of stripes that this worker has merged so far.
    """
    with f.when(merged.eq(0)) as at_first:
        release_all_stripes(f, worker)
    with f.otherwise(at_first):
        unlock(f, worker["stripe_lock"])
    f.return_if(merged.eq(stripes), -1)

    position = divide(worker["number"] * stripes, worker.follow("launch")["threads"]) + merged
    stripe = (position < stripes).select(position, position - stripes)
    # Neighbouring stripes share a lock. If a remainder chose it, evenly spaced workers could all want the same one.
    worker["stripe_lock"] = _stripe_lock(worker, divide(stripe * STRIPE_LOCKS, stripes))
    lock(f, worker["stripe_lock"])
    return stripe
