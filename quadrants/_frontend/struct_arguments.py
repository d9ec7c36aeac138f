"""Binding of an ndarray of structs or a NumPy record array, as one array for each member that the kernel uses.

A launch reaches each member by a path, and passes it like any other array. Guards on the whole array check which
members there are, and how far apart the records lie.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray as HostArray

from quadrants._devices.base import address_of
from quadrants._errors import QuadrantsRuntimeTypeError, also
from quadrants._frontend.guards import HasKey
from quadrants._frontend.misaligned import MisalignedMembers, RecordMember
from quadrants._frontend.paths import Apply, Item, Path, Step
from quadrants._frontend.templates import template_key
from quadrants._lang.annotations import NDArray
from quadrants._lang.dtypes import ValueType
from quadrants._lang.record_dtypes import is_record_dtype, struct_type_of
from quadrants._lang.struct import StructType
from quadrants._lang.struct_arrays import StructArrayView, checked_type
from quadrants._storage.foreign import borrow
from quadrants._storage.struct_ndarray import StructNdarray

WrongArray = also(QuadrantsRuntimeTypeError, ValueError)

# These read a slot of a `StructNdarray` without running any Python.
_MEMBERS, _SIGNATURE = (Apply(getattr(StructNdarray, slot).__get__) for slot in ("_members", "_signature"))

_TARGETS_ON_HOST = ("cpu", "python")  # The other targets get a copy of a NumPy array, whose layout they choose.


def bind_structs(trace: Any, path: Path, annotation: NDArray, value: Any) -> StructArrayView | None:
    """Returns the kernel's view of `value` if it is an array of structs, and otherwise None.

    `trace` is the `KernelTrace`.
    """
    if isinstance(value, StructNdarray):
        return _bind_ndarray(trace, path, annotation, value)
    may_hold_records = isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__")  # DLPack has no record types.
    records = borrow(value) if may_hold_records else None
    if isinstance(records, np.ndarray) and is_record_dtype(records.dtype):
        trace.guard_type(path, value)
        steps = () if records is value else (Apply(np.asarray if isinstance(value, np.ndarray) else borrow),)
        return _bind_records(trace, _extended(path, path.name, *steps), annotation, records)
    return None


def _bind_ndarray(trace: Any, path: Path, annotation: NDArray, array: StructNdarray) -> StructArrayView:
    type = checked_type(path.name, annotation, array._struct_type, len(array._member_fields()[0]._shape), WrongArray)
    if annotation.needs_grad and not array._has_companion("grad"):
        raise WrongArray(f"`{path.name}` has no gradient. Allocate it with needs_grad=True.")
    trace.guard_type(path, array)
    trace.guard_value(path.then(_SIGNATURE), array._signature)
    trace.translation.kept.append(array._struct_type)  # The signature may hold this type's id.

    def bind_leaf(names: tuple[str, ...], member: ValueType) -> Any:
        steps = [step for name in names for step in (_MEMBERS, Item(name))]
        leaf = Path("", 0, tuple(steps)).follow([array])
        return trace.bind(_member_path(path, names, *steps), _of_member(annotation, member), leaf)

    return _view(path.name, type, annotation, bind_leaf)


def _bind_records(trace: Any, path: Path, annotation: NDArray, records: HostArray[Any]) -> StructArrayView:
    """Returns the view of a NumPy record array.

    On the CPU and in the interpreter, the kernel works in the array's own memory. The records' layout then matters, so
    it is guarded, and each member is reported to `MisalignedMembers`.
    """
    dtype = records.dtype
    type = checked_type(path.name, annotation, struct_type_of(dtype, f"`{path.name}`"), records.ndim, WrongArray)
    trace.translation.guards.append(HasKey(path.then("dtype"), template_key(dtype, []), (dtype,)))
    is_in_place = trace.target.name in _TARGETS_ON_HOST
    if is_in_place:
        trace.guard_value(path.then("flags").then("c_contiguous"), records.flags.c_contiguous)
    is_row_major = is_in_place and records.flags.c_contiguous

    def bind_leaf(names: tuple[str, ...], member: ValueType) -> Any:
        steps = tuple(map(Item, names))
        leaf = Path("", 0, steps).follow([records])
        size, offset = leaf.itemsize, _offset(dtype, names)
        # The member's alignment: the largest number of bytes, up to a scalar's size, that divides all of its addresses.
        unit = math.gcd(size, dtype.itemsize, offset, address_of(records), *records.strides)
        # A pitch, counted in scalars, lets the code use constant strides although other members lie in between.
        has_gaps = is_row_major and records.ndim and dtype.itemsize > size * len(member._leaves())
        pitch = dtype.itemsize // size if has_gaps and unit == size else None
        view = trace.bind_array(_member_path(path, names, *steps), _of_member(annotation, member), leaf, pitch)
        if is_in_place:
            word_size = unit if leaf.dtype.isnative and unit < size else None
            placed = RecordMember(path, names, offset, word_size, dtype.itemsize if is_row_major else None)
            MisalignedMembers.of(trace).members[view._buffer] = placed
        return view

    return _view(path.name, type, annotation, bind_leaf)


def _offset(dtype: Any, names: tuple[str, ...]) -> int:
    """Returns the offset in bytes of the nested member that `names` lead to."""
    return dtype.fields[names[0]][1] + _offset(dtype[names[0]], names[1:]) if names else 0


def _of_member(annotation: NDArray, type: ValueType) -> NDArray:
    """Returns the annotation for the array of one member, given the annotation of the whole array."""
    needs_grad = False if annotation.needs_grad is False else None
    return dataclasses.replace(annotation, dtype=type, ndim=None, needs_grad=needs_grad)


def _extended(path: Path, name: str, *steps: Step) -> Path:
    return Path(name, path.parameter, (*path.steps, *steps))


def _member_path(path: Path, names: tuple[str, ...], *steps: Step) -> Path:
    return _extended(path, ".".join([path.name, *names]), *steps)


def _view(
    name: str,
    type: StructType,
    annotation: NDArray,
    bind_leaf: Callable[[tuple[str, ...], ValueType], Any],
    outer: tuple[str, ...] = (),
) -> StructArrayView:
    """Returns a view of an array of structs, which binds each member when the kernel first uses it.

    `bind_leaf` binds a member that is not a struct, given the names that lead to it and its type.
    """

    def find_member(key: str) -> Any:
        if isinstance(member := type.members[key], StructType):
            return _view(f"{name}.{key}", member, annotation, bind_leaf, (*outer, key))
        return bind_leaf((*outer, key), member)

    return StructArrayView(name, type, find_member, annotation.boundary == "clamp")
