"""What compiled code may assume about an array."""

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
    """Two arrays of one form can be given to the same code."""

    type: Type
    shape: tuple[int | None, ...]  # Physical, and ending with the element's. None comes with the launch.
    strides: tuple[int, ...] | None  # In elements.
    element_shape: tuple[int, ...]
    mapping: IndexMapping | None
    offset: tuple[int, ...] | None
    is_wide: bool  # Whether an extent needs more than an i32.
    is_pytorch: bool  # Whether the memory is a PyTorch tensor's, so that a launch needs `pytorch.launching`.
    pitch: int | None = None  # For a member of an ndarray of structs. See `Buffer.pitch`.

    def buffer(self, name: str) -> Buffer:
        """What stands for an array of this form in the IR."""
        return Buffer(name, self.type, Space.GLOBAL, self.shape, self.strides, pitch=self.pitch)


def form_of(
    array: Array,
    element_rank: int,
    is_fixed: bool = False,
    mapping: IndexMapping | None = None,
    offset: tuple[int, ...] | None = None,
    pitch: int | None = None,
) -> ArrayForm:
    """If `is_fixed`, extents and strides are part of the form, as a field's are."""
    dtype, rank = array.dtype, len(array.shape) - element_rank
    element_shape = array.shape[rank:]
    shape = array.shape if is_fixed else (None,) * rank + element_shape
    strides = tuple(stride // dtype.itemsize for stride in array.strides) if is_fixed else None
    type = BY_DTYPE[dtype if dtype.isnative else dtype.newbyteorder()]
    mapping = mapping.for_any_launch() if mapping and not is_fixed else mapping
    is_wide, is_pytorch = max((0, *array.shape)) > i32.highest, tensor_behind(array) is not None
    form = ArrayForm(type, shape, strides, element_shape, mapping, offset, is_wide, is_pytorch, pitch)
    return form if isinstance(mapping, SparseMapping) else _interned(form)  # The cache would keep a tree alive.


@functools.lru_cache(maxsize=4096)
def _interned(form: ArrayForm) -> ArrayForm:
    """Comparing two forms is quickest if they are one object."""
    return form


def descriptor_of(array: Array, form: ArrayForm) -> Descriptor:
    """All that the native executor needs of an array."""
    tensor, access = tensor_behind(array) if form.is_pytorch else None, Permission.WRITE
    if isinstance(array, np.ndarray):
        flags = array.flags
        access = (Permission.WRITE if flags.writeable else Permission.READ) if flags.aligned else Permission.NOTHING
    if not array.dtype.isnative or (tensor is not None and has_lazy_negation(tensor)):
        access = Permission.NOTHING
    return Descriptor.of(array, form, tensor, access)
