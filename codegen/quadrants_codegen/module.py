"""A kernel on its way to one target: its interface, its tasks, and the schedule that runs them."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from quadrants_codegen.abi import DETAILS, HEAD, STATUS, Interface, ScratchMemory, Variant, may_fail, task_words
from quadrants_codegen.analysis.effects import Effects, effects_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message, Space, Word
from quadrants_codegen.ir.nodes import Kernel, Property, Region
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.schedule import Repeat, Step, map_steps
from quadrants_codegen.target import Code, Lowering, Stage, Target

_T = TypeVar("_T")
CONSTANT = -1  # In a binding, in place of the number of a word.


@dataclass(eq=False, repr=False)
class Task:
    """The unit of compiling and of caching. Its kernel names only the arguments that it uses itself."""

    kernel: Kernel
    effects: Effects
    first_message: int  # The module's number for the first of its messages.

    @functools.cached_property
    def text(self) -> str:
        return to_text(self.kernel, canonical=True)


@dataclass(eq=False, repr=False)
class Schedule:
    tasks: list[Task]  # Those that the steps run, and after them those that are only called.
    steps: list[Step[int]]
    numbers: dict[Function, int]  # Of the task that each function has become.
    scratch: ScratchMemory


class Module:
    """Only `interface` is needed to launch code that is in the cache. The rest is worked out on demand."""

    def __init__(self, kernel: Kernel, target: Target, run: Callable[[Callable[[], Any]], Any] = lambda f: f()) -> None:
        """`run` calls a function that compiles, under whatever lock and limits the owner needs for that."""
        self.kernel, self.target, self.interface = kernel, target, Interface(kernel)
        self.run: Callable[[Callable[[], _T]], _T] = run
        self.lowering = Lowering(target)  # That of the passes over the whole kernel.
        self.overlaps_tasks = False  # Whether a device should run independent tasks at the same time, if it can.
        self.unwatched: set[Buffer] = set()  # Those on which the interpreter is not to look for races.
        self._buffer_numbers = {buffer: number for number, buffer in enumerate(kernel.buffers)}
        self._schedule: Schedule | None = None
        self._messages: list[Message] | None = None

    @property
    def schedule(self) -> Schedule:
        if self._schedule is None:
            self._schedule = self.run(self._make_schedule)
        return self._schedule

    def message(self, number: int) -> Message:
        if self._messages is None:
            self._messages = [message for task in self.schedule.tasks for message in task.effects.messages]
        return self._messages[number]

    def _make_schedule(self) -> Schedule:
        # A warm start runs no pass, and so should not wait for these imports.
        from quadrants_codegen.passes.outline import outline_large_regions
        from quadrants_codegen.passes.pipeline import KERNEL_PASSES
        from quadrants_codegen.passes.tasks import split_tasks
        from quadrants_codegen.passes.versioning import version_serial_loops

        kernel = self.lowering.run(self.kernel, *KERNEL_PASSES, *self.target.kernel_passes)
        start, tasks, numbers = time.perf_counter(), list[Task](), dict[Function, int]()

        def add(body: Region, *properties: Property) -> int:
            tasks.append(self._task(body, kernel.properties | {Property.TASK, *properties}, tasks))
            return len(tasks) - 1

        def add_scheduled(body: Region) -> int:
            return add(outline_large_regions(version_serial_loops(body, self.lowering), self.lowering))

        steps = map_steps(add_scheduled, split_tasks(kernel))
        for task in tasks:  # The list grows.
            for function in task.effects.calls:
                if function not in numbers:
                    body = (
                        function.body if function.is_outlined else outline_large_regions(function.body, self.lowering)
                    )
                    numbers[function] = add(body, Property.FUNCTION)
        used = [buffer for task in tasks for buffer in task.kernel.buffers if buffer.space is Space.SCRATCH]
        log = self.target.print_buffers if self.interface.prints else ()  # The host expects it after the reply.
        if self.lowering.stages is not None:
            seconds = time.perf_counter() - start
            text = "".join(f"# Task {number}\n{to_text(task.kernel)}" for number, task in enumerate(tasks))
            self.lowering.stages.append(Stage("split_tasks", f"# Schedule: {_describe(steps)}\n{text}", seconds))
        return Schedule(tasks, steps, numbers, ScratchMemory([*self.interface.reply.offsets, *log, *used]))

    def _task(self, body: Region, properties: frozenset[Property], earlier: list[Task]) -> Task:
        effects = effects_of(body)
        buffers = [buffer for buffer in effects.buffers if buffer.space in (Space.GLOBAL, Space.SCRATCH)]
        if self.target.queues_tasks and any(may_fail(task.effects) for task in earlier):
            properties |= {Property.AFTER_FAILURE}
        if may_fail(effects) or Property.AFTER_FAILURE in properties:
            buffers += [STATUS, DETAILS]
        if ops.PRINT in effects.ops:
            buffers += self.target.print_buffers
        first_message = earlier[-1].first_message + len(earlier[-1].effects.messages) if earlier else 0
        kernel = Kernel(self.kernel.name, body, list(effects.scalars), buffers, [], properties)
        return Task(kernel, effects, first_message)

    def variant_of(self, task: Task, variant: Variant) -> Variant:
        return variant.of_task([self._buffer_numbers.get(buffer) for buffer in task.kernel.buffers])

    def lowering_of(self, task: Task, variant: Variant) -> Lowering:
        """`variant` is that of the whole kernel, here and below."""
        own, callees = self.variant_of(task, variant), list(task.effects.calls)
        numbers = {message: number for number, message in enumerate(task.effects.messages)}
        stages = None if self.lowering.stages is None else list[Stage]()
        return Lowering(self.target, own, task_words(task.kernel, own, len(callees)), numbers, callees, stages)

    def word_sources(self, task: Task, variant: Variant) -> list[tuple[int, int]]:
        """Each word of the task is the sum of a word of the argument pack, given by its number, and a constant."""
        schedule, words, lowering = self.schedule, self.interface.words, self.lowering_of(task, variant)

        def binding(word: Word) -> tuple[int, int]:
            if word.role == "first_message":
                return CONSTANT, task.first_message
            if word.role == "callee":
                return CONSTANT, schedule.numbers[lowering.callees[word.position]]
            if word.buffer in schedule.scratch.offsets:
                return words[HEAD[0]], schedule.scratch.offsets[word.buffer]
            return words[word], 0

        return list(map(binding, lowering.words))

    def lower(self, task: Task, variant: Variant) -> Code:
        """Runs the target's passes and its emitter."""
        return self.run(lambda: self.target.compile(task.kernel, self.lowering_of(task, variant)))


def _describe(steps: list[Step[int]]) -> str:
    return ", ".join(f"repeat({_describe(step.steps)})" if isinstance(step, Repeat) else str(step) for step in steps)
