"""The allocator of host memory for storage. It maps pages from the system, and leaves a margin around each array.

Programs that work upstream often write a little out of bounds. In the heap of Python or of the C library, such a write
would damage the allocator's records, and the process would abort much later.
"""

import collections
import contextlib
import mmap
import sys
import weakref

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64  # The size of a cache line, and of the widest vector.
_LEAST_MARGIN = 64 << 10  # The bytes on each side of a memory map. Pages cost nothing until they are touched.
_LEAST_HUGE = 4 << 20  # From this size on, huge pages make large loops faster.

CAN_RESERVE = sys.platform in ("linux", "darwin")  # Whether a memory map costs nothing until it is touched.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # Python 3.13 names it.
# A forked child must get its own copy. Windows cannot fork, and would set memory aside for that copy too.
_ACCESS = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY

# A memory map for each small array would be wasteful, so each gets a slot in a shared map, which is called a slab.
_MOST_SMALL = 16 << 10
_SLAB_BYTES = 1 << 20
_SLOT_MARGIN = 320  # It keeps a slot's size from being a power of two, so that slots do not compete for cache sets.
_free_slots: dict[int, list[tuple[mmap.mmap, int]]] = collections.defaultdict(list)  # By the size of the slot.


def zeroed(nbytes: int) -> NDArray[np.uint8]:
    """Returns zeroed, aligned bytes, which are released when their last view dies. Raises `MemoryError`."""
    if nbytes <= _MOST_SMALL:
        return _zeroed_slot(nbytes)
    mapped, start = _map(nbytes)
    return np.ndarray(nbytes, np.uint8, mapped, start)


def reserved(nbytes: int, is_filled_in_order: bool) -> NDArray[np.uint8]:
    """Returns zeroed bytes that take only address space until they are touched, and so may exceed the physical memory.

    If `is_filled_in_order`, all but the start of the array gets huge pages.
    """
    if nbytes < _LEAST_HUGE:
        return zeroed(nbytes)
    try:
        mapped = mmap.mmap(-1, nbytes + 2 * _LEAST_MARGIN, mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError):
        raise MemoryError from None
    if is_filled_in_order:  # The start keeps small pages, since a huge page would be wasted on an almost empty array.
        with contextlib.suppress(AttributeError, OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE, _LEAST_HUGE // 2)
    return np.ndarray(nbytes, np.uint8, mapped, _LEAST_MARGIN)


def _map(nbytes: int) -> tuple[mmap.mmap, int]:
    """Returns a new memory map with a margin on each side, and the offset at which the first margin ends."""
    # The margin grows by a 32nd of the array, in whole pages, since a larger array has longer rows to overrun by.
    margin = _LEAST_MARGIN + nbytes // 32 // mmap.PAGESIZE * mmap.PAGESIZE
    try:
        mapped = mmap.mmap(-1, nbytes + 2 * margin, access=_ACCESS)
    except (OSError, OverflowError):
        raise MemoryError from None
    if nbytes >= _LEAST_HUGE:
        with contextlib.suppress(AttributeError, OSError):  # Only some systems have huge pages.
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped, margin


def _zeroed_slot(nbytes: int) -> NDArray[np.uint8]:
    """Returns a small array in a slab. Its slot goes back to the free list of its size when the array dies."""
    # Sizes are rounded up to a power of two, so that there are few free lists.
    room = max(_ALIGNMENT, 1 << (nbytes - 1).bit_length())
    margin = _SLOT_MARGIN + room // 2 // _ALIGNMENT * _ALIGNMENT
    size = room + 2 * margin
    free = _free_slots[size]
    try:
        slab, start = free.pop()
    except IndexError:
        slab, start = _map(_SLAB_BYTES)
        free += [(slab, start + number * size) for number in range(_SLAB_BYTES // size - 1, 0, -1)]
    slab[start : start + size] = bytes(size)
    array = np.ndarray(nbytes, np.uint8, slab, start + margin)
    weakref.finalize(array, free.append, (slab, start)).atexit = False
    return array
