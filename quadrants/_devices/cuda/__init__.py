"""The backend `qd.cuda`, which drives NVIDIA GPUs through the driver API of `cuda-bindings`.

Only `open_device` needs NVIDIA's packages.
"""

import functools
import os
import threading
from pathlib import Path

from quadrants._config import Config
from quadrants._devices.base import Device, DeviceUnavailable
from quadrants._devices.cuda.target import UninterruptedCudaTarget
from quadrants_codegen.target import Target

_INSTALL = "Install it with `pip install 'quadrants-jit[cuda]'`."
_opening = threading.Lock()


def open_device(config: Config) -> Device:
    with _opening:
        return _open(os.getpid())


@functools.cache
def _open(process: int) -> Device:
    """Opens the device, once for each process. In a process that was forked after CUDA had started, this fails."""
    try:
        from quadrants._devices.cuda.device import CudaDevice
        from quadrants._devices.cuda.driver import CudaContext
    except ImportError as error:
        raise DeviceUnavailable(f"NVIDIA's cuda-bindings cannot be imported ({error}). {_INSTALL}") from None
    context = CudaContext()
    if (libdevice := find_libdevice()) is None:
        raise DeviceUnavailable(f"NVIDIA's maths library, libdevice, is missing. {_INSTALL}")
    return CudaDevice(context, libdevice)


def offline_target() -> Target:
    """Returns a target that needs no GPU. If libdevice is missing, its PTX declares the maths routines as external."""
    return UninterruptedCudaTarget(libdevice=find_libdevice())


@functools.cache
def find_libdevice() -> Path | None:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device"))
    except (ImportError, RuntimeError):
        return None
