"""Staging: copies a launch's host arrays to the GPU, and copies the written ones back afterwards."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import Array, DeviceArray, Memory, address_of, byte_span, may_overlap_itself

_ALIGNMENT = 8


class GpuMemory(Memory):
    """Memory on a GPU that can also be zeroed, and read into an existing array."""

    @abstractmethod
    def read_into(self, offset: int, out: NDArray[np.uint8]) -> None:
        """Copies the bytes from `offset` on into `out`, which is a contiguous array on the host."""

    @abstractmethod
    def zero(self) -> None: ...

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        out = np.empty(nbytes, np.uint8)
        self.read_into(offset, out)
        return out


class Staging:
    """The copies on the GPU of one launch's host arrays.

    `arrays` are the given arrays, with each host array replaced by its copy. Arrays that overlap, with at least one of
    them written, are copied as one group, so that their copies overlap in the same way.
    """

    def __init__(self, arrays: Sequence[Array], written: Sequence[bool], reserve: Callable[[int], GpuMemory]) -> None:
        self._given, self._written, self._reserve = arrays, written, reserve
        self._copies: dict[int, DeviceArray] = {}
        self.written_groups: list[tuple[GpuMemory, list[int]]] = []
        for group in _overlapping_groups(arrays):
            if any(written[number] for number in group):
                self.written_groups.append((self._upload(group), group))
            else:
                for number in group:
                    self._upload([number])
        self.arrays = [a if isinstance(a, DeviceArray) else self._copies[n] for n, a in enumerate(arrays)]

    def _upload(self, group: list[int]) -> GpuMemory:
        """Copies the bytes that a group of arrays spans to new GPU memory, and returns that memory.

        A single array with gaps is compacted first.
        """
        arrays: list[Any] = [self._given[number] for number in group]
        if len(arrays) == 1 and _has_gaps(arrays[0]) and not may_overlap_itself(arrays[0]):
            arrays = [np.ascontiguousarray(arrays[0])]
        begins, ends = zip(*map(_address_range, arrays))
        begin, end = min(begins), max(ends)
        # The arrays of a group may have different dtypes, so the padding keeps each one aligned as it is on the host.
        padding = begin % _ALIGNMENT if len(arrays) > 1 else 0
        memory = self._reserve(padding + end - begin)
        if end > begin:
            memory.write(padding, np.asarray((ctypes.c_uint8 * (end - begin)).from_address(begin)))
        for number, array in zip(group, arrays):
            offset = padding + address_of(array) - begin
            self._copies[number] = DeviceArray(memory, offset, array.dtype, array.shape, array.strides)
        return memory

    def write_back(self) -> None:
        """Copies the elements of written arrays back to the host, but not the gaps between them, which are not ours."""
        for memory, group in self.written_groups:
            data = None
            for number in group:
                copy, array = self._copies[number], self._given[number]
                if not (self._written[number] and isinstance(array, np.ndarray) and array.size):
                    continue
                if array.flags.c_contiguous:
                    memory.read_into(copy.offset, np.asarray(array).reshape(-1).view(np.uint8))
                else:
                    data = memory.read(0, memory.nbytes) if data is None else data
                    array[...] = np.ndarray(copy.shape, copy.dtype, data, copy.offset, copy.strides)


def _address_range(array: Array) -> tuple[int, int]:
    address, (begin, end) = address_of(array), byte_span(array)
    return address + begin, address + end


def _overlapping_groups(arrays: Sequence[Array]) -> list[list[int]]:
    """Returns the numbers of the host arrays, grouped so that the address ranges of two groups never intersect."""
    groups: list[list[int]] = []
    # The highest address at which an earlier array ends.
    reached = 0
    for (begin, end), number in sorted(
        (_address_range(a), n) for n, a in enumerate(arrays) if isinstance(a, np.ndarray)
    ):
        if begin < reached:
            groups[-1].append(number)
        else:
            groups.append([number])
        reached = max(reached, end)
    return groups


def _has_gaps(array: NDArray[Any]) -> bool:
    begin, end = byte_span(array)
    return end - begin > array.nbytes
