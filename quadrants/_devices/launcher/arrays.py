"""The native form of the step `TakeArray`: stores an array's words in the argument pack, and finds its `ArrayInfo`.

Fields and ndarrays keep a descriptor, which holds both. A NumPy array is read through NumPy's C structure, and a
PyTorch tensor through DLPack's exchange API. For anything else, the step's Python definition makes a descriptor.

A function with the parameter `uncovered` emits a jump to that label for an object that it cannot read natively.
`wanted` is the `ArrayRecord` that says what the kernel requires, and `info` describes the array that was given.
"""

import ctypes
from typing import NamedTuple

from quadrants._devices.dlpack import CPU, DLTensor
from quadrants._devices.launcher.descriptors import CONTIGUITIES, Permission
from quadrants._devices.launcher.machine import CurrentStep, Machine, record_at
from quadrants._devices.launcher.records import ArrayInfoRecord, NumpyHead
from quadrants_codegen.abi import Contiguity
from quadrants_codegen.cpu.host import MutableTerm, Record, WordTable
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64

_ALIGNED, _WRITEABLE = 0x100, 0x400  # NumPy's flags.
CONTIGUOUS, _UNIT_STRIDE, ANY = (
    CONTIGUITIES.index(contiguity) for contiguity in (Contiguity.CONTIGUOUS, Contiguity.UNIT_STRIDE, Contiguity.ANY)
)


class _ForeignView(NamedTuple):
    """The variables that describe a NumPy array or a PyTorch tensor in a common form."""

    address: MutableTerm
    shape: MutableTerm  # This and `strides` hold the addresses of C arrays.
    strides: MutableTerm
    stride_shift: MutableTerm  # A right shift by this turns a stride into elements.


def take_array(m: Machine, step: CurrentStep) -> None:
    """Emits the step for one array. It declines the launch if the array has another form, or lacks a needed permission.

    A PyTorch tensor that the kernel writes is added to `m.written_tensors`.
    """
    f, number = m.f, step.record["number"]
    wanted, descriptor = m.array_record(number), f.variable(0)
    # A jump to a label goes to the end of its region. So `read` continues with a filled view, `uncovered` with the
    # Python definition, `described` with a descriptor, and `taken` with the finished info.
    with f.labelled() as taken:
        with f.labelled() as described:
            descriptor.set(wanted["captured"])
            f.leave_if(descriptor.ne(0), described)
            with f.labelled() as uncovered:
                info = record_at(f, ArrayInfoRecord, m.foreign_infos, number)
                view = _ForeignView(f.variable(0), f.variable(0), f.variable(0), f.variable(0))
                kind = m.type_of(step.value)
                with f.labelled() as read:
                    with f.when(kind.eq(m.known["ndarray"])):
                        _read_numpy(m, step.value, wanted, info, view, uncovered)
                        f.leave(read)
                    with f.when(kind.eq(m.known["torch_tensor"]) | kind.eq(m.known["torch_parameter"])):
                        _read_pytorch(m, step.value, wanted, info, view, uncovered)
                        f.leave(read)
                    descriptor.set(_own_descriptor(m, step, uncovered))
                    f.leave(described)
                info["array"] = step.value
                _take_view(m, wanted, info, view)
                m.infos[number] = info.address
                f.leave(taken)
            descriptor.set(step.run_definition())
        m.infos[number] = _take_descriptor(m, wanted, descriptor)
    info = m.info_of(number)
    m.require(info["permission"] >= wanted["permission"])
    with f.when(info["tensor"].ne(0) & wanted["permission"].eq(Permission.WRITE)):
        with f.when(m.written_tensors.eq(0)):
            m.written_tensors.set(f.call("PyList_New", 0))
            m.require(m.written_tensors.ne(0))
        m.require(f.call("PyList_Append", m.written_tensors, info["tensor"], result=i32).eq(0))


def _own_descriptor(m: Machine, step: CurrentStep, uncovered: Label) -> Term:
    """Emits code that fetches the descriptor which a field, an ndarray or a `qd.Tensor` keeps."""
    f, storage = m.f, m.f.variable(step.value)
    with f.when(m.is_subclass(m.type_of(storage), "tensor")):
        storage.set(f.peek(storage + m.known["impl_offset"]))
        m.require(storage.ne(0))
    f.leave_if(~m.is_subclass(m.type_of(storage), "storage"), uncovered)
    with m.critical_section(storage):  # Another thread could replace the descriptor, and free it.
        descriptor = m.retain(f.peek(storage + m.known["descriptor_offset"]))
    step.give(descriptor)
    m.require(descriptor.ne(m.known["none"]))
    return descriptor


def _take_descriptor(m: Machine, wanted: Record, descriptor: Term) -> Term:
    """Emits code that checks a descriptor's form and copies its words to the pack. Returns the address of its info."""
    info = Record(m.f, ArrayInfoRecord, m.f.call("PyBytes_AsString", descriptor))
    m.require(m.compare(info["form"], wanted["form"]))
    words, first = WordTable(m.f, info.address + ctypes.sizeof(ArrayInfoRecord)), wanted["word"]
    with m.f.count(0, wanted["word_count"]) as word:
        m.pack[first + word] = words[word]
    return info.address


