"""List the devices that kernels can run on, and say what each missing backend needs."""

import argparse
import platform

import llvmlite
import numpy as np

from quadrants._config import HOST, Arch, Config
from quadrants._devices.base import DeviceUnavailable
from quadrants._devices.vulkan import connection
from quadrants._devices.vulkan.api import VulkanError
from quadrants._runtime.lifecycle import backend_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this command has no arguments."""


def run(options: argparse.Namespace) -> int:
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, llvmlite {llvmlite.__version__}\n")
    for name, arch in (("cpu", HOST), ("python", Arch.python), ("cuda", Arch.cuda), ("vulkan", Arch.vulkan)):
        print(f"{name:8}{_describe(arch)}")
    for line in _vulkan_choices():
        print(f"{'':8}{line}")
    print(f"{'metal':8}not supported. Try qd.vulkan, with MoltenVK.")
    print(f"{'amdgpu':8}not supported. Try qd.vulkan.")
    return 0


def _describe(arch: Arch) -> str:
    """Returns the description of a backend's device, or the reason why it is unavailable."""
    try:
        return str(backend_module(arch).open_device(Config(HOST)).description)
    except DeviceUnavailable as error:
        return f"unavailable: {error}"


def _vulkan_choices() -> list[str]:
    """Returns a line for each Vulkan device, if there are several to choose from."""
    try:
        adapters = connection.adapters()
    except VulkanError:
        return []
    if len(adapters) < 2:
        return []
    return [f"QD_VISIBLE_DEVICE={number}: {adapter}" for number, adapter in enumerate(adapters)]
