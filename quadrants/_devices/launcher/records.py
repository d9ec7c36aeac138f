"""The C structures through which Python hands a plan to the native executor. A structure keeps its objects alive."""

import ctypes
import enum
import functools
from collections.abc import Callable
from ctypes import Structure, c_int64, py_object
from typing import Any, ClassVar

import numpy as np

from quadrants._devices.launcher.descriptors import ArrayInfo

# The key of a variant has a byte for each array: its contiguity, plus the first of these if it overlaps, plus the
# second times the extent of its last axis if that is short. The third is added to the first byte if arrays are
# contended.
OVERLAPS, SHORT_EXTENT, CONTENDED = 4, 8, 64


class Opcode(enum.IntEnum):
    """Selects the native form of a step, which is a fast path for the common kinds of object.

    For an object that the native form does not cover, the executor calls `StepRecord.definition`. The names in the
    comments below are fields of `StepRecord`.
    """

    ARGUMENT = enum.auto()  # Gives the argument `number`.
    ATTRIBUTE = enum.auto()  # Gives the attribute whose name is `operand`.
    ITEM = enum.auto()  # Gives the item whose key is `operand`.
    CALL = enum.auto()  # Has no native form.
    HAS_TYPE = enum.auto()  # Guards that the class is `operand`.
    IS = enum.auto()  # Guards that the identity is `number`.
    IS_SAME = enum.auto()  # Guards that it is the object `number`.
    EQUALS = enum.auto()  # Covers `operand` itself, and if `number` is set, every other object of its class.
    ENTRIES = enum.auto()  # Gives the entries of a matrix whose shape is `operand`.
    INTEGER = enum.auto()  # Covers `lowest` to `highest`, and stores the bits that `mask` has in the word `number`.
    REAL = enum.auto()  # As INTEGER, but it covers floats too. `mask` tells an f32 from an f64.
    NUMBER = enum.auto()  # Stores the bits that `StepRecord.definition` gives in the word `number`.
    ARRAY = enum.auto()  # Stores the words of the array `number`.


def fields(**kinds: Any) -> list[tuple[str, Any]]:
    return list(kinds.items())


class StepRecord(Structure):
    """One step. Object 0 is the tuple of arguments, and object n + 1 is what step n gave."""

    _fields_: ClassVar = fields(
        opcode=c_int64,
        source=c_int64,  # The number of the object that it acts on.
        definition=py_object,  # The step as a Python function of that object.
        operand=py_object,
        number=c_int64,
        lowest=c_int64,
        highest=c_int64,
        mask=c_int64,
    )


class ArrayRecord(Structure):
    """What the kernel needs of one array."""

    _fields_: ClassVar = fields(
        captured=py_object,  # The descriptor of a captured field. It is null for an array in the arguments.
        form=py_object,
        access=c_int64,
        word=c_int64,  # The first of its words in the argument pack.
        word_count=c_int64,  # 1 for a field, whose extents and strides are compiled in.
        short_word=c_int64,  # The word with the extent of `abi.short_axis`, or 0.
        record_bytes=c_int64,  # If it has a `Buffer.pitch`: the size of a record, and of its own part of one. Else 0.
        member_bytes=c_int64,
        # The remaining fields give the form in terms of other libraries' arrays.
        takes_numpy=c_int64,
        takes_pytorch=c_int64,
        dtype=py_object,
        dlpack_code=c_int64,
        size_shift=c_int64,  # The logarithm of an element's bytes.
        rank=c_int64,
        extents=ctypes.POINTER(c_int64),  # For each axis, the extent that is compiled in, or -1.
        is_wide=c_int64,
    )


class ArrayInfoRecord(Structure):
    _fields_: ClassVar = [(name, c_int64) for name in ArrayInfo._fields]


class StubRecord(Structure):
    """How to run one program. See `base.NativeLaunchStub` for the first four fields."""

    _fields_: ClassVar = fields(
        function=c_int64,  # If it is 0, or if it does not cover the launch, the executor calls `call` instead.
        scratch_bytes=c_int64,
        host=py_object,
        program=c_int64,
        call=py_object,  # Takes the argument pack and a list of the arrays, and gives the launch's result.
    )


