"""The part of a launch that CUDA and Vulkan share, which is everything except the calls to the driver.

A launch copies any host arrays to the GPU, gives each task its words, dispatches the tasks as the schedule says, and
reads back the reply and the prints. A *dispatch* is one run of one task over a grid of blocks.
"""

import contextlib
import itertools
import marshal
import os
import struct
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from quadrants import _hooks
from quadrants._devices.base import (
    Array,
    BorrowedMemory,
    DeviceArray,
    LaunchStub,
    Memory,
    Program,
    argument_pack,
    pack_words,
)
from quadrants._devices.programs import MARSHAL_VERSION, Build, CompilingDevice, LoadedTask, Manifest, StoredStep
from quadrants._devices.staging import GpuMemory, Staging
from quadrants._errors import QuadrantsRuntimeError
from quadrants_codegen.abi import HEAD, Interface
from quadrants_codegen.gpu import prints
from quadrants_codegen.gpu.grid import Grid
from quadrants_codegen.gpu.target import GpuTarget
from quadrants_codegen.ir.attributes import Word
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.module import CONSTANT, Module
from quadrants_codegen.target import Code

_SCRATCH = HEAD.index(Word("scratch"))

AFTER_A_FAULT = (
    "A kernel may have indexed outside an array, or run for longer than the system allows. Start the program again, "
    "with qd.init(debug=True) to check every index."
)


