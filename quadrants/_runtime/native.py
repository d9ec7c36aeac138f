"""Encodes a specialisation's launch plan as the C structures that the native executor interprets.

`_devices/launcher/records.py` defines the structures. Each step gets an opcode, which selects its native form, and
keeps its Python definition for the objects that the native form does not cover.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quadrants._devices import dlpack
from quadrants._devices.aliasing import share_memory
from quadrants._devices.base import Array, LaunchStub, NativeLaunchStub
from quadrants._devices.launcher import records
from quadrants._devices.launcher.descriptors import CONTIGUITIES, Permission
from quadrants._devices.launcher.records import (
    CONTENDED,
    OVERLAPS,
    SHORT_EXTENT,
    ArrayRecord,
    Opcode,
    StepRecord,
    StubRecord,
    c_array,
)
from quadrants._devices.streams import current_stream
from quadrants._lang.matrix import Matrix
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.promotion import type_to_hold
from quadrants._runtime import steps
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage import pytorch
from quadrants._storage.base import Storage
from quadrants._storage.foreign import borrow
from quadrants._storage.forms import descriptor_of
from quadrants._storage.tensor import Tensor
from quadrants_codegen.abi import HEAD, Variant, short_axis
from quadrants_codegen.ir.attributes import Buffer, Word
from quadrants_codegen.ir.types import f16, i64

# An f64 holds every integer up to this size exactly.
_EXACT_IN_F64 = 2**53
_CACHED_OVERLAP_TESTS = 1024  # Each plan remembers this many answers to whether two strided arrays share an element.

_known = records.KnownObjects(
    none=None,
    not_implemented=NotImplemented,
    exception=Exception,
    mismatch=steps.MISMATCH,
    int=int,
    bool=bool,
    float=float,
    numpy_integer=np.integer,
    numpy_f32=np.float32,
    numpy_f64=np.float64,
    ndarray=np.ndarray,
    borrowed_array=dlpack.BorrowedArray,
    storage=Storage,
    tensor=Tensor,
    matrix=Matrix,
    impl_offset=records.slot_offset(Tensor, "_impl"),
    descriptor_offset=records.slot_offset(Storage, "_descriptor"),
    shape_name="_shape",
    entries_name="_entries",
)


@functools.cache
def _register_pytorch() -> None:
    """Tells the executor how to recognise and read PyTorch's tensors.

    The classes are set last, since the executor uses the other fields as soon as it recognises a tensor.
    """
    torch = sys.modules["torch"]
    _known.is_negated, _known.mark_written = torch.Tensor.is_neg, pytorch.version_incrementer()
    if reader := dlpack.tensor_reader(torch.Tensor):
        _known.read_tensor, _known.torch_tensor, _known.torch_parameter = reader, torch.Tensor, torch.nn.Parameter


def encode(specialisation: Specialisation) -> records.PlanRecord:
    """Returns the plan of `specialisation` in the form that the native executor reads."""
    session, interface, buffers = specialisation.session, specialisation.interface, specialisation.kernel.buffers
    all_steps = specialisation.plan.steps
    array_steps = [step for step in all_steps if isinstance(step, steps.TakeArray)]
    has_tensors = any(step.form.is_pytorch for step in array_steps)
    if has_tensors:
        _register_pytorch()
    step_records = [
        StepRecord(source=step.source, **{"definition": step.run} | _ENCODERS[type(step)](step)) for step in all_steps
    ]
    step_records += (  # One more guard for each float tensor that the kernel writes.
        StepRecord(source=step.source, opcode=Opcode.CALL, definition=_check_gradient)
        for step, is_written in zip(array_steps, specialisation.written)
        if is_written and step.form.is_pytorch and step.form.type.is_float
    )
    arrays = [
        _array_record(step, interface.words[Word("address", buffer)], buffer, is_written)
        for step, buffer, is_written in zip(array_steps, buffers, specialisation.written)
    ]
    # This decides whether the executor has to compare the arrays with each other.
    may_overlap = any(specialisation.written) and len(array_steps) > 1 and not specialisation.has_only_fields
    plan = records.PlanRecord(
        known=ctypes.pointer(_known),
        steps=c_array(StepRecord, step_records),
        step_count=len(step_records),
        arrays=c_array(ArrayRecord, arrays),
        array_count=len(arrays),
        word_count=len(interface.words),
        dlpack_device=session.device.dlpack_device,
        order=c_array(ctypes.c_int64, range(len(arrays))) if may_overlap else None,
        share=functools.lru_cache(_CACHED_OVERLAP_TESTS)(functools.partial(_share_memory, buffers)),
        stubs=_StubsByKey(specialisation.launch_stub, specialisation.result, has_tensors, specialisation.contended),
        latest_key=c_array(ctypes.c_uint8, bytes(len(arrays))),
        reply_bytes=interface.reply.size,
        has_results=bool(specialisation.kernel.results or specialisation.kernel.warnings),
        finish=specialisation.result,
    )
    if specialisation.contended:
        plan.current_stream = current_stream
    if interface.is_random:
        plan.next_seed = session.next_seed
    return plan


def _check_gradient(output: Any) -> Any:
    """Returns `MISMATCH` if the tensor `output` still needs a `.grad`, and otherwise None.

    The launch then goes through Python, where `Specialisation.offer_gradients` creates that `.grad`.
    """
    return steps.MISMATCH if pytorch.awaits_gradient(output) else None


def _get_item(step: steps.GetItem) -> dict[str, Any]:
    # Object 0 is the tuple of arguments, which has a quicker form of its own.
    if step.source == 0:
        return {"opcode": Opcode.ARGUMENT, "number": step.key}
    return {"opcode": Opcode.ITEM, "operand": step.key}


def _check_key(step: steps.CheckKey) -> dict[str, Any]:
    """Encodes a guard on a template's key, as a test of identity or of equality where such a test is exact."""
    # The key is an identity. The launcher is discarded when that object dies, so it need not keep the object alive.
    if isinstance(step.key, int):
        return {"opcode": Opcode.IS, "number": step.key}
    if not step.example:
        return {"opcode": Opcode.CALL}
    (value,) = step.example
    # Keys compare the bits of floats, whereas 0.0 == -0.0, and a NaN does not equal itself.
    equality_decides = not isinstance(value, (float, np.floating)) or bool(value != 0 and value == value)
    return {"opcode": Opcode.EQUALS, "operand": value, "number": equality_decides}


