"""Kernels that run on the CPU and on NumPy arrays, whichever backend the program has started, if any."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quadrants import _session
from quadrants._config import HOST, Config
from quadrants._devices import cpu
from quadrants._devices.base import Program
from quadrants._devices.cache import DiskCache
from quadrants._frontend.kernel_definition import Definition
from quadrants._runtime.compiling import in_backend, run_in_backend
from quadrants._runtime.plan import LaunchPlan
from quadrants_codegen.abi import Variant
from quadrants_codegen.module import Module


class HostKernel:
    """A decorator like `@qd.kernel`, for a kernel that runs on the CPU independently of the current session.

    Tapes, dumps and the profiler do not see the kernel, and its code outlives `qd.reset`. It is compiled for one
    variant, so its arrays must be contiguous, aligned and disjoint, and each must keep its rank from call to call. The
    kernel must not depend on the types of its literals, which are still the program's `default_fp` and `default_ip`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._definition = Definition(function)
        self._compiled: dict[tuple[Any, ...], tuple[LaunchPlan, Module, Program]] = {}

    def __call__(self, *args: Any) -> None:
        dtypes = [arg.dtype for arg in args if isinstance(arg, np.ndarray)]
        key = (*dtypes, *[args[number] for number in self._definition.templates])
        if key not in self._compiled:
            self._compiled[key] = self._compile(args)
        plan, module, program = self._compiled[key]
        bound = plan.bind(args)
        assert bound
        program.launch(module, bound.scalars, bound.arrays, seed=0)

    @in_backend
    def _compile(self, args: tuple[Any, ...]) -> tuple[LaunchPlan, Module, Program]:
        device = cpu.open_device(_session.config())
        translation = self._definition.translate(args, Config(HOST, fast_math=False), device.target)
        module = Module(translation.kernel, device.target, lambda load: run_in_backend(load, translation.kernel.name))
        programs = device.programs(DiskCache.for_config(_session.config()))
        return LaunchPlan(translation), module, programs(module, Variant.plain(translation.kernel))
