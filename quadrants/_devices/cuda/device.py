"""The CUDA device, which loads PTX and queues tasks through the driver."""

import contextlib
import ctypes
import functools
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import llvmlite
from cuda.bindings import driver as cu

from quadrants._devices import dlpack
from quadrants._devices.base import BorrowedMemory, DeviceArray, Memory
from quadrants._devices.cuda.driver import DEFAULT_STREAMS, STREAM, CudaContext
from quadrants._devices.cuda.foreign import adopt
from quadrants._devices.cuda.memory import CudaMemory, ForeignMemory, open_pool, reserve
from quadrants._devices.cuda.program import CudaProgram
from quadrants._devices.cuda.streams import CudaEvent, CudaStream, ForeignStream, within_pytorchs_stream
from quadrants._devices.cuda.target import UninterruptedCudaTarget
from quadrants._devices.gpu import GpuDevice
from quadrants._devices.programs import Build
from quadrants._devices.streams import DeviceStream, current_stream
from quadrants._errors import QuadrantsRuntimeError
from quadrants_codegen.cuda.emitter import ENTRY
from quadrants_codegen.cuda.target import CudaTarget
from quadrants_codegen.gpu.grid import DEFAULT_BLOCK_DIM, Grid
from quadrants_codegen.module import Module

# A grid has up to this many times the blocks that the GPU holds at once. The surplus evens out iterations that differ
# in length.
_WAVES = 4
# The room for the driver's messages about PTX that it refuses.
_LOG_BYTES = 4096
_SIDE_STREAMS = 8  # By default, the driver has this many queues of work to the GPU.


