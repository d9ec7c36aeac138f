"""The compiler's driver, which takes one kernel to one target.

A `Module` runs the passes that work on the whole kernel, and splits the result into tasks and a schedule. A device then
has each task lowered to target code, unless that code is in its cache.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from quadrants_codegen.abi import DETAILS, STATUS, Interface, ScratchMemory, Variant, may_fail, task_words
from quadrants_codegen.analysis.effects import Effects, effects_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message, Space, Word
from quadrants_codegen.ir.nodes import Kernel, Property, Region
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.schedule import Repeat, Step, map_steps
from quadrants_codegen.target import Code, Lowering, Stage, Target

_T = TypeVar("_T")
CONSTANT = -1  # `Module.word_sources` gives this in place of a word's position, if the value is only a constant.


@dataclass(eq=False, repr=False)
class Task:
    """One parallel loop, a piece of serial code, or a function. A task is the unit of compiling and of caching.

    Its `kernel` names only the arguments that the task itself uses.
    """

    kernel: Kernel
    effects: Effects
    # The module numbers the messages of all its tasks in a row. This is the number of this task's first.
    first_message: int

    @functools.cached_property
    def text(self) -> str:
        """The canonical text of the task's IR, which is part of its key in the cache."""
        return to_text(self.kernel, canonical=True)


@dataclass(eq=False, repr=False)
class Schedule:
    """A kernel's tasks, the order in which they run, and the scratch memory that they share."""

    tasks: list[Task]  # The tasks that the steps run come first, and those that are only called follow.
    steps: list[Step[int]]
    numbers: dict[Function, int]  # The position in `tasks` of each function that is called.
    scratch: ScratchMemory


class Module:
    """A kernel that is being compiled for one target: its interface, its tasks and its schedule.

    Launching cached code needs only `interface`, so the passes do not run until `schedule` is first read.
    """

    def __init__(self, kernel: Kernel, target: Target, run: Callable[[Callable[[], Any]], Any] = lambda f: f()) -> None:
        """`run` is given each function that compiles, and calls it under whatever lock and limits the owner needs."""
        self.kernel, self.target, self.interface = kernel, target, Interface(kernel)
        self.run: Callable[[Callable[[], _T]], _T] = run
        self.lowering = Lowering(target)  # This is for the passes over the whole kernel. Each task gets its own.
        self.overlaps_tasks = False  # Whether a device should run independent tasks at the same time, if it can.
        self.unwatched: set[Buffer] = set()  # The buffers on which the interpreter must not look for races.
        self._buffer_numbers = {buffer: number for number, buffer in enumerate(kernel.buffers)}
        self._schedule: Schedule | None = None
        self._messages: list[Message] | None = None

    @property
    def schedule(self) -> Schedule:
        if self._schedule is None:
            self._schedule = self.run(self._make_schedule)
        return self._schedule

    def message(self, number: int) -> Message:
        """Returns the message that compiled code has named by its number."""
        if self._messages is None:
            self._messages = [message for task in self.schedule.tasks for message in task.effects.messages]
        return self._messages[number]

    def _make_schedule(self) -> Schedule:
        """Runs the passes over the whole kernel, splits it into tasks, and adds a task for each called function."""
        # A warm start runs no pass, and so should not wait for these imports.
        from quadrants_codegen.passes.outline import outline_large_regions
        from quadrants_codegen.passes.pipeline import KERNEL_PASSES
        from quadrants_codegen.passes.tasks import split_tasks
        from quadrants_codegen.passes.versioning import version_serial_loops

        kernel = self.lowering.run(self.kernel, *KERNEL_PASSES, *self.target.kernel_passes)
        start = time.perf_counter()
        tasks: list[Task] = []
        numbers: dict[Function, int] = {}

        def add(body: Region, *properties: Property) -> int:
            tasks.append(self._task(body, kernel.properties | {Property.TASK, *properties}, tasks))
            return len(tasks) - 1

        def add_scheduled(body: Region) -> int:
            return add(outline_large_regions(version_serial_loops(body, self.lowering), self.lowering))

        steps = map_steps(add_scheduled, split_tasks(kernel))
        for task in tasks:  # The list grows as callees are found.
            for function in task.effects.calls:
                if function not in numbers:
                    body = function.body
                    if not function.is_outlined:
                        body = outline_large_regions(body, self.lowering)
                    numbers[function] = add(body, Property.FUNCTION)
        used = [buffer for task in tasks for buffer in task.kernel.buffers if buffer.space is Space.SCRATCH]
        # The host expects the log of prints straight after the reply.
        log = self.target.print_buffers if self.interface.prints else ()
        if self.lowering.stages is not None:
            seconds = time.perf_counter() - start
            text = "".join(f"# Task {number}\n{to_text(task.kernel)}" for number, task in enumerate(tasks))
            self.lowering.stages.append(Stage("split_tasks", f"# Schedule: {_describe(steps)}\n{text}", seconds))
        return Schedule(tasks, steps, numbers, ScratchMemory([*self.interface.reply.offsets, *log, *used]))

    def _task(self, body: Region, properties: frozenset[Property], earlier: list[Task]) -> Task:
        """Makes a task of a region. `earlier` holds the tasks that have been made so far."""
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
        """Returns the task's own part of the whole kernel's variant."""
        return variant.of_task([self._buffer_numbers.get(buffer) for buffer in task.kernel.buffers])

    def lowering_of(self, task: Task, variant: Variant) -> Lowering:
        """Returns the context for the passes over one task. `variant` is that of the whole kernel."""
        own = self.variant_of(task, variant)
        callees = list(task.effects.calls)
        numbers = {message: number for number, message in enumerate(task.effects.messages)}
        stages = None if self.lowering.stages is None else list[Stage]()
        return Lowering(self.target, own, task_words(task.kernel, own, len(callees)), numbers, callees, stages)

    def word_sources(self, task: Task, variant: Variant) -> list[tuple[int, int]]:
        """Returns how a device computes each of the task's words from the launch's argument pack.

        A pair `(position, constant)` stands for `pack[position] + constant`, or for the constant alone if the position
        is `CONSTANT`. `variant` is that of the whole kernel.
        """
        schedule, words = self.schedule, self.interface.words
        lowering = self.lowering_of(task, variant)

        def source(word: Word) -> tuple[int, int]:
            if word.role == "first_message":
                return CONSTANT, task.first_message
            if word.role == "callee":
                return CONSTANT, schedule.numbers[lowering.callees[word.position]]
            if word.buffer in schedule.scratch.offsets:
                return words[Word("scratch")], schedule.scratch.offsets[word.buffer]
            return words[word], 0

        return list(map(source, lowering.words))

    def lower(self, task: Task, variant: Variant) -> Code:
        """Runs the target's passes and its emitter on one task. `variant` is that of the whole kernel."""
        return self.run(lambda: self.target.compile(task.kernel, self.lowering_of(task, variant)))


def _describe(steps: list[Step[int]]) -> str:
    return ", ".join(f"repeat({_describe(step.steps)})" if isinstance(step, Repeat) else str(step) for step in steps)
