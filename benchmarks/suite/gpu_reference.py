"""Compiles and runs the hand-written CUDA, through NVRTC and the driver API. PyTorch's CUDA build installs both."""

import ctypes
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

_BLOCK = 256


def _checked(reply):
    status, *values = reply
    if status != 0:
        raise RuntimeError(f"a call to CUDA failed with {status!r}")
    return values[0] if values else None


def _compile(source, capability):
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=compute_{capability}".encode()])
    if status != 0:
        _checked(nvrtc.nvrtcGetProgramLog(program, log := b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))))
        raise RuntimeError(f"NVRTC cannot compile {source.name}:\n{log.decode()}")
    _checked(nvrtc.nvrtcGetPTX(program, ptx := b" " * _checked(nvrtc.nvrtcGetPTXSize(program))))
    return ptx


class Reference:
    """It shares the primary context with `qd.cuda`."""

    def __init__(self):
        device = _checked(cu.cuDeviceGet(0))
        _checked(cu.cuCtxPushCurrent(_checked(cu.cuDevicePrimaryCtxRetain(device))))
        major, minor, processors, threads = (
            _checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MAX_THREADS_PER_MULTIPROCESSOR",
            )
        )
        self.name = _checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self.resident_blocks = processors * (threads // _BLOCK)
        ptx = _compile(Path(__file__).with_name("gpu_kernels.cu"), 10 * major + minor)
        self.module = _checked(cu.cuModuleLoadDataEx(ptx, 0, [], []))

    def wait(self):
        _checked(cu.cuCtxSynchronize())

    def upload(self, array):
        pointer = _checked(cu.cuMemAlloc(array.nbytes))
        _checked(cu.cuMemcpyHtoDAsync(pointer, array.ctypes.data, array.nbytes, 0))
        self.wait()
        return int(pointer)

    def download(self, pointer, like):
        array = np.empty_like(like)
        _checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, pointer, array.nbytes, 0))
        self.wait()
        return array

    def copy(self, target, source, nbytes):
        _checked(cu.cuMemcpyDtoDAsync(target, source, nbytes, 0))

    def free(self, pointers):
        for pointer in pointers:
            _checked(cu.cuMemFree(pointer))

    def launcher(self, name, pointers, n, waves):
        """A function that starts the kernel on `waves` times as many blocks as the GPU holds at once."""
        function = _checked(cu.cuModuleGetFunction(self.module, name.encode()))
        values = [*map(ctypes.c_uint64, pointers), ctypes.c_int(n)]
        table = (ctypes.c_void_p * len(values))(*(ctypes.cast(ctypes.pointer(v), ctypes.c_void_p) for v in values))
        table.values = values  # The table holds only their addresses.
        shape = waves * self.resident_blocks, 1, 1, _BLOCK, 1, 1
        return lambda: _checked(cu.cuLaunchKernel(function, *shape, 0, 0, ctypes.addressof(table), 0))
