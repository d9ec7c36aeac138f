"""Describes a compiled program to the pool: its schedule, its tasks, and the arrays that it writes."""

import array
import ctypes
import itertools
from collections.abc import Container, Mapping

from quadrants._devices.cpu.pool.structures import NativeProgram, NativeTask, ScheduleStep, WrittenArray
from quadrants._devices.programs import Build, StoredStep
from quadrants_codegen.abi import Contiguity
from quadrants_codegen.ir.attributes import Buffer, Word
from quadrants_codegen.module import Module


def _written_array(
    buffer: Buffer, contiguity: Contiguity, words: Mapping[Word, int], plain_words: Container[int]
) -> WrittenArray:
    address_word, size = words[Word("address", buffer)], buffer.type.size
    row = WrittenArray(address_word, begin=0, end=size, itemsize=size, has_plain_updates=address_word in plain_words)
    if buffer.is_dynamic and buffer.shape:
        row.rank, row.first_extent_word = len(buffer.shape), words[Word("extent", buffer)]
        if contiguity is not Contiguity.CONTIGUOUS:
            row.first_stride_word = words[Word("stride", buffer)]
        return row
    reaches = [((extent or 1) - 1) * stride * size for extent, stride in zip(buffer.shape, buffer.strides or ())]
    row.begin += sum(reach for reach in reaches if reach < 0)
    row.end += sum(reach for reach in reaches if reach > 0)
    return row


def _flatten(steps: list[StoredStep], rows: list[ScheduleStep]) -> None:
    """Appends a schedule to `rows`. A repeated list becomes its steps, and then one that may jump back to the first."""
    for step in steps:
        if isinstance(step, int):
            rows.append(ScheduleStep(task=step))
        else:
            (body, flag_offset), first_step = step, len(rows)
            _flatten(body, rows)
            rows.append(ScheduleStep(task=-1, flag_offset=flag_offset, first_step=first_step))


class ProgramTables:
    """Owns a `NativeProgram` and its tables, which native code reads for as long as this object lives."""

    def __init__(self, module: Module, build: Build, plain_words: Container[int]) -> None:
        """`plain_words` are the words of the argument pack that hold the address of an array with plain updates."""
        kernel, interface, manifest = module.kernel, module.interface, build.manifest
        steps: list[ScheduleStep] = []
        _flatten(manifest.steps, steps)
        written = [
            _written_array(buffer, contiguity, interface.words, plain_words)
            for buffer, contiguity in zip(kernel.buffers, build.variant.contiguity)
            if buffer in interface.written
        ]

        # After the module's own scratch memory come a flag for each task, and then the tasks' words.
        self.scratch_bytes = manifest.scratch_bytes + (len(manifest.tasks) + 7) // 8 * 8
        self._word_sources = [
            array.array("q", itertools.chain.from_iterable(task.word_sources)) for task in manifest.tasks
        ]
        self._tasks = (NativeTask * len(manifest.tasks))()
        for row, task, word_sources in zip(self._tasks, manifest.tasks, self._word_sources):
            row.word_sources, row.word_count = word_sources.buffer_info()[0], len(task.word_sources)
            row.words_offset = self.scratch_bytes
            self.scratch_bytes += 8 * row.word_count

        crash_message = (
            f"\nQuadrants: the kernel `{kernel.name}` crashed, most likely at an index that is out of bounds. "
            "Run the program with QD_DEBUG=1, or pass debug=True to qd.init, to find the line.\n"
        ).encode(errors="replace")
        self._program = NativeProgram(
            steps=(ScheduleStep * len(steps))(*steps),
            step_count=len(steps),
            tasks=self._tasks,
            task_count=len(self._tasks),
            written=(WrittenArray * len(written))(*written),
            written_count=len(written),
            bound_flags_offset=manifest.scratch_bytes,
            crash_message=crash_message,
            crash_message_bytes=len(crash_message),
        )
        self.address = ctypes.addressof(self._program)

    def set_function(self, task: int, address: int) -> None:
        """Tells the pool where a task's code has been loaded."""
        self._tasks[task].function = address
