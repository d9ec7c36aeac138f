"""Which launch last wrote to an array, or to one that shares an element with it."""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from quadrants._devices.aliasing import share_memory
from quadrants._devices.base import Array, address_of, byte_span
from quadrants.dumps._format import NO_TASK

_REMEMBERED = 4096  # Different arrays and views. It bounds the time of a search.


class _ArrayLocation(NamedTuple):
    """An array, without keeping it alive."""

    begin: int
    end: int
    is_on_host: bool
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    typestr: str

    @staticmethod
    def of(array: Array) -> "_ArrayLocation":
        address, (begin, end), is_on_host = address_of(array), byte_span(array), isinstance(array, np.ndarray)
        return _ArrayLocation(
            address + begin, address + end, is_on_host, address, array.shape, array.strides, array.dtype.str
        )

    def as_numpy(self) -> Any:
        """For NumPy's test of overlap, which reads no element."""
        interface = {"version": 3, "data": (self.address, True), **self._asdict()}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class _Write(NamedTuple):
    task_id: int
    location: _ArrayLocation
    alive: Callable[[], Any]


class LastWriters:
    def __init__(self) -> None:
        self._positions: dict[_ArrayLocation, int] = {}  # The oldest write first.
        self._writes: dict[int, _Write] = {}  # By position.
        self._spans = np.zeros(
            (2, _REMEMBERED), np.uint64
        )  # Each position's begin and end, so that NumPy can search them.

    def note(self, array: Array, given: Any, task_id: int) -> None:
        """An address means nothing once its memory is freed, so each write is tied to whatever owns that."""
        if isinstance(array, np.ndarray):
            keeper = array.base if isinstance(array.base, np.ndarray) else array
            is_lent = not keeper.flags.owndata and not isinstance(given, np.ndarray)
        else:
            keeper, is_lent = array.memory, True  # type: ignore[assignment]
        try:
            alive = weakref.ref(given if is_lent and given is not None else keeper)
        except TypeError:
            alive = weakref.ref(keeper)
        if (position := self._positions.pop(location := _ArrayLocation.of(array), len(self._writes))) == _REMEMBERED:
            position = self._positions.pop(next(iter(self._positions)))
        self._positions[location], self._writes[position] = position, _Write(task_id, location, alive)
        self._spans[:, position] = location.begin, location.end

    def of(self, array: Array) -> int:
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
