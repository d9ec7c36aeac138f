"""The thread pool: native code that needs only CPython and the C library, made from the `.ll` files beside this one.

They are LLVM's text with three additions: `%launch->field` is the address of a field that `_STRUCTS` lists, `$name` is
a number from `_CONSTANTS` or a name from the C library, and `pause` is the processor's hint for a spin.
"""

import ctypes
import importlib
import os
import re
import signal
import string
import threading
from collections.abc import Iterator

from quadrants._devices.cache import DiskCache
from quadrants._devices.cores import usable_cores
from quadrants._devices.cpu import facts, jit
from quadrants._devices.programs import compile_on_threads
from quadrants_codegen.abi import HEAD
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir.extents import MOST_ITERATIONS

MOST_THREADS = 1024

_LINE = 64  # Bytes in a cache line.
_MOST_RANGES = 64  # Each has a bit in one word.
_LOCKS = 64
_OPEN, _ASLEEP, _JOB = 1 << 16, 1 << 17, 1 << 18

# Each field with its size. The padding keeps apart what different threads write.
_STRUCTS = {
    "launch": {
        **dict.fromkeys(("arguments", "function", "threads", "iterations", "chunk_size", "longest"), 8),
        "stopped": 8,
        "has_pool": 8,
        **dict.fromkeys(("error_type", "error_value", "error_traceback"), 8),
        **{"words": 8, "checked_at": _LINE - 32},
        **dict.fromkeys(("facts", "spans", "later", "parked", "turn", "resting", "recalls"), 8),
        **{"has_spans": 1, "is_wanted": 1, "is_behind": 1, "is_working": _LINE - 59},
        "locks": _LOCKS,
        "stocked": _LINE,
        "ranges": _MOST_RANGES * _LINE,
    },
    "queue": {"lock": 8, "first": _LINE - 8},
    "span": dict.fromkeys(("begin", "end", "is_plain"), 8),
    "facts": dict.fromkeys(facts.Head._fields, 8),
    "step": dict.fromkeys(facts.StepRow._fields, 8),
    "task": dict.fromkeys(facts.TaskRow._fields, 8),
    "array": dict.fromkeys(facts.WrittenArray._fields, 8),
    "range": {"next": 8, "end": _LINE - 8},
    "worker": {
        **dict.fromkeys(("launch", "number", "emptied", "blocks", "position", "end", "unchecked"), 8),
        **dict.fromkeys(("lock", "has_all_stripes", "gave_way_at", "time_lost"), 8),
    },
    "helper": {"number": 8, "bed": 8, "is_invited": 1, "is_parked": _LINE - 17},
    "process": {
        **{"state": 8, "wanted": 8, "launch": _LINE - 16},
        **{"is_busy": 8, "started": 8, "bed": _LINE - 16},
        "helpers": MOST_THREADS * _LINE,
    },
}
_STRUCTS |= {"earlier": _STRUCTS["launch"], "other": _STRUCTS["span"]}  # Where a function needs two of a kind.

_CONSTANTS = {
    **{f"{name}_bytes": sum(fields.values()) for name, fields in _STRUCTS.items()},
    **{"raised": 1, "no_memory": 2},
    **{"open": _OPEN, "asleep": _ASLEEP, "job": _JOB, "next_job": _JOB + _OPEN, "asleep_for_one": _ASLEEP + 1},
    "not_asleep": ~_ASLEEP,
    **{f"{word.role}_word": number for number, word in enumerate(HEAD)},
    "most_ranges": _MOST_RANGES,
    "lock_count": _LOCKS,
    "most_iterations": MOST_ITERATIONS,
    "share": 1 << 14,  # The least work, in instructions, that is worth a thread or a chunk.
    "long_loop": 1 << 10,  # So many grains are worth it whatever they cost.
    "pieces_per_safepoint": 16,
    "pause_nanoseconds": 10_000,  # A waiting thread keeps its core for so long,
    "spin_nanoseconds": 200_000,  # and offers it to others until then. Afterwards it sleeps.
    "longest_sleep_nanoseconds": 2_000_000,
    "crowded_nanoseconds": 5_000,  # To offer the core takes longer than this only if another thread took it.
    "rest_factor": 16,  # A rest is so many times as long as the time that the worker was without its core.
    "longest_rest_nanoseconds": 2_000_000_000,
    "least_margin": 4096,  # Bytes on each side of a worker's memory, for writes that are a little out of bounds.
    "signal_count": signal.NSIG,
    "signal_microseconds": 100_000,
    "signal_nanoseconds": 100_000_000,
}

