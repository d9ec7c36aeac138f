"""Memory on a CUDA device: our own allocations, and the arrays of other libraries."""

from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from quadrants._devices.base import BorrowedMemory
from quadrants._devices.cuda.driver import STREAM, CudaContext
from quadrants._devices.dlpack import BorrowedArray
from quadrants._devices.staging import GpuMemory


class CudaMemory(GpuMemory):
    """A range of the GPU's memory.

    Each copy to or from the host is waited for, since the driver may return before it has finished with the host's
    bytes.
    """

    def __init__(self, context: CudaContext, address: int, nbytes: int) -> None:
        self.context, self.address, self.nbytes = context, address, nbytes
        self.is_lent = False

    def outlast_all_streams(self) -> None:
        """Makes freeing this memory wait for the whole GPU.

        A library that has a view of the memory may queue work on any stream and then drop the view.
        """
        if not self.is_lent:
            self.is_lent = True
            # The newest finaliser runs first, so this wait comes before the free.
            self.context.release_with(self, self.context, "cuCtxSynchronize")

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
    """The memory of another library's CUDA array, which `borrowed` keeps alive."""

    def __init__(self, context: CudaContext, address: int, nbytes: int, borrowed: BorrowedArray) -> None:
        super().__init__(context, address, nbytes)
        self.borrowed, self.is_writeable = borrowed, borrowed.is_writeable


def open_pool(context: CudaContext) -> Any:
    """Returns the GPU's memory pool, or None if it has none.

    The pool is told to keep its free memory, which by default it would give back at every wait.
    """
    if not context.attribute("MEMORY_POOLS_SUPPORTED"):
        return None
    pool = context("cuDeviceGetMemPool", context.device)
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    context("cuMemPoolSetAttribute", pool, threshold, cu.cuuint64_t(2**64 - 1))
    return pool


def reserve(context: CudaContext, nbytes: int, pooled: bool) -> CudaMemory:
    """Allocates memory with undefined contents. If `pooled`, neither allocating nor freeing waits for the GPU."""
    # The size is rounded up to whole words, as `Device.allocate` promises.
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
