"""Tracks which launch last wrote to each array, for the field `owner_task_id` of a dump.

A write to any array that shares an element with the given one counts too.
"""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from quadrants._devices.aliasing import share_memory
from quadrants._devices.base import Array, address_of, byte_span
from quadrants.dumps._format import NO_TASK

# The writes to this many different arrays and views are remembered. The limit bounds the time of a search.
_REMEMBERED = 4096


class _ArrayLocation(NamedTuple):
    """Where an array's elements lie in memory. Unlike the array itself, this does not keep the memory alive."""

    begin: int
    end: int
    is_on_host: bool
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    typestr: str

    @staticmethod
    def of(array: Array) -> "_ArrayLocation":
        address, (begin, end) = address_of(array), byte_span(array)
        is_on_host = isinstance(array, np.ndarray)
        return _ArrayLocation(
            address + begin, address + end, is_on_host, address, array.shape, array.strides, array.dtype.str
        )

    def as_numpy(self) -> Any:
        """Returns a NumPy array at this location, only for NumPy's test of overlap, which reads no element."""
        interface = {"version": 3, "data": (self.address, True), **self._asdict()}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class _Write(NamedTuple):
    """A launch's write to an array. `alive` is a weak reference to the owner of the array's memory."""

    task_id: int
    location: _ArrayLocation
    alive: Callable[[], Any]


class LastWriters:
    """A table of the latest write to each array."""

    def __init__(self) -> None:
        # Each array's position in the table, with the oldest write first.
        self._positions: dict[_ArrayLocation, int] = {}
        self._writes: dict[int, _Write] = {}  # The write at each position.
        # The range of addresses at each position, in a form that NumPy can search.
        self._spans = np.zeros((2, _REMEMBERED), np.uint64)

    def note(self, array: Array, given: Any, task_id: int) -> None:
        """Records that the launch `task_id` writes to `array`, which the user passed as `given`.

        An address means nothing once its memory is freed, so the record holds only while the owner of that memory
        lives.
        """
        # The `keeper` is the object that holds the memory. If the memory is lent, the keeper may be a wrapper that
        # lasts for only one launch, so the user's object is watched in its place.
        if isinstance(array, np.ndarray):
            keeper = array.base if isinstance(array.base, np.ndarray) else array
            is_lent = not keeper.flags.owndata and not isinstance(given, np.ndarray)
        else:
            keeper, is_lent = array.memory, True  # type: ignore[assignment]
        try:
            alive = weakref.ref(given if is_lent and given is not None else keeper)
        # The user's object allows no weak reference.
        except TypeError:
            alive = weakref.ref(keeper)
        location = _ArrayLocation.of(array)
        position = self._positions.pop(location, len(self._writes))
        if position == _REMEMBERED:  # The table is full, so the oldest write gives up its position.
            position = self._positions.pop(next(iter(self._positions)))
        self._positions[location], self._writes[position] = position, _Write(task_id, location, alive)
        self._spans[:, position] = location.begin, location.end

    def of(self, array: Array) -> int:
        """Returns the task id of the last launch that wrote to an element of `array`, or `NO_TASK`."""
        location, (begins, ends) = _ArrayLocation.of(array), self._spans
        near = [
            self._writes[position]
            for position in np.flatnonzero((begins < location.end) & (ends > location.begin)).tolist()
        ]
        for task_id, other, alive in sorted(near, key=lambda write: -write.task_id):
            if other.is_on_host == location.is_on_host and alive() is not None:
                if other == location or share_memory(other.as_numpy(), location.as_numpy()):
                    return task_id
        return NO_TASK