class _LoadedModule:
    """A task's PTX, which the driver has compiled and loaded. It is unloaded after the last reference has gone."""

    def __init__(self, context: CudaContext, ptx: bytes) -> None:
        log, kinds = bytearray(_LOG_BYTES), cu.CUjit_option
        options = [kinds.CU_JIT_ERROR_LOG_BUFFER, kinds.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            self.handle = context("cuModuleLoadDataEx", ptx + b"\0", len(options), options, [log, len(log)])
        except QuadrantsRuntimeError as error:
            details = log.partition(b"\0")[0].decode(errors="replace")
            raise QuadrantsRuntimeError(f"{error}\n{details}".strip()) from None
        context.retire_with(self, "cuModuleUnload", self.handle)


class _LoadedFunction(NamedTuple):
    """A task's entry point, with the module that must stay loaded for it and the most blocks that it may be given."""

    module: _LoadedModule
    function: Any
    max_blocks: int


class CudaDevice(GpuDevice):
    """The first NVIDIA GPU that is visible to the process."""

    target: CudaTarget
    dlpack_device = dlpack.CUDA
    overlaps_streams = True

    def __init__(self, context: CudaContext, libdevice: Path) -> None:
        super().__init__()
        self.context = context
        self.target = UninterruptedCudaTarget(context.capability, libdevice)
        gibibytes = context.total_bytes / 2**30
        self.description = f"{context.name} (sm_{context.capability}, {gibibytes:.0f} GiB, CUDA {context.version})"
        self.processors = context.attribute("MULTIPROCESSOR_COUNT")
        threads = self.processors * context.attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self.max_blocks = context.attribute("MAX_GRID_DIM_X")
        self.filling_blocks = _WAVES * threads // DEFAULT_BLOCK_DIM
        self.clock_hz = 1000.0 * context.attribute("CLOCK_RATE")
        self._pool = open_pool(context)
        self.default_stream = CudaStream(context, is_default=True)
        maths = zlib.crc32(libdevice.read_bytes())
        self._identity = f"cuda sm_{self.target.capability} llvmlite {llvmlite.__version__} libdevice {maths:08x}"

    @property
    def identity(self) -> str:
        return self._identity

    def reserve(self, nbytes: int) -> CudaMemory:
        return reserve(self.context, nbytes, self._pool is not None)

    def trim(self) -> None:
        self.default_stream.drop_scratch()
        if self._pool is not None and not self._is_forked:
            self.sync()  # The pool releases memory only after the host has seen that its free is complete.
            self.context("cuMemPoolTrimTo", self._pool, 0)

    def create_stream(self, handle: int | None = None) -> DeviceStream:
        return CudaStream(self.context) if handle is None else ForeignStream(self.context, handle)

    def create_event(self, handle: int | None = None) -> CudaEvent:
        return CudaEvent(self.context, handle)

    @functools.cached_property
    def side_streams(self) -> list[CudaStream]:
        """The streams on which the branches of `qd.stream_parallel` run."""
        return [CudaStream(self.context) for _ in range(_SIDE_STREAMS)]

    @property
    def _stream(self) -> CudaStream:
        return cast(CudaStream, current_stream.get(self.default_stream))

    def workspace(self, nbytes: int) -> Memory:
        stream = self._stream
        if stream.workspace is None or stream.workspace.nbytes < nbytes:
            # The surplus saves a new allocation when a later kernel needs slightly more.
            stream.workspace = self.allocate(nbytes + 4096)
        return stream.workspace

    def lend(self, memory: Memory, stream: int | None) -> None:
        cast(CudaMemory, memory).outlast_all_streams()
        if stream is None or stream < 0:  # The consumer has not said which stream it will use.
            self.sync()
        elif stream not in DEFAULT_STREAMS:
            self.context.order(STREAM, stream)

    def follow(self, stream: int) -> None:
        if stream not in DEFAULT_STREAMS:
            self.context.order(stream, STREAM)

    @contextlib.contextmanager
    def borrowing(self, borrowed: list[BorrowedMemory]) -> Iterator[None]:
        """Orders a launch with PyTorch's current stream, and waits for the launch if it uses any other library's array.

        Only PyTorch says on which stream it will use an array next.
        """
        tensor_class, stream = getattr(sys.modules.get("torch"), "Tensor", ()), self._stream
        is_tensor = [isinstance(cast(ForeignMemory, memory).borrowed.producer, tensor_class) for memory in borrowed]
        with within_pytorchs_stream(self.context, stream.handle) if any(is_tensor) else contextlib.nullcontext():
            yield
        if not all(is_tensor):
            stream.synchronize()

    def link(self, module: Module, build: Build) -> CudaProgram:
        return CudaProgram(self, self, module, build)

    def adopt(self, foreign: object) -> DeviceArray | None:
        return adopt(self.context, foreign)

    def wait(self) -> None:
        self.context.sync()

    def assemble(self, text: str) -> bytes:
        """Returns the PTX as it is. The driver compiles PTX itself, and keeps its own cache of the result."""
        return text.encode("ascii")

    def load_task(self, binary: bytes, grid: Grid) -> _LoadedFunction:
        self.context.collect()
        module = _LoadedModule(self.context, binary)
        function = self.context("cuModuleGetFunction", module.handle, ENTRY.encode())
        return _LoadedFunction(module, function, self._most_blocks(function, grid))

    def _most_blocks(self, function: Any, grid: Grid) -> int:
        """Returns the most blocks that a task may be given.

        If blocks wait for each other and the host cannot count the iterations, each block takes several rounds. All of
        them must then be resident at once, since a block that was queued behind the rest would never start.
        """
        if grid.steps or not grid.communicates:
            return self.max_blocks
        resident = self.context("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, grid.block_dim, 0)
        return max(1, int(resident)) * self.processors

    def send_arguments(self, words: bytes, workspace: Memory, offset: int) -> Any:
        """Returns a pointer to the words, which the dispatch passes as the task's parameter without a separate copy."""
        return ctypes.c_char_p(words)

    def clear(self, workspace: Memory, nbytes: int) -> None:
        self.context("cuMemsetD8Async", workspace.address, 0, nbytes, self._stream.handle)

    def dispatch(
        self, task: _LoadedFunction, blocks: int, block_dim: int, arguments: Any, in_use: list[Memory]
    ) -> None:
        # The three extents of the grid, and then those of a block.
        shape = min(blocks, task.max_blocks), 1, 1, block_dim, 1, 1
        self.context("cuLaunchKernel", task.function, *shape, 0, self._stream.handle, ctypes.addressof(arguments), 0)
