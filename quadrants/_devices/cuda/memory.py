"""GPU memory: our own allocations, and other libraries' arrays."""

from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from quadrants._devices.base import BorrowedMemory
from quadrants._devices.cuda.driver import STREAM, CudaContext
from quadrants._devices.dlpack import BorrowedArray
from quadrants._devices.staging import GpuMemory


class CudaMemory(GpuMemory):
    """Each copy is waited for, since the driver may return from one before it has finished with the host's bytes."""

    def __init__(self, context: CudaContext, address: int, nbytes: int) -> None:
        self.context, self.address, self.nbytes = context, address, nbytes
        self.is_lent = False

    def outlast_all_streams(self) -> None:
        """A library that has a view may queue work on any stream and then drop the view, so freeing must wait."""
        if not self.is_lent:
            self.is_lent = True
            self.context.release_with(self, self.context, "cuCtxSynchronize")  # The latest finalizer runs first.

    def zero(self) -> None:
        self.context("cuMemsetD8Async", self.address, 0, self.nbytes, STREAM)

    def read_into(self, offset: int, out: NDArray[np.uint8]) -> None:
        if out.nbytes:
            self.context("cuMemcpyDtoHAsync", out.ctypes.data, self.address + offset, out.nbytes, STREAM)
            self.context.sync()

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        data = np.ascontiguousarray(data)
        if data.nbytes:
            self.context("cuMemcpyHtoDAsync", self.address + offset, data.ctypes.data, data.nbytes, STREAM)
            self.context.sync()


class ForeignMemory(CudaMemory, BorrowedMemory):
    def __init__(self, context: CudaContext, address: int, nbytes: int, borrowed: BorrowedArray) -> None:
        super().__init__(context, address, nbytes)
        self.borrowed, self.is_writeable = borrowed, borrowed.is_writeable


def open_pool(context: CudaContext) -> Any:
    """The GPU's memory pool, or None. Unless told otherwise, a pool gives its free memory back at every wait."""
    if not context.attribute("MEMORY_POOLS_SUPPORTED"):
        return None
    pool, threshold = (
        context("cuDeviceGetMemPool", context.device),
        cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
    )
    context("cuMemPoolSetAttribute", pool, threshold, cu.cuuint64_t(2**64 - 1))
    return pool


def reserve(context: CudaContext, nbytes: int, pooled: bool) -> CudaMemory:
    """From the stream's pool, allocating and freeing wait for nothing."""
    size = max(8, -(-nbytes // 8) * 8)
    refusal = f"cannot allocate {nbytes:,} bytes on {context.name}, which has {context.total_bytes:,} in all"
    if size > context.total_bytes:
        raise MemoryError(refusal)
    context.collect()
    try:
        address = int(context("cuMemAllocAsync", size, STREAM) if pooled else context("cuMemAlloc", size))
    except MemoryError:
        raise MemoryError(refusal) from None
    memory = CudaMemory(context, address, size)
    if pooled:
        context.release_with(memory, context, "cuMemFreeAsync", address, STREAM)
    else:
        context.retire_with(memory, "cuMemFree", address)
    return memory
