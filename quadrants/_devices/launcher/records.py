"""The C structures through which Python hands a launch plan to the native executor.

A ctypes structure keeps alive the Python objects and the other structures that its fields point to.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Sequence
from ctypes import Structure, c_int64, py_object
from typing import Any, ClassVar

import numpy as np

from quadrants._devices.launcher.descriptors import ArrayInfo

# The key of a variant has a byte for each array. The byte is the position of the array's contiguity in `CONTIGUITIES`,
# plus OVERLAPS if the array overlaps, plus SHORT_EXTENT times the extent of its last axis if that is short. CONTENDED
# is added to the first byte if the launch is on a created stream and has contended arrays.
OVERLAPS, SHORT_EXTENT, CONTENDED = 4, 8, 64


class Opcode(enum.IntEnum):
    """Selects the native form of a step, which is a fast path for the common kinds of object.

    For an object that the native form does not cover, the executor calls `StepRecord.definition`. The names in the
    comments below are fields of `StepRecord`.
    """

    ARGUMENT = enum.auto()  # Produces the argument at position `number`.
    ATTRIBUTE = enum.auto()  # Produces the attribute whose name is `operand`.
    ITEM = enum.auto()  # Produces the item whose key is `operand`.
    CALL = enum.auto()  # Always calls `definition`.
    HAS_TYPE = enum.auto()  # Guards that the object's class is `operand`.
    IS = enum.auto()  # Guards that the object's identity is `number`.
    IS_SAME = enum.auto()  # Guards that the object is identical to the plan's object `number`.
    # Guards that the object equals `operand`. It covers `operand` itself and, if `number` is set, every other object of
    # the same class.
    EQUALS = enum.auto()
    ENTRIES = enum.auto()  # Produces the entries of a matrix, and guards that its shape is `operand`.
    # Stores an integer, masked by `mask`, in the word `number`. It covers the range from `lowest` to `highest`.
    INTEGER = enum.auto()
    # Stores a float in the word `number`, as an f64 if `mask` has every bit and otherwise as an f32. It covers floats,
    # and integers from `lowest` to `highest`.
    REAL = enum.auto()
    NUMBER = enum.auto()  # Stores the bits that `definition` returns in the word `number`.
    ARRAY = enum.auto()  # Stores the words of the array `number`.


def fields(**kinds: Any) -> list[tuple[str, Any]]:
    """Returns the `_fields_` of a ctypes structure, from keywords that give each field's C type."""
    return list(kinds.items())


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    """Returns a ctypes array of `items`, whose C type is `kind`."""
    return (kind * len(items))(*items)


class StepRecord(Structure):
    """One step of a plan. Object 0 is the tuple of arguments, and object n + 1 is the result of step n."""

    _fields_: ClassVar = fields(
        opcode=c_int64,
        source=c_int64,  # The number of the object that the step acts on.
        definition=py_object,  # The step as a Python function of that object.
        operand=py_object,
        number=c_int64,
        lowest=c_int64,
        highest=c_int64,
        mask=c_int64,
    )


class ArrayRecord(Structure):
    """What the kernel requires of one array, and where the array's words go in the argument pack."""

    _fields_: ClassVar = fields(
        captured=py_object,  # The descriptor of a captured field. It is null for an array in the arguments.
        form=py_object,
        permission=c_int64,
        word=c_int64,  # The position of the array's first word in the argument pack.
        word_count=c_int64,  # This is 1 for a field, whose extents and strides are compiled in.
        short_word=c_int64,  # The position of the word with the extent of `abi.short_axis`, or 0.
        # For a member of a record array, the size of a whole record and the size of this member. Otherwise both are 0.
        pitch_bytes=c_int64,
        member_bytes=c_int64,
        # The remaining fields restate the form, so that it can be checked against a NumPy array or a PyTorch tensor.
        takes_numpy=c_int64,
        takes_pytorch=c_int64,
        dtype=py_object,
        dlpack_code=c_int64,
        size_shift=c_int64,  # The binary logarithm of the size of a cell in bytes.
        rank=c_int64,
        extents=ctypes.POINTER(c_int64),  # For each axis, the extent that is compiled in, or -1.
        is_wide=c_int64,
    )


class ArrayInfoRecord(Structure):
    """`ArrayInfo` as a C structure."""

    _fields_: ClassVar = [(name, c_int64) for name in ArrayInfo._fields]


class StubRecord(Structure):
    """The launch stub of one program. `base.NativeLaunchStub` describes the first four fields."""

    _fields_: ClassVar = fields(
        function=c_int64,  # If this is 0, or does not cover the launch, the executor calls `call` instead.
        scratch_bytes=c_int64,
        host=py_object,
        program=c_int64,
        call=py_object,  # This takes the argument pack and a list of the arrays, and returns the launch's result.
    )


