"""What the pool knows about a program beside its code.

`launch.ll` reads its schedule and its tasks, `turns.ll` which arrays it writes, and `faults.ll` what to say of a crash.
"""

import array
import ctypes
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from quadrants._devices.programs import Build, StoredStep
from quadrants_codegen.abi import Contiguity
from quadrants_codegen.ir.attributes import Buffer, Word
from quadrants_codegen.module import Module


class Head(NamedTuple):
    """Each table is given by its address and its length."""

    message: int
    message_bytes: int
    arrays: int
    written: int
    steps: int
    step_count: int
    tasks: int
    task_count: int
    bound_offset: int  # In scratch memory, of a byte for each task: whether this launch has filled in its words.


class StepRow(NamedTuple):
    """Runs a task. Without one, it goes back to an earlier step unless a flag in scratch memory is set."""

    task: int = -1
    flag_offset: int = 0
    earlier_step: int = 0


class TaskRow(NamedTuple):
    function: int  # 0 until the task is loaded.
    bindings: int  # The address of a pair of words for each of its words. See `Module.word_sources`.
    word_count: int
    words_offset: int  # In scratch memory.


class WrittenArray(NamedTuple):
    """It tells the pool how to find the bytes that an array spans from the argument pack."""

    is_plain: bool  # Whether some of its atomics are plain updates, so that no other launch may write it meanwhile.
    address_word: int
    begin: int  # With `end`: the bytes that it spans around its address, without the axes that come with the launch.
    end: int
    itemsize: int
    rank: int = 0  # How many axes come with the launch.
    first_extent_word: int = 0
    first_stride_word: int = 0  # 0 for a packed array, whose strides a launch need not fill in.


def _row(
    buffer: Buffer, contiguity: Contiguity, words: Mapping[Word, int], plain_words: Container[int]
) -> WrittenArray:
    address_word, size = words[Word("address", buffer)], buffer.type.size
    one_cell = WrittenArray(address_word in plain_words, address_word, 0, size, size)
    if buffer.is_dynamic and buffer.shape:
        first_extent = words[Word("extent", buffer)]
        first_stride = 0 if contiguity is Contiguity.CONTIGUOUS else words[Word("stride", buffer)]
        return one_cell._replace(rank=len(buffer.shape), first_extent_word=first_extent, first_stride_word=first_stride)
    reaches = [((extent or 1) - 1) * stride * size for extent, stride in zip(buffer.shape, buffer.strides or ())]
    return one_cell._replace(begin=sum(r for r in reaches if r < 0), end=size + sum(r for r in reaches if r > 0))


def _flatten(steps: list[StoredStep], rows: list[StepRow]) -> list[StepRow]:
    for step in steps:
        if isinstance(step, int):
            rows.append(StepRow(step))
        else:
            start = len(rows)
            _flatten(step[0], rows).append(StepRow(flag_offset=step[1], earlier_step=start))
    return rows


class Facts:
    """The head and its tables, in memory that native code reads for as long as this object lives."""

    def __init__(self, module: Module, build: Build, plain_words: Container[int]) -> None:
        """`plain_words` are those of the argument pack that hold the address of an array with plain updates."""
        kernel, interface, manifest = module.kernel, module.interface, build.manifest
        self._tables: list[array.array[int]] = []
        message = (
            f"\nQuadrants: the kernel `{kernel.name}` crashed, most likely at an index that is out of bounds. "
            "Run the program with QD_DEBUG=1, or pass debug=True to qd.init, to find the line.\n"
        ).encode(errors="replace")
        self._message = ctypes.create_string_buffer(message)
        contiguities = zip(kernel.buffers, build.variant.contiguity)
        arrays = [
            _row(b, contiguity, interface.words, plain_words)
            for b, contiguity in contiguities
            if b in interface.written
        ]

        # After the module's own scratch memory come the tasks' flags, and then their words.
        tasks, self.scratch_bytes = [], manifest.scratch_bytes + (len(manifest.tasks) + 7) // 8 * 8
        for entry in manifest.tasks:
            tasks.append(TaskRow(0, *self._table(entry.bindings), self.scratch_bytes))
            self.scratch_bytes += 8 * len(entry.bindings)
        tables = *self._table(arrays), *self._table(_flatten(manifest.steps, [])), *self._table(tasks)
        self._tasks = self._tables[-1]
        self.address, _ = self._table(
            [(ctypes.addressof(self._message), len(message), *tables, manifest.scratch_bytes)]
        )

    def _table(self, rows: Sequence[Sequence[int]]) -> tuple[int, int]:
        self._tables.append(array.array("q", itertools.chain.from_iterable(rows)))
        return self._tables[-1].buffer_info()[0], len(rows)

    def set_function(self, task: int, address: int) -> None:
        self._tasks[task * len(TaskRow._fields)] = address
