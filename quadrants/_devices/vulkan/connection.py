"""The process's connection to Vulkan. Opening a device is slow, so each is opened once and outlives `qd.reset()`."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import threading
from functools import cache

import numpy as np

from quadrants_codegen.spirv.encoder import encode

from . import api
from .adapters import Adapter, VulkanInstance, choose
from .queue import VulkanQueue

_lock = threading.RLock()
_queues: dict[int, VulkanQueue] = {}


@cache
def _connect() -> tuple[int, VulkanInstance, list[Adapter]]:
    """Creates the Vulkan instance, once, and returns the id of this process, the instance and its adapters."""
    instance = VulkanInstance(validate=os.environ.get("QD_VULKAN_VALIDATE", "") not in ("", "0"))
    if sys.platform == "linux":
        os.register_at_fork(after_in_child=_skip_exit_handlers)
    return os.getpid(), instance, instance.adapters()


def _skip_exit_handlers() -> None:
    """Makes a forked child exit without running Mesa's exit handler, which would crash when it joined missing threads.

    Once Python has shut down, the child flushes C's streams and ends with its status. This works because the handler
    that is registered last runs first.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def adapters() -> list[Adapter]:
    with _lock:
        process, _, found = _connect()
    api.check_process(process)
    return found


def open_queue() -> VulkanQueue:
    """Returns the queue of the chosen device, or raises a `VulkanError` that says what to install."""
    adapter = choose(adapters())
    with _lock:
        if adapter.handle not in _queues:
            _queues[adapter.handle] = VulkanQueue(adapter)
        return _queues[adapter.handle]


_PROBE_ITERATIONS = 200_000
# This shader counts up to the word at a given address, and stores there the count that it has reached.
LOOP_PROBE = """
OpCapability Shader
OpCapability Int64
OpCapability PhysicalStorageBufferAddresses
OpMemoryModel PhysicalStorageBuffer64 GLSL450
OpEntryPoint GLCompute %main "main" %push
OpExecutionMode %main LocalSize 1 1 1
OpDecorate %Push Block
OpMemberDecorate %Push 0 Offset 0
%void = OpTypeVoid
%signature = OpTypeFunction %void
%bool = OpTypeBool
%u32 = OpTypeInt 32 0
%u64 = OpTypeInt 64 0
%Push = OpTypeStruct %u64
%push_Push = OpTypePointer PushConstant %Push
%push_u64 = OpTypePointer PushConstant %u64
%global_u32 = OpTypePointer PhysicalStorageBuffer %u32
%local_u32 = OpTypePointer Function %u32
%zero = OpConstant %u32 0
%one = OpConstant %u32 1
%push = OpVariable %push_Push PushConstant
%main = OpFunction %void None %signature
%entry = OpLabel
  %count = OpVariable %local_u32 Function %zero
  %member = OpAccessChain %push_u64 %push %zero
  %address = OpLoad %u64 %member
  %cell = OpConvertUToPtr %global_u32 %address
  %wanted = OpLoad %u32 %cell Aligned 4
  OpBranch %loop
%loop = OpLabel
  %before = OpLoad %u32 %count
  %after = OpIAdd %u32 %before %one
  OpStore %count %after
  %more = OpULessThan %bool %after %wanted
  OpLoopMerge %done %loop None
  OpBranchConditional %more %loop %done
%done = OpLabel
  OpStore %cell %after Aligned 4
  OpReturn
OpFunctionEnd
"""


@cache
def loop_cap(queue: VulkanQueue) -> int | None:
    """Returns the number of trips after which the driver silently ends a loop, as older lavapipe does, or None."""
    if queue.adapter.kind != "software":
        return None
    cell, count = queue.allocate(4), np.array([_PROBE_ITERATIONS], np.uint32)
    queue.write(cell, 0, count.view(np.uint8))
    queue.dispatch(queue.compile(encode(LOOP_PROBE), 1), 1, struct.pack("=Q", cell.address), [cell])
    queue.read(cell, 0, count.view(np.uint8))
    return None if count[0] == _PROBE_ITERATIONS else int(count[0]) - 1
