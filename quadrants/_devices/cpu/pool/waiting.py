"""The clock, and the ways in which one of the pool's threads waits for another: spinning, locks and semaphores.

There may be more threads than cores, so no wait keeps its core for long. A waiting thread first spins, then yields its
core each time round, and finally sleeps. Times are in nanoseconds.
"""

from ctypes import c_bool

from quadrants._devices.cpu.pool.common import c_library, divide, minimum
from quadrants_codegen.cpu.host import Atomic, HostFunction, Order, Value, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, void

YIELD_AFTER = 10_000
SLEEP_AFTER = 200_000
LONGEST_SLEEP = 2_000_000

_TIME_UTC = 1


@host_function(result=i64)
def now(f: HostFunction) -> Term:
    timespec = f.reserve(16)
    f.call(c_library(f).get_time, timespec, f.term(_TIME_UTC, i32), result=i32)
    # The second field is a `long` below a billion. On Windows, the four bytes after its first four are padding.
    return f.peek(timespec) * 1_000_000_000 + f.peek(timespec + 8, i32).cast(i64)


def elapsed(since: Term, until: Term) -> Term:
    """Returns the time between two readings of the clock. It is never negative, even if the clock is set back."""
    return abs(until - since)


def yield_core(f: HostFunction) -> None:
    f.call(c_library(f).yield_core, result=i32)


@host_function(i64, result=u1)
def spin(f: HostFunction, since: Term) -> Term:
    """Waits a moment. Returns false once a wait that began at `since` has lasted so long that it should sleep."""
    f.pause()
    waited = elapsed(since, now(f))
    with f.when(waited >= YIELD_AFTER):
        yield_core(f)
    return waited < SLEEP_AFTER


@host_function(i64)
def back_off(f: HostFunction, since: Term) -> None:
    """Waits once, in a wait that began at `since`. A sleep is an eighth of the wait so far, so it adds little to it."""
    with f.when(~spin(f, since)):
        sleep(f, divide(elapsed(since, now(f)), 8))


@host_function(i64)
def sleep(f: HostFunction, duration: Term) -> None:
    """Sleeps by waiting for a semaphore that nobody posts, since standard C has no sleep that every system offers."""
    semaphore = new_semaphore(f)
    f.return_if(semaphore.eq(0))
    wait_for(f, semaphore, timeout=minimum(duration, LONGEST_SLEEP))
    post(f, semaphore)
    f.call("PyThread_free_lock", semaphore, result=void)


# ---------------------------------------------------------------- semaphores
#
# A binary semaphore is one of CPython's locks, which exist on every system, and which any thread may release.


@host_function(result=i64)
def new_semaphore(f: HostFunction) -> Term:
    """Returns a semaphore that has not been posted, or 0 if there is no memory."""
    semaphore = f.call("PyThread_allocate_lock")
    with f.when(semaphore.ne(0)):
        wait_for(f, semaphore)
    return semaphore


def wait_for(f: HostFunction, semaphore: Term, timeout: Value | None = None) -> Term:
    """Sleeps until the semaphore is posted, and returns true, or until the timeout has passed, and returns false."""
    microseconds = -1 if timeout is None else divide(f.term(timeout), 1000)
    return f.call("PyThread_acquire_lock_timed", semaphore, microseconds, f.term(0, i32), result=i32).eq(1)


def post(f: HostFunction, semaphore: Term) -> None:
    f.call("PyThread_release_lock", semaphore, result=void)


# ---------------------------------------------------------------- spin locks, each of which is one byte


@host_function(i64)
def lock(f: HostFunction, address: Term) -> None:
    """Takes a lock by test-and-test-and-set: a waiter only reads it, so the holder keeps its cache line."""
    is_held = Atomic(f, address, c_bool)
    f.return_if(~is_held.exchange(True, Order.ACQUIRE))
    since = now(f)
    with f.loop():
        back_off(f, since)
        with f.when(~is_held.load(Order.RELAXED)):
            f.break_if(~is_held.exchange(True, Order.ACQUIRE))


def unlock(f: HostFunction, address: Term) -> None:
    Atomic(f, address, c_bool).store(False, Order.RELEASE)
