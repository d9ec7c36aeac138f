"""The routes from a kernel's templates to the arrays inside them, and the guards that keep those routes valid.

When a kernel reads `self.x`, the frontend sees the route. When plain Python fetches an array, the frontend sees only
the result. It then searches for every route to that array, and guards that they all still agree at each launch.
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
    """An object inside the arguments. Holding it keeps its identity from passing to another object."""

    thing: Any
    path: Path  # The first that was found, by which launches reach it.
    owners: dict[Path, "ArgumentObject | None"] = field(
        default_factory=dict
    )  # For each path, the last object before it.
    is_explored: bool = False


class ObjectGraph:
    def __init__(self) -> None:
        self._routes: dict[int, ArgumentObject] = {}
        self._used: dict[ArgumentObject, None] = {}
        self._found: dict[ArgumentObject, None] = {}  # Those that plain Python fetched.

    def add(self, thing: Any, path: Path, owner: ArgumentObject | None = None) -> ArgumentObject:
        route = self._routes.get(id(thing)) or self._routes.setdefault(id(thing), ArgumentObject(thing, path))
        route.owners[path] = owner
        return route

    def add_step(self, owner: ArgumentObject, step: Step, thing: Any) -> ArgumentObject:
        return self.add(thing, owner.path.then(step), owner)

    def known(self, thing: Any) -> ArgumentObject | None:
        return self._routes.get(id(thing))

    def use(self, route: ArgumentObject) -> None:
        """Notes that each launch will take something from this object."""
        self._used[route] = None

    def find(self, thing: Any) -> ArgumentObject | None:
        """The route to an object that plain Python may have fetched, if the templates hold it at all."""
        self._explore()
        if route := self.known(thing):
            self._used[route] = self._found[route] = None
        return route

    def _explore(self) -> None:
        pending = list(self._routes.values())
        for route in pending:
            if not route.is_explored:
                route.is_explored = True
                pending += [self.add_step(route, step, value) for step, value in contents(route.thing)]

    def guards(self, global_objects: Iterable[Any], watched: list[Any]) -> Iterator[Guard]:
        """Guards for the objects that launches use, and for all those through which they can be reached."""
        if self._found:
            self._explore()
            outside = _reachable(global_objects, [route.thing for route in self._routes.values()])
            for route in self._found:
                if id(route.thing) in outside:  # The program may have meant the global, which never changes.
                    yield from guards_of_constant(route.path.then(Apply(id)), id(route.thing), watched)
                    watched.append(route.thing)
        searched = _with_owners(self._found)
        for route in _with_owners(self._used):
            yield from (SameObject(route.path, other) for other in route.owners if other != route.path)
            if route.path.steps and route not in self._found:
                yield HasType(route.path, type(route.thing))
            if route in searched and route.path.steps and isinstance(route.thing, (dict, list, tuple, deque, set)):
                # A loop over the container, or an index from its end, means other items once it has changed.
                outline = Apply(tuple if isinstance(route.thing, dict) else len)
                yield from guards_of_constant(route.path.then(outline), outline.function(route.thing), watched)


def _with_owners(routes: Iterable[ArgumentObject]) -> dict[ArgumentObject, None]:
    found = dict.fromkeys(pending := list(routes))
    for route in pending:
        owners = [owner for owner in route.owners.values() if owner and owner not in found]
        found |= dict.fromkeys(owners)
        pending += owners
    return found


def _reachable(global_objects: Iterable[Any], members: list[Any]) -> dict[int, Any]:
    """By identity, what can be reached from the kernel's globals, or from the globals of the members' functions."""
    pending = [*global_objects, *(thing for member in members for thing in _outside_of(member))]
    seen: dict[int, Any] = {}
    for thing in pending:
        if id(thing) not in seen:
            seen[id(thing)] = thing
            pending += [value for _, value in contents(thing)] + _outside_of(thing)
    return seen


def _outside_of(thing: Any) -> list[Any]:
    """The globals that a function mentions, or the methods of any other object."""
    if type(thing) is FunctionType:
        return [namespace[name] for namespace, name in globals_of(thing)]
    return [member for member in class_members(thing).values() if hasattr(type(member), "__get__")]