def _get_leaves(step: steps.GetLeaves) -> dict[str, Any]:
    if isinstance(step.type, MatrixType):
        return {"opcode": Opcode.ENTRIES, "operand": step.type._shape}
    return {"opcode": Opcode.CALL}


def _take_number(step: steps.TakeNumber) -> dict[str, Any]:
    """Encodes the extraction of a scalar, with the range of integers that the native form may convert by itself."""
    type = step.type
    # The scalars follow `HEAD` in the argument pack. The field `mask` is signed, so 64 set bits are stored as -1.
    record = {"number": len(HEAD) + step.number, "mask": int(i64.convert((1 << type.bits) - 1))}
    # The native forms cannot round to f16, and do not check that a value has the inferred type. They suit an inferred
    # type only if it is that of a plain Python int or float.
    if type is f16 or (step.is_inferred and type not in (type_to_hold(0), type_to_hold(0.0))):
        return record | {"opcode": Opcode.NUMBER}
    if type.is_float:
        return record | {"opcode": Opcode.REAL, "lowest": -_EXACT_IN_F64, "highest": _EXACT_IN_F64}
    return record | {"opcode": Opcode.INTEGER, "lowest": type.lowest, "highest": min(type.highest, i64.highest)}


def _take_array(step: steps.TakeArray) -> dict[str, Any]:
    """Encodes the extraction of an array. Its fallback in Python returns a descriptor, which the executor can read."""

    def describe(value: Any) -> Any:
        array = step.run(value)
        return array if array is steps.MISMATCH else descriptor_of(array, step.form)

    return {"opcode": Opcode.ARRAY, "number": step.number, "definition": describe}


# For each kind of step, the function that returns the fields of its `StepRecord`.
_ENCODERS: dict[type, Callable[[Any], dict[str, Any]]] = {
    steps.GetAttribute: lambda step: {"opcode": Opcode.ATTRIBUTE, "operand": sys.intern(str(step.name))},
    steps.GetItem: _get_item,
    steps.CallFunction: lambda step: {"opcode": Opcode.CALL, "definition": step.function},
    steps.CheckType: lambda step: {"opcode": Opcode.HAS_TYPE, "operand": step.kind},
    steps.CheckKey: _check_key,
    steps.CheckSame: lambda step: {"opcode": Opcode.IS_SAME, "number": step.other},
    steps.GetLeaves: _get_leaves,
    steps.TakeNumber: _take_number,
    steps.TakeArray: _take_array,
}


