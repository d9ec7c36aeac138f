"""Safepoints, at which a worker learns whether its launch has been stopped."""

from quadrants._devices.cpu.pool.callbacks import check_signals_if_due
from quadrants._devices.cpu.pool.common import is_stopped
from quadrants._devices.cpu.pool.helpers import open_job
from quadrants._devices.cpu.pool.structures import Worker
from quadrants_codegen.cpu.host import HostFunction, Record, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import u1


@host_function(Worker, result=u1, saves_registers=True)
def qd_safepoint(f: HostFunction, worker: Record) -> Term:
    """Returns whether the launch has been stopped. Every long loop calls this now and then.

    The launching thread also checks for Ctrl-C here. If the loop's cost was unknown, the loop has now proved long
    enough to be worth helpers.
    """
    launch = worker.follow("launch")
    with f.when(worker["number"].eq(0)):
        with f.when((launch["threads"] > 1) & ~launch["has_helpers"]):
            open_job(f, launch)
        check_signals_if_due(f, launch)
    return is_stopped(launch)
