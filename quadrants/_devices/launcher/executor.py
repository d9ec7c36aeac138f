"""Builds the native executor: `PyObject *launch(PyObject *plan_handle, PyObject *arguments)`.

The function executes the plan's steps, which fill the argument pack. It then finds the variant, and calls that
variant's launch stub. If a guard fails, a step raises an exception, or an array needs a copy, it *declines* the launch:
it returns `NotImplemented` and has changed nothing. The Python executor then handles the launch, so every error message
about arguments comes from there.
"""

from quadrants._devices.base import DECLINED
from quadrants._devices.launcher.machine import CurrentStep, Machine, TemporaryMemory, record_at
from quadrants._devices.launcher.overlaps import write_key
from quadrants._devices.launcher.records import StepRecord, StubRecord
from quadrants._devices.launcher.steps import NATIVE_FORMS
from quadrants_codegen.abi import HEAD
from quadrants_codegen.cpu.host import HostFunction, MutableTerm, Record, host_function, module_text
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir.attributes import Label, Word
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u32, void

_SCRATCH, _HOST, _SEED, _PROGRAM = (HEAD.index(Word(role)) for role in ("scratch", "host", "seed", "program"))
_CACHE_LINE = 64


def source(processor: Processor) -> str:
    """Returns the LLVM module that exports `launch`."""
    return module_text([launch], processor)


@host_function(i64, i64, result=i64)
def launch(f: HostFunction, plan_handle: Term, arguments: Term) -> Term:
    """Emits the executor, whose result is the kernel's result, `NotImplemented`, or 0 with an exception set."""
    m = Machine(f, plan_handle)
    result = f.variable(0)  # A result of 0 means that an exception is set.
    started = f.variable(0)  # The number of steps that have begun. Each may hold a reference, which must be released.
    with f.when(m.workspace.address.eq(0)) as has_no_memory:
        f.call("PyErr_NoMemory")
    with f.otherwise(has_no_memory):
        m.objects[0] = arguments
        # On free-threaded Python, all launches take the lock of this one object, which protects the plans.
        with m.critical_section(m.known["mismatch"]), f.labelled() as ended:
            with f.labelled() as declined:
                m.declined = declined
                _execute_steps(m, started)
                write_key(m)
                _run_program(m, result, ended)
                f.leave(ended)
            # An `Exception` is cleared, but others, such as KeyboardInterrupt, must not be lost.
            with f.when(f.call("PyErr_Occurred").ne(0)):
                f.leave_if(f.call("PyErr_ExceptionMatches", m.known["exception"], result=i32).eq(0), ended)
                f.call("PyErr_Clear", result=void)
            result.set(m.retain(m.known["not_implemented"]))
        with f.count(0, started) as number:
            m.release(m.objects[number + 1])
        m.release(m.written_tensors)
        m.workspace.free()
    return result


def _execute_steps(m: Machine, started: MutableTerm) -> None:
    """Emits the interpreter's loop, which runs the native form of each step of the plan."""
    f = m.f
    with f.count(0, m.plan["step_count"]) as number, f.labelled() as done:
        step = CurrentStep(m, record_at(m.f, StepRecord, m.plan["steps"], number), number)
        started.set(number + 1)
        opcode = step.record["opcode"]
        for case, native_form in NATIVE_FORMS.items():
            with f.when(opcode.eq(case)):
                native_form(m, step)
                f.leave(done)


def _find_stub(m: Machine, ended: Label) -> Record:
    """Emits code that finds the `StubRecord` for the variant in `m.key`.

    Most launches have the same variant as the previous one. Any other is looked up in Python, which may compile it.
    """
    f, plan, count = m.f, m.plan, m.plan["array_count"]
    with f.when(plan["latest_stub"].eq(0) | f.call("memcmp", m.key, plan["latest_key"], count, result=i32).ne(0)):
        key = f.call("PyBytes_FromStringAndSize", m.key, count)
        f.leave_if(key.eq(0), ended)
        handle = f.call("PyObject_GetItem", plan["stubs"], key)
        m.release(key)
        f.leave_if(handle.eq(0), ended)
        plan["latest_stub"] = m.open(handle)
        f.call("memcpy", plan["latest_key"], m.key, count)
        m.release(handle)
    return Record(f, StubRecord, plan["latest_stub"])


