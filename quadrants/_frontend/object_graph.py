"""The graph of the objects inside a kernel's templates, which gives each array a path that launches can follow.

When a kernel reads `self.x`, the frontend sees the path. When a plain Python helper fetches an array, as in
`self.current()[i]`, the frontend sees only the result. It then searches the templates for every path to that array. It
cannot know which path the helper took, so it guards that they all still lead to one object at each launch.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from quadrants._frontend.guards import Guard, HasType, SameObject, guards_of_constant
from quadrants._frontend.introspection import class_members, contents, globals_of
from quadrants._frontend.paths import Apply, Path, Step


@dataclass(eq=False, repr=False)
class ArgumentObject:
    """An object inside a kernel's arguments, with the paths that lead to it.

    It keeps `thing` alive, so its id is not reused.
    """

    thing: Any
    path: Path  # The first path that was found. Launches follow this one.
    owners: dict[Path, "ArgumentObject | None"] = field(
        default_factory=dict
    )  # For each path, the object from which its last step starts.
    is_explored: bool = False


class ObjectGraph:
    """The objects that tracing has found inside the arguments, by identity. It is searched in full only when needed."""

    def __init__(self) -> None:
        self._objects: dict[int, ArgumentObject] = {}
        self._used: dict[ArgumentObject, None] = {}
        # The objects that plain Python may have fetched, by an unknown path.
        self._found: dict[ArgumentObject, None] = {}

    def add(self, thing: Any, path: Path, owner: ArgumentObject | None = None) -> ArgumentObject:
        """Records that `path` leads to `thing`, through `owner` if one is given."""
        obj = self._objects.get(id(thing)) or self._objects.setdefault(id(thing), ArgumentObject(thing, path))
        obj.owners[path] = owner
        return obj

    def add_step(self, owner: ArgumentObject, step: Step, thing: Any) -> ArgumentObject:
        return self.add(thing, owner.path.then(step), owner)

    def known(self, thing: Any) -> ArgumentObject | None:
        """Returns the record of `thing` if a path to it has been seen, without searching."""
        return self._objects.get(id(thing))

    def use(self, obj: ArgumentObject) -> None:
        """Records that each launch takes an input from this object, so that the paths to it need guards."""
        self._used[obj] = None

    def find(self, thing: Any) -> ArgumentObject | None:
        """Searches the templates for an object that plain Python may have fetched, and marks it as used.

        Returns None if absent.
        """
        self._explore()
        if obj := self.known(thing):
            self._used[obj] = self._found[obj] = None
        return obj

    def _explore(self) -> None:
        """Adds every object that can be reached from the known objects."""
        pending = list(self._objects.values())
        for obj in pending:
            if not obj.is_explored:
                obj.is_explored = True
                pending += [self.add_step(obj, step, value) for step, value in contents(obj.thing)]

    def guards(self, global_objects: Iterable[Any], watched: list[Any]) -> Iterator[Guard]:
        """Yields the guards for the objects that launches use, and for every object on a path to one of those."""
        if self._found:
            self._explore()
            outside = _reachable(global_objects, [obj.thing for obj in self._objects.values()])
            for obj in self._found:
                # The helper may have read a global, which is frozen, so the path must keep leading to this very object.
                if id(obj.thing) in outside:
                    yield from guards_of_constant(obj.path.then(Apply(id)), id(obj.thing), watched)
                    watched.append(obj.thing)
        searched = _with_owners(self._found)
        for obj in _with_owners(self._used):
            yield from (SameObject(obj.path, other) for other in obj.owners if other != obj.path)
            if obj.path.steps and obj not in self._found:
                yield HasType(obj.path, type(obj.thing))
            if obj in searched and obj.path.steps and isinstance(obj.thing, (dict, list, tuple, deque, set)):
                # If the container's length or keys change, a loop over it or an index from its end reaches other items.
                summary = Apply(tuple if isinstance(obj.thing, dict) else len)
                yield from guards_of_constant(obj.path.then(summary), summary.function(obj.thing), watched)


def _with_owners(objects: Iterable[ArgumentObject]) -> dict[ArgumentObject, None]:
    """Returns `objects` together with every object on a path to one of them, as an ordered set."""
    pending = list(objects)
    found = dict.fromkeys(pending)
    for obj in pending:
        owners = [owner for owner in obj.owners.values() if owner and owner not in found]
        found |= dict.fromkeys(owners)
        pending += owners
    return found


def _reachable(global_objects: Iterable[Any], members: list[Any]) -> dict[int, Any]:
    """Returns, by id, the objects that can be reached from the kernel's globals or from the globals of
    `members`' code.
    """
    pending = [*global_objects, *(thing for member in members for thing in _outside_of(member))]
    seen: dict[int, Any] = {}
    for thing in pending:
        if id(thing) not in seen:
            seen[id(thing)] = thing
            pending += [value for _, value in contents(thing)] + _outside_of(thing)
    return seen


def _outside_of(thing: Any) -> list[Any]:
    """Returns the globals that a function mentions or, for any other object, the methods of its class."""
    if type(thing) is FunctionType:
        return [namespace[name] for namespace, name in globals_of(thing)]
    return [member for member in class_members(thing).values() if hasattr(type(member), "__get__")]