# What differs between the C libraries: the type `long`, and the names of functions.
_POSIX = {"long": "i64", "offer_core": "sched_yield", "get_time": "timespec_get", "write": "write"}
_WINDOWS = {"long": "i32", "offer_core": "SwitchToThread", "get_time": "_timespec64_get", "write": "_write"}

_PARTS = ("launch", "tasks", "chunks", "helpers", "waiting", "turns", "copies", "faults")
_CELLS = ("i8", "i16", "i32", "i64")
_SERVICES = (
    *("launch", "fork", "claim", "piece_end", "safepoint", "wait", "call", "tell_host"),
    *("allocate", "allocate_copy", "next_stripe"),
    *(f"move_{cell}" for cell in _CELLS),
)
_OTHER_EXPORTS = ("threads", "main_thread", "occupation", "forget_other_threads", "report_fault", "earlier_handlers")
_HALF_CONVERSIONS = ("__extendhfsf2", "__truncsfhf2")


def source(processor: Processor) -> str:
    lines: list[str] = []

    def address(field: re.Match[str]) -> str:
        fields = _STRUCTS[field[2]]
        offset = sum(list(fields.values())[: list(fields).index(field[3])])
        name = f"%{field[3]}.{len(lines)}"
        lines.append(f"  {name} = getelementptr i8, ptr {field[1]}, i64 {offset}")
        return name

    system = _WINDOWS if "windows" in processor.triple else _POSIX
    names = {"keeping_vectors": processor.keeping_vectors, **system}
    parts = [*_PARTS, *["half"] * (not processor.converts_f16)]
    for part, cell in [*((part, "") for part in parts), *(("lanes", cell) for cell in _CELLS)]:
        with open(os.path.join(os.path.dirname(__file__), f"{part}.ll"), encoding="utf-8") as file:
            text = string.Template(file.read())
        for line in text.substitute(_CONSTANTS | names, cell=cell).splitlines():
            lines.append(processor.pause if line == "  pause" else re.sub(r"([%@](\w+))->(\w+)", address, line))
    return "\n".join(lines)


def _new_thread_local_key() -> int:
    key: int = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_tss_alloc", ctypes.pythonapi))()
    if not key or ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(key)):
        raise MemoryError("There is no room for another thread-local variable.")
    return key


def _compile(processor: Processor) -> bytes:
    """Compiles the pool, and meanwhile imports the passes: a cache that lacks the pool lacks the kernels too."""

    def texts() -> Iterator[str]:
        yield source(processor)
        importlib.import_module("quadrants_codegen.cpu.pipeline")

    return compile_on_threads(lambda text: jit.compile(text, processor), texts(), len)[0]


class Pool:
    """It lasts as long as the process, since its threads never end. They start when a loop first wants them."""

    def __init__(self, processor: Processor, cache: DiskCache) -> None:
        code = cache.fetch(f"pool for {jit.identity(processor)}", lambda: _compile(processor))
        services = [*(f"qd_{name}" for name in _SERVICES), *_HALF_CONVERSIONS * (not processor.converts_f16)]
        self._library = jit.link(code, [*services, *_OTHER_EXPORTS])
        self._library.detach()
        self.symbols: dict[str, int] = {name: self._library[name] for name in services}
        self._set("main_thread", threading.main_thread().ident or 0)
        self._set("occupation", _new_thread_local_key())
        if os.name == "posix":
            os.register_at_fork(after_in_child=self._after_fork)
            self._handle_faults()

    def _handle_faults(self) -> None:
        """Systems lay out `struct sigaction` differently, but all begin it with the handler, so only that changes."""
        earlier = (ctypes.c_void_p * signal.NSIG).from_address(self._library["earlier_handlers"])
        for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            action = (ctypes.c_void_p * 64)()
            ctypes.pythonapi.sigaction(number, None, action)
            earlier[number], action[0] = action[0], self._library["report_fault"]
            ctypes.pythonapi.sigaction(number, action, None)

    def _set(self, variable: str, value: int) -> None:
        ctypes.c_uint64.from_address(self._library[variable]).value = value

    def _after_fork(self) -> None:
        ctypes.PYFUNCTYPE(None)(self._library["forget_other_threads"])()
        self._set("main_thread", threading.get_ident())

    def limit_threads(self, count: int) -> None:
        """With 0, one for each core that this process may use."""
        self._set("threads", min(count if count > 0 else usable_cores(), MOST_THREADS))
