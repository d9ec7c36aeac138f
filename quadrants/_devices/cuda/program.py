"""Programs on CUDA, which run independent branches on separate streams, and are encoded for the native launch stub."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Protocol

from quadrants._devices import dlpack
from quadrants._devices.base import LaunchStub, NativeLaunchStub
from quadrants._devices.cache import DiskCache
from quadrants._devices.cuda import records
from quadrants._devices.cuda.branches import independent_branches
from quadrants._devices.cuda.driver import CudaContext
from quadrants._devices.cuda.records import ESTIMATES, SIGNATURES, Action, Command
from quadrants._devices.cuda.streams import CudaStream
from quadrants._devices.gpu import GpuDevice, GpuProgram
from quadrants._devices.launcher.records import Handle, c_array
from quadrants._devices.programs import Build, StoredStep
from quadrants._devices.streams import current_stream
from quadrants_codegen.module import Module

_loaded_stubs: list[int] = []  # This holds the address of the native launch stub, once it has been loaded.


class StreamOwner(Protocol):
    """The part of `CudaDevice` that a program needs. Importing that class here would be a cycle."""

    context: CudaContext
    default_stream: CudaStream

    @property
    def side_streams(self) -> list[CudaStream]: ...


class CudaProgram(GpuProgram):
    """The loaded tasks of one variant of a kernel on CUDA."""

    def __init__(self, device: GpuDevice, streams: StreamOwner, module: Module, build: Build) -> None:
        super().__init__(device, build.manifest, build.load(module, range(len(build.manifest.tasks))))
        self._streams, self._variant, self._cache = streams, build.variant, build.cache
        self._known_branches: list[tuple[CudaStream, list[int]]] | None = None

    def _branches(self, module: Module) -> list[tuple[CudaStream, list[int]]]:
        """Returns the kernel's independent branches, each with its stream, or an empty list if the tasks run in order.

        No branch runs on the launch's own stream, since the default stream would wait for the others.
        """
        if not module.overlaps_tasks:
            return []
        if self._known_branches is None:
            branches = independent_branches(module, self.manifest, self._variant, [task.code[1] for task in self.tasks])
            self._known_branches = list(zip(itertools.cycle(self._streams.side_streams), branches))
        return self._known_branches

    def run_schedule(self, module: Module, start: Callable[[int], None], has_ended: Callable[[int], bool]) -> None:
        """Walks the schedule, or queues each independent branch on a side stream, between a fork and a join."""
        if not (branches := self._branches(module)):
            return super().run_schedule(module, start, has_ended)
        order, own = self._streams.context.order, current_stream.get(self._streams.default_stream).handle
        sides = dict.fromkeys(stream.handle for stream, _ in branches)
        for side in sides:
            order(own, side)
        for stream, numbers in branches:
            for number in numbers:
                stream.run(start, (number,), {})
        for side in sides:
            order(side, own)

    def launch_stub(self, module: Module) -> LaunchStub:
        """Returns the native stub, or the Python one if the kernel prints or a grid needs more than `ESTIMATES` has."""
        in_python = super().launch_stub(module)
        interface, context = module.interface, self._streams.context
        operations = {step[0] for task in self.tasks for step in task.code[1].steps}
        if interface.prints or not operations.issubset(ESTIMATES):
            return in_python
        assert callable(in_python)
        commands = self._commands(module)
        torch = sys.modules.get("torch")
        values_offset = interface.reply.size + 8 * max((command.word_count for command in commands), default=0)
        record = records.ProgramRecord(
            functions=ctypes.pointer(context.functions),
            context=context.handle,
            current_stream=current_stream,
            default_stream=self._streams.default_stream,
            state_name="state",
            commands=c_array(Command, commands),
            command_count=len(commands),
            scratch_bytes=self.manifest.scratch_bytes,
            reply_bytes=interface.reply.size if interface.may_fail or module.kernel.results else 0,
            may_fail=interface.may_fail,
            words_offset=interface.reply.size,
            values_offset=values_offset,
            pytorchs_stream=dlpack.stream_reader(getattr(torch, "Tensor", object)) or 0,
            grow=functools.partial(_grow, self.device, self.manifest.scratch_bytes),
            fail=lambda function, status: context.fail(list(SIGNATURES)[function], status),
        )
        host_bytes = values_offset + 8 * max((command.estimate_count for command in commands), default=0)
        function = _loaded_stubs[0] if _loaded_stubs else module.run(lambda: _load_stub(self._cache))
        return NativeLaunchStub(function, host_bytes, Handle.of(record), ctypes.addressof(record), in_python)

    def _commands(self, module: Module) -> list[Command]:
        """Returns the commands with which the native stub does what `run_schedule` does."""
        if not (branches := self._branches(module)):
            return self._flatten(self.manifest.steps, [])
        sides = dict.fromkeys(stream.handle for stream, _ in branches)
        return [
            *(Command(action=Action.ORDER, stream=side) for side in sides),
            *(self._dispatch(number, stream.handle) for stream, numbers in branches for number in numbers),
            *(Command(action=Action.ORDER, earlier_stream=side) for side in sides),
        ]

    def _flatten(self, steps: list[StoredStep], commands: list[Command]) -> list[Command]:
        """Appends the commands for `steps` to `commands`, and returns that list. A loop ends in a jump to its start."""
        for step in steps:
            if isinstance(step, int):
                commands.append(self._dispatch(step, 0))
            else:
                body, flag = step
                first = len(commands)
                self._flatten(body, commands).append(Command(action=Action.REPEAT, first=first, flag=flag))
        return commands

    def _dispatch(self, number: int, stream: int) -> Command:
        """Returns the command that queues the task `number` on `stream`."""
        task, grid = self.tasks[number].code
        word_sources = self.manifest.tasks[number].word_sources
        # If the host cannot count the iterations, the estimate is a constant that fills the device.
        steps = grid.steps or [("const", self.device.filling_blocks * grid.block_dim)]
        return Command(
            action=Action.DISPATCH,
            stream=stream,
            function=int(task.function),
            block_dim=grid.block_dim,
            most_blocks=min(task.max_blocks, self.device.most_blocks(grid)),
            word_sources=c_array(records.WordSourceRecord, [tuple(source) for source in word_sources]),
            word_count=len(word_sources),
            estimates=c_array(
                records.GridStepRecord, [(ESTIMATES.index(name), *operands) for name, *operands in steps]
            ),
            estimate_count=len(steps),
        )


def _grow(device: GpuDevice, nbytes: int, stream: CudaStream) -> None:
    """Gives a stream new scratch memory, with a surplus so that a slightly larger kernel needs no new allocation."""
    stream.give_scratch(device.allocate(nbytes + 4096))


def _load_stub(cache: DiskCache) -> int:
    """Returns the address of the native launch stub, which is compiled or read from the disk cache once."""
    from quadrants._devices.cpu import jit

    def compile() -> bytes:
        from quadrants._devices.cuda import launch_stub

        return jit.compile(launch_stub.source(jit.host()))

    if not _loaded_stubs:  # Another thread may have loaded it while this one waited for the lock.
        library = jit.link(cache.fetch(f"CUDA's stub for {jit.identity()}", compile), ["launch_stub"])
        library.detach()
        _loaded_stubs.append(library["launch_stub"])
    return _loaded_stubs[0]
