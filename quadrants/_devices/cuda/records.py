"""The C structures that describe a program to CUDA's native launch stub, and the driver's functions that it calls."""

import ctypes
import enum
from ctypes import POINTER, Structure, c_int64, py_object
from typing import ClassVar

from quadrants._devices.launcher.records import fields

# The size in bytes of each parameter, as `cuda.h` declares it. Every function returns a status of 4 bytes.
SIGNATURES = {
    "cuCtxPushCurrent": (8,),
    "cuCtxPopCurrent": (8,),
    "cuLaunchKernel": (8, 4, 4, 4, 4, 4, 4, 4, 8, 8, 8),
    "cuMemsetD8Async": (8, 1, 8, 8),
    "cuMemcpyDtoHAsync": (8, 8, 8, 8),
    "cuStreamSynchronize": (8,),
    "cuEventRecord": (8, 8),
    "cuStreamWaitEvent": (8, 8, 4),
}

# The operations of `Grid.steps` that the stub computes. It knows each by its position here.
ESTIMATES = (
    *("const", "argument", "add", "sub", "mul", "neg", "abs", "min", "max", "cast"),
    *("floor_div", "trunc_div", "shl", "shr", "eq", "ne", "lt", "le", "select"),
)


class Functions(Structure):
    """The address of each function of the driver."""

    _fields_: ClassVar = [(name, c_int64) for name in SIGNATURES]


class StreamState(Structure):
    """The state of one stream that the native launch stub reads and changes."""

    _fields_: ClassVar = fields(
        handle=c_int64,
        event=c_int64,  # The event with which this stream is ordered with others.
        scratch=ctypes.c_uint64,
        scratch_bytes=c_int64,
        # Whether a native launch is using the event and the scratch memory. The GIL protects this flag.
        is_busy=c_int64,
    )


class WordSourceRecord(Structure):
    """The source of one of a task's words, as `Module.word_sources` gives it."""

    _fields_: ClassVar = fields(word=c_int64, constant=c_int64)


class GridStepRecord(Structure):
    """One of `Grid.steps`: the position of its operation in `ESTIMATES`, and up to three operands."""

    _fields_: ClassVar = fields(operation=c_int64, a=c_int64, b=c_int64, c=c_int64)


class Action(enum.IntEnum):
    """What a `Command` does. The names in the comments below are fields of `Command`."""

    DISPATCH = enum.auto()  # Queues a task on `stream`.
    ORDER = enum.auto()  # Makes `stream` wait for the work that `earlier_stream` holds.
    REPEAT = enum.auto()  # Goes back to the command `first`, unless the launch has failed or has set `flag`.


class Command(Structure):
    """One step of a flattened schedule. A stream of 0 stands for the launch's own stream."""

    _fields_: ClassVar = fields(
        **dict.fromkeys(("action", "stream", "earlier_stream", "first", "flag"), c_int64),
        **dict.fromkeys(("function", "block_dim", "most_blocks", "word_count", "estimate_count"), c_int64),
        word_sources=POINTER(WordSourceRecord),
        estimates=POINTER(GridStepRecord),
    )


class ProgramRecord(Structure):
    """All that the native launch stub needs to know of a program. The argument pack's "program" word is its address."""

    _fields_: ClassVar = fields(
        functions=POINTER(Functions),
        context=c_int64,
        current_stream=py_object,  # The context variable of that name.
        default_stream=py_object,
        state_name=py_object,  # The name of the attribute in which a stream keeps a `Handle` of its `StreamState`.
        commands=POINTER(Command),
        command_count=c_int64,
        scratch_bytes=c_int64,  # The size of the scratch memory on the GPU.
        reply_bytes=c_int64,  # This is 0 if nothing has to be read back.
        may_fail=c_int64,
        # The host's scratch memory holds the reply, then a task's words, and then the values of its estimates.
        words_offset=c_int64,
        values_offset=c_int64,
        pytorchs_stream=c_int64,  # The function `current_work_stream` of DLPack's exchange API, or 0.
        grow=py_object,  # This function takes a stream, and gives it enough scratch memory.
        fail=py_object,  # This function raises the error for a position in `SIGNATURES` and a status.
    )
