"""What `qd.init` starts and `qd.reset` ends: the options, the device, and the code that is loaded on it."""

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
    def _release(self) -> None:
        """Lets go of all that belongs to the session."""


class Session:
    def __init__(self, config: Config, device: Device) -> None:
        self.config, self.device = config, device
        self.cache = DiskCache.for_config(config)
        # Each launch that draws numbers takes one. `count` is atomic, also without the GIL.
        self.seeds = itertools.count(config.random_seed * 0x9E3779B97F4A7C15 + 1)
        self._programs: ProgramSource | None = None
        self._resources: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def own(self, resource: Resource) -> None:
        self._resources[id(resource)] = resource

    def next_seed(self) -> int:
        return next(self.seeds) % 2**64

    def program(self, module: Module, variant: Variant) -> Program:
        self._programs = self._programs or self.device.programs(self.cache)
        return self._programs(module, variant)

    def close(self) -> None:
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
    if active is None:
        raise QuadrantsRuntimeError("Quadrants is not running: call qd.init() first, and again after qd.reset().")
    return active


def config() -> Config:
    """The options in force. Vectors and types can be used before `qd.init`, with the defaults."""
    return active.config if active else _DEFAULTS
