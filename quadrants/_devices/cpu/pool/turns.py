"""Host functions that make conflicting launches take turns.

Several Python threads may launch kernels at once. Two launches *conflict* if they write the same bytes, and one of them
does so without atomics (`conflicts.py`). Every launch therefore stands in one queue, which is a linked list, and is
*blocked* while an earlier one conflicts with it.

That alone could deadlock, since the earlier launch may be waiting, in a loop, for what the later one will write. A
blocked launch therefore sets `must_park` in the one that blocks it. The compiler puts a call of `qd_wait` in each loop
that may be waiting, at a point where no update is half done. There a worker sees the flag, and *parks* in `await_turn`.
When all the workers of a launch have parked, the launch moves to the end of the queue.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from quadrants._devices.cpu.pool.common import pool_state
from quadrants._devices.cpu.pool.conflicts import conflict
from quadrants._devices.cpu.pool.helpers import count_workers
from quadrants._devices.cpu.pool.safepoints import qd_safepoint
from quadrants._devices.cpu.pool.structures import RunningLaunch, Worker
from quadrants._devices.cpu.pool.waiting import back_off, lock, now, unlock
from quadrants_codegen.cpu.host import HostFunction, Order, Record, Value, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import u1


@contextmanager
def _queue_locked(f: HostFunction) -> Iterator[None]:
    """Holds the queue's lock around the code that is emitted within, which must not exit early."""
    address = pool_state(f).address_of("queue_lock")
    lock(f, address)
    yield
    unlock(f, address)


def join_queue(f: HostFunction, launch: Record, is_nested: Term) -> None:
    """Puts a new launch at the end of the queue. Unless it is first, its first worker will look for conflicts.

    A nested launch comes from a signal handler or a `print` inside another launch, which cannot end before it does. A
    nested launch therefore starts at once.
    """
    launch["has_intervals"] = False  # `conflicts.py` works out the addresses that it writes only on demand.
    launch["parked_workers"] = launch["turn"] = 0
    with _queue_locked(f):
        _append(f, launch)
        is_blocked = pool_state(f)["first_in_queue"].ne(launch.address) & ~is_nested
        launch.atomic("is_blocked").store(is_blocked, Order.RELAXED)
        launch.atomic("must_park").store(is_blocked, Order.RELAXED)


def leave_queue(f: HostFunction, launch: Record) -> None:
    with _queue_locked(f):
        _remove(f, launch)


@host_function(Worker, result=u1)
def await_turn(f: HostFunction, worker: Record) -> Term:
    """Parks a worker until its launch's next turn begins. Returns true if the launch was stopped instead."""
    launch, since = worker.follow("launch"), now(f)
    may_go_on = f.variable(f.term(True, u1))
    with _queue_locked(f):
        turn = launch["turn"]
        with f.when(launch["must_park"]):
            launch["parked_workers"] += 1
            may_go_on.set(_try_to_begin_turn(f, launch))
    with f.loop():
        f.break_if(may_go_on)
        back_off(f, since)
        f.return_if(qd_safepoint(f, worker), True)
        with _queue_locked(f):
            may_go_on.set(launch["turn"].ne(turn))  # Another worker of the launch may have begun the turn.
            with f.when(~may_go_on):
                may_go_on.set(_try_to_begin_turn(f, launch))
    return f.term(False, u1)


@host_function(RunningLaunch, result=u1)
def _try_to_begin_turn(f: HostFunction, launch: Record) -> Term:
    """Begins the launch's next turn if nothing blocks it, and returns whether it has. The caller holds the lock.

    A launch that has been running first moves to the end of the queue, as soon as all its workers have parked.
    """
    is_blocked = launch.atomic("is_blocked")
    # If `is_blocked` was clear, the launch has been running. It is set before the workers are counted, so a helper that
    # enters the task afterwards sees it in `workers.work`, and parks.
    with f.when(~is_blocked.exchange(True, Order.SEQ_CST)):
        with f.when(count_workers(f, launch).ne(launch["parked_workers"])):
            is_blocked.store(False, Order.RELAXED)
            f.return_(False)
        _remove(f, launch)
        _append(f, launch)

    position = f.variable(pool_state(f)["first_in_queue"])
    with f.loop():
        f.break_if(position.eq(launch.address) | position.eq(0))
        earlier = Record(f, RunningLaunch, position)
        with f.when(conflict(f, earlier, launch)):
            earlier.atomic("must_park").store(True, Order.RELAXED)
            f.return_(False)
        position.set(earlier["next_in_queue"])

    launch["turn"] += 1
    launch["parked_workers"] = 0
    launch.atomic("must_park").store(False, Order.RELAXED)
    is_blocked.store(False, Order.RELEASE)
    return f.term(True, u1)


def _link_to(f: HostFunction, launch: Value) -> Term:
    """Returns the address of the queue's pointer to a launch, or else that of the null pointer at the queue's end."""
    link = f.variable(pool_state(f).address_of("first_in_queue"))
    with f.loop():
        target = f.peek(link)
        f.break_if(target.eq(launch) | target.eq(0))
        link.set(Record(f, RunningLaunch, target).address_of("next_in_queue"))
    return link


def _append(f: HostFunction, launch: Record) -> None:
    launch["next_in_queue"] = 0
    f.poke(_link_to(f, 0), launch.address)


def _remove(f: HostFunction, launch: Record) -> None:
    link = _link_to(f, launch.address)
    with f.when(f.peek(link).ne(0)):  # The launch is missing if the process forked while it ran.
        f.poke(link, launch["next_in_queue"])
