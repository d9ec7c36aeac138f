"""A stand-in for the functions of `cuda.bindings.driver`, with their signatures, handles and statuses.

It is as strict as a driver may be. A call needs a current context on its own thread. A stream runs nothing until
something waits for it, so a missing synchronisation gives a wrong answer. A fault in a kernel raises `Fault`, with
the instruction, at the call that waits.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import re
import threading

import numpy as np
from cuda.bindings import driver as cu

from .entry_points import EntryPoints
from .memory import Memory
from .parser import Fault
from .program import Program
from .scheduler import blocks_in_wave, launch
from .streams import Stream, Streams

Status = cu.CUresult
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_NEWEST_PTX = {12000: (8, 0), 12010: (8, 1), 12040: (8, 4), 12080: (8, 7), 12090: (8, 8), 13000: (9, 0)}  # By driver.
_MAX_PARAMETER_BYTES = 32764
_MAX_STATIC_SHARED_BYTES = 48 * 1024


class _Refusal(Exception):
    """Makes a call return a status other than success."""


def _require(condition, status=Status.CUDA_ERROR_INVALID_VALUE):
    if not condition:
        raise _Refusal(status)


def _call(results=0, needs="context"):
    """Turn a method into a driver call, which returns (status, results...). It `needs` "context", "init" or None."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            with self._lock:
                self.counters[method.__name__] += 1
                try:
                    if injected := self.failures.pop(method.__name__, None):
                        raise _Refusal(injected)
                    _require(needs is None or self._process == os.getpid(), Status.CUDA_ERROR_NOT_INITIALIZED)
                    _require(needs != "context" or self._has_context(), Status.CUDA_ERROR_INVALID_CONTEXT)
                    value = method(self, *arguments)
                except _Refusal as refusal:
                    return (refusal.args[0], *[None] * results)
            return (Status.CUDA_SUCCESS, *([value] if results == 1 else value or ()))

        return call

    return decorate


def _host_bytes(pointer, size):
    if not isinstance(pointer, int):
        return np.frombuffer(pointer, np.uint8, size)
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


