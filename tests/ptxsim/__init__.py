"""A PTX interpreter behind a stand-in for the CUDA driver, so that `qd.cuda` can be tested without a GPU.

The real device code runs on top of it, and the PTX text that the compiler emits is what executes. It checks bounds,
alignment, address spaces, barriers and stream order. It does not model weak memory ordering, the bit patterns of
`.approx` instructions, or speed.

    driver      the driver's functions        program     decodes a function into basic blocks
    scheduler   runs a grid                   parser      PTX text
    memory      the address space             operands    registers, literals and addresses
    streams     the order of queued work      entry_points   the driver's functions, for callers in C
    racing      a plugin that keeps threads out of step
    arithmetic, rounding, access, collective: the instructions
"""

import os
from pathlib import Path

from cuda.bindings import driver as _bindings

from .driver import Driver
from .parser import Fault

__all__ = ["Driver", "Fault", "child_environment", "install", "install_unless_gpu", "installed"]


def install():
    """Replace the driver's functions in `cuda.bindings.driver`, once, and return the simulated driver."""
    if installed() is None:
        driver = _bindings.simulator = Driver()
        for name in dir(driver):
            if name.startswith("cu"):
                driver.replaced[name] = getattr(_bindings, name)
                setattr(_bindings, name, getattr(driver, name))
    return installed()


def installed():
    """The simulated driver, or None if the real one is in use."""
    return getattr(_bindings, "simulator", None)


def install_unless_gpu():
    """Install the simulator if this machine has no CUDA device. Returns `installed()`."""
    try:
        success = _bindings.CUresult.CUDA_SUCCESS
        has_gpu = _bindings.cuInit(0) == (success,) and _bindings.cuDeviceGetCount()[1] > 0
    except RuntimeError:  # There is no driver library.
        has_gpu = False
    return installed() if has_gpu else install()


def child_environment():
    """This process's environment, changed so that Python processes that get it start with the simulator."""
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
