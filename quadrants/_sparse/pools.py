"""The memory of pools: how many slots for sparse blocks each pool has, and when it gets more.

The host reserves address space for the worst case, and pages arrive when they are first written. A GPU cannot do that,
so there a pool that could be large starts small, and doubles between launches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants import _session
from quadrants._devices.base import Array
from quadrants._storage import memory, pages

ZERO_SLOT = 0  # The pool slot that every inactive cell reads. It is never written.
SPARE_SLOT = 1  # The pool slot that takes the writes for which no sparse block could be had. It is never read.
# The first pool slot that holds a sparse block.
FIRST_SLOT = 2

_MOST_SLOTS = 1 << 30
_MOST_RESERVED = 1 << 36  # The most bytes of address space that one pool reserves.
# A released slot is used again only after the loop that released it, so a pool has more slots than its node has cells.
_EXTRA_SLOTS = 1 << 16
_EXTRA_BYTES_RESERVED, _EXTRA_BYTES_ALLOCATED = 64 << 20, 1 << 20  # The most that those extra slots may take.
# A pool is allocated whole if it fits in a quarter of `device_memory_GB`. Otherwise it starts with a 32nd of that.
_WHOLE_SHARE, _FIRST_SHARE = 4, 32


def allocate(tree_array: Any, slots: int) -> Array:
    """Returns zeroed memory for a tree array with this many pool slots."""
    if not tree_array.is_of_chunks:
        return _zeroed(tree_array, (slots, *tree_array.block_shape))
    # Most lists are short, so the table is transposed to keep the entries of all first chunks together.
    array = _zeroed(tree_array, (slots, tree_array.block_shape[-1], *tree_array.block_shape[:-1]))
    return memory.transposed(array, [0, *range(2, len(array.shape)), 1])


def _zeroed(tree_array: Any, shape: tuple[int, ...]) -> Array:
    """Returns a zeroed array for a tree array. Where the system allows, it is only reserved address space."""
    if _session.current().device.uses_host_memory and pages.CAN_RESERVE:
        try:  # A large table is touched here and there, so huge pages would waste memory.
            reserved = pages.reserved(shape[0] * tree_array.block_bytes, not tree_array.is_table)
            return np.ndarray(shape, tree_array.type.dtype, reserved)
        except MemoryError:
            pass  # The ordinary allocation below raises an error that says how much was missing.
    return memory.allocate(shape, [(tree_array.type, ())])[0]


class SparsePool:
    """The slots for one level's sparse blocks. It sizes all the arrays that have those slots as their first axis.

    Kernels take slots (`allocator.py`) from the free list, and when that is used up, from beyond all that are in use.
    """

    # The positions in `counters`:
    #   TAKEN        how many slots have been taken since the last collection
    #   FREE         how many entries that collection left in the free list
    #   BASE         how many slots were in use or in the free list after that collection
    #   NEXT_BASE    the new BASE, while a collection computes it
    #   PEAK         the highest that `end` has been before any collection
    #   LAST_END     what `end` was before the last collection
    #   HAS_GARBAGE  1 if a deactivation may have left garbage since the last collection
    COUNTERS = TAKEN, FREE, BASE, NEXT_BASE, PEAK, LAST_END, HAS_GARBAGE = range(7)

    counters: Any  # The `TreeArray` that holds them, in the device's memory.

    def __init__(self, name: str, most_blocks: int) -> None:
        self.name, self.most_blocks = name, min(most_blocks, _MOST_SLOTS)
        # `capacity` is the number of slots that the arrays have now, and `_limit` is the most that they may grow to.
        self.capacity = self._limit = self._peak = 0
        self._tree_arrays: list[Any] = []
        self._is_reserved = _session.current().device.uses_host_memory and pages.CAN_RESERVE

    def add(self, tree_arrays: Sequence[Any], may_move: bool) -> None:
        """Allocates more arrays with this pool's slots.

        The capacity depends on the bytes that one slot takes in all arrays, so the earlier arrays may have to move.
        Unless `may_move`, the capacity stays as it is.
        """
        used = self.end() if self._tree_arrays else FIRST_SLOT
        # The bytes that one slot takes.
        size = sum(tree_array.block_bytes for tree_array in (*self._tree_arrays, *tree_arrays))
        if self._is_reserved:  # Address space is cheap, so there is room to replace every sparse block in one loop.
            needed, extra_bytes = 2 * self.most_blocks, _EXTRA_BYTES_RESERVED
        else:
            needed, extra_bytes = self.most_blocks, _EXTRA_BYTES_ALLOCATED
        extra = max(2, min(_EXTRA_SLOTS, extra_bytes // size))
        self._limit = min(FIRST_SLOT + needed + extra, _MOST_SLOTS)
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
        """Moves the arrays to a new capacity, and allocates the `added` ones. If that fails, nothing changes."""
        moved = self._tree_arrays if capacity != self.capacity else []
        arrays = {tree_array: allocate(tree_array, capacity) for tree_array in (*moved, *added)}
        if self.peak() > FIRST_SLOT:
            for tree_array in moved:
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
        """Doubles the capacity until it is at most half full, even with `more` slots taken. Returns whether it grew."""
        capacity = self.capacity
        wanted = 2 * (self.end() + more) if self.may_grow else 0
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
        """Returns the message for a launch that finds no free slot."""
        advice = "A block that a loop deactivates is used again only after that loop"
        if self.may_grow:
            advice = "It grows between launches, and starts larger under a larger qd.init(device_memory_GB=...)"
        return f"The {self.name} has run out of blocks: its pool holds {self.capacity - FIRST_SLOT:,}. {advice}."

    def _counts(self) -> list[int]:
        return memory.read(self.counters.array)[0].tolist()  # type: ignore[no-any-return]

    def end(self) -> int:
        """Returns the first slot from which on none is in use, and all sparse blocks are zero."""
        counts = self._counts()
        return FIRST_SLOT + counts[self.BASE] + max(0, counts[self.TAKEN] - counts[self.FREE])

    def peak(self) -> int:
        """Returns the highest `end` so far. It does not fall when a tape restores earlier counters."""
        self._peak = max(self._peak, self.end(), self._counts()[self.PEAK])
        return self._peak