class Driver:
    """One simulated GPU.

    `counters` holds the number of calls of each driver function, and, summed over threads, "global atomics",
    "shared atomics", "shuffles", "barriers", "block fences" and "device fences". `failures[name] = status` makes the
    next call of that function fail. `on_load(text)` is called with the PTX of each module, and
    `on_launch(stream, grid, block, words)` as each launch is queued.
    """

    def __init__(self):
        self.memory, self.counters, self.failures = Memory(), collections.Counter(), {}
        self.on_load, self.on_launch = lambda text: None, lambda stream, grid, block, words: None
        self.version, self.total_memory = 13000, 16 << 30
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 8,
            "COMPUTE_CAPABILITY_MINOR": 0,
            "MULTIPROCESSOR_COUNT": 2,
            "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_GRID_DIM_X": 2**31 - 1,
            "MAX_SHARED_MEMORY_PER_BLOCK": _MAX_STATIC_SHARED_BYTES,
            "MEMORY_POOLS_SUPPORTED": 1,
            "WARP_SIZE": 32,
            "CLOCK_RATE": 1_410_000,
        }
        self.allocations = {}
        self.replaced = {}  # The real functions, by name, once this driver is installed.
        self._lock, self._thread = threading.RLock(), threading.local()
        self._process, self._context_users = None, 0
        self._numbers = itertools.count(0x1000, 0x10)
        self._context = next(self._numbers)
        self._streams = streams = Streams()
        self._objects = {0: streams.legacy, _LEGACY_STREAM: streams.legacy, _PER_THREAD_STREAM: streams.create(True)}
        self._pool, self._release_threshold, self.idle_pool_bytes = next(self._numbers), 0, 0
        self.entry_points = EntryPoints(self)

    def finish(self):
        """Run everything that is queued."""
        self._streams.finish()
        self._after_a_wait()

    @contextlib.contextmanager
    def counting(self):
        """Gives a counter, which at the end holds the calls that were made meanwhile, and what their kernels did."""
        self.finish()
        before, done = self.counters.copy(), collections.Counter()
        yield done
        self.finish()
        done.update(self.counters - before)

    def _after_a_wait(self):
        self.idle_pool_bytes = min(self.idle_pool_bytes, self._release_threshold)

    def _has_context(self):
        return self._context_users > 0 and self._context_stack()[-1:] == [self._context]

    def _context_stack(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def _new_handle(self, handle_type, value):
        number = next(self._numbers)
        self._objects[number] = value
        return handle_type(number)

    def _object(self, handle, expected_type):
        value = self._objects.get(int(handle))
        _require(isinstance(value, expected_type), Status.CUDA_ERROR_INVALID_HANDLE)
        return value

    # Devices and contexts

    @_call(needs=None)
    def cuInit(self, flags):
        _require(flags == 0)
        _require(self._process in (None, os.getpid()), Status.CUDA_ERROR_NOT_INITIALIZED)  # CUDA does not survive fork.
        self._process = os.getpid()

    @_call(1, needs=None)
    def cuDriverGetVersion(self):
        return self.version

    @_call(1, needs=None)
    def cuGetErrorString(self, status):
        self.entry_points.raise_pending()
        return Status(status).name.removeprefix("CUDA_ERROR_").replace("_", " ").lower().encode()

    @_call(2, needs=None)
    def cuGetProcAddress(self, symbol, version, flags):
        _require(version <= self.version)
        if version < 4000 or flags != cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM:
            raise Fault("only today's forms of the functions, for the legacy default stream, are simulated")
        return self.entry_points.address(symbol.decode()), cu.CUdriverProcAddressQueryResult.CU_GET_PROC_ADDRESS_SUCCESS

    @_call(1, needs="init")
    def cuDeviceGetCount(self):
        return 1

    @_call(1, needs="init")
    def cuDeviceGet(self, ordinal):
        _require(ordinal == 0, Status.CUDA_ERROR_INVALID_DEVICE)
        return cu.CUdevice(0)

    @_call(1, needs="init")
    def cuDeviceGetName(self, length, device):
        return b"PTX simulator".ljust(length, b"\0")

    @_call(1, needs="init")
    def cuDeviceTotalMem(self, device):
        return self.total_memory

    @_call(1, needs="init")
    def cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_call(1, needs="init")
    def cuDevicePrimaryCtxRetain(self, device):
        self._context_users += 1
        return cu.CUcontext(self._context)

    @_call(needs="init")
    def cuDevicePrimaryCtxRelease(self, device):
        _require(self._context_users > 0, Status.CUDA_ERROR_INVALID_CONTEXT)
        self._context_users -= 1

    @_call(needs="init")
    def cuCtxPushCurrent(self, context):
        _require(int(context) == self._context, Status.CUDA_ERROR_INVALID_CONTEXT)
        self._context_stack().append(self._context)

    @_call(1)
    def cuCtxPopCurrent(self):
        return cu.CUcontext(self._context_stack().pop())

    @_call()
    def cuCtxSynchronize(self):
        if not self._streams.running:  # Else a finalizer has interrupted a kernel, which later work must not overtake.
            self.finish()

    # Streams and events

    @_call(1)
    def cuStreamCreate(self, flags):
        _require(flags in (0, 1))
        return self._new_handle(cu.CUstream, self._streams.create(flags != cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @_call()
    def cuStreamDestroy(self, stream):
        _require(int(stream) > _PER_THREAD_STREAM, Status.CUDA_ERROR_INVALID_HANDLE)
        self._streams.destroy(self._object(stream, Stream))
        del self._objects[int(stream)]

    @_call()
    def cuStreamSynchronize(self, stream):
        self._object(stream, Stream).finish()
        self._after_a_wait()

    @_call(1)
    def cuEventCreate(self, flags):
        return self._new_handle(cu.CUevent, [self._streams.legacy, 0])

    @_call()
    def cuEventDestroy(self, event):
        self._object(event, list)
        del self._objects[int(event)]

    @_call()
    def cuEventRecord(self, event, stream):
        stream = self._object(stream, Stream)
        stream.enqueue(lambda: None)
        self._object(event, list)[:] = stream, stream.position()

    @_call()
    def cuEventSynchronize(self, event):
        stream, position = self._object(event, list)
        stream.finish(position)
        self._after_a_wait()

    @_call()
    def cuStreamWaitEvent(self, stream, event, flags):
        _require(flags == 0)
        self._object(stream, Stream).enqueue(lambda: None, after=tuple(self._object(event, list)))

    # Memory. Host memory is taken to be pinned: a copy touches it only when the stream gets that far.

    def _allocate(self, size):
        _require(size > 0)
        in_use = sum(region.size for region in list(self.allocations.values()))
        _require(in_use + size <= self.total_memory, Status.CUDA_ERROR_OUT_OF_MEMORY)
        region = self.memory.reserve("an allocation", "global", size)
        region.renew()
        self.allocations[region.address] = region
        return cu.CUdeviceptr(region.address)

    @_call(1)
    def cuMemAlloc(self, size):
        return self._allocate(size)

    @_call(1)
    def cuMemAllocAsync(self, size, stream):
        _require(self.attributes["MEMORY_POOLS_SUPPORTED"], Status.CUDA_ERROR_NOT_SUPPORTED)
        stream = self._object(stream, Stream)
        if size > self.total_memory // 64:  # What the stream has freed is there to be used again.
            stream.finish()
        pointer = self._allocate(size)
        self.counters["allocations from the system"] += size > self.idle_pool_bytes
        self.idle_pool_bytes = max(0, self.idle_pool_bytes - size)
        return pointer

    @_call(1, needs="init")
    def cuDeviceGetMemPool(self, device):
        _require(self.attributes["MEMORY_POOLS_SUPPORTED"], Status.CUDA_ERROR_NOT_SUPPORTED)
        return cu.CUmemoryPool(self._pool)

    @_call(needs="init")
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        _require(int(pool) == self._pool and attribute.name == "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")
        self._release_threshold = int(value)

    @_call(needs="init")
    def cuMemPoolTrimTo(self, pool, kept):
        _require(int(pool) == self._pool)
        self.idle_pool_bytes = min(self.idle_pool_bytes, kept)

    @_call()
    def cuMemFree(self, pointer):
        _require(int(pointer) in self.allocations)
        self.memory.release(self.allocations.pop(int(pointer)))

    @_call()
    def cuMemFreeAsync(self, pointer, stream):
        _require(int(pointer) in self.allocations)
        region = self.allocations[int(pointer)]
        self.idle_pool_bytes += region.size
        self._object(stream, Stream).enqueue(lambda: self.memory.release(self.allocations.pop(region.address)))

    @_call()
    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        data = _host_bytes(source, size)
        self._object(stream, Stream).enqueue(lambda: np.copyto(self.memory.span(int(destination), size), data))

    @_call()
    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        data = _host_bytes(destination, size)
        self._object(stream, Stream).enqueue(lambda: np.copyto(data, self.memory.span(int(source), size)))

    @_call()
    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        span = self.memory.span
        self._object(stream, Stream).enqueue(lambda: np.copyto(span(int(destination), size), span(int(source), size)))

    @_call()
    def cuMemsetD8Async(self, destination, byte, size, stream):
        self._object(stream, Stream).enqueue(lambda: self.memory.fill(int(destination), size, byte))

    @_call(1)
    def cuPointerGetAttribute(self, attribute, pointer):
        _require(self.memory.find(int(pointer)))
        return {"CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 0, "CU_POINTER_ATTRIBUTE_IS_MANAGED": False}[attribute.name]

    # Modules and launches

    @_call(1)
    def cuModuleLoadDataEx(self, image, option_count, options, values):
        _require(option_count == len(options) == len(values) and image.endswith(b"\0"))
        text = image[:-1].decode("ascii")
        self.on_load(text)
        version = tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", text).groups()))
        newest = max(ptx for driver, ptx in _NEWEST_PTX.items() if driver <= self.version)
        _require(version <= newest, Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        program = Program(text, self.memory)
        capability = 10 * self.attributes["COMPUTE_CAPABILITY_MAJOR"] + self.attributes["COMPUTE_CAPABILITY_MINOR"]
        _require(program.module.capability <= capability, Status.CUDA_ERROR_INVALID_PTX)
        return self._new_handle(cu.CUmodule, program)

    @_call()
    def cuModuleUnload(self, module):
        self._object(module, Program).unload()
        del self._objects[int(module)]

    @_call(1)
    def cuModuleGetFunction(self, module, name):
        function = self._object(module, Program).module.functions.get(name.decode())
        _require(function and function.is_kernel, Status.CUDA_ERROR_NOT_FOUND)
        return self._new_handle(cu.CUfunction, (int(module), function))

    @_call(1)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, kernel, block, shared):
        self._object(kernel, tuple)
        return blocks_in_wave(block) // self.attributes["MULTIPROCESSOR_COUNT"]

    @_call()
    def cuLaunchKernel(self, kernel, grid, grid_y, grid_z, block, block_y, block_z, shared, stream, parameters, extra):
        if (grid_y, grid_z, block_y, block_z, shared, extra) != (1, 1, 1, 1, 0, 0):
            raise Fault("only one-dimensional launches without dynamic shared memory or `extra` are simulated")
        module, function = self._object(kernel, tuple)
        program = self._object(module, Program)
        _require(1 <= grid <= self.attributes["MAX_GRID_DIM_X"])
        _require(1 <= block <= (function.max_threads or self.attributes["MAX_THREADS_PER_BLOCK"]))
        _require(sum(variable.size for variable in function.parameters) <= _MAX_PARAMETER_BYTES)
        pointers = (ctypes.c_void_p * len(function.parameters)).from_address(parameters)
        arguments = [
            _host_bytes(pointer, variable.size).copy()
            for pointer, variable in zip(pointers, function.parameters, strict=True)
        ]

        def run():
            routine = program.routine(function.name)
            for region, argument in zip(routine.parameters, arguments, strict=True):
                region.bytes[: region.size] = argument
            launch(program, routine, self.counters, grid, block)

        self.on_launch(int(stream), grid, block, b"".join(map(bytes, arguments)))
        self._object(stream, Stream).enqueue(run)
