"""What a worker does: run one task, and, if it is a helper, wait for the next job. `helpers.py` explains jobs."""

import ctypes

from quadrants._devices.cpu.pool.allocation import free_allocations
from quadrants._devices.cpu.pool.callbacks import set_current_launch
from quadrants._devices.cpu.pool.common import pool_state
from quadrants._devices.cpu.pool.helpers import (
    HELPERS_INSIDE,
    IS_OPEN,
    LAUNCHER_SLEEPS,
    SERIAL,
    clear_launcher_sleeps,
    wake,
)
from quadrants._devices.cpu.pool.private_copies import release_all_stripes
from quadrants._devices.cpu.pool.structures import Helper, RunningLaunch, Worker
from quadrants._devices.cpu.pool.turns import await_turn
from quadrants._devices.cpu.pool.waiting import now, post, spin, wait_for
from quadrants_codegen.cpu.host import HostFunction, Order, Record, Value, WordTable, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i64, void


@host_function(RunningLaunch, i64)
def work(f: HostFunction, launch: Record, number: Value) -> None:
    """Runs the launch's current task in this thread, as the worker with that number."""
    worker = Record.on_stack(f, Worker)
    for word in range(ctypes.sizeof(Worker) // 8):
        WordTable(f, worker.address)[word] = 0
    worker["launch"], worker["number"] = launch.address, number
    with f.when(launch.atomic("is_blocked").load(Order.SEQ_CST)):
        f.return_if(await_turn(f, worker))
    f.call(launch["function"], launch["words"], worker.address, 0, result=void)
    release_all_stripes(f, worker)
    free_allocations(f, worker)


@host_function(Helper)
def helper_main(f: HostFunction, helper: Record) -> None:
    """Runs a helper's thread, which waits for an invitation, takes part in that job, and then waits again for ever."""
    pool = pool_state(f)
    state, last_serial = pool.atomic("job_state"), f.variable(0)

    def is_welcome(seen: Term) -> Term:
        """Returns whether a job's state shows an open job that wants this helper, and is not the one it did last."""
        is_wanted = helper["number"] <= pool.atomic("helpers_wanted").load(Order.RELAXED)
        return (seen & IS_OPEN).ne(0) & (seen & SERIAL).ne(last_serial) & is_wanted

    with f.loop():
        _await_invitation(f, helper)
        with f.when(is_welcome(state.load(Order.SEQ_CST))):
            # The helper counts itself in, and then checks again. With a compare-and-swap, each helper that entered
            # would make all the others try again.
            entered = state.add(1, Order.SEQ_CST)
            with f.when(is_welcome(entered)):
                last_serial.set(entered & SERIAL)
                launch = pool.follow("job_launch")
                # With no chunk left, the helper would only clear its private copies of arrays and merge them.
                with f.when(launch.atomic("nonempty_ranges").load(Order.RELAXED).ne(0)):
                    set_current_launch(f, launch.address)
                    work(f, launch, helper["number"])
                    set_current_launch(f, 0)

            left = state.add(-1, Order.ACQ_REL)
            was_last = (left & HELPERS_INSIDE).eq(1) & (left & IS_OPEN).eq(0)
            with f.when(was_last & (left & LAUNCHER_SLEEPS).ne(0)), f.when(clear_launcher_sleeps(f)):
                post(f, pool["launcher_semaphore"])


@host_function(Helper)
def _await_invitation(f: HostFunction, helper: Record) -> None:
    """Spins for a moment, since launches often follow each other closely, and then sleeps until it is invited."""
    is_invited, since = helper.atomic("is_invited"), f.variable(now(f))
    with f.loop():
        f.break_if(is_invited.load(Order.RELAXED))
        with f.when(~spin(f, since)):
            helper.atomic("is_asleep").store(True, Order.SEQ_CST)
            # An invitation that came just before the flag was set has posted nothing.
            with f.when(is_invited.load(Order.SEQ_CST)):
                wake(f, helper)
            wait_for(f, helper["semaphore"])
            since.set(now(f))
    is_invited.exchange(False, Order.SEQ_CST)
