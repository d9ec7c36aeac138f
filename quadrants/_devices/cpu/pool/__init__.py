"""The thread pool: the native runtime that runs a program's tasks, and shares their iterations among threads.

The pool is made of host functions (`quadrants_codegen.cpu.host`), and needs only CPython and the C library. This file
loads it. The functions whose names begin with `qd_` are the ones that Python or compiled tasks call. These modules are
in a good order for reading:

- `structures`: the pool's data, and `tables`: what Python tells the pool about a program.
- `launch`: a launch from beginning to end.
- `workers` and `helpers`: how a thread runs a task, and how the launching thread gets others to help.
- `chunks`: how a parallel loop's iterations are dealt out, with work stealing.
- `allocation` and `private_copies`: the workers' own memory.
- `safepoints` and `callbacks`: Ctrl-C, `print`, and exceptions.
- `waiting`: the clock, locks and semaphores, and `yielding`: kernels whose threads wait for each other.
- `turns` and `conflicts`: launches from several Python threads at once.
- `crashes` and `routines`: the report of a segmentation fault, and small functions that compiled code calls.
"""

import ctypes
import os
import signal
import threading

from quadrants._devices.cache import DiskCache
from quadrants._devices.cores import usable_cores
from quadrants._devices.cpu import jit
from quadrants._devices.cpu.pool.structures import MOST_THREADS, PoolState
from quadrants_codegen.cpu.processor import Processor

_SERVICES = (
    *("qd_launch", "qd_fork", "qd_claim", "qd_piece_end", "qd_safepoint", "qd_wait", "qd_call", "qd_tell_host"),
    *("qd_allocate", "qd_allocate_copy", "qd_next_stripe", "qd_move_i8", "qd_move_i16", "qd_move_i32", "qd_move_i64"),
)
_F16_CONVERSIONS = ("__extendhfsf2", "__truncsfhf2")
_NO_MEMORY = "no memory is left for the kernel's per-thread arrays"


def _new_thread_local_key() -> int:
    key: int = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_tss_alloc", ctypes.pythonapi))()
    if not key or ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(key)):
        raise MemoryError("There is no room for another thread-local variable.")
    return key


def _compile(processor: Processor) -> bytes:
    from quadrants._devices.cpu.pool import build  # A start that finds the pool in the cache never needs its source.

    return build.object_file(processor)


class Pool:
    """The loaded pool. It lasts as long as the process, because its threads, which start on demand, never end."""

    def __init__(self, processor: Processor, cache: DiskCache) -> None:
        code = cache.fetch(f"pool for {jit.identity(processor)}", lambda: _compile(processor))
        services = _SERVICES if processor.converts_f16 else _SERVICES + _F16_CONVERSIONS
        self._library = jit.link(code, [*services, "pool", "report_crash"])
        self._library.detach()
        self.symbols: dict[str, int] = {name: self._library[name] for name in services}

        self.state = PoolState.from_address(self._library["pool"])
        self.state.main_thread = threading.main_thread().ident or 0
        self.state.current_launch_key = _new_thread_local_key()
        self.state.memory_error, self.state.memory_error_message = id(MemoryError), id(_NO_MEMORY)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_NO_MEMORY))  # The pool outlives this module's globals.
        if os.name == "posix":
            os.register_at_fork(after_in_child=self._after_fork)
            self._install_crash_handler()

    def _install_crash_handler(self) -> None:
        """Systems lay out `struct sigaction` differently, but all begin it with the handler, so only that changes."""
        for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            action = (ctypes.c_void_p * 64)()
            ctypes.pythonapi.sigaction(number, None, action)
            self.state.previous_handlers[number] = action[0]
            action[0] = self._library["report_crash"]
            ctypes.pythonapi.sigaction(number, action, None)

    def _after_fork(self) -> None:
        """Forgets the helpers and the running launches, since a forked child has only the thread that forked."""
        first = PoolState.queue_lock.offset
        ctypes.memset(ctypes.addressof(self.state) + first, 0, ctypes.sizeof(PoolState) - first)
        self.state.main_thread = threading.get_ident()

    def limit_threads(self, count: int) -> None:
        """Sets the most threads that a loop may use. A count of 0 means one for each core that the process may use."""
        self.state.thread_limit = min(count if count > 0 else usable_cores(), MOST_THREADS)
