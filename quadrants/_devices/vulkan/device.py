"""The Vulkan device, which implements the runtime's interface for GPUs on top of a `VulkanQueue`."""

import functools
import re
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from quadrants import _hooks
from quadrants._devices import base
from quadrants._devices.gpu import GpuDevice
from quadrants._devices.staging import GpuMemory
from quadrants_codegen.gpu.grid import Grid
from quadrants_codegen.spirv.encoder import encode
from quadrants_codegen.spirv.target import SpirvTarget

from .queue import Pipeline, VulkanQueue

# This many pipelines are kept besides those that live programs hold. They outlast `qd.reset()`.
_CACHED_PIPELINES = 256
# Vulkan does not say how many cores a device has. This is a few times what the largest GPUs run at once.
_FILLING_BLOCKS = 8192

# lavapipe gives wrong results beyond 80 nested branches, and it adds a few branches of its own.
_DEEPEST_ON_LAVAPIPE = 72


class VulkanMemory(GpuMemory):
    """A range of device memory, whose reads and writes go through the queue."""

    def __init__(self, queue: VulkanQueue, nbytes: int) -> None:
        self.queue, self.nbytes = queue, -(-nbytes // 8) * 8
        self.range = queue.allocate(self.nbytes)
        self.address = self.range.address

    def zero(self) -> None:
        self.queue.zero(self.range)

    def read_into(self, offset: int, out: NDArray[np.uint8]) -> None:
        self.queue.read(self.range, offset, out)

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self.queue.write(self.range, offset, data)


class VulkanDevice(GpuDevice):
    """One Vulkan device, with a target that has exactly its features and limits."""

    target: SpirvTarget

    def __init__(self, queue: VulkanQueue) -> None:
        super().__init__()
        self.queue, adapter = queue, queue.adapter
        self.description = str(adapter)
        self.target = SpirvTarget(
            adapter.features,
            adapter.subgroup_size,
            adapter.max_block_dim,
            adapter.max_shared_bytes,
            adapter.pushed_words,
            hides_wide_constants=adapter.kind == "software" and adapter.subgroup_size > 8,
            is_mesa="Mesa" in adapter.driver,
            is_lavapipe=adapter.kind == "software",
            is_translated="VK_KHR_portability_subset" in adapter.extensions,
        )
        self.max_blocks = min(adapter.max_blocks, 2**31 - 1)
        self.filling_blocks = min(self.max_blocks, _FILLING_BLOCKS)
        self._pipeline = functools.lru_cache(_CACHED_PIPELINES)(queue.compile)

    @property
    def identity(self) -> str:
        target = self.target
        limits = target.subgroup_size, target.max_block_dim, target.shared_bytes, target.pushed_words
        quirks = target.hides_wide_constants, target.is_mesa, target.is_lavapipe, target.is_translated
        return f"vulkan {limits} {quirks} {sorted(target.features)}"

    def reserve(self, nbytes: int) -> VulkanMemory:
        return VulkanMemory(self.queue, nbytes)

    def assemble(self, text: str) -> bytes:
        if self.target.is_lavapipe and (depth := _nesting(text)) > _DEEPEST_ON_LAVAPIPE:
            cause = f"A kernel nests {depth} branches, counting each `elif`, and lavapipe may then give wrong results."
            _hooks.warn(cause, RuntimeWarning, 1)
        return encode(text)

    def load_task(self, binary: bytes, grid: Grid) -> Pipeline:
        return self._pipeline(binary, grid.block_dim)

    def send_arguments(self, words: bytes, workspace: base.Memory, offset: int) -> bytes:
        """Returns the push constants: the words themselves if they fit, and otherwise the address of a copy of them.

        Push constants need no transfer, and shaders read them from registers.
        """
        if len(words) <= 8 * self.target.pushed_words:
            return words
        workspace.write(offset, np.frombuffer(words, np.uint8))
        return struct.pack("=Q", workspace.address + offset)

    def dispatch(
        self, task: Pipeline, blocks: int, block_dim: int, arguments: bytes, in_use: Sequence[base.Memory]
    ) -> None:
        self.queue.dispatch(task, blocks, arguments, in_use)

    def flush(self) -> None:
        self.queue.submit_unless_small()

    def wait(self) -> None:
        self.queue.synchronize()


def _nesting(text: str) -> int:
    """Returns how deeply the branches in a SPIR-V module's text are nested."""
    # `ends` is a stack, with the merge label of each branch that is still open.
    ends, deepest = list[str](), 0
    for end, label in re.findall(r"OpSelectionMerge (\S+)|(\S+) = OpLabel", text):
        if end:
            ends.append(end)
            deepest = max(deepest, len(ends))
        elif ends[-1:] == [label]:
            ends.pop()
    return deepest