class GpuDevice(CompilingDevice):
    """The base class of GPUs, whose abstract methods are the calls to the driver.

    Transfers, and the dispatches of one stream, take effect in the order in which they were given, by whichever thread.
    """

    target: GpuTarget
    has_launch_stubs = True
    max_blocks: int  # The most blocks that one dispatch may have.
    # This many blocks keep the whole device busy. In a longer loop, each thread takes several iterations.
    filling_blocks: int

    def __init__(self) -> None:
        # A launch holds this lock while it queues its work. Launches then run in order, so they can share one
        # workspace.
        self.launching = threading.RLock()
        self._workspace: Memory | None = None
        self._is_forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_parent)

    def _forget_parent(self) -> None:
        """Lets a forked child go on to use the CPU. A launch on the GPU there waits for no lock, and gets an error."""
        self._is_forked, self.launching = True, threading.RLock()

    def sync(self) -> None:
        if not self._is_forked:
            self.wait()

    @abstractmethod
    def wait(self) -> None:
        """Waits until all queued work has finished."""

    def allocate(self, nbytes: int) -> GpuMemory:
        memory = self.reserve(nbytes)
        memory.zero()
        return memory

    @abstractmethod
    def reserve(self, nbytes: int) -> GpuMemory:
        """Allocates memory as `allocate` does, but leaves its contents undefined."""

    @abstractmethod
    def assemble(self, text: str) -> bytes:
        """Converts the text of a task to the form that the driver loads."""

    @abstractmethod
    def load_task(self, binary: bytes, grid: Grid) -> Any:
        """Loads an assembled task, and returns the object that `dispatch` takes as `task`."""

    @abstractmethod
    def dispatch(self, task: Any, blocks: int, block_dim: int, arguments: Any, in_use: list[Memory]) -> None:
        """Queues a task. `arguments` comes from `send_arguments`, and `in_use` is all the memory that it can reach."""

    @abstractmethod
    def send_arguments(self, words: bytes, workspace: Memory, offset: int) -> Any:
        """Makes a task's words available to the GPU, and returns what `dispatch` takes as `arguments`.

        The workspace has room for the words at `offset`, for a device that must pass them through memory.
        """

    def clear(self, workspace: Memory, nbytes: int) -> None:
        """Zeroes the first `nbytes` of the workspace."""
        workspace.write(0, np.zeros(nbytes, np.uint8))

    def flush(self) -> None:
        """Starts what has been queued, without waiting for it."""

    def borrowing(self, borrowed: list[BorrowedMemory]) -> AbstractContextManager[object]:
        """Surrounds the dispatches of a launch that uses other libraries' memory, and orders them with their work."""
        raise NotImplementedError

    def compile(self, code: Code) -> bytes:
        return marshal.dumps((self.assemble(code.text), tuple(code.grid)), MARSHAL_VERSION)

    def load(self, compiled: bytes) -> tuple[Any, Grid]:
        binary, fields = marshal.loads(compiled)
        grid = Grid(*fields)
        return self.load_task(binary, grid), grid

    def link(self, module: Module, build: Build) -> Program:
        return GpuProgram(self, build.manifest, build.load(module, range(len(build.manifest.tasks))))

    def workspace(self, nbytes: int) -> Memory:
        """Returns at least `nbytes` of GPU memory for a launch's scratch memory and words. Later launches reuse it."""
        if self._workspace is None or self._workspace.nbytes < nbytes:
            # The surplus saves a new allocation when a later kernel needs slightly more.
            self._workspace = self.reserve(nbytes + 4096)
        return self._workspace

    def trim(self) -> None:
        self._workspace = None  # The threads' local arrays may have made it hundreds of megabytes large.

    def blocks_for(self, grid: Grid, words: Sequence[int]) -> int:
        """Returns the number of blocks for a dispatch of a task with these words."""
        iterations = grid.iterations(words)
        if iterations is None:
            return self.filling_blocks
        return max(1, min(-(-iterations // grid.block_dim), self.most_blocks(grid)))

    def most_blocks(self, grid: Grid) -> int:
        """Returns the most blocks that a task is given. Blocks that may wait for each other have the device's limit."""
        return self.max_blocks if grid.communicates else self.filling_blocks


def _check_borrowed(kernel: Kernel, interface: Interface, arrays: Sequence[Array]) -> list[BorrowedMemory]:
    """Returns the memory among `arrays` that belongs to other libraries. Refuses a write to any that is read-only."""
    borrowed = []
    for buffer, array in zip(kernel.buffers, arrays):
        if isinstance(array, DeviceArray) and isinstance(array.memory, BorrowedMemory):
            borrowed.append(array.memory)
            if buffer in interface.written and not array.memory.is_writeable:
                raise QuadrantsRuntimeError(f"kernel `{kernel.name}` writes to `{buffer.name}`, which is read-only")
    return borrowed


class GpuProgram(Program):
    """The loaded tasks of one variant of a kernel on a GPU.

    A launch's workspace holds its scratch memory, followed by room for each task's words. The *head* of the scratch
    memory is the reply and the counters of the print log, which each launch zeroes.
    """

    def __init__(self, device: GpuDevice, manifest: Manifest, tasks: list[LoadedTask]) -> None:
        self.device, self.manifest, self.tasks = device, manifest, tasks
        sizes = (8 * len(task.word_sources) for task in manifest.tasks)
        # `offsets` has the position of each task's words in the workspace.
        *self.offsets, self.workspace_bytes = itertools.accumulate(sizes, initial=manifest.scratch_bytes)

    def _dispatches(self, pack: list[int], workspace: Memory) -> Iterator[tuple[Any, int, int, Any]]:
        """Yields, for each task, the arguments of `dispatch` other than `in_use`."""
        for entry, task, offset in zip(self.manifest.tasks, self.tasks, self.offsets):
            words = [constant if word == CONSTANT else pack[word] + constant for word, constant in entry.word_sources]
            handle, grid = task.code
            arguments = self.device.send_arguments(pack_words(words), workspace, offset)
            yield handle, self.device.blocks_for(grid, words), grid.block_dim, arguments

    def _run(self, steps: list[StoredStep], start: Callable[[int], None], has_ended: Callable[[int], bool]) -> None:
        for step in steps:
            if isinstance(step, int):
                start(step)
                continue
            body, flag = step
            self._run(body, start, has_ended)
            while not has_ended(flag):
                self._run(body, start, has_ended)

    def run_schedule(self, module: Module, start: Callable[[int], None], has_ended: Callable[[int], bool]) -> None:
        """Walks the schedule. `start(number)` queues a task, and `has_ended(flag)` says whether a loop is over."""
        self._run(self.manifest.steps, start, has_ended)

    def launch(self, module: Module, scalars: Sequence[int], arrays: Sequence[Array], seed: int) -> bytes:
        # The first four words are `abi.HEAD`. `_launch` fills in the scratch memory, and a GPU needs no "host" or
        # "program".
        return self._launch(module, [0, 0, seed, 0, *scalars], arrays, must_stage=True)

    def launch_stub(self, module: Module) -> LaunchStub:
        def stub(pack: bytes, arrays: list[Array]) -> bytes:
            return self._launch(module, memoryview(pack).cast("Q").tolist(), arrays, np.ndarray in map(type, arrays))

        return stub

    def _launch(self, module: Module, pack: list[int], arrays: Sequence[Any], must_stage: bool) -> bytes:
        """Runs the kernel with an argument pack, and returns the reply.

        If `must_stage`, host arrays are copied to the device, and the pack's words for all arrays are computed here.
        """
        device, kernel, interface = self.device, module.kernel, module.interface
        replies = bool(kernel.results) or interface.may_fail or interface.prints
        head_bytes = interface.reply.size if replies else 0
        if interface.prints:
            head_bytes += prints.COUNTER_BYTES
        borrowed = _check_borrowed(kernel, interface, arrays)
        with device.launching:
            workspace = device.workspace(self.workspace_bytes)
            staging = None
            if must_stage:
                staging = Staging(arrays, [buffer in interface.written for buffer in kernel.buffers], device.reserve)
                arrays = staging.arrays
                pack = argument_pack(kernel, pack[: len(HEAD)], pack[len(HEAD) :][: len(kernel.scalars)], arrays)
            if head_bytes:
                device.clear(workspace, head_bytes)
            pack[_SCRATCH] = workspace.address
            dispatches = list(self._dispatches(pack, workspace))
            in_use = [workspace, *(array.memory for array in arrays)]

            def has_ended(flag: int) -> bool:
                """Waits for one round of a loop, and returns whether it has set the loop's flag or has failed."""
                # `flag` is an offset in scratch memory, and the first four bytes are the status of a failure.
                return bool(workspace.read(flag, 1)[0] or (interface.may_fail and workspace.read(0, 4).any()))

            with device.borrowing(borrowed) if borrowed else contextlib.nullcontext():
                self.run_schedule(module, lambda number: device.dispatch(*dispatches[number], in_use), has_ended)
            # The queued work must be started here unless a read follows, which starts it by itself.
            if not replies and not (staging and staging.written_groups):
                device.flush()
            if staging:
                staging.write_back()
            if not replies:
                return b""
            head = workspace.read(0, head_bytes).tobytes()
            if not interface.prints:
                return head
            # The two counters are `prints.RESERVED` and `prints.DROPPED`, each in a word of its own. The log follows
            # them.
            reserved, dropped = struct.unpack_from("=I4xI", head, interface.reply.size)
            log = workspace.read(head_bytes, 8 * min(reserved, prints.LOG_WORDS))
        sys.stdout.write("".join(prints.read_log(module.message, log.view(np.uint64).tolist())))
        if dropped:
            _hooks.warn(
                f"kernel `{kernel.name}` printed more than the GPU's log of {8 * prints.LOG_WORDS >> 20} MiB holds: "
                f"{dropped:,} lines were dropped",
                RuntimeWarning,
                stacklevel=2,
            )
        return head[: interface.reply.size]
