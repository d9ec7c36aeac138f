"""The pool's code with a counter on each atomic access, and a launch whose workers one thread plays in turn."""

import ctypes
from unittest import mock

from quadrants._devices.cpu import jit
from quadrants._devices.cpu.pool import build
from quadrants._devices.cpu.pool.structures import PoolState, RunningLaunch, Worker
from quadrants_codegen.cpu.host import Atomic, Order, Record
from quadrants_codegen.cpu.host.ops import MODIFY, ReadModifyWrite
from quadrants_codegen.ir.types import i64

_POINTER, _WORD = ctypes.POINTER(Worker), ctypes.c_int64
_SERVICES = {
    "qd_fork": [_POINTER, *[_WORD] * 5, ctypes.c_bool],
    "qd_claim": [_POINTER],
    "qd_piece_end": [_POINTER],
    "qd_next_stripe": [_POINTER, _WORD, _WORD],
}
_SITES, _COUNTS = [], (_WORD * 1000)()


def instrumented_source():
    """The pool's module, in which each atomic access also adds one to a word of `_COUNTS`."""
    atomic, access = Record.atomic, Atomic._access

    def named_atomic(record, name):
        made = atomic(record, name)
        made.field = name
        return made

    def counted_access(variable, op, *values, attr=None):
        counter = ctypes.addressof(_COUNTS) + 8 * len(_SITES)
        _SITES.append((variable.f.name, op.name, getattr(variable, "field", "a lock")))
        variable.f.emit(MODIFY, i64, counter, 1, attr=ReadModifyWrite("add", Order.RELAXED))
        return access(variable, op, *values, attr=attr)

    with mock.patch.object(Record, "atomic", named_atomic), mock.patch.object(Atomic, "_access", counted_access):
        return build.source(jit.host())


def take_counts():
    """For each atomic access in the code: its function, its op, its field, and its count since the last call."""
    counts = [(*site, count) for site, count in zip(_SITES, _COUNTS)]
    _COUNTS[:] = [0] * len(_COUNTS)
    return counts


class CountedPool:
    def __init__(self):
        self.library = jit.link(jit.compile(instrumented_source()), [*_SERVICES, "pool"])
        for name, parameters in _SERVICES.items():
            setattr(self, name, ctypes.CFUNCTYPE(_WORD, *parameters)(self.library[name]))

    def fork(self, threads, iterations, is_ordered=False):
        """The workers of a loop that is short and of unknown cost, so that the pool starts no thread for it."""
        PoolState.from_address(self.library["pool"]).thread_limit = threads
        launch = ctypes.pointer(RunningLaunch())
        workers = [Worker(launch, number) for number in range(threads)]
        assert self.qd_fork(workers[0], iterations, 1, 0, 4096, threads, is_ordered) == threads
        take_counts()
        return workers