class KnownObjects(Structure):
    """The objects of the process that the executor recognises or calls."""

    _fields_: ClassVar = fields(
        **dict.fromkeys(("none", "not_implemented", "exception", "mismatch"), py_object),
        **dict.fromkeys(("int", "bool", "float", "numpy_integer", "numpy_f32", "numpy_f64"), py_object),
        **dict.fromkeys(("ndarray", "borrowed_array", "storage", "tensor", "matrix"), py_object),
        **dict.fromkeys(("shape_name", "entries_name"), py_object),
        impl_offset=c_int64,  # Of the slot in which a `qd.Tensor` has its storage.
        descriptor_offset=c_int64,  # Of the slot in which storage has its descriptor.
        # These are null until a kernel has been given a PyTorch tensor.
        **dict.fromkeys(("torch_tensor", "torch_parameter", "is_negated", "mark_written"), py_object),
        read_tensor=c_int64,  # The function `dltensor_from_py_object_no_sync` of DLPack's exchange API.
    )


class PlanRecord(Structure):
    _fields_: ClassVar = fields(
        known=ctypes.POINTER(KnownObjects),
        steps=ctypes.POINTER(StepRecord),
        step_count=c_int64,
        arrays=ctypes.POINTER(ArrayRecord),
        array_count=c_int64,
        word_count=c_int64,
        dlpack_device=c_int64,  # See `Device.dlpack_device`.
        order=ctypes.POINTER(
            c_int64
        ),  # The arrays' numbers by address, as of the last launch. Null if none can overlap.
        share=py_object,  # See `overlaps.py`.
        stubs=py_object,  # Maps the key of a variant to a `Handle` of its `StubRecord`, and never drops one.
        latest_key=ctypes.POINTER(ctypes.c_uint8),  # That of the last launch,
        latest_stub=c_int64,  # and the address of its `StubRecord`. It is 0 before the first launch.
        current_stream=py_object,  # The context variable. Null if no array is contended on a created stream.
        next_seed=py_object,  # Null if the kernel draws no random numbers.
        reply_bytes=c_int64,
        has_results=c_int64,
        finish=py_object,  # Turns a reply into the launch's result.
    )


class Handle(bytes):
    """The address of a structure, as an object that keeps the structure alive."""

    record: Structure

    @staticmethod
    def of(record: Structure) -> "Handle":
        made = Handle(c_int64(ctypes.addressof(record)))
        made.record = record
        return made


class ObjectHead(Structure):
    """CPython's header of every object, which ends with the class."""

    _fields_: ClassVar = fields(references=ctypes.c_char * (object.__basicsize__ - 8), type=c_int64)


class NumpyHead(Structure):
    """How NumPy's C interface lays out an array, which is part of its stable ABI."""

    _fields_: ClassVar = fields(
        object=ObjectHead,
        data=c_int64,
        rank=ctypes.c_int,
        **dict.fromkeys(("shape", "strides", "base", "dtype"), c_int64),
        flags=ctypes.c_int,
    )


def slot_offset(kind: type, name: str) -> int:
    """Where the objects of a class keep one of its `__slots__`, in bytes."""
    probe: object = object.__new__(kind)
    setattr(probe, name, marker := object())
    return 8 * list((c_int64 * (kind.__basicsize__ // 8)).from_address(id(probe))).index(id(marker))


def objects_look_as_expected() -> bool:
    probe = np.zeros((2, 3), np.float32)
    head = NumpyHead.from_address(id(probe))
    seen = head.object.type, head.data, head.rank, head.dtype, head.flags
    return bool(seen == (id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num))


class _MethodDef(Structure):
    _fields_: ClassVar = fields(name=ctypes.c_char_p, function=ctypes.c_void_p, flags=ctypes.c_int, doc=ctypes.c_char_p)


_METH_O = 8


def launcher_maker(executor: int) -> Callable[[PlanRecord], Any]:
    """Given the address of the executor, gives the function that makes a launcher: it, bound to one plan."""
    definition = _MethodDef(b"launch", executor, _METH_O, None)
    ctypes.pythonapi.Py_IncRef(py_object(definition))  # Launchers read it even as the interpreter ends.
    signature = ctypes.PYFUNCTYPE(py_object, ctypes.c_void_p, py_object, ctypes.c_void_p)
    new_function = functools.partial(signature(("PyCFunction_NewEx", ctypes.pythonapi)), ctypes.addressof(definition))
    return lambda plan: new_function(Handle.of(plan), None)
