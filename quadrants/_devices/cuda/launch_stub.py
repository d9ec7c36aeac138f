"""Builds CUDA's native launch stub: one function for all programs, which interprets a `records.ProgramRecord`.

It is the native form of `GpuProgram._launch`, for a kernel that does not print and whose arrays are all on the GPU. It
keeps the GIL while it queues work, and releases the GIL while it waits for the GPU.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator

from quadrants._devices import dlpack
from quadrants._devices.base import DECLINED
from quadrants._devices.cuda import records
from quadrants._devices.cuda.records import ESTIMATES, SIGNATURES, Action
from quadrants._devices.launcher.machine import record_at
from quadrants_codegen.abi import HEAD
from quadrants_codegen.cpu.host import HostFunction, Record, Value, WordTable, host_function, module_text
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label, Word
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f64, i32, i64, u8, u32, u64, unsigned, void
from quadrants_codegen.module import CONSTANT

_SCRATCH, _PROGRAM = (HEAD.index(Word(role)) for role in ("scratch", "program"))


def _quotient(a: Term, b: Term) -> Term:
    """Emits `a // b` for an estimate of a grid. It divides floats, which may round but cannot trap as integers can."""
    quotient = a.apply(ops.FLOOR, a.cast(f64) / b.cast(f64))
    # A division by zero gives an infinity or NaN, which becomes 0, as it does in `Grid.iterations`.
    return (abs(quotient) < 2.0**62).select(quotient, 0).cast(i64)


_ARITHMETIC: dict[str, Callable[..., Term]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": lambda a, b: a.apply(ops.MIN, a, b),
    "max": lambda a, b: a.apply(ops.MAX, a, b),
    "floor_div": _quotient,
    "trunc_div": _quotient,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "eq": Term.eq,
    "ne": Term.ne,
    "lt": operator.lt,
    "le": operator.le,
    "neg": lambda a, _: -a,
    "abs": lambda a, _: abs(a),
    "cast": lambda a, _: a,
}


def source(processor: Processor) -> str:
    """Returns the LLVM module that exports `launch_stub`."""
    return module_text([launch_stub], processor)


@host_function(i64, i64, result=i64)
def launch_stub(f: HostFunction, pack: Term, has_tensors: Term) -> Term:
    return _StubBuilder(f, pack, has_tensors).build()


class _StubBuilder:
    """Emits the stub's body. `base.NativeLaunchStub` describes its parameters and its result."""

    state: Record  # The `StreamState` of the launch's stream.
    stopped: Label  # A jump to this label abandons the launch.

    def __init__(self, f: HostFunction, pack: Term, has_tensors: Term) -> None:
        self.f = f
        self.pack = WordTable(f, pack)
        self.has_tensors = has_tensors.ne(0)
        self.program = program = Record(f, records.ProgramRecord, self.pack[_PROGRAM])
        self.functions = Record(f, records.Functions, program["functions"])
        # On entry, this word is the host's scratch memory. `_run` replaces it by the GPU's.
        self.reply = self.pack[_SCRATCH]
        # Room for the words of the task that is being dispatched, and for the value of each of its `Grid.steps`.
        self.words, self.values = (
            WordTable(f, self.reply + program[name]) for name in ("words_offset", "values_offset")
        )
        # Room for the arguments and results that C functions pass by address.
        self.temporaries = WordTable(f, f.reserve(16))
        self.status = f.variable(0)  # The status of the first driver call that failed, or 0.
        self.failed = f.variable(0)  # The position in `SIGNATURES` of the function that failed.
        self.result = f.variable(-1)

    def build(self) -> Term:
        """Emits code that claims the current stream, runs the program, and raises any error of the driver.

        The stub declines the launch if another thread is using the stream, or if it cannot ask for PyTorch's stream.
        """
        f, program = self.f, self.program
        found = f.call(
            "PyContextVar_Get",
            program["current_stream"],
            program["default_stream"],
            self.temporaries.address,
            result=i32,
        )
        with f.when(found.eq(0)):
            stream = self.temporaries[0]
            handle = f.call("PyObject_GetAttr", stream, program["state_name"])
            with f.when(handle.ne(0)):
                self.state = Record(f, records.StreamState, f.peek(f.call("PyBytes_AsString", handle)))
                f.call("Py_DecRef", handle, result=void)
                must_decline = self.state["is_busy"].ne(0) | (self.has_tensors & program["pytorchs_stream"].eq(0))
                with f.when(must_decline) as cannot:
                    self.result.set(DECLINED)
                with f.otherwise(cannot):
                    self.state["is_busy"] = 1
                    self._run_in_context(stream)
                    self.state["is_busy"] = 0
            f.call("Py_DecRef", stream, result=void)
        with f.when(self.status.ne(0)):
            self.result.set(-1)
            numbers = [f.call("PyLong_FromLongLong", number) for number in (self.failed, self.status)]
            with f.when(numbers[0].ne(0) & numbers[1].ne(0)):
                self._call_python(program["fail"], *numbers)
            for number in numbers:
                f.call("Py_DecRef", number, result=void)
        return self.result

    def _run_in_context(self, stream: Term) -> None:
        """Emits code that grows the stream's scratch memory if necessary, and runs the program in our CUDA context."""
        f, program = self.f, self.program
        with f.labelled() as outside_context:
            self.stopped = outside_context
            with f.when(self.state["scratch_bytes"] < program["scratch_bytes"]):
                f.leave_if(~self._call_python(program["grow"], stream), self.stopped)
            self._call("cuCtxPushCurrent", program["context"])
            with f.labelled() as inside_context:
                self.stopped = inside_context  # From here on, a failure must still pop the context.
                self._run()
                self.result.set(0)
            self._call_unchecked("cuCtxPopCurrent", self.temporaries.address)

    def _run(self) -> None:
        """Emits code that zeroes the reply on the GPU, runs the commands, and reads the reply back."""
        f, program, own, scratch = self.f, self.program, self.state["handle"], self.state["scratch"]
        self.pack[_SCRATCH] = scratch
        with self._within_pytorchs_stream(own):
            with f.when(program["reply_bytes"].ne(0)):
                self._call("cuMemsetD8Async", scratch, 0, program["reply_bytes"], own)
            self._run_commands(own)
        with f.when(program["reply_bytes"].ne(0)):
            self._read(self.reply, 0, program["reply_bytes"])

    @contextlib.contextmanager
    def _within_pytorchs_stream(self, own: Term) -> Iterator[None]:
        """Orders the enclosed work after PyTorch's current stream, and that stream after the work.

        The emitted code does nothing unless the launch has tensors.
        """
        f, theirs = self.f, self.f.variable(0)
        with f.when(self.has_tensors):
            device = own.constant(dlpack.CUDA, i32), own.constant(0, i32)
            status = f.call(self.program["pytorchs_stream"], *device, self.temporaries.address, result=i32)
            f.leave_if(status.ne(0), self.stopped)
            theirs.set(self.temporaries[0])
        is_separate = theirs.cast(u64) > 1  # 0 and 1 both name the default stream.
        with f.when(is_separate):
            self._order(theirs, own)
        yield
        with f.when(is_separate):
            self._order(own, theirs)

    def _run_commands(self, own: Term) -> None:
        """Emits the loop that interprets the program's commands. `own` is the launch's stream."""
        f, position = self.f, self.f.variable(0)
        with f.loop():
            f.break_if(position >= self.program["command_count"])
            command = record_at(f, records.Command, self.program["commands"], position)
            position.set(position + 1)
            stream, earlier = (command[name].eq(0).select(own, command[name]) for name in ("stream", "earlier_stream"))
            with f.when(command["action"].eq(Action.DISPATCH)):
                self._dispatch(command, stream)
            with f.when(command["action"].eq(Action.ORDER)):
                self._order(earlier, stream)
            with f.when(command["action"].eq(Action.REPEAT)), f.labelled() as ended:
                # The loop ends if a task has set its flag, or if the status at the start of scratch memory reports a
                # failure.
                self._read(self.temporaries.address, command["flag"], 1)
                f.leave_if(f.peek(self.temporaries.address, u8).ne(0), ended)
                with f.when(self.program["may_fail"].ne(0)):
                    self._read(self.temporaries.address, 0, 4)
                    f.leave_if(f.peek(self.temporaries.address, u32).ne(0), ended)
                f.leave_if(f.call("PyErr_CheckSignals", result=i32).ne(0), self.stopped)
                position.set(command["first"])

    def _dispatch(self, command: Record, stream: Term) -> None:
        """Emits code that gathers a task's words from the argument pack, sizes its grid, and queues it on `stream`."""
        f, block_dim = self.f, command["block_dim"]
        with f.count(0, command["word_count"]) as number:
            source = record_at(f, records.WordSourceRecord, command["word_sources"], number)
            self.words[number] = source["constant"]
            with f.when(source["word"].ne(CONSTANT)):
                self.words[number] = self.words[number] + self.pack[source["word"]]
        blocks = _quotient(self._iterations(command) + (block_dim - 1), block_dim)
        blocks = blocks.apply(ops.MAX, blocks.apply(ops.MIN, blocks, command["most_blocks"]), 1)
        self.temporaries[0] = self.words.address  # The task has one parameter, which holds all its words.
        shape = blocks, 1, 1, block_dim, 1, 1
        self._call("cuLaunchKernel", command["function"], *shape, 0, stream, self.temporaries.address, 0)

    def _iterations(self, command: Record) -> Term:
        """Emits the native form of `Grid.iterations`, which estimates the number of a task's iterations."""
        f, values = self.f, self.values
        with f.count(0, command["estimate_count"]) as number, f.labelled() as done:
            step = record_at(f, records.GridStepRecord, command["estimates"], number)
            for position, name in enumerate(ESTIMATES):
                with f.when(step["operation"].eq(position)):
                    values[number] = self._estimate(name, step["a"], step["b"], step["c"]).cast(i64)
                    f.leave(done)
        return values[command["estimate_count"] - 1]

    def _estimate(self, name: str, a: Term, b: Term, c: Term) -> Term:
        """Emits the step of `Grid.steps` whose operation is `name`, with the operands `a`, `b` and `c`."""
        if name == "const":
            return a
        if name == "argument":
            # The operands are the word, its number of bits and whether it is signed. The two shifts extend the sign.
            unused_bits = c.ne(0).select(64 - b, 0)
            return self.words[a] << unused_bits >> unused_bits
        if name == "select":
            return self.values[a].ne(0).select(self.values[b], self.values[c])
        return _ARITHMETIC[name](self.values[a], self.values[b])

    def _order(self, earlier: Term, later: Term) -> None:
        """Emits the native form of `CudaContext.order`."""
        self._call("cuEventRecord", self.state["event"], earlier)
        self._call("cuStreamWaitEvent", later, self.state["event"], 0)

    def _read(self, destination: Term, offset: Value, nbytes: Value) -> None:
        """Emits a copy from the GPU's scratch memory to the host, and a wait for it, with the GIL released."""
        f, own = self.f, self.state["handle"]
        thread = f.call("PyEval_SaveThread")
        self._call_unchecked("cuMemcpyDtoHAsync", destination, self.state["scratch"] + offset, nbytes, own)
        self._call_unchecked("cuStreamSynchronize", own)
        f.call("PyEval_RestoreThread", thread, result=void)
        f.leave_if(self.status.ne(0), self.stopped)

    def _call_unchecked(self, name: str, *arguments: Value) -> None:
        """Emits a call of the driver. The first failure is recorded, but the launch goes on."""
        function = self.functions[name]
        terms = (argument if isinstance(argument, Term) else function.constant(argument) for argument in arguments)
        # A parameter of one byte is passed widened, as C compilers expect.
        typed = (term.cast(unsigned(8 * max(4, size))) for term, size in zip(terms, SIGNATURES[name], strict=True))
        status = self.f.call(function, *typed, result=i32)
        with self.f.when(status.ne(0) & self.status.eq(0)):
            self.status.set(status.cast(i64))
            self.failed.set(list(SIGNATURES).index(name))

    def _call(self, name: str, *arguments: Value) -> None:
        """Emits a call of the driver, and abandons the launch if any call has failed."""
        self._call_unchecked(name, *arguments)
        self.f.leave_if(self.status.ne(0), self.stopped)

    def _call_python(self, function: Term, *arguments: Term) -> Term:
        """Emits a call of a Python function. The result is false if the function has raised an exception."""
        for number, argument in enumerate(arguments):
            self.temporaries[number] = argument
        returned = self.f.call("PyObject_VectorcallDict", function, self.temporaries.address, len(arguments), 0)
        self.f.call("Py_DecRef", returned, result=void)
        return returned.ne(0)
