"""Array forms: what a translation assumes about an array, and what each launch therefore compares."""

import functools
from typing import NamedTuple

import numpy as np

from quadrants._devices.base import Array
from quadrants._devices.launcher.descriptors import Descriptor, Permission
from quadrants._lang.arrays import IndexMapping
from quadrants._storage.pytorch import has_lazy_negation, tensor_behind
from quadrants._storage.sparsity import SparseMapping
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.types import BY_DTYPE, Type, i32


class ArrayForm(NamedTuple):
    """The properties of an array that are compiled into a kernel. Arrays of equal forms can share a translation."""

    type: Type
    # The physical shape, then an element's. Each launch passes the extents that are None.
    shape: tuple[int | None, ...]
    strides: tuple[int, ...] | None  # They count scalars, not bytes. Only a field's are known.
    element_shape: tuple[int, ...]
    mapping: IndexMapping | None
    offset: tuple[int, ...] | None
    is_wide: bool  # Whether an extent needs more than an i32.
    is_pytorch: bool  # Whether the memory is a PyTorch tensor's, so that a launch needs `pytorch.launching`.
    pitch: int | None = None  # For a member of an ndarray of structs, the distance between records. See `Buffer.pitch`.

    def buffer(self, name: str) -> Buffer:
        """Returns a new buffer, which stands for an array of this form in the IR."""
        return Buffer(name, self.type, Space.GLOBAL, self.shape, self.strides, pitch=self.pitch)


def form_of(
    array: Array,
    element_rank: int,
    is_fixed: bool = False,
    mapping: IndexMapping | None = None,
    offset: tuple[int, ...] | None = None,
    pitch: int | None = None,
) -> ArrayForm:
    """Returns the form of an array. If `is_fixed`, as for a field, the form includes the extents and the strides."""
    dtype, rank = array.dtype, len(array.shape) - element_rank
    element_shape = array.shape[rank:]
    shape = array.shape if is_fixed else (None,) * rank + element_shape
    strides = tuple(stride // dtype.itemsize for stride in array.strides) if is_fixed else None
    type = BY_DTYPE[dtype if dtype.isnative else dtype.newbyteorder()]
    mapping = mapping.for_any_launch() if mapping and not is_fixed else mapping
    is_wide, is_pytorch = max((0, *array.shape)) > i32.highest, tensor_behind(array) is not None
    form = ArrayForm(type, shape, strides, element_shape, mapping, offset, is_wide, is_pytorch, pitch)
    # A sparse form is not interned, since the cache would keep its tree alive.
    return form if isinstance(mapping, SparseMapping) else _interned(form)


@functools.lru_cache(maxsize=4096)
def _interned(form: ArrayForm) -> ArrayForm:
    """Returns one shared object for all equal forms, since a comparison by identity is the fastest."""
    return form


def descriptor_of(array: Array, form: ArrayForm) -> Descriptor:
    """Returns the record from which the native executor reads all that it needs to know of an array."""
    # `access` says what the native executor may do with the memory as it is.
    tensor, access = tensor_behind(array) if form.is_pytorch else None, Permission.WRITE
    if isinstance(array, np.ndarray):
        flags = array.flags
        access = (Permission.WRITE if flags.writeable else Permission.READ) if flags.aligned else Permission.NOTHING
    if not array.dtype.isnative or (tensor is not None and has_lazy_negation(tensor)):
        access = Permission.NOTHING
    return Descriptor.of(array, form, tensor, access)