class KnownObjects(Structure):
    """The Python objects that the executor recognises or calls. All plans share one instance.

    The executor is cached on disk, so their addresses cannot be compiled into it.
    """

    _fields_: ClassVar = fields(
        **dict.fromkeys(("none", "not_implemented", "exception", "mismatch"), py_object),
        **dict.fromkeys(("int", "bool", "float", "numpy_integer", "numpy_f32", "numpy_f64"), py_object),
        **dict.fromkeys(("ndarray", "borrowed_array", "storage", "tensor", "matrix"), py_object),
        **dict.fromkeys(("shape_name", "entries_name"), py_object),
        impl_offset=c_int64,  # Where a `qd.Tensor` keeps its storage, as an offset in bytes.
        descriptor_offset=c_int64,  # Where a field or an ndarray keeps its descriptor, as an offset in bytes.
        # These are null until a kernel has been given a PyTorch tensor.
        **dict.fromkeys(("torch_tensor", "torch_parameter", "is_negated", "mark_written"), py_object),
        read_tensor=c_int64,  # The function `dltensor_from_py_object_no_sync` of DLPack's exchange API.
    )


class PlanRecord(Structure):
    """A launch plan, with all else that the executor needs in order to launch one specialisation."""

    _fields_: ClassVar = fields(
        known=ctypes.POINTER(KnownObjects),
        steps=ctypes.POINTER(StepRecord),
        step_count=c_int64,
        arrays=ctypes.POINTER(ArrayRecord),
        array_count=c_int64,
        word_count=c_int64,
        dlpack_device=c_int64,  # See `Device.dlpack_device`.
        # The arrays' numbers, sorted by their addresses at the last launch. It is null if no arrays can overlap.
        order=ctypes.POINTER(c_int64),
        share=py_object,  # The exact test of overlap, which `overlaps.py` describes.
        stubs=py_object,  # This maps a variant's key to a `Handle` of its `StubRecord`, and never drops an entry.
        latest_key=ctypes.POINTER(ctypes.c_uint8),  # The variant's key at the last launch.
        latest_stub=c_int64,  # The address of the `StubRecord` for `latest_key`, or 0 before the first launch.
        current_stream=py_object,  # The context variable of that name, or null if the kernel has no contended arrays.
        next_seed=py_object,  # This is null if the kernel draws no random numbers.
        reply_bytes=c_int64,
        has_results=c_int64,
        finish=py_object,  # This function turns a reply into the launch's result.
    )


class Handle(bytes):
    """A Python object that holds the address of a C structure as its bytes, and keeps that structure alive."""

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
    """The first fields of a NumPy array's C structure, which are part of NumPy's stable ABI."""

    _fields_: ClassVar = fields(
        object=ObjectHead,
        data=c_int64,
        rank=ctypes.c_int,
        **dict.fromkeys(("shape", "strides", "base", "dtype"), c_int64),
        flags=ctypes.c_int,
    )


def slot_offset(kind: type, name: str) -> int:
    """Returns the offset in bytes at which objects of the class `kind` keep the member `name` of their `__slots__`."""
    probe: object = object.__new__(kind)
    marker = object()
    setattr(probe, name, marker)
    words = (c_int64 * (kind.__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(id(marker))


def objects_look_as_expected() -> bool:
    """Returns whether this interpreter and NumPy lay out their objects as `ObjectHead` and `NumpyHead` say."""
    probe = np.zeros((2, 3), np.float32)
    head = NumpyHead.from_address(id(probe))
    seen = head.object.type, head.data, head.rank, head.dtype, head.flags
    return bool(seen == (id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num))


class _MethodDef(Structure):
    """CPython's `PyMethodDef`, which describes a built-in function."""

    _fields_: ClassVar = fields(name=ctypes.c_char_p, function=ctypes.c_void_p, flags=ctypes.c_int, doc=ctypes.c_char_p)


# CPython's flag for a built-in function that takes exactly one argument.
_METH_O = 8


def launcher_maker(executor: int) -> Callable[[PlanRecord], Any]:
    """Returns a function that binds the executor at the address `executor` to a plan.

    The result of binding is a launcher: a built-in function whose `self` is the plan, which Python calls without
    ctypes.
    """
    definition = _MethodDef(b"launch", executor, _METH_O, None)
    # The definition is never freed, because launchers read it even while the interpreter exits.
    ctypes.pythonapi.Py_IncRef(py_object(definition))
    signature = ctypes.PYFUNCTYPE(py_object, ctypes.c_void_p, py_object, ctypes.c_void_p)
    new_function = functools.partial(signature(("PyCFunction_NewEx", ctypes.pythonapi)), ctypes.addressof(definition))
    return lambda plan: new_function(Handle.of(plan), None)
