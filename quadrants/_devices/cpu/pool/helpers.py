"""The launching thread's side of a *job*: one task that is open to the pool's threads.

The launching thread invites helpers, and starts on the task at once. A helper may enter the job until the launching
thread has run out of chunks and closes it. Nobody waits for a thread to wake up, so a late helper costs nothing.
`workers.helper_main` is the helpers' side.

One word, `job_state`, holds the number of helpers that are inside the job, two flags, and the job's serial number. Each
helper changes that word twice in a job, so an idle helper does not watch it, but a flag in a cache line of its own.
"""

from quadrants._devices.cpu.pool.callbacks import SIGNAL_INTERVAL, check_signals
from quadrants._devices.cpu.pool.common import c_library, pool_state
from quadrants._devices.cpu.pool.structures import Helper, RunningLaunch
from quadrants._devices.cpu.pool.waiting import new_semaphore, now, post, spin, wait_for
from quadrants_codegen.cpu.host import HostFunction, Order, Record, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, void

# The parts of `job_state`.
HELPERS_INSIDE = (1 << 16) - 1
IS_OPEN = 1 << 16
LAUNCHER_SLEEPS = 1 << 17  # The last helper to leave must wake the launching thread.
_FIRST_SERIAL = 1 << 18
SERIAL = -_FIRST_SERIAL


@host_function(RunningLaunch)
def open_job(f: HostFunction, launch: Record) -> None:
    """Invites helpers to the launch's current task. If another launch has the helpers, this one runs alone."""
    pool = pool_state(f)
    f.return_if(pool.atomic("helpers_are_taken").exchange(True, Order.ACQUIRE))
    launch["has_helpers"] = True
    count = _start_helpers(f, launch["threads"] - 1)
    pool["job_launch"] = launch.address
    pool.atomic("helpers_wanted").store(count, Order.RELAXED)
    pool.atomic("job_state").add(_FIRST_SERIAL + IS_OPEN, Order.SEQ_CST)
    with f.count(0, count) as number:
        helper = pool.follow("helpers", number)
        helper.atomic("is_invited").store(True, Order.SEQ_CST)
        wake(f, helper)


@host_function(i64, result=i64)
def _start_helpers(f: HostFunction, wanted: Term) -> Term:
    """Starts the threads that are missing. Returns `wanted`, or fewer if the system refuses a thread."""
    pool = pool_state(f)
    with f.count(pool["helpers_started"], wanted) as index:
        helper = pool.follow("helpers", index)
        helper["number"] = index + 1
        gil = f.call("PyGILState_Ensure", result=i32)
        for owner, name in ((helper, "semaphore"), (pool, "launcher_semaphore")):
            with f.when(owner[name].eq(0)):
                owner[name] = new_semaphore(f)
        thread = f.variable(f.term(-1, c_library(f).long))
        with f.when(helper["semaphore"].ne(0) & pool["launcher_semaphore"].ne(0)):
            # The function is named and not imported, because it calls this module in turn.
            main = f.function_address("helper_main")
            thread.set(f.call("PyThread_start_new_thread", main, helper.address, result=thread.type))
        f.call("PyGILState_Release", gil, result=void)
        f.return_if(thread.eq(-1), index)
        pool["helpers_started"] = index + 1
    return wanted


@host_function(Helper)
def wake(f: HostFunction, helper: Record) -> None:
    """Wakes a helper if it is asleep. Whoever clears the flag posts the semaphore, so each sleep gets one post."""
    is_asleep = helper.atomic("is_asleep")
    with f.when(is_asleep.load(Order.SEQ_CST)), f.when(is_asleep.exchange(False, Order.SEQ_CST)):
        post(f, helper["semaphore"])


@host_function(result=u1)
def clear_launcher_sleeps(f: HostFunction) -> Term:
    """Clears the flag, and returns whether it was set. Several threads may try, but only one gets true."""
    return (pool_state(f).atomic("job_state").clear_bits(LAUNCHER_SLEEPS, Order.ACQ_REL) & LAUNCHER_SLEEPS).ne(0)


@host_function(RunningLaunch)
def close_job(f: HostFunction, launch: Record) -> None:
    """Admits no more helpers, waits for those that are inside the job, and frees the helpers for other launches."""
    pool = pool_state(f)
    state = pool.atomic("job_state")
    state.clear_bits(IS_OPEN, Order.ACQ_REL)  # The bit is clear already in a child that was forked during the job.
    since = now(f)
    with f.loop():
        f.break_if((state.load(Order.ACQUIRE) & HELPERS_INSIDE).eq(0))
        with f.when(~spin(f, since)):
            # If the last helper left just before the flag was set, nobody would post the semaphore.
            with f.when((state.set_bits(LAUNCHER_SLEEPS, Order.ACQ_REL) & HELPERS_INSIDE).eq(0)):
                f.break_if(clear_launcher_sleeps(f))
            # The post may be a late one from an earlier job, so the outer loop counts the helpers again.
            with f.loop():
                f.break_if(wait_for(f, pool["launcher_semaphore"], timeout=SIGNAL_INTERVAL))
                check_signals(f, launch)
    pool.atomic("helpers_are_taken").store(False, Order.RELEASE)


@host_function(RunningLaunch, result=i64)
def count_workers(f: HostFunction, launch: Record) -> Term:
    """Returns the number of threads that are inside the launch's current task, including any that park or rest."""
    launcher = launch.atomic("launcher_is_working").load(Order.ACQUIRE).cast(i64)
    helpers = pool_state(f).atomic("job_state").load(Order.SEQ_CST) & HELPERS_INSIDE
    return launcher + launch["has_helpers"].select(helpers, 0)
