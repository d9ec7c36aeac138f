"""Launch plans: the list of steps that checks a call's guards, and extracts the scalars and arrays from its arguments.

For a kernel that uses `state.x` and `state.dt`, where `state` is a dataclass, the plan is roughly:

    object 1 = arguments[0]
    object 2 = check that object 1 has the class State
    object 3 = (object 1).x
    object 4 = the array of object 3, if it has the expected form
    object 5 = (object 1).dt
    object 6 = the bits of object 5 as an f32

`LaunchPlan.bind` is the Python executor of this list, and `native.py` encodes the same list for the native executor.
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
    """The result of binding a call's arguments: the values of the kernel's scalars, and the arrays for its buffers."""

    scalars: list[int]  # The bit pattern of each scalar.
    arrays: list[Array]
    arguments: Sequence[Any] = ()
    objects: Sequence[Any] = ()  # The tuple of arguments, followed by the result of each step.
    seed: int | None = None  # This is set for a launch that must draw the random numbers of an earlier launch.


class LaunchPlan:
    """The steps that bind a call's arguments for one translation.

    The steps refer to objects by number: object 0 is the tuple of arguments, and object n + 1 is the result of step n.
    Paths with a common prefix, such as `a.b.c` and `a.b.d`, share the steps for that prefix.
    """

    def __init__(self, translation: Translation) -> None:
        self.steps: list[PlanStep] = []
        # The number of the object that each part of a path gives, when it is followed from a given object.
        self._object_numbers: dict[tuple[int, paths.Step], int] = {}
        self._arrays: list[int] = []  # The numbers of the objects that are the kernel's arrays.
        self._scalars: list[int] = []  # The numbers of the objects that are the kernel's scalars.
        for guard in dict.fromkeys(translation.guards):
            self._add(self._check(guard))
        for number, (path, form, element_rank, captured, *_) in enumerate(translation.arrays):
            # A captured array has no path, and its step ignores the source.
            source = self._reach(path) if path else 0
            self._arrays.append(self._add(steps.TakeArray(source, number, form, element_rank, captured)))
        for value in translation.values:
            self._take_scalars(value)
        self._object_numbers.clear()

    def _add(self, step: PlanStep) -> int:
        """Appends a step, and returns the number of the object that it produces."""
        self.steps.append(step)
        return len(self.steps)

    def _reach(self, path: Path) -> int:
        """Adds the steps that are still missing to follow `path`, and returns the number of the object at its end."""
        source = 0
        for part in (Item(path.parameter), *path.steps):
            if (source, part) not in self._object_numbers:
                self._object_numbers[source, part] = self._add(_step_along(source, part))
            source = self._object_numbers[source, part]
        return source

    def _check(self, guard: Guard) -> PlanStep:
        """Returns the step that checks `guard`, after adding the steps that fetch its operands."""
        source = self._reach(guard.path)
        if isinstance(guard, HasType):
            return steps.CheckType(source, guard.kind)
        if isinstance(guard, HasKey):
            return steps.CheckKey(source, guard.key, guard.example)
        return steps.CheckSame(source, self._reach(guard.other))

    def _take_scalars(self, value: ValueInput) -> None:
        """Adds the steps that extract each number in a scalar, a vector, a matrix or a struct."""
        whole, name = self._reach(value.path), value.path.name
        is_scalar = isinstance(value.type, DataType)
        leaves = whole if is_scalar else self._add(steps.GetLeaves(whole, name, value.type))
        for position, type in enumerate(value.type._leaves()):
            source = whole if is_scalar else self._add(steps.GetItem(leaves, position))
            self._scalars.append(self._add(steps.TakeNumber(source, len(self._scalars), name, type, value.is_inferred)))

    def bind(self, arguments: Sequence[Any]) -> BoundArguments | None:
        """Executes the plan on `arguments`. Returns None if a guard fails, and raises if a value has the wrong type."""
        objects: list[Any] = [arguments]
        try:
            for step in self.steps:
                if (found := step.run(objects[step.source], objects)) is MISMATCH:
                    return None
                objects.append(found)
        # One of the plan's paths does not exist in these arguments.
        except (AttributeError, LookupError, TypeError) as error:
            if isinstance(error, QuadrantsRuntimeTypeError):
                raise
            return None
        return BoundArguments(
            [objects[n] for n in self._scalars], [objects[n] for n in self._arrays], arguments, objects
        )

    def owners(self, bound: BoundArguments) -> list[Any]:
        """Returns the object that each array was taken from, such as an ndarray or a tensor.

        For a captured array, that object is the tuple of arguments.
        """
        # The object `number` is the result of the step `number - 1`.
        return [bound.objects[self.steps[number - 1].source] for number in self._arrays]


def _step_along(source: int, part: paths.Step) -> PlanStep:
    """Returns the step that follows one part of a path, starting from the object `source`."""
    if isinstance(part, Item):
        return steps.GetItem(source, part.key)
    return steps.CallFunction(source, part.function) if isinstance(part, Apply) else steps.GetAttribute(source, part)
