"""Allocating, viewing, reading and writing strided arrays.

An `Array` is a NumPy array on the host or a `DeviceArray` on a GPU, and each function here takes both.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants import _session
from quadrants._devices.base import Array, DeviceArray, byte_span
from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._services import Services
from quadrants._storage import copying, pages
from quadrants._storage.pytorch import mark_written
from quadrants_codegen.ir.types import Type

Shape = tuple[int, ...]

LEAST_ON_DEVICE = 1 << 16  # A GPU's copy of fewer scalars goes through the host, and compiles no kernel.

_OutOfMemory = also(QuadrantsRuntimeError, MemoryError)


def packed_strides(shape: Sequence[int], itemsize: int) -> Shape:
    """Returns the strides, in bytes, of a row-major array without gaps."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def allocate(shape: Shape, members: Sequence[tuple[Type, Shape]]) -> list[Array]:
    """Allocates a zeroed, row-major array of records, and returns a strided view for each member.

    Each member is given as a type and an element shape, and is aligned as in a C struct. The last axes of its view are
    those of its element.
    """
    starts, size = [], 0
    for type, element_shape in members:
        # Adding `-size % n` rounds `size` up to a multiple of n.
        starts.append(size + -size % type.size)
        size = starts[-1] + type.size * math.prod(element_shape)
    size += -size % max(type.size for type, _ in members)
    whole = _allocate_bytes(size * math.prod(shape), shape)
    return [
        _view(whole, start, type, shape + element, packed_strides(shape, size) + packed_strides(element, type.size))
        for start, (type, element) in zip(starts, members)
    ]


def _allocate_bytes(nbytes: int, shape: Shape) -> Any:
    device = _session.current().device
    try:
        # No machine has this much, and a larger size could overflow a 64-bit integer in the allocator.
        if nbytes >= 2**62:
            raise MemoryError
        return pages.zeroed(nbytes) if device.uses_host_memory else device.allocate(nbytes)
    except MemoryError as error:
        cause = "" if device.uses_host_memory or not str(error) else f" ({error})"
        raise _OutOfMemory(f"Not enough memory to allocate {nbytes:,} bytes for the shape {shape}{cause}.") from None


def _view(whole: Any, start: int, type: Type, shape: Shape, strides: Shape) -> Array:
    if isinstance(whole, np.ndarray):
        return np.ndarray(shape, type.dtype, whole, start, strides)
    return DeviceArray(whole, start, type.dtype, shape, strides)


def transposed(array: Array, axes: Sequence[int]) -> Array:
    if isinstance(array, np.ndarray):
        return array.transpose(axes)
    shape, strides = (tuple(values[axis] for axis in axes) for values in (array.shape, array.strides))
    return DeviceArray(array.memory, array.offset, array.dtype, shape, strides)


def untransposed(array: Array, axes: Sequence[int]) -> Array:
    """Undoes `transposed(array, axes)`. Any further axes of the array stay last."""
    return transposed(array, [*map(axes.index, range(len(axes))), *range(len(axes), len(array.shape))])


def is_row_major(array: Array) -> bool:
    """Returns whether the array is row-major and has no gaps. The stride of an axis of one element is ignored."""
    wanted = packed_strides(array.shape, array.dtype.itemsize)
    return all(extent == 1 or found == stride for extent, found, stride in zip(array.shape, array.strides, wanted))


def part(array: Array, index: Shape) -> Array:
    """Returns the view `array[*index, ...]`, in which the first axes are fixed."""
    if isinstance(array, np.ndarray):
        key: Any = (*index, ...)
        view: Array = array[key]
        return view
    offset = array.offset + sum(k * stride for k, stride in zip(index, array.strides))
    return DeviceArray(array.memory, offset, array.dtype, array.shape[len(index) :], array.strides[len(index) :])


def window(array: Array, box: Sequence[tuple[int, int]]) -> Array:
    """Returns the view that lies within a (begin, end) pair for each axis."""
    if isinstance(array, np.ndarray):
        key: Any = (*(slice(*ends) for ends in box), ...)
        view: Array = array[key]
        return view
    offset = array.offset + sum(begin * stride for (begin, _), stride in zip(box, array.strides))
    return DeviceArray(array.memory, offset, array.dtype, tuple(end - begin for begin, end in box), array.strides)


def read(array: Array) -> NDArray[Any]:
    """Returns the contents on the host: the array itself if it is there already, and otherwise a copy."""
    return array if isinstance(array, np.ndarray) else _mirror(array, is_filled=True)[1]


def packed(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns a row-major copy that has the given dtype."""
    if values.size < copying.LEAST_REARRANGED or dtype.kind not in "biuf":
        return values.astype(dtype, "C")
    made = np.empty(values.shape, dtype)
    copying.copy(made, values)
    return made


def write(array: Array, values: Array) -> None:
    """Copies `values` into `array`, converting the dtype. Values on the host may be one element, which is repeated."""
    mark_written(array)
    size = math.prod(array.shape)
    if isinstance(array, DeviceArray) and size >= LEAST_ON_DEVICE:
        # The device can copy its own array, or repeat one element, without moving a whole array from the host.
        if isinstance(values, DeviceArray) or values.size < size:
            source = values if isinstance(values, DeviceArray) else np.broadcast_to(values, array.shape)
            if Services.copy_on_device(array, source):
                return
    values = read(values)
    if isinstance(array, np.ndarray):
        copying.copy(array, values)
        return
    begin, end = byte_span(array)
    # The whole span is written back, so the bytes in any gaps must be read first.
    data, mirror = _mirror(array, is_filled=end - begin != size * array.dtype.itemsize)
    copying.copy(mirror, values)
    if data.size:
        array.memory.write(array.offset + begin, data)


def _mirror(array: DeviceArray, is_filled: bool) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Returns host memory for the bytes that a GPU's array spans, and a view of it with that array's strides.

    The bytes are read from the GPU only if `is_filled`.
    """
    begin, end = byte_span(array)
    if is_filled and end > begin:
        data = np.require(array.memory.read(array.offset + begin, end - begin), requirements="W")
    else:
        data = np.empty(end - begin, np.uint8)
    return data, np.ndarray(array.shape, array.dtype, data, -begin, array.strides)
