"""A fast path for `fill` and `copy_from` on structs: one pass over whole records, not one for each member."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from quadrants import _hooks
from quadrants._devices.base import address_of
from quadrants._lang.trace import state
from quadrants._storage import copying, memory
from quadrants._storage.base import Storage


def fill(parts: Sequence[tuple[Storage, Any]]) -> bool:
    """Fills each member's storage with its value, and returns True. Returns False if the fast path does not apply."""
    if (records := _records([field for field, _ in parts])) is None:
        return False
    record = b"".join(field._converted(value, field._element_shape).tobytes() for field, value in parts)
    copying.copy(records, np.frombuffer(record, records.dtype))
    return True


def copy(fields: Sequence[Storage], sources: Sequence[Storage]) -> bool:
    """Copies each source to its member's storage, and returns True. Returns False if the fast path does not apply."""
    if (target := _records(fields)) is None or (source := _records(sources)) is None:
        return False
    if list(map(_byte_format, fields)) != list(map(_byte_format, sources)):
        return False
    copying.copy(target, source)
    return True


def _byte_format(field: Storage) -> tuple[Any, ...]:
    """Returns the properties in which two members must agree for a copy of raw bytes."""
    return field._type, field._element_shape, field._shape, field._mapping


def _records(fields: Sequence[Storage]) -> NDArray[Any] | None:
    """Returns the members' memory as one array of unsigned integers, whose last axis runs over a record.

    Returns None unless the members are large, are on the host, and follow each other in each record without gaps.
    """
    if not fields or state.trace or _hooks.intercepting:  # A tape is told of each member.
        return None
    if not all(isinstance(field, Storage) for field in fields):  # A quantised member has no memory of its own.
        return None
    if any(field._sparse for field in fields):
        return None
    first = fields[0]._array
    if not isinstance(first, np.ndarray) or first.size < copying.LEAST_REARRANGED:
        return None
    rank, size = first.ndim - len(fields[0]._element_shape), 0
    for field in fields:
        array, element = field._live(), field._element_shape
        strides = first.strides[:rank] + memory.packed_strides(element, field._type.size)
        is_next = address_of(array) == address_of(first) + size and array.strides == strides
        if not is_next or array.shape != first.shape[:rank] + element or field._mapping != fields[0]._mapping:
            return None
        if (field._mapping and not field._mapping.is_dense) or (field._form and field._form.is_pytorch):
            return None
        size += field._type.size * math.prod(element)
    # Every member's size is a multiple of the narrowest scalar's, so a record is a whole number of those.
    unit = min(field._type.size for field in fields)
    start = first[(slice(1),) * first.ndim].reshape(1).view(f"u{unit}")
    return as_strided(start, (*first.shape[:rank], size // unit), (*first.strides[:rank], unit))
