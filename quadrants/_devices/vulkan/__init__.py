"""The backend `qd.vulkan`, which calls the Vulkan loader through ctypes."""

import functools

from quadrants import _hooks
from quadrants._config import Config
from quadrants._devices.base import DeviceUnavailable
from quadrants_codegen.spirv.target import SpirvTarget

from .api import VulkanError
from .connection import loop_cap, open_queue
from .device import VulkanDevice

_device_of = functools.cache(VulkanDevice)


def open_device(config: Config) -> VulkanDevice:
    """Returns the device for the chosen adapter, with a warning if its driver silently cuts long loops short."""
    try:
        queue = open_queue()
        cap = loop_cap(queue)
    except VulkanError as error:
        raise DeviceUnavailable(str(error)) from None
    if cap is not None:
        _hooks.warn(
            f"{queue.adapter.driver} silently ends a thread's loops after {cap:,} iterations in all, and miscompiles "
            "fences. Kernels with long loops, fences or pipes may give wrong results. Install a newer Mesa, or use "
            "qd.cpu.",
            RuntimeWarning,
            stacklevel=2,
        )
    return _device_of(queue)


def offline_target() -> SpirvTarget:
    """Returns a target that needs no GPU, and assumes every optional feature."""
    return SpirvTarget()
