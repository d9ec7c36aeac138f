"""Keeps loaded code from using up the memory mappings of the process, of which Linux usually allows 65,530."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

from quadrants._errors import QuadrantsRuntimeError, also

_SPARE_MAPPINGS = 12  # More than loading one library needs.

_NoMappings = also(QuadrantsRuntimeError, MemoryError)


def check_room() -> None:
    """Raises an error if the process can map no more memory, at which LLVM would abort it."""
    try:
        with mmap.mmap(-1, _SPARE_MAPPINGS * mmap.PAGESIZE) as memory:
            if sys.platform == "linux":  # Advice on a page makes it a mapping of its own, more quickly than `mmap`.
                for page in range(1, _SPARE_MAPPINGS, 2):
                    memory.madvise(mmap.MADV_RANDOM, page * mmap.PAGESIZE, mmap.PAGESIZE)
    except OSError:
        raise _NoMappings(
            "The kernel cannot be loaded: the process is out of memory, or has reached the system's limit on memory "
            "mappings. On Linux, that limit is the setting vm.max_map_count."
        ) from None


def merge(addresses: Sequence[int]) -> None:
    """Makes the pages of one library, from the lowest address to the highest, readable and executable.

    LLVM loads a library into one range of addresses, but gives its constants, its tables of addresses and its code
    different permissions, which makes three mappings. With equal permissions, Linux merges these and those of
    neighbouring libraries into one. A failure here leaves the library as it was.
    """
    if sys.platform == "linux":
        start = min(addresses) - min(addresses) % mmap.PAGESIZE
        length = max(addresses) + 1 - start
        ctypes.pythonapi.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.PROT_READ | mmap.PROT_EXEC)