def _run_program(m: Machine, result: MutableTerm, ended: Label) -> None:
    """Emits code that fills the head of the pack, and calls the native launch stub or else the Python one.

    From here on the launch can no longer be declined, so an exception goes to the caller.
    """
    f, plan, stub = m.f, m.plan, _find_stub(m, ended)
    with f.when(m.written_tensors.ne(0)):  # This comes first, since a kernel that fails may have written already.
        marked = m.call(m.known["mark_written"], m.written_tensors)
        f.leave_if(marked.eq(0), ended)
        m.release(marked)
    m.pack[_SCRATCH] = m.pack[_HOST] = m.pack[_SEED] = m.pack[_PROGRAM] = 0
    with f.when(plan["next_seed"].ne(0)):
        seed = f.call("PyObject_CallNoArgs", plan["next_seed"])
        f.leave_if(seed.eq(0), ended)
        m.pack[_SEED] = f.call("PyLong_AsUnsignedLongLongMask", seed)
        m.release(seed)
    is_native, tensors = f.variable(stub["function"].ne(0)), f.variable(0)
    # A stub that has a fallback is a GPU's. Its native function can take only arrays on the device that are ours or
    # PyTorch's.
    with f.when(is_native & stub["call"].ne(0)), f.count(0, plan["array_count"]) as number:
        info = m.info_of(number)
        is_native.set(is_native & info["is_on_device"].ne(0) & (info["is_borrowed"].eq(0) | info["tensor"].ne(0)))
        tensors.set(tensors + info["is_borrowed"])
    with f.when(is_native):
        _run_natively(m, stub, tensors, is_native, result)
    with f.when(~is_native):
        _run_in_python(m, stub, result)


def _run_natively(m: Machine, stub: Record, tensors: Term, is_native: MutableTerm, result: MutableTerm) -> None:
    """Emits code that allocates scratch memory, calls the native stub, and decodes any reply into `result`.

    If the stub returns `DECLINED`, the code clears `is_native`.
    """
    f, plan = m.f, m.plan
    memory = TemporaryMemory(f, stub["scratch_bytes"] + _CACHE_LINE)
    with f.when(memory.address.eq(0)) as has_no_memory:
        f.call("PyErr_NoMemory")
    with f.otherwise(has_no_memory):
        # The address is rounded up to a cache line.
        scratch = (memory.address + (_CACHE_LINE - 1)) & -_CACHE_LINE
        f.call("memset", scratch, scratch.constant(0, i32), plan["reply_bytes"])
        m.pack[_SCRATCH], m.pack[_HOST], m.pack[_PROGRAM] = scratch, stub["host"], stub["program"]
        status = f.call(stub["function"], m.pack.address, tensors, result=i32)
        is_native.set(status.ne(DECLINED))
        with f.when(status.eq(0)):
            # The reply begins with the status of a failure. With neither a failure nor a result, no Python code has to
            # run.
            with f.when(f.peek(scratch, u32).ne(0) | plan["has_results"].ne(0)) as has_news:
                reply = f.call("PyBytes_FromStringAndSize", scratch, plan["reply_bytes"])
                _call_and_release(m, plan["finish"], result, reply)
            with f.otherwise(has_news):
                result.set(m.retain(m.known["none"]))
        memory.free()


def _run_in_python(m: Machine, stub: Record, result: MutableTerm) -> None:
    """Emits a call of the Python launch stub, with the argument pack as `bytes` and a list of the arrays."""
    f, count = m.f, m.plan["array_count"]
    arrays = f.call("PyList_New", count)
    with f.when(arrays.ne(0)):
        with f.count(0, count) as number:
            f.call("PyList_SetItem", arrays, number, m.retain(m.info_of(number)["array"]), result=i32)
        pack = f.call("PyBytes_FromStringAndSize", m.pack.address, m.plan["word_count"] * 8)
        _call_and_release(m, stub["call"], result, pack, arrays)


def _call_and_release(m: Machine, function: Term, result: MutableTerm, *arguments: Term) -> None:
    """Emits a call of a Python function into `result`, and releases the arguments.

    The call is skipped if the first argument is 0, which means that there was no memory to create it.
    """
    with m.f.when(arguments[0].ne(0)):
        result.set(m.call(function, *arguments))
    for argument in arguments:
        m.release(argument)
