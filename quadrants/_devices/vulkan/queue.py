"""A logical device and its one queue, on which commands take effect in the order in which they were given.

Commands gather in a batch until `submit`, which does not wait for them. Any thread may call any method.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Iterable
from ctypes import byref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants_codegen.spirv.encoder import has_capability

from . import api
from .adapters import Adapter
from .memory import Allocator, BufferRange, StagingRange, when_collected

_INLINE_BYTES = 4096  # Data up to this size is stored in the command buffer, and needs no staging.
_STAGING_BYTES = 32 << 20  # A larger transfer is split into parts of this size.
# These limit how far the host may run ahead of the device, and so the memory that unfinished batches keep alive.
_MOST_BATCHES = 64
_MOST_STAGED_BYTES = 4 * _STAGING_BYTES
_FEW_BLOCKS = 32  # Running fewer blocks than this costs less than submitting them.
_WAIT_SLICE_NS = 100_000_000  # A wait is cut into calls of this length, since Python notices Ctrl-C only between calls.

_STAGES = api.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | api.VK_PIPELINE_STAGE_TRANSFER_BIT
_OUT_OF_MEMORY = (api.VK_ERROR_OUT_OF_HOST_MEMORY, api.VK_ERROR_OUT_OF_DEVICE_MEMORY, api.VK_ERROR_TOO_MANY_OBJECTS)
_BEGIN = api.CommandBufferBeginInfo(flags=api.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_BEFORE_COMMAND = api.MemoryBarrier(
    srcAccessMask=api.VK_ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=api.VK_ACCESS_MEMORY_READ_BIT | api.VK_ACCESS_MEMORY_WRITE_BIT,
)
_BEFORE_HOST = api.MemoryBarrier(
    srcAccessMask=api.VK_ACCESS_MEMORY_WRITE_BIT, dstAccessMask=api.VK_ACCESS_HOST_READ_BIT
)


@dataclass
class Pipeline:
    """A compute shader with the entry point `main`, which has push constants and no descriptors."""

    handle: int


@dataclass
class _CommandBatch:
    """A command buffer, with the objects that must stay alive until its commands have finished."""

    commands: int
    in_use: list[object] = field(default_factory=list)
    staged_bytes: int = 0
    blocks: int = 0
    ticket: int = 0  # The value that the queue's semaphore takes when the batch has finished.


class VulkanQueue:
    """A logical device with its one queue, its memory and its batches of commands.

    One timeline semaphore tracks progress: each submitted batch has a *ticket*, which the semaphore reaches when that
    batch has finished.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._open_device(adapter)
        vk, device = self._vk, self._device
        self._queue = api.handle()
        vk.vkGetDeviceQueue(device, adapter.queue_family, 0, byref(self._queue))
        pool = api.CommandPoolCreateInfo(
            flags=api.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=adapter.queue_family
        )
        self._pool = api.create(vk.vkCreateCommandPool, device, pool)
        timeline = api.SemaphoreCreateInfo(
            pNext=api.SemaphoreTypeCreateInfo(semaphoreType=api.VK_SEMAPHORE_TYPE_TIMELINE)
        )
        self._semaphore = api.handle(api.create(vk.vkCreateSemaphore, device, timeline))
        self._device_memory = Allocator(adapter, device, BufferRange)
        self._staging_memory = Allocator(adapter, device, StagingRange)

        self._lock = threading.RLock()
        self._open_batch: _CommandBatch | None = None
        self._running: deque[_CommandBatch] = deque()
        self._spare_commands: list[int] = []
        # These two differ only if a submission was interrupted, and then the next submission makes up for it.
        self._last_ticket, self._last_submitted = api.handle(), 0
        self._submitted_commands = api.handle()
        self._submission = api.SubmitInfo(
            pNext=api.TimelineSemaphoreSubmitInfo(
                signalSemaphoreValueCount=1, pSignalSemaphoreValues=self._last_ticket
            ),
            commandBufferCount=1,
            pCommandBuffers=self._submitted_commands,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        atexit.register(self._finish_at_exit)

    def _open_device(self, adapter: Adapter) -> None:
        """Creates the logical device and the pipeline layout, which are all that `compile` needs."""
        self.adapter = adapter
        self._vk = vk = adapter.instance.vk
        self._device = device = adapter.open()
        self._process = os.getpid()
        pushed = api.PushConstantRange(stageFlags=api.VK_SHADER_STAGE_COMPUTE_BIT, size=8 * adapter.pushed_words)
        layout = api.PipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=pushed)
        self._layout = api.create(vk.vkCreatePipelineLayout, device, layout)

    def allocate(self, size: int) -> BufferRange:
        """Returns device memory with undefined contents."""
        return self._allocate(self._device_memory, size)  # type: ignore[no-any-return]

    def zero(self, memory: BufferRange) -> None:
        api.check_process(self._process)
        with self._lock:
            self._vk.vkCmdFillBuffer(self._record(memory), memory.allocation.buffer, memory.offset, memory.size, 0)

    def write(self, memory: BufferRange, offset: int, data: NDArray[np.uint8]) -> None:
        """Queues a copy of contiguous bytes to the device. The caller may change `data` as soon as this returns."""
        self._check_range(memory, offset, data.size)
        # `vkCmdUpdateBuffer` needs an offset and a size that are multiples of four.
        if 0 < data.size <= _INLINE_BYTES and offset % 4 == data.size % 4 == 0:
            with self._lock:
                destination = memory.allocation.buffer, memory.offset + offset
                self._vk.vkCmdUpdateBuffer(self._record(memory), *destination, data.size, data.tobytes())
            return
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            staging = self._allocate(self._staging_memory, piece.size)
            staging.view(piece.size)[:] = piece
            self.copy(staging, 0, memory, offset + start, piece.size)

    def read(self, memory: BufferRange, offset: int, out: NDArray[np.uint8]) -> None:
        """Waits for every earlier command, and copies bytes from the device into `out`."""
        self._check_range(memory, offset, out.size)
        for start in range(0, out.size, _STAGING_BYTES):
            piece = out[start : start + _STAGING_BYTES]
            staging = self._allocate(self._staging_memory, piece.size)
            self.copy(memory, offset + start, staging, 0, piece.size)
            self.synchronize()
            piece[:] = staging.view(piece.size)

    def copy(self, source: BufferRange, source_offset: int, target: BufferRange, target_offset: int, size: int) -> None:
        """Queues a copy between ranges that do not overlap."""
        self._check_range(source, source_offset, size)
        self._check_range(target, target_offset, size)
        if size == 0:
            return
        region = api.BufferCopy(
            srcOffset=source.offset + source_offset, dstOffset=target.offset + target_offset, size=size
        )
        with self._lock:
            commands = self._record(source, target)
            self._vk.vkCmdCopyBuffer(commands, source.allocation.buffer, target.allocation.buffer, 1, byref(region))
            if isinstance(source, StagingRange):
                batch = self._batch()
                batch.staged_bytes += size
                if batch.staged_bytes >= _STAGING_BYTES:
                    self.submit()

    def compile(self, code: bytes, block_dim: int) -> Pipeline:
        """Has the driver compile a SPIR-V binary into a pipeline."""
        api.check_process(self._process)
        vk, device, adapter = self._vk, self._device, self.adapter
        # Unless told otherwise, some GPUs run subgroups with fewer lanes than the subgroup size that they report.
        in_subgroups = has_capability(code, "GroupNonUniform")
        full = in_subgroups and "computeFullSubgroups" in adapter.features and block_dim % adapter.subgroup_size == 0
        size = api.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=adapter.subgroup_size)
        module = api.create(vk.vkCreateShaderModule, device, api.ShaderModuleCreateInfo(codeSize=len(code), pCode=code))
        try:
            stage = api.PipelineShaderStageCreateInfo(
                pNext=size if in_subgroups and block_dim <= adapter.max_pinned_block_dim else None,
                flags=api.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if full else 0,
                stage=api.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName=b"main",
            )
            info = api.ComputePipelineCreateInfo(stage=stage, layout=self._layout)
            handle = api.create(vk.vkCreateComputePipelines, device, 0, 1, info)
        finally:
            vk.vkDestroyShaderModule(device, module, None)
        pipeline = Pipeline(handle)
        when_collected(pipeline, lambda: vk.vkDestroyPipeline(device, handle, None))
        return pipeline

    def dispatch(self, pipeline: Pipeline, blocks: int, pushed: bytes, in_use: Iterable[object]) -> None:
        """Queues a shader. `in_use` must hold all the memory that the shader can reach, and is kept until it ends."""
        api.check_process(self._process)
        if blocks > self.adapter.max_blocks:
            raise api.VulkanError(f"{self.adapter.name} runs at most {self.adapter.max_blocks} blocks, not {blocks}")
        vk, stage = self._vk, api.VK_SHADER_STAGE_COMPUTE_BIT
        with self._lock:
            commands = self._record(pipeline, *in_use)
            vk.vkCmdBindPipeline(commands, api.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
            vk.vkCmdPushConstants(commands, self._layout, stage, 0, len(pushed), pushed)
            vk.vkCmdDispatch(commands, blocks, 1, 1)
            self._batch().blocks += blocks

    def submit_unless_small(self) -> None:
        """Submits the open batch, unless it has few blocks and the device is still busy with earlier work.

        Such a batch waits for more commands, or for the host to want a result.
        """
        api.check_process(self._process)
        with self._lock:
            if self._open_batch and self._open_batch.blocks < _FEW_BLOCKS:
                self._retire_finished()
                if self._running:
                    return
            self.submit()

    def submit(self) -> int:
        """Starts the commands that have been given so far, and returns the ticket of the last batch."""
        api.check_process(self._process)
        with self._lock:
            if self._open_batch is None and self._last_submitted == self._last_ticket.value:
                return self._last_submitted
            batch = self._batch()
            self._open_batch = None
            self._barrier(batch.commands, api.VK_PIPELINE_STAGE_HOST_BIT, _BEFORE_HOST)
            self._vk.vkEndCommandBuffer(batch.commands)
            self._last_ticket.value = batch.ticket = self._last_ticket.value + 1
            self._submitted_commands.value = batch.commands
            self._running.append(batch)
            self._vk.vkQueueSubmit(self._queue, 1, byref(self._submission), 0)
            self._last_submitted = batch.ticket
            while len(self._running) > _MOST_BATCHES or (
                batch.staged_bytes and sum(other.staged_bytes for other in self._running) > _MOST_STAGED_BYTES
            ):
                self._wait(self._running[0].ticket)
            return batch.ticket

    def synchronize(self) -> None:
        self._wait(self.submit())

    def _wait(self, ticket: int) -> None:
        info = api.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=self._semaphore, pValues=api.handle(ticket))
        while self._vk.vkWaitSemaphores(self._device, byref(info), _WAIT_SLICE_NS) == api.VK_TIMEOUT:
            pass
        self._retire(ticket)

    def _retire(self, ticket: int) -> None:
        """Drops the batches up to `ticket`, which have finished, and keeps their command buffers for reuse."""
        with self._lock:
            while self._running and self._running[0].ticket <= ticket:
                self._spare_commands.append(self._running.popleft().commands)

    def _retire_finished(self) -> None:
        if self._running:
            reached = api.handle()
            self._vk.vkGetSemaphoreCounterValue(self._device, self._semaphore, byref(reached))
            self._retire(reached.value)

    def _batch(self) -> _CommandBatch:
        """Returns the batch that is being recorded, and begins one if there is none."""
        if self._open_batch is None:
            if not self._spare_commands:
                self._retire_finished()
            commands = api.handle(self._spare_commands.pop() if self._spare_commands else 0)
            if not commands:
                info = api.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
                self._vk.vkAllocateCommandBuffers(self._device, byref(info), byref(commands))
            self._vk.vkBeginCommandBuffer(commands, byref(_BEGIN))
            self._open_batch = _CommandBatch(commands.value)
        return self._open_batch

    def _record(self, *in_use: object) -> int:
        """Returns the open command buffer, after a barrier that shows the next command the effects of all earlier ones.

        The objects in `in_use` are kept alive until the batch has finished.
        """
        batch = self._batch()
        batch.in_use += in_use
        self._barrier(batch.commands, _STAGES, _BEFORE_COMMAND)
        return batch.commands

    def _barrier(self, commands: int, before: int, barrier: Any) -> None:
        self._vk.vkCmdPipelineBarrier(commands, _STAGES, before, 0, 1, byref(barrier), 0, None, 0, None)

    def _allocate(self, allocator: Allocator, size: int) -> Any:
        """Allocates memory. If there is none, it waits for the device, drops the spares, and tries once more."""
        api.check_process(self._process)
        if size > _INLINE_BYTES:
            # Finished batches may hold memory that this request can reuse.
            self._retire_finished()
        try:
            return allocator.allocate(size)
        except api.VulkanError as error:
            if error.result not in _OUT_OF_MEMORY:
                raise
        self.synchronize()  # Unfinished batches may be all that keeps some memory alive.
        self._device_memory.drop_spares()
        self._staging_memory.drop_spares()
        try:
            return allocator.allocate(size)
        except api.VulkanError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes on {self.adapter.name}: {error}") from None

    def _check_range(self, memory: BufferRange, offset: int, size: int) -> None:
        api.check_process(self._process)
        if offset < 0 or offset + size > memory.size:
            raise IndexError(f"bytes {offset} to {offset + size} are outside device memory of {memory.size} bytes")

    def _finish_at_exit(self) -> None:
        # A driver that is unloaded while its threads still work can crash the process.
        if os.getpid() == self._process and self._last_submitted:
            self._wait(self._last_submitted)
