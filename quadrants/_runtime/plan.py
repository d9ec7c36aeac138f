"""A launch plan: the one list of steps that checks a call's arguments, and takes the scalars and arrays from them.

`LaunchPlan.bind` executes the list in Python, and `native.py` hands the same list to the native executor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeTypeError
from quadrants._frontend import paths
from quadrants._frontend.guards import Guard, HasKey, HasType
from quadrants._frontend.inputs import Translation, ValueInput
from quadrants._frontend.paths import Apply, Item, Path
from quadrants._lang.dtypes import DataType
from quadrants._runtime import steps
from quadrants._runtime.steps import MISMATCH, PlanStep


class BoundArguments(NamedTuple):
    scalars: list[int]  # Bit patterns.
    arrays: list[Array]
    arguments: Sequence[Any] = ()
    objects: Sequence[Any] = ()  # All that the plan has found.
    seed: int | None = None  # For a launch that must draw the random numbers of an earlier one.


class LaunchPlan:
    """Object 0 is the tuple of arguments, and object n + 1 is what step n gives. Paths share their common steps."""

    def __init__(self, translation: Translation) -> None:
        self.steps: list[PlanStep] = []
        self._reached: dict[tuple[int, paths.Step], int] = {}
        self._arrays: list[int] = []  # The numbers of the objects that are the kernel's arrays,
        self._scalars: list[int] = []  # and of those that are its scalars.
        for guard in dict.fromkeys(translation.guards):
            self._add(self._check(guard))
        for number, (path, form, element_rank, captured, *_) in enumerate(translation.arrays):
            source = self._reach(path) if path else 0
            self._arrays.append(self._add(steps.TakeArray(source, number, form, element_rank, captured)))
        for value in translation.values:
            self._take_scalars(value)
        self._reached.clear()

    def _add(self, step: PlanStep) -> int:
        self.steps.append(step)
        return len(self.steps)

    def _reach(self, path: Path) -> int:
        source = 0
        for part in (Item(path.parameter), *path.steps):
            if (source, part) not in self._reached:
                self._reached[source, part] = self._add(_step_along(source, part))
            source = self._reached[source, part]
        return source

    def _check(self, guard: Guard) -> PlanStep:
        source = self._reach(guard.path)
        if isinstance(guard, HasType):
            return steps.CheckType(source, guard.kind)
        if isinstance(guard, HasKey):
            return steps.CheckKey(source, guard.key, guard.example)
        return steps.CheckSame(source, self._reach(guard.other))

    def _take_scalars(self, value: ValueInput) -> None:
        whole, name, is_scalar = self._reach(value.path), value.path.name, isinstance(value.type, DataType)
        leaves = whole if is_scalar else self._add(steps.GetLeaves(whole, name, value.type))
        for position, type in enumerate(value.type._leaves()):
            source = whole if is_scalar else self._add(steps.GetItem(leaves, position))
            self._scalars.append(self._add(steps.TakeNumber(source, len(self._scalars), name, type, value.is_inferred)))

    def bind(self, arguments: Sequence[Any]) -> BoundArguments | None:
        """None if the plan was made for other arguments."""
        objects: list[Any] = [arguments]
        try:
            for step in self.steps:
                if (found := step.run(objects[step.source], objects)) is MISMATCH:
                    return None
                objects.append(found)
        except (AttributeError, LookupError, TypeError) as error:  # A path leads nowhere in these arguments.
            if isinstance(error, QuadrantsRuntimeTypeError):
                raise
            return None
        return BoundArguments(
            [objects[n] for n in self._scalars], [objects[n] for n in self._arrays], arguments, objects
        )

    def owners(self, bound: BoundArguments) -> list[Any]:
        """For each array that the arguments have brought, the object that they hold: an ndarray, say, or a tensor."""
        return [bound.objects[self.steps[number - 1].source] for number in self._arrays]


def _step_along(source: int, part: paths.Step) -> PlanStep:
    if isinstance(part, Item):
        return steps.GetItem(source, part.key)
    return steps.CallFunction(source, part.function) if isinstance(part, Apply) else steps.GetAttribute(source, part)
