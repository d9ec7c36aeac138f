"""Tests whether two arrays have a byte in common, on the host or on a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import Array, DeviceArray, address_of
from quadrants._devices.dlpack import BorrowedArray

_MOST_WORK: Any = 1000  # This limits NumPy's exact test of overlap, which can take exponential time.


def as_if_on_host(array: Array) -> NDArray[Any]:
    """Returns a NumPy array with the address and strides of `array`, which it keeps alive.

    If `array` is on a GPU, the elements of the result must not be read or written.
    """
    if not isinstance(array, DeviceArray):
        return array
    is_writeable = getattr(array.memory, "is_writeable", True)
    return np.asarray(BorrowedArray(address_of(array), array.dtype, array.shape, array.strides, is_writeable, array))


def share_memory(first: Array, second: Array) -> bool:
    """Returns whether two arrays have a byte in common. Arrays that only interleave have none.

    If the strides make the exact test too expensive, the answer is a conservative True.
    """
    if isinstance(first, DeviceArray) != isinstance(second, DeviceArray) or 0 in first.shape + second.shape:
        return False
    try:
        return bool(np.shares_memory(as_if_on_host(first), as_if_on_host(second), _MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def are_same_view(first: Array, second: Array) -> bool:
    """Returns whether each index names the same element in both arrays."""
    return _description(first) == _description(second)


def _description(array: Array) -> tuple[Any, ...]:
    return type(array), address_of(array), array.dtype, array.shape, array.strides
