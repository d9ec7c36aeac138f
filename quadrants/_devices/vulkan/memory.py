"""The allocator of Vulkan's device memory and staging memory. Memory is freed when the last reference to it goes.

The queue holds a reference for as long as a command may use the memory, so nothing here has to wait for the GPU.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from ctypes import byref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import api
from .adapters import Adapter

# A driver may allow as few as 4096 allocations. So a small request is rounded up to a size class, which is a power of
# two, and gets a range of a larger allocation, which is called a slab.
_SMALLEST_SIZE_CLASS = 256
_LARGEST_SIZE_CLASS = 1 << 20
_SMALLEST_SLAB = 1 << 18
_RANGES_IN_SLAB = 8
# Allocating takes milliseconds, and a launch on host arrays needs the same sizes again, so the last few large
# allocations are kept as spares.
_LARGEST_SPARE = 32 << 20
_SPARES = 6


def when_collected(owner: object, release: Callable[[], object]) -> None:
    """Calls `release` after `owner` has gone, but not at exit or in a forked child, where the driver is unusable."""
    process = os.getpid()

    def release_in_same_process() -> None:
        if os.getpid() == process:
            release()

    weakref.finalize(owner, release_in_same_process).atexit = False


class BufferAllocation:
    """A `VkBuffer` with memory of its own. `address` is the host's for staging memory, and otherwise the shaders'."""

    def __init__(self, adapter: Adapter, device: int, size: int, staging: bool) -> None:
        vk, self.size = adapter.instance.vk, size
        usage = api.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | api.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        if not staging:
            usage |= api.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | api.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
        self.buffer = buffer = api.create(vk.vkCreateBuffer, device, api.BufferCreateInfo(size=size, usage=usage))
        # `release` sees the later value of this variable. Until then, freeing the null handle does nothing.
        memory = 0

        def release() -> None:
            vk.vkDestroyBuffer(device, buffer, None)
            vk.vkFreeMemory(device, memory, None)

        when_collected(self, release)
        needs = api.MemoryRequirements()
        vk.vkGetBufferMemoryRequirements(device, buffer, byref(needs))
        info = api.MemoryAllocateInfo(
            pNext=None if staging else api.MemoryAllocateFlagsInfo(flags=api.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
            allocationSize=needs.size,
            memoryTypeIndex=_memory_type(adapter.memory, needs, staging),
        )
        memory = api.create(vk.vkAllocateMemory, device, info)
        vk.vkBindBufferMemory(device, buffer, memory, 0)
        if staging:
            mapped = ctypes.c_uint64()
            vk.vkMapMemory(device, memory, 0, size, 0, byref(mapped))
            self.address: int = mapped.value
        else:
            self.address = vk.vkGetBufferDeviceAddress(device, byref(api.BufferDeviceAddressInfo(buffer=buffer)))


def _memory_type(memory: Any, needs: Any, staging: bool) -> int:
    """Returns the index of a memory type that meets `needs`, and is mappable if `staging` or else device-local."""
    mappable = api.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | api.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    cached = mappable | api.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
    for wanted in (cached, mappable) if staging else (api.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,):
        for index, kind in enumerate(memory.memoryTypes[: memory.memoryTypeCount]):
            allowed = needs.memoryTypeBits >> index & 1 and needs.size <= memory.memoryHeaps[kind.heapIndex].size
            if allowed and kind.propertyFlags & wanted == wanted:
                return index
    raise api.VulkanError("no memory heap is large enough", api.VK_ERROR_OUT_OF_DEVICE_MEMORY)


class BufferRange:
    """A range of bytes in an allocation.

    Its `size` is a multiple of four, so that an atomic can reach the whole 32-bit word around any byte.
    """

    def __init__(self, allocation: BufferAllocation, offset: int, size: int) -> None:
        self.allocation, self.offset, self.size = allocation, offset, size
        self.address = allocation.address + offset


class StagingRange(BufferRange):
    """A range that the host can read and write. Device memory is never mapped, even if the device would allow that."""

    def view(self, size: int) -> NDArray[np.uint8]:
        return np.asarray((ctypes.c_uint8 * size).from_address(self.address))


class Allocator:
    """Hands out ranges of either device memory or staging memory.

    Slabs are kept for reuse, so they occupy as much memory as the small requests did at their peak.
    """

    def __init__(self, adapter: Adapter, device: int, kind: type[BufferRange]) -> None:
        self._adapter, self._device, self._kind = adapter, device, kind
        self._free_ranges: dict[int, list[tuple[BufferAllocation, int]]] = defaultdict(list)
        self._spares: deque[BufferAllocation] = deque(maxlen=_SPARES)
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Any:
        """Returns a range of at least `size` bytes, which is given back when the last reference to it goes."""
        size = max(4, -(-size // 4) * 4)
        if size > _LARGEST_SIZE_CLASS:
            return self._whole(size)
        size_class = max(_SMALLEST_SIZE_CLASS, 1 << (size - 1).bit_length())
        with self._lock:
            free = self._free_ranges[size_class]
            if not free:
                slab_size = max(_SMALLEST_SLAB, size_class * _RANGES_IN_SLAB)
                slab = self._allocation(slab_size)
                free.extend([(slab, offset) for offset in range(0, slab_size, size_class)])
            taken = free.pop()
        memory = self._kind(*taken, size)
        # The garbage collector may run this callback while the lock is held, so the callback only appends, which needs
        # no lock.
        when_collected(memory, lambda: free.append(taken))
        return memory

    def _whole(self, size: int) -> BufferRange:
        """Returns a range that has a whole allocation to itself."""
        allocation = self._spare(size) or self._allocation(size)
        memory = self._kind(allocation, 0, size)
        if size <= _LARGEST_SPARE:
            when_collected(memory, lambda: self._spares.append(allocation))
        return memory

    def _spare(self, size: int) -> BufferAllocation | None:
        """Removes and returns a spare allocation of exactly `size` bytes, or returns None."""
        with self._lock:
            # This uses no iterator, since the garbage collector may append to the deque at any moment.
            for _ in range(len(self._spares)):
                if (allocation := self._spares.popleft()).size == size:
                    return allocation
                self._spares.append(allocation)
        return None

    def drop_spares(self) -> None:
        with self._lock:
            self._spares.clear()

    def _allocation(self, size: int) -> BufferAllocation:
        if size > self._adapter.max_allocation:
            cause = f"too large, as the device allows {self._adapter.max_allocation:,} bytes in one allocation"
            raise api.VulkanError(cause, api.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return BufferAllocation(self._adapter, self._device, size, staging=self._kind is StagingRange)
