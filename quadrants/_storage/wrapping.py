"""`qd.wrap`, which makes a tensor of an existing array without a copy."""

import math
from typing import Any

from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeTypeError, QuadrantsSyntaxError
from quadrants._lang.record_dtypes import is_record_dtype
from quadrants._lang.trace import state
from quadrants._lang.values import describe
from quadrants._storage import memory, pytorch, tensor
from quadrants._storage.base import Storage
from quadrants._storage.foreign import array_and_form
from quadrants._storage.layout_mapping import storage_over
from quadrants._storage.layouts import StridedLayout
from quadrants._storage.nested_mapping import NestedMapping
from quadrants._storage.struct_storage import StructStorage


def wrap(impl: Any) -> tensor.Tensor:
    """Returns a tensor that shares the elements of a field, an ndarray, a NumPy array or any array that has DLPack.

    Another library's array needs an axis whose stride is one element, which gives the tensor its `StridedLayout`.
    """
    if isinstance(impl, Storage):
        return tensor.wrap(impl)
    if state.trace:
        raise QuadrantsSyntaxError("qd.wrap cannot be called inside a kernel. Pass the array as an argument.")
    if pytorch.has_lazy_negation(impl):
        raise ValueError(
            "qd.wrap cannot share the memory of a tensor with a lazy negation, which holds the opposite values. "
            "Wrap the copy that resolve_neg() gives, or pass the tensor to a kernel as it is."
        )
    if isinstance(impl, StructStorage) or is_record_dtype(getattr(impl, "dtype", None)):
        raise QuadrantsRuntimeTypeError(
            "A tensor cannot hold structs. Pass the array to a kernel as it is, or wrap one of its members."
        )
    found = None if isinstance(impl, tensor.Tensor) else array_and_form(impl, 0)
    if found is None:
        raise TypeError(f"qd.wrap takes a field, a qd.ndarray, or a NumPy or DLPack array, not {describe(impl)}.")
    array, rank = found[0], len(found[0].shape)
    axes = _memory_order(array)
    made = storage_over(memory.transposed(array, axes), mapping=NestedMapping.of(axes))
    made._layout = StridedLayout(axes[-1] - rank if rank else -1)
    return tensor.wrap(made)


def as_tensor(value: Any) -> tensor.Tensor:
    """Returns any array as a tensor for a caller that only reads it. A lazily negated tensor is copied."""
    if pytorch.has_lazy_negation(value):
        value = value.resolve_neg()
    return value if isinstance(value, tensor.Tensor) else wrap(value)


def _memory_order(array: Array) -> list[int]:
    """Returns the axes from the outermost in memory to a contiguous one, and raises if there is no contiguous axis.

    The stride of an axis of one element says little, so a longer axis is preferred as the contiguous one.
    """
    shape, strides, itemsize = array.shape, array.strides, array.dtype.itemsize
    axes = list(range(len(shape)))
    packed = [axis for axis in axes if strides[axis] == itemsize]
    if math.prod(shape) <= 1 and not packed:
        return axes
    if not packed:
        raise ValueError(
            f"qd.wrap needs an axis with a unit stride, but this array has strides {strides} for elements of "
            f"{itemsize} bytes. Wrap a contiguous copy, or pass the view to a kernel as it is."
        )
    # Sorting by strides could misplace an axis of one element, so a row-major array keeps its order.
    if memory.is_row_major(array) and strides[-1] in (0, itemsize):
        return axes
    last = max(packed, key=lambda axis: (shape[axis] > 1, axis))
    return sorted(axes, key=lambda axis: (axis == last, -abs(strides[axis])))
