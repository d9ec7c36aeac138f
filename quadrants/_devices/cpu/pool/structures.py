"""The pool's data, as C structures that Python and the pool's native code share."""

import ctypes
import enum
import signal
from ctypes import POINTER, Structure, c_bool, c_int64, c_void_p
from typing import Any, ClassVar

MOST_THREADS = 1024
MOST_RANGES = 64  # Each range of chunks has a bit in one word.
STRIPE_LOCKS = 64
CACHE_LINE = 64


def _cache_lines(*groups: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns `_fields_` in which each group is padded to whole cache lines, so that groups suffer no false sharing.

    A group must list its one-byte fields last, so that C adds no padding of its own.
    """
    fields: list[tuple[str, Any]] = []
    for number, group in enumerate(groups):
        fields += group.items()
        padding = -sum(map(ctypes.sizeof, group.values())) % CACHE_LINE
        if padding:
            fields.append((f"padding{number}", ctypes.c_char * padding))
    return fields


# ---------------------------------------------------------------- a program, as `tables.py` describes it


class ScheduleStep(Structure):
    """A step of the flattened schedule. It runs a task, or else ends a round of a repeated list of steps."""

    _fields_: ClassVar = [
        ("task", c_int64),  # The task's number, or -1.
        ("flag_offset", c_int64),  # Where in scratch memory a task sets the byte that ends the repetition.
        ("first_step", c_int64),  # The step at which the next round begins.
    ]


class NativeTask(Structure):
    """A task's code, and how its words follow from the launch's argument pack."""

    _fields_: ClassVar = [
        ("function", c_int64),  # This is 0 until the task has been loaded.
        ("word_sources", c_int64),  # The address of the pairs that `Module.word_sources` gives.
        ("word_count", c_int64),
        ("words_offset", c_int64),  # Where in scratch memory a launch keeps the task's words.
    ]


class WrittenArray(Structure):
    """An array that a program writes, with what is needed to find its bytes from the argument pack."""

    _fields_: ClassVar = [
        ("address_word", c_int64),
        ("begin", c_int64),  # The bytes from `address + begin` to `address + end` hold all cells of the static axes.
        ("end", c_int64),
        ("itemsize", c_int64),
        ("rank", c_int64),  # The number of axes whose extents come with the launch.
        ("first_extent_word", c_int64),
        ("first_stride_word", c_int64),  # This is 0 for a contiguous array, whose strides a launch need not fill in.
        ("has_plain_updates", c_bool),  # Whether the compiler has turned some atomics on the array into plain updates.
    ]


class NativeProgram(Structure):
    """What the pool knows about a program. The argument pack's "program" word is the address of this structure."""

    _fields_: ClassVar = [
        ("steps", POINTER(ScheduleStep)),
        ("step_count", c_int64),
        ("tasks", POINTER(NativeTask)),
        ("task_count", c_int64),
        ("written", POINTER(WrittenArray)),
        ("written_count", c_int64),
        ("bound_flags_offset", c_int64),  # In scratch memory, a byte for each task says that its words are filled in.
        ("crash_message", ctypes.c_char_p),
        ("crash_message_bytes", c_int64),
    ]


# ---------------------------------------------------------------- a launch and its workers


class StopReason(enum.IntEnum):
    """Why a launch must end early. It is 0 while the launch goes on."""

    EXCEPTION = 1
    NO_MEMORY = 2


class ChunkRange(Structure):
    """Consecutive chunks of a parallel loop, which workers claim by an atomic add to `next`."""

    _fields_: ClassVar = _cache_lines({"next": c_int64, "end": c_int64})


class ByteInterval(Structure):
    """The addresses that a `WrittenArray` covers in one launch."""

    _fields_: ClassVar = [("begin", c_int64), ("end", c_int64), ("has_plain_updates", c_bool)]


class RunningLaunch(Structure):
    """One launch. It lives on the stack of the launching thread."""

    _fields_: ClassVar = _cache_lines(
        {
            "pack": c_int64,  # The address of the argument pack.
            "program": POINTER(NativeProgram),
            "stop_reason": c_int64,
            # The current task:
            "function": c_int64,
            "words": c_int64,
            "threads": c_int64,
            "iterations": c_int64,
            "chunk_size": c_int64,
            "piece_size": c_int64,
            # The exception that has stopped the launch, as `PyErr_Fetch` gives it:
            "error_type": c_int64,
            "error_value": c_int64,
            "error_traceback": c_int64,
            "signals_checked_at": c_int64,
            "has_helpers": c_bool,
        },
        {
            # `yielding.py` uses these:
            "resting_workers": c_int64,
            "recalls": c_int64,  # A change of this number ends all rests.
            # `turns.py` and `conflicts.py` use these. The queue's lock guards all but the last three, which are atomic.
            "next_in_queue": c_int64,
            "turn": c_int64,  # How many turns have begun after a wait.
            "parked_workers": c_int64,
            "intervals": POINTER(ByteInterval),
            "has_intervals": c_bool,
            "is_blocked": c_bool,  # The launch is waiting for its turn, so no worker may start.
            "must_park": c_bool,  # The launch is blocked, or it blocks a later one.
            "launcher_is_working": c_bool,  # Worker 0 is inside the current task.
        },
        {"stripe_locks": c_bool * STRIPE_LOCKS},
        {"nonempty_ranges": c_int64},  # This has a bit for each range that has chunks left.
        {"ranges": ChunkRange * MOST_RANGES},
    )


class Worker(Structure):
    """One thread's part in one task. Compiled code passes its address to each `qd_` function. It starts as zeros."""

    _fields_: ClassVar = [
        ("launch", POINTER(RunningLaunch)),
        ("number", c_int64),  # The launching thread is worker 0.
        ("empty_ranges", c_int64),  # This has a bit for each range that the worker has found empty.
        ("position", c_int64),  # The first iteration of the worker's chunk that it has not been given yet.
        ("chunk_end", c_int64),
        ("since_safepoint", c_int64),  # A number of iterations.
        ("allocations", c_int64),  # The newest in a linked list of `malloc`'s results.
        ("stripe_lock", c_int64),  # The address of the lock that the worker holds while it merges a private copy.
        ("yielded_at", c_int64),
        ("time_lost", c_int64),  # How long other threads had the core after the worker had yielded it.
        ("has_all_stripes", c_bool),
    ]


# ---------------------------------------------------------------- the process


class Helper(Structure):
    """One of the pool's own threads."""

    _fields_: ClassVar = _cache_lines(
        {"number": c_int64, "semaphore": c_int64, "is_invited": c_bool, "is_asleep": c_bool}
    )


class PoolState(Structure):
    """The pool's one global variable."""

    _fields_: ClassVar = _cache_lines(
        {
            # Python sets these:
            "thread_limit": c_int64,
            "main_thread": ctypes.c_uint64,
            "current_launch_key": c_int64,  # The key of a thread-local variable. `callbacks.py` explains it.
            "memory_error": c_int64,  # The addresses of two Python objects.
            "memory_error_message": c_int64,
            "previous_handlers": c_void_p * signal.NSIG,
            "crash_lock": c_bool,
        },
        # A forked child zeroes everything from here on.
        {"queue_lock": c_int64, "first_in_queue": c_int64},
        {
            "job_state": c_int64,  # `helpers.py` explains its bits.
            "helpers_wanted": c_int64,
            "job_launch": POINTER(RunningLaunch),
        },
        {"helpers_started": c_int64, "launcher_semaphore": c_int64, "helpers_are_taken": c_bool},
        {"helpers": Helper * MOST_THREADS},
    )
