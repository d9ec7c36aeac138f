"""The memory of pools: how many slots each has, and when it gets more.

The host reserves address space for the worst case, and pages arrive when they are first written. A GPU cannot do that,
so there a pool that could be large starts small, and doubles between launches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants import _session
from quadrants._devices.base import Array
from quadrants._storage import memory, pages

ZERO_SLOT = 0  # The slot that every inactive cell reads. It is never written.
SPARE_SLOT = 1  # The slot that takes the writes for which no block could be had. It is never read.
FIRST_SLOT = 2

_MOST_SLOTS = 1 << 30
_MOST_RESERVED = 1 << 36  # Bytes of address space for one pool.
# A released block is used again only after the loop that released it, so a pool has more slots than its node has cells.
_EXTRA_SLOTS = 1 << 16
_EXTRA_BYTES = {True: 64 << 20, False: 1 << 20}  # By whether the memory is only reserved.
_WHOLE_SHARE, _FIRST_SHARE = 4, 32  # The parts of `device_memory_GB` for a whole pool, and for one that must grow.


def allocate(tree_array: Any, slots: int) -> Array:
    if not tree_array.is_of_chunks:
        return _zeroed(tree_array, (slots, *tree_array.block_shape))
    # Most lists are short, so the entries for their first chunks lie together.
    array = _zeroed(tree_array, (slots, tree_array.block_shape[-1], *tree_array.block_shape[:-1]))
    return memory.transposed(array, [0, *range(2, len(array.shape)), 1])


def _zeroed(tree_array: Any, shape: tuple[int, ...]) -> Array:
    if _session.current().device.uses_host_memory and pages.CAN_RESERVE:
        try:  # A large table is touched here and there, so huge pages would waste memory.
            reserved = pages.reserved(shape[0] * tree_array.block_bytes, not tree_array.is_table)
            return np.ndarray(shape, tree_array.type.dtype, reserved)
        except MemoryError:
            pass  # The ordinary allocation says how much was missing.
    return memory.allocate(shape, [(tree_array.type, ())])[0]


class SparsePool:
    """A slot is taken from the list of free ones, and when that is used up, from beyond all that have been in use."""

    COUNTERS = TAKEN, FREE, BASE, NEXT_BASE, PEAK, LAST_END, HAS_GARBAGE = range(7)
    # TAKEN counts the slots that have been taken since the last collection, which left FREE entries in the list, and
    # BASE slots that were in use or in that list. LAST_END is what `end` was before that collection, and PEAK is
    # the most that it has been before any.

    counters: Any

    def __init__(self, name: str, most_blocks: int) -> None:
        self.name, self.most_blocks = name, min(most_blocks, _MOST_SLOTS)
        self.capacity = self._limit = self._peak = 0
        self._tree_arrays: list[Any] = []
        self._is_reserved = _session.current().device.uses_host_memory and pages.CAN_RESERVE

    def add(self, tree_arrays: Sequence[Any], may_move: bool) -> None:
        """The capacity depends on the size of a block, so the arrays that are here already may have to move."""
        everything, used = [*self._tree_arrays, *tree_arrays], self.end() if self._tree_arrays else FIRST_SLOT
        size = sum(tree_array.block_bytes for tree_array in everything)
        extra = max(2, min(_EXTRA_SLOTS, _EXTRA_BYTES[self._is_reserved] // size))
        self._limit = min(FIRST_SLOT + self.most_blocks * (1 + self._is_reserved) + extra, _MOST_SLOTS)
        if self._tree_arrays and not may_move:
            return self._resize(self.capacity, tree_arrays)
        if self._is_reserved:
            try:
                self._resize(max(min(self._limit, _MOST_RESERVED // size), used + 2), tree_arrays)
                self._limit = self.capacity
                return
            except MemoryError:  # The process has a limit on its address space.
                self._is_reserved = False
                return self.add(tree_arrays, may_move)
        budget = int(_session.config().device_memory_GB * 2**30)
        is_small = self._limit * size <= budget // _WHOLE_SHARE
        first = max(budget // _FIRST_SHARE // size, 2 * used)
        self._resize(self._limit if is_small else min(self._limit, first), tree_arrays)

    def _resize(self, capacity: int, added: Sequence[Any] = ()) -> None:
        """Nothing changes unless all arrays can be had."""
        moved = self._tree_arrays if capacity != self.capacity else []
        arrays = {tree_array: allocate(tree_array, capacity) for tree_array in (*moved, *added)}
        for tree_array in moved if self.peak() > FIRST_SLOT else ():
            box = [(0, self.end()), *((0, extent) for extent in tree_array.block_shape)]
            memory.write(memory.window(arrays[tree_array], box), memory.window(tree_array.array, box))
        for tree_array, array in arrays.items():
            tree_array.move(array)
        self.capacity = capacity
        self._tree_arrays += added

    @property
    def may_grow(self) -> bool:
        return self.capacity < self._limit

    def grow(self, more: int = 0) -> bool:
        """Sees to it that at most half of the slots are in use, also after `more` have been taken."""
        capacity, wanted = self.capacity, 2 * (self.end() + more) if self.may_grow else 0
        while capacity < min(wanted, self._limit):
            capacity = min(2 * capacity, self._limit)
        if capacity == self.capacity:
            return False
        try:
            self._resize(capacity)
        except MemoryError:  # The launch that runs out of slots will say so.
            self._limit = self.capacity
            return False
        return True

    def exhaustion(self) -> str:
        """The message for a launch that finds no slot."""
        advice = "A block that a loop deactivates is used again only after that loop"
        if self.may_grow:
            advice = "It grows between launches, and starts larger under a larger qd.init(device_memory_GB=...)"
        return f"The {self.name} has run out of blocks: its pool holds {self.capacity - FIRST_SLOT:,}. {advice}."

    def _counts(self) -> list[int]:
        return memory.read(self.counters.array)[0].tolist()  # type: ignore[no-any-return]

    def end(self) -> int:
        """No slot from this one on is in use, and their blocks are all zero."""
        counts = self._counts()
        return FIRST_SLOT + counts[self.BASE] + max(0, counts[self.TAKEN] - counts[self.FREE])

    def peak(self) -> int:
        """The highest `end` so far. It does not fall when a tape puts the counters back."""
        self._peak = max(self._peak, self.end(), self._counts()[self.PEAK])
        return self._peak