def _read_numpy(m: Machine, array: Term, wanted: Record, info: Record, view: _ForeignView, uncovered: Label) -> None:
    """Emits code that checks a NumPy array's dtype, rank and alignment, and fills `view` and part of `info`."""
    f, head = m.f, Record(m.f, NumpyHead, array)
    base = f.variable(head["base"])
    # An array whose chain of bases leads to a `BorrowedArray` may be a PyTorch tensor's memory, so Python handles it.
    with f.loop():
        f.break_if(base.eq(0))
        f.leave_if(m.type_of(base).eq(m.known["borrowed_array"]), uncovered)
        f.break_if(~m.is_subclass(m.type_of(base), "ndarray"))
        base.set(Record(f, NumpyHead, base)["base"])
    m.require(wanted["takes_numpy"].ne(0) & head["rank"].eq(wanted["rank"]) & (head["flags"] & _ALIGNED).ne(0))
    m.require(m.compare(head["dtype"], wanted["dtype"]))
    info["permission"] = (head["flags"] & _WRITEABLE).ne(0).select(array.constant(Permission.WRITE), Permission.READ)
    info["tensor"] = info["is_on_device"] = info["is_borrowed"] = 0
    for variable, value in zip(view, (head["data"], head["shape"], head["strides"], wanted["size_shift"])):
        variable.set(value)


def _read_pytorch(m: Machine, tensor: Term, wanted: Record, info: Record, view: _ForeignView, uncovered: Label) -> None:
    """Emits code that checks a tensor's device, dtype, rank and alignment, and fills `view` and part of `info`."""
    f, found = m.f, Record(m.f, DLTensor, m.temporaries.address_of("tensor"))
    f.leave_if(m.plan["dlpack_device"].eq(0), uncovered)
    f.leave_if(m.truth(m.call(m.known["is_negated"], tensor)), uncovered)
    m.require(f.call(m.known["read_tensor"], tensor, found.address, result=i32).eq(0))
    is_elsewhere = found["device_type"].ne(m.plan["dlpack_device"]) | (found["device_id"] > 0)
    f.leave_if(is_elsewhere | found["data"].eq(0) | found["strides"].eq(0), uncovered)
    address, size = found["data"] + found["byte_offset"], tensor.constant(1) << wanted["size_shift"]
    has_type = found["code"].eq(wanted["dlpack_code"]) & found["bits"].eq(size * 8) & found["lanes"].eq(1)
    m.require(wanted["takes_pytorch"].ne(0) & has_type & found["ndim"].eq(wanted["rank"]) & (address & size - 1).eq(0))
    info["permission"], info["tensor"] = Permission.WRITE, tensor
    info["is_on_device"] = info["is_borrowed"] = found["device_type"].ne(CPU)
    # DLPack's strides count elements already, so `stride_shift` stays 0.
    for variable, value in zip(view, (address, found["shape"], found["strides"])):
        variable.set(value)


def _take_view(m: Machine, wanted: Record, info: Record, view: _ForeignView) -> None:
    """Emits code that checks a view's extents, stores its words in the pack, and fills the rest of `info`.

    This is the native form of `array_words`, `byte_span`, `contiguity_of` and `may_overlap_itself`.
    """
    f, rank, first = m.f, wanted["rank"], wanted["word"]
    extents, strides = WordTable(f, m.pack.address_of(first + 1)), WordTable(f, m.pack.address_of(first + 1 + rank))
    contiguity = f.variable(CONTIGUOUS)
    packed_stride = f.variable(1)  # The stride that the current axis would have in a contiguous array.
    below, above = f.variable(0), f.variable(1)  # The span of the array, in elements, relative to its first element.
    # Of the least and the greatest extent, only two things matter: whether the array is empty, and whether it is wide.
    shortest, longest = f.variable(1), f.variable(0)
    with f.count(0, rank) as from_last:
        axis = rank - 1 - from_last
        extent, stride = WordTable(f, view.shape)[axis], WordTable(f, view.strides)[axis] >> view.stride_shift
        fixed = WordTable(f, wanted["extents"])[axis]
        m.require((fixed < 0) | extent.eq(fixed))
        extents[axis], strides[axis] = extent, stride
        with f.when(contiguity.eq(CONTIGUOUS) & extent.ne(1) & stride.ne(packed_stride)):
            contiguity.set(from_last.eq(0).select(extent.constant(ANY), _UNIT_STRIDE))
        packed_stride.set(packed_stride * extent)
        reach = (extent - 1) * stride
        below.set(below + reach.apply(ops.MIN, reach, 0))
        above.set(above + reach.apply(ops.MAX, reach, 0))
        shortest.set(extent.apply(ops.MIN, extent, shortest))
        longest.set(extent.apply(ops.MAX, extent, longest))
    m.require((longest > i32.highest).cast(i64).eq(wanted["is_wide"]))
    m.pack[first] = view.address
    is_empty = shortest.eq(0)
    info["begin"] = view.address + is_empty.select(0, below << wanted["size_shift"])
    info["end"] = view.address + is_empty.select(0, above << wanted["size_shift"])
    info["contiguity"], info["overlaps_itself"] = is_empty.select(CONTIGUOUS, contiguity), 0
    with f.when(info["contiguity"].ne(CONTIGUOUS)), f.count(0, rank) as axis, f.when(extents[axis] > 1):
        # As in `may_overlap_itself`: a stride must step over all that the axes with smaller strides reach.
        reached = f.variable(1)
        with f.count(0, rank) as other, f.when(other.ne(axis) & (abs(strides[other]) <= abs(strides[axis]))):
            reached.set(reached + abs(strides[other]) * (extents[other] - 1))
        with f.when(abs(strides[axis]) < reached):
            info["overlaps_itself"] = 1
