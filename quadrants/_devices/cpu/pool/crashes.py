"""Says which kernel was running when a bad access kills the process."""

from quadrants._devices.cpu.pool.callbacks import IN_PYTHON, current_launch
from quadrants._devices.cpu.pool.common import c_library, pool_state
from quadrants._devices.cpu.pool.structures import RunningLaunch
from quadrants._devices.cpu.pool.waiting import lock
from quadrants_codegen.cpu.host import HostFunction, Record, WordTable, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, void

_STANDARD_ERROR = 2
_SIG_DFL, _SIG_IGN = 0, 1


@host_function(i32, i64, i64)
def report_crash(f: HostFunction, signal: Term, information: Term, context: Term) -> None:
    """Handles SIGSEGV, SIGBUS and SIGABRT. It must not run Python code, since Python's heap may be damaged.

    If this thread is running a kernel, the handler prints that program's message. The signal then goes where it would
    have gone without this handler.
    """
    pool, launch = pool_state(f), current_launch(f)
    with f.when(launch.ne(0) & launch.ne(IN_PYTHON)):
        lock(f, pool.address_of("crash_lock"))  # This is never released, so other workers that crash stop here.
        program = Record(f, RunningLaunch, launch).follow("program")
        descriptor = f.term(_STANDARD_ERROR, i32)
        f.call(c_library(f).write, descriptor, program["crash_message"], program["crash_message_bytes"])

    previous = WordTable(f, pool.address_of("previous_handlers"))[signal.cast(i64)]
    with f.when(previous.eq(_SIG_DFL) | previous.eq(_SIG_IGN)) as has_no_handler:
        f.call("signal", signal, previous)
        f.call("raise", signal, result=i32)
    with f.otherwise(has_no_handler):
        f.call(previous, signal, information, context, result=void)
