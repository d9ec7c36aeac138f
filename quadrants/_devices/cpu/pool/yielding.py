"""Lets the threads of a kernel wait for each other when there are more workers than cores.

A loop that may be waiting for another thread calls `qd_wait`, which gives up the core now and then.

If each chunk waits for the one before, workers that share a core would change places at every chunk, which is slow. A
worker that lost its core while it waited therefore *rests* between two chunks, where it holds up nobody. The chain of
chunks is then left to about as many workers as there are cores. Times are in nanoseconds.
"""

from quadrants._devices.cpu.pool.common import divide, minimum
from quadrants._devices.cpu.pool.helpers import count_workers
from quadrants._devices.cpu.pool.safepoints import qd_safepoint
from quadrants._devices.cpu.pool.structures import Worker
from quadrants._devices.cpu.pool.turns import await_turn
from quadrants._devices.cpu.pool.waiting import LONGEST_SLEEP, YIELD_AFTER, elapsed, now, sleep, yield_core
from quadrants_codegen.cpu.host import HostFunction, Order, Record, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i64

_LOST_CORE_AFTER = 5_000  # A yield takes longer than this only if another thread has had the core meanwhile.
_REST_FACTOR = 16  # A rest is this many times as long as the time that the worker was without its core.
_LONGEST_REST = 2_000_000_000


def _count_awake(f: HostFunction, launch: Record) -> Term:
    return count_workers(f, launch) - launch.atomic("resting_workers").load(Order.SEQ_CST)


@host_function(Worker, i64, result=i64)
def qd_wait(f: HostFunction, worker: Record, since: Term) -> Term:
    """Gives way to other threads if that is due, from a loop that may be waiting for one of them.

    `since` is 0 in the loop's first call, and afterwards what the previous call returned: the time of the first call.
    The result is 0 if the launch has been stopped.
    """
    time = now(f)
    f.return_if(since.eq(0), time)
    # The loop may be doing real work, so the worker gives way more and more rarely as the loop goes on.
    waited = elapsed(since, time)
    interval = minimum(divide(waited, 4), LONGEST_SLEEP)
    f.return_if((waited <= YIELD_AFTER) | (elapsed(worker["yielded_at"], time) <= interval), since)

    # A worker that waits while all the others rest may be waiting for a later chunk, so it calls them back.
    launch = worker.follow("launch")
    with f.when(_count_awake(f, launch).eq(1)):
        launch.atomic("recalls").add(1, Order.RELAXED)

    # A worker that holds the locks of all stripes must not park, since the others could then neither finish nor park.
    with f.when(launch.atomic("must_park").load(Order.RELAXED) & ~worker["has_all_stripes"]):
        was_stopped = await_turn(f, worker)
        worker["yielded_at"] = now(f)
        f.return_(was_stopped.select(0, since))

    yield_core(f)
    worker["yielded_at"] = now(f)
    away = elapsed(time, worker["yielded_at"])
    with f.when(away > _LOST_CORE_AFTER):
        worker["time_lost"] += away
    return since


@host_function(Worker)
def rest(f: HostFunction, worker: Record) -> None:
    """Keeps a worker that has lost time asleep for long enough that the other workers can finish their chunks.

    The last worker that is awake does not rest. A rest ends early if the loop runs out of chunks, if a waiting worker
    recalls the others, or if another launch wants its turn.
    """
    launch, lost, since = worker.follow("launch"), worker["time_lost"], now(f)
    worker["time_lost"] = 0
    length = minimum(lost * _REST_FACTOR, _LONGEST_REST)
    recalls = launch.atomic("recalls").load(Order.RELAXED)
    chunks = launch.follow("ranges", 0)  # A loop that waits has only one range, so that its chunks start in order.

    launch.atomic("resting_workers").add(1, Order.SEQ_CST)
    with f.when(_count_awake(f, launch) > 0), f.loop():
        f.break_if(chunks.atomic("next").load(Order.RELAXED) >= chunks["end"])
        f.break_if(launch.atomic("recalls").load(Order.RELAXED).ne(recalls))
        f.break_if(launch.atomic("must_park").load(Order.RELAXED))
        f.break_if(elapsed(since, now(f)) >= length)
        sleep(f, lost)
        f.break_if(qd_safepoint(f, worker))
    launch.atomic("resting_workers").add(-1, Order.SEQ_CST)
