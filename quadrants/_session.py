"""The session, from `qd.init` to `qd.reset`: the options, the device, and the code that is loaded on it."""

import itertools
import weakref
from typing import Any, Protocol

from quadrants._config import HOST, Config
from quadrants._devices.base import Device, Program, ProgramSource
from quadrants._devices.cache import DiskCache
from quadrants._errors import QuadrantsRuntimeError
from quadrants_codegen.abi import Variant
from quadrants_codegen.module import Module


class Resource(Protocol):
    """An object that holds something of a session's, such as memory or compiled code."""

    def _release(self) -> None:
        """Lets go of everything that belongs to the session, which is ending."""


class Session:
    """The state between one `qd.init` and the next `qd.init` or `qd.reset`."""

    def __init__(self, config: Config, device: Device) -> None:
        self.config, self.device = config, device
        self.cache = DiskCache.for_config(config)
        # Each launch that draws random numbers takes the next seed. `count` is atomic, even without the GIL. The factor
        # is 2**64 over the golden ratio, which puts the sequences of neighbouring values of `random_seed` far apart.
        self.seeds = itertools.count(config.random_seed * 0x9E3779B97F4A7C15 + 1)
        self._programs: ProgramSource | None = None
        self._resources: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def own(self, resource: Resource) -> None:
        """Has `resource._release()` called when the session ends, without keeping the resource alive."""
        self._resources[id(resource)] = resource

    def next_seed(self) -> int:
        return next(self.seeds) % 2**64

    def program(self, module: Module, variant: Variant) -> Program:
        """Returns the program for one variant of a kernel, which is compiled unless a cache has it."""
        self._programs = self._programs or self.device.programs(self.cache)
        return self._programs(module, variant)

    def close(self) -> None:
        """Waits for the device, releases every resource, and gives unused memory back to the system."""
        try:
            self.device.sync()
        finally:
            for resource in list(self._resources.values()):
                resource._release()
            self._programs = None
        self.device.trim()


active: Session | None = None
_DEFAULTS = Config(HOST)


def current() -> Session:
    """Returns the running session, or raises an error that tells the user to call `qd.init`."""
    if active is None:
        raise QuadrantsRuntimeError("Quadrants is not running: call qd.init() first, and again after qd.reset().")
    return active


def config() -> Config:
    """Returns the options in force, or the defaults if no session runs, since vectors and types work without one."""
    return active.config if active else _DEFAULTS