def _array_record(step: steps.TakeArray, word: int, buffer: Buffer, is_written: bool) -> ArrayRecord:
    """Returns what the kernel requires of one array, whose words of the argument pack begin at position `word`."""
    form, rank, axis = step.form, len(step.form.shape), short_axis(buffer)
    # The words are the address, and then the extents and the strides unless those are compiled in.
    word_count = 1 + 2 * rank if form.strides is None else 1
    record = ArrayRecord(
        form=form, permission=Permission.WRITE if is_written else Permission.READ, word=word, word_count=word_count
    )
    record.short_word = word + 1 + axis if axis else 0
    if buffer.pitch:
        record.pitch_bytes = buffer.pitch * form.type.size
        record.member_bytes = math.prod(form.element_shape) * form.type.size
    if step.captured is not None:
        record.captured = descriptor_of(step.captured, form)
    # The executor reads a NumPy array or a PyTorch tensor by itself only if the form is one that such an array can
    # have. Otherwise `takes_numpy` and `takes_pytorch` stay 0.
    is_plain = form.strides is None and form.mapping is None and form.offset is None and form.pitch is None
    if is_plain and len(form.element_shape) == min(step.element_rank, rank):
        record.takes_numpy, record.takes_pytorch = not form.is_pytorch, form.is_pytorch
        record.dtype, record.dlpack_code = form.type.dtype, dlpack.TYPE_CODES[form.type.dtype.kind]
        record.size_shift = form.type.size.bit_length() - 1
        record.rank, record.is_wide = rank, form.is_wide
        record.extents = c_array(ctypes.c_int64, [-1 if extent is None else extent for extent in form.shape])
    return record


def _share_memory(buffers: Sequence[Buffer], question: bytes) -> bool:
    """Returns whether two strided arrays share an element. `launcher/overlaps.py` describes `question`."""
    words = iter(memoryview(question).cast("q"))

    def next_array() -> Array:
        buffer, address = buffers[next(words)], next(words) % 2**64
        shape: Any = tuple(next(words) for _ in buffer.shape) if buffer.is_dynamic else buffer.shape
        strides = [next(words) for _ in shape] if buffer.strides is None else buffer.strides
        in_bytes = tuple(stride * buffer.type.size for stride in strides)
        return np.asarray(dlpack.BorrowedArray(address, buffer.type.dtype, shape, in_bytes, False, None))

    return share_memory(next_array(), next_array())


def _as_array(given: Any) -> Any:
    """Converts a PyTorch tensor to an array for a launch stub that is written in Python.

    The executor passes on the tensor itself if it has read that tensor through DLPack's exchange API.
    """
    return borrow(given) if pytorch.is_tensor(given) else given


class _StubsByKey(dict[bytes, Any]):
    """Maps the key of a variant to a `Handle` of its `StubRecord`. Looking up a new key compiles that variant."""

    def __init__(
        self,
        stub_of: Callable[[Variant], LaunchStub],
        finish: Callable[[bytes], Any],
        has_tensors: bool,
        contended: frozenset[int],
    ) -> None:
        self._stub_of, self._finish, self._has_tensors, self._contended = stub_of, finish, has_tensors, contended

    def __missing__(self, key: bytes) -> Any:
        """Decodes a key, in the format that `launcher/records.py` describes, and stores the stub of that variant."""
        # The fields of a byte are, from the lowest bits up: the contiguity, OVERLAPS, the short extent, and CONTENDED.
        contiguity = tuple(CONTIGUITIES[byte % OVERLAPS] for byte in key)
        overlapping = frozenset(number for number, byte in enumerate(key) if byte & OVERLAPS)
        extents = (byte % CONTENDED // SHORT_EXTENT for byte in key)
        short = frozenset((number, extent) for number, extent in enumerate(extents) if extent)
        contended = self._contended if key and key[0] & CONTENDED else frozenset()
        stub = self._stub_of(Variant(contiguity, overlapping, short, contended))
        finish = self._finish
        record = StubRecord(*stub[:4]) if isinstance(stub, NativeLaunchStub) else StubRecord()
        in_python = stub.fallback if isinstance(stub, NativeLaunchStub) else stub
        if in_python and self._has_tensors:
            record.call = lambda pack, arrays: finish(in_python(pack, list(map(_as_array, arrays))))
        elif in_python:
            record.call = lambda pack, arrays: finish(in_python(pack, arrays))
        return self.setdefault(key, records.Handle.of(record))
