"""The order in which a kernel's tasks run: a list of steps, each of which is a task or a loop over steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar, cast

from quadrants_codegen.ir.attributes import Buffer

_Task = TypeVar("_Task")
_Other = TypeVar("_Other")


@dataclass
class Repeat(Generic[_Task]):
    """A loop in a schedule. It repeats its steps until a task has set the flag `until`, or the launch has failed."""

    steps: "list[Step[_Task]]"
    until: Buffer


# A task is represented by its region while the kernel is being split, and by its number afterwards.
Step: TypeAlias = _Task | Repeat[_Task]


def map_steps(function: Callable[[_Task], _Other], steps: list[Step[_Task]]) -> list[Step[_Other]]:
    """Returns a copy of a schedule in which each task is replaced by `function(task)`. The calls are made in order."""
    return [
        Repeat(map_steps(function, cast(list[Step[_Task]], step.steps)), step.until)
        if isinstance(step, Repeat)
        else function(step)
        for step in steps
    ]
