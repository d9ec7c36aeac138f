"""Calls from a running launch into Python: to check for signals, to print, and to load a task.

An exception in such a call stops the launch, which raises it at its end.

Each thread has a thread-local *current launch*: the address of the launch that it works for, `IN_PYTHON` while that
launch calls Python, or 0. A crash report and a nested launch need to know it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from quadrants._devices.cpu.pool.common import c_library, head_word, is_stopped, pool_state
from quadrants._devices.cpu.pool.structures import RunningLaunch, StopReason, Worker
from quadrants._devices.cpu.pool.waiting import elapsed, now
from quadrants_codegen.cpu.host import HostFunction, Record, Value, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, void

IN_PYTHON = 1
SIGNAL_INTERVAL = 100_000_000  # Nanoseconds between two checks for signals.


def current_launch(f: HostFunction) -> Term:
    return f.call("PyThread_tss_get", pool_state(f)["current_launch_key"])


def set_current_launch(f: HostFunction, launch: Value) -> None:
    f.call("PyThread_tss_set", pool_state(f)["current_launch_key"], launch, result=i32)


@contextmanager
def _in_python(f: HostFunction, launch: Record) -> Iterator[None]:
    """Holds the GIL around the code that is emitted within, and stops the launch if that code raises an exception."""
    gil = f.call("PyGILState_Ensure", result=i32)
    set_current_launch(f, IN_PYTHON)
    yield
    with f.when(f.call("PyErr_Occurred").ne(0)):
        _keep_exception(f, launch)
    set_current_launch(f, launch.address)
    f.call("PyGILState_Release", gil, result=void)


@host_function(RunningLaunch)
def _keep_exception(f: HostFunction, launch: Record) -> None:
    """Moves Python's pending exception into the launch. If the launch has stopped already, the exception is dropped."""
    is_first = launch.atomic("stop_reason").compare_exchange(0, StopReason.EXCEPTION).eq(0)
    with f.when(is_first) as first:
        parts = [launch.address_of(name) for name in ("error_type", "error_value", "error_traceback")]
        f.call("PyErr_Fetch", *parts, result=void)
    with f.otherwise(first):
        f.call("PyErr_Clear", result=void)


@host_function(RunningLaunch)
def check_signals(f: HostFunction, launch: Record) -> None:
    """Runs Python's signal handlers. Python runs them only in its main thread, so no other thread takes the GIL."""
    long = c_library(f).long
    this_thread = f.call("PyThread_get_thread_ident", result=long)
    with f.when(this_thread.eq(pool_state(f)["main_thread"].cast(long))), _in_python(f, launch):
        f.call("PyErr_CheckSignals", result=i32)


@host_function(RunningLaunch)
def check_signals_if_due(f: HostFunction, launch: Record) -> None:
    """Checks for signals at most once in each interval. The first call only starts the clock."""
    time, previous = now(f), launch["signals_checked_at"]
    with f.when(elapsed(previous, time) > SIGNAL_INTERVAL):
        launch["signals_checked_at"] = time
        with f.when(previous.ne(0)):
            check_signals(f, launch)


@host_function(Worker, i64, i64, result=u1)
def qd_tell_host(f: HostFunction, worker: Record, data: Term, size: Term) -> Term:
    """Passes bytes to the Python callable in the pack's "host" word. Returns whether the launch has been stopped."""
    launch = worker.follow("launch")
    with _in_python(f, launch):
        message = f.call("PyBytes_FromStringAndSize", data, size)
        with f.when(message.ne(0)):
            arguments = f.reserve(8)
            f.poke(arguments, message)
            result = f.call("PyObject_VectorcallDict", head_word(f, launch["pack"], "host"), arguments, 1, 0)
            f.call("Py_DecRef", result, result=void)  # This accepts the null result of a call that raised.
            f.call("Py_DecRef", message, result=void)
    return is_stopped(launch)
