"""A launch from its beginning to its end: the calling thread gives up the GIL, and runs the program's schedule."""

import ctypes

from quadrants._devices.cpu.pool.callbacks import check_signals_if_due, current_launch, qd_tell_host, set_current_launch
from quadrants._devices.cpu.pool.common import head_word, pool_state
from quadrants._devices.cpu.pool.helpers import close_job
from quadrants._devices.cpu.pool.structures import CACHE_LINE, ByteInterval, RunningLaunch, StopReason, Worker
from quadrants._devices.cpu.pool.turns import join_queue, leave_queue
from quadrants._devices.cpu.pool.workers import work
from quadrants_codegen.cpu.host import HostFunction, Order, Record, WordTable, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, u8, u32, void


@host_function(i64, result=i32)
def qd_launch(f: HostFunction, pack: Term) -> Term:
    """Runs the program that an argument pack names. Returns 0, or -1 with a Python exception set."""
    launch = Record.on_stack(f, RunningLaunch, CACHE_LINE)
    launch["pack"], launch["program"] = pack, head_word(f, pack, "program")
    launch["intervals"] = f.reserve(launch.follow("program")["written_count"] * ctypes.sizeof(ByteInterval))
    for name in ("stop_reason", "signals_checked_at", "resting_workers", "recalls"):
        launch[name] = 0

    thread_state = f.call("PyEval_SaveThread")
    outer_launch = current_launch(f)
    set_current_launch(f, launch.address)
    join_queue(f, launch, is_nested=outer_launch.ne(0))
    _run_schedule(f, launch)
    stop_reason = launch.atomic("stop_reason").load(Order.ACQUIRE)
    leave_queue(f, launch)
    set_current_launch(f, outer_launch)
    f.call("PyEval_RestoreThread", thread_state, result=void)

    f.return_if(stop_reason.eq(0), 0)
    with f.when(stop_reason.eq(StopReason.EXCEPTION)) as has_exception:
        f.call("PyErr_Restore", launch["error_type"], launch["error_value"], launch["error_traceback"], result=void)
    with f.otherwise(has_exception):
        pool = pool_state(f)
        f.call("PyErr_SetObject", pool["memory_error"], pool["memory_error_message"], result=void)
    return f.term(-1, i32)


def _run_schedule(f: HostFunction, launch: Record) -> None:
    program, scratch = launch.follow("program"), _scratch(f, launch)
    f.call("memset", scratch + program["bound_flags_offset"], f.term(0, i32), program["task_count"])
    position = f.variable(0)
    with f.loop():
        f.break_if(position.eq(program["step_count"]) | _has_ended(f, launch))
        step = program.follow("steps", position)
        position.set(position + 1)
        with f.when(step["task"] >= 0) as is_task:
            _run_task(f, launch, step["task"])
        with f.otherwise(is_task):
            check_signals_if_due(f, launch)
            with f.when(f.peek(scratch + step["flag_offset"], u8).eq(0)):
                position.set(step["first_step"])


def _run_task(f: HostFunction, launch: Record, number: Term) -> None:
    """Runs a task as worker 0. If the task's loop gets helpers, they run the same function, and this waits for them."""
    launch["function"] = launch.follow("program").follow("tasks", number)["function"]
    launch["words"] = _task_words(f, launch, number)
    launch["threads"], launch["has_helpers"] = 1, False
    launch.atomic("launcher_is_working").store(True, Order.RELEASE)
    work(f, launch, 0)
    launch.atomic("launcher_is_working").store(False, Order.RELEASE)
    with f.when(launch["has_helpers"]):
        close_job(f, launch)


@host_function(Worker, i64, i64, result=u1)
def qd_call(f: HostFunction, worker: Record, number: Term, frame: Term) -> Term:
    """Calls a task from a serial task, and returns whether the launch has ended. Python loads it at its first call."""
    launch = worker.follow("launch")
    task = launch.follow("program").follow("tasks", number)
    with f.when(task.atomic("function").load(Order.ACQUIRE).eq(0)):
        request = f.reserve(8)
        f.poke(request, ~number)  # The complement tells this request from a `print`, which sends its message's number.
        f.return_if(qd_tell_host(f, worker, request, f.term(8)), True)
    f.call(task["function"], _task_words(f, launch, number), worker.address, frame, result=void)
    return _has_ended(f, launch)


def _scratch(f: HostFunction, launch: Record) -> Term:
    return head_word(f, launch["pack"], "scratch")


def _has_ended(f: HostFunction, launch: Record) -> Term:
    """Returns whether the launch has been stopped, or one of the kernel's checks has failed."""
    stop_reason = launch.atomic("stop_reason").load(Order.ACQUIRE)
    status = f.peek(_scratch(f, launch), u32)  # Scratch memory begins with `abi.STATUS`.
    return stop_reason.ne(0) | status.ne(0)


def _task_words(f: HostFunction, launch: Record, number: Term) -> Term:
    """Returns the address of a task's words, which are filled in when the launch first needs them.

    Each word has a pair of numbers: the index of a word of the argument pack, or a negative number for none, and a
    constant to add to that word.
    """
    program, scratch = launch.follow("program"), _scratch(f, launch)
    task = program.follow("tasks", number)
    words = WordTable(f, scratch + task["words_offset"])
    is_bound = scratch + program["bound_flags_offset"] + number
    with f.when(f.peek(is_bound, u8).eq(0)):
        f.poke(is_bound, f.term(1, u8))
        pack, sources = WordTable(f, launch["pack"]), WordTable(f, task["word_sources"])
        with f.count(0, task["word_count"]) as word:
            source, value = sources[2 * word], f.variable(sources[2 * word + 1])
            with f.when(source >= 0):
                value.set(value + pack[source])
            words[word] = value
    return words.address
