"""Paths, such as `state.links[0].mass`, by which a launch finds an object inside its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Item(NamedTuple):
    """A step of a path that indexes the object reached so far with `key`."""

    key: Any


class Apply(NamedTuple):
    """A step of a path that calls `function` on the object reached so far.

    For example, `path.then(Apply(len))` leads to the length of the list at `path`, which a guard can then compare.
    """

    function: Callable[[Any], Any]


Step = str | Item | Apply  # A string names an attribute.


class Path(NamedTuple):
    """The steps from a kernel's parameter to an object inside its argument. Messages call that object `name`."""

    name: str
    parameter: int
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Path":
        """Returns this path with one more step."""
        if isinstance(step, str):
            suffix = f".{step}"
        else:
            suffix = f"[{step.key!r}]" if isinstance(step, Item) else "[...]"
        return Path(self.name + suffix, self.parameter, (*self.steps, step))

    def follow(self, arguments: Sequence[Any]) -> Any:
        """Returns the object that this path leads to in a launch's arguments."""
        value = arguments[self.parameter]
        for step in self.steps:
            if isinstance(step, str):
                value = getattr(value, step)
            else:
                value = value[step.key] if isinstance(step, Item) else step.function(value)
        return value
