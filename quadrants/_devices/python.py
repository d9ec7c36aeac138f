"""The backend `qd.python`, which runs kernels in the IR's interpreter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quadrants import _hooks
from quadrants._config import Config
from quadrants._devices.base import Array, Device, Program, ProgramSource, give_warnings
from quadrants._devices.cache import DiskCache
from quadrants._errors import QuadrantsAssertionError, locate
from quadrants_codegen.abi import Variant
from quadrants_codegen.gpu.grid import block_dim_of, check_memory
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Position, Space
from quadrants_codegen.ir.interpreter import SUBGROUP_SIZE, Fault, Interpreter, Race
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.types import ALL, Type
from quadrants_codegen.module import Module
from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.passes.random import lower_random
from quadrants_codegen.target import Code, Lowering, Rule, Target


def _places(op: ops.Op) -> Sequence[Space | Type | None]:
    """Returns the values that the last part of a rule's key can take for `op`: memory spaces, types, or only None."""
    if op.effect in ops.ACCESSES:
        return Space.GLOBAL, Space.SHARED, Space.LOCAL
    return ALL if op in ops.CONVERSIONS else (None,)


class PythonTarget(Target):
    """The interpreter's target. It supports every op, and has CUDA's limits on blocks and shared memory."""

    name = "python"
    subgroup_size = SUBGROUP_SIZE
    stack_bytes = 1 << 20
    checks_accesses = True

    def __init__(self) -> None:
        every_op = [op for op in vars(ops).values() if isinstance(op, ops.Op)]
        rule = Rule("NumPy", None)
        self.rules = {(op, type, place): rule for op in every_op for type in op.types for place in _places(op)}

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        _check_limits(task, lowering)
        return Code(to_text(task), lowering)


def _check_limits(kernel: Kernel, lowering: Lowering) -> None:
    """Refuses a parallel loop whose blocks or shared arrays are too large for the target."""
    for node in kernel.nodes():
        if node.op is ops.PARALLEL:
            block_dim_of([node], lowering)
            check_memory([node], Space.SHARED, lowering.target.shared_bytes, lowering.target.name)


class PythonProgram(Program):
    """A kernel in the interpreter.

    Only calls and random numbers are lowered. The kernel is neither split into tasks nor optimised, so its results are
    an independent check on the passes that do those things.
    """

    def __init__(self, module: Module, variant: Variant) -> None:
        lowering = Lowering(module.target)
        kernel = lowering.run(module.kernel, inline_calls, lower_random)
        _check_limits(kernel, lowering)
        # The flags of warnings are passed to the interpreter as one more array, which is a view of the reply.
        self._flags = [kernel.warnings.flags] if kernel.warnings else []
        whole = replace(kernel, buffers=kernel.buffers + self._flags)
        self._interpreter = Interpreter(whole, variant.aliased(kernel), module.unwatched)
        # The two source positions of each race that has been reported.
        self._reported: set[frozenset[Position | None]] = set()

    def launch(self, module: Module, scalars: Sequence[int], arrays: Sequence[Array], seed: int) -> bytes:
        reply, offsets = bytearray(module.interface.reply.size), module.interface.reply.offsets
        races: list[Race] = []
        flags = [np.frombuffer(reply, each.type.dtype, each.cells, offsets[each]) for each in self._flags]
        try:
            results = self._interpreter.run(scalars, [*cast(Sequence[NDArray[Any]], arrays), *flags], seed, races)
        except Fault as fault:
            give_warnings(module, reply)
            raise QuadrantsAssertionError(locate(fault.position, str(fault))) from None
        finally:
            for race in races:
                if (places := frozenset({race.position, race.other_position})) not in self._reported:
                    self._reported.add(places)
                    _hooks.warn_at(race.position, race.text, RuntimeWarning)
        for cell, value in zip(module.kernel.results, results):
            reply[offsets[cell] : offsets[cell] + cell.type.size] = value.tobytes()
        return bytes(reply)


class PythonDevice(Device):
    """The interpreter as a device. Its storage is NumPy arrays, and it caches no programs."""

    description = "the IR interpreter"
    uses_host_memory = True

    def __init__(self) -> None:
        self.target = PythonTarget()

    def programs(self, cache: DiskCache) -> ProgramSource:
        return PythonProgram


def open_device(config: Config) -> Device:
    return PythonDevice()


def offline_target() -> Target:
    return PythonTarget()
