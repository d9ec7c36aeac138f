"""The graph of the Python objects inside a kernel's arguments, which gives each ndarray a path that launches follow.

The graph's roots are the arguments that stay Python objects: templates, such as `self`, and those members of a
dataclass argument that are neither numbers nor arrays. An edge is one step of a path, such as an attribute or an item.
A kernel captures the fields in these objects, but each launch takes their ndarrays from the arguments again.

When a kernel reads `self.x`, the frontend sees the path. When a plain Python helper fetches an array, as in
`self.current()[i]`, the frontend sees only the result. It then searches the graph for every path to that array. It
cannot know which path the helper took, so it guards that they all still lead to one object at each launch.

A path holds the keys that were used during tracing, and not the expressions that gave them. If `self.k` was 0, then
`self.bufs[self.k]` has the path `self.bufs[0]`. A launch notices a new array in `self.bufs[0]`, but not a new value of
`self.k`, which is a compile-time constant like any other number in a template. `frozen.py` warns of that in debug mode.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from quadrants._frontend.guards import Guard, HasType, SameObject, guards_of_constant
from quadrants._frontend.introspection import class_members, contents, globals_of
from quadrants._frontend.paths import Apply, Path, Step
from quadrants._lang.values import is_array


@dataclass(eq=False, repr=False)
class ArgumentObject:
    """A node of the graph: the object `thing`, with the paths that lead to it.

    The node keeps `thing` alive, so that its id is not reused.
    """

    thing: Any
    path: Path  # The first path that was found. Launches follow this one.
    # For each path to this object, the object from which the path's last step starts. A root's parent is None.
    parents: dict[Path, "ArgumentObject | None"] = field(default_factory=dict)
    is_explored: bool = False  # Whether all the objects that this one refers to have been added to the graph.


class ObjectGraph:
    """The objects that tracing has found inside the arguments, by identity.

    Tracing adds each step that it sees. The rest of the graph is searched only if `find` is called.
    """

    def __init__(self) -> None:
        self._objects: dict[int, ArgumentObject] = {}
        # The next two are ordered sets. This one holds the objects from which a launch takes an array or a number.
        self._input_sources: dict[ArgumentObject, None] = {}
        # The input sources that `find` looked up by identity. Plain Python may have fetched them by any of their paths.
        self._fetched: dict[ArgumentObject, None] = {}

    def add(self, thing: Any, path: Path, parent: ArgumentObject | None = None) -> ArgumentObject:
        """Records that `path` leads to `thing`, and returns its node. `parent` is None for a root."""
        obj = self._objects.get(id(thing)) or self._objects.setdefault(id(thing), ArgumentObject(thing, path))
        obj.parents[path] = parent
        return obj

    def add_step(self, parent: ArgumentObject, step: Step, thing: Any) -> ArgumentObject:
        return self.add(thing, parent.path.then(step), parent)

    def known(self, thing: Any) -> ArgumentObject | None:
        """Returns the node of `thing` if a path to it has been seen, without searching."""
        return self._objects.get(id(thing))

    def use(self, obj: ArgumentObject) -> None:
        """Records that each launch takes an input from this object, so that the paths to it need guards."""
        self._input_sources[obj] = None

    def find(self, thing: Any) -> ArgumentObject | None:
        """Searches the whole graph for an object that plain Python may have fetched, and returns its node or None.

        The object becomes an input source, as with `use`.
        """
        self._explore()
        if obj := self.known(thing):
            self._input_sources[obj] = self._fetched[obj] = None
        return obj

    def _explore(self) -> None:
        """Adds every object that can be reached from the known objects."""
        pending = list(self._objects.values())
        for obj in pending:
            if not obj.is_explored:
                obj.is_explored = True
                pending += [self.add_step(obj, step, value) for step, value in contents(obj.thing)]

    def guards(self, global_objects: Iterable[Any], watched: list[Any]) -> Iterator[Guard]:
        """Yields the guards for the input sources, and for every object on a path to one of those.

        `global_objects` holds what the kernel read from outside its arguments. Each object whose id a guard compares is
        appended to `watched`, so that the translation is dropped when the object dies, before its id can be reused.
        """
        if self._fetched:
            self._explore()
            also_global = _reachable_from_globals(global_objects, [obj.thing for obj in self._objects.values()])
            for obj in self._fetched:
                # The helper may have taken the object from a global instead. A kernel keeps the first value of a
                # global, so both readings agree only while the path leads to this very object.
                if id(obj.thing) in also_global:
                    identity = obj.path.then(Apply(id))  # A launch evaluates this path as `id(object_at_path)`.
                    yield from guards_of_constant(identity, id(obj.thing), watched)
                    watched.append(obj.thing)
        # A helper may have looped over, or indexed, any of these objects without the frontend seeing how.
        on_unseen_paths = _with_ancestors(self._fetched)
        for obj in _with_ancestors(self._input_sources):
            yield from (SameObject(obj.path, other) for other in obj.parents if other != obj.path)
            # Another class may have other methods and properties. A path without steps is a template, which the
            # family's key covers. A fetched array needs no class either, since the launch checks its form.
            if obj.path.steps and not (obj in self._fetched and is_array(obj.thing)):
                yield HasType(obj.path, type(obj.thing))
            if obj in on_unseen_paths and obj.path.steps and isinstance(obj.thing, (dict, list, tuple, deque, set)):
                # If the container's length or keys change, a loop over it or an index from its end reaches other items.
                # The tuple of a dict is its keys.
                summary = Apply(tuple if isinstance(obj.thing, dict) else len)
                yield from guards_of_constant(obj.path.then(summary), summary.function(obj.thing), watched)


def _with_ancestors(objects: Iterable[ArgumentObject]) -> dict[ArgumentObject, None]:
    """Returns `objects` together with every object on a path to one of them, as an ordered set."""
    pending = list(objects)
    found = dict.fromkeys(pending)
    for obj in pending:
        parents = [parent for parent in obj.parents.values() if parent and parent not in found]
        found |= dict.fromkeys(parents)
        pending += parents
    return found


def _reachable_from_globals(global_objects: Iterable[Any], members: list[Any]) -> dict[int, Any]:
    """Returns, by id, the objects that a helper could have reached through a global.

    The search starts at `global_objects`, and at the globals that the functions and methods of `members` mention.
    """
    pending = [*global_objects, *(thing for member in members for thing in _reached_through_code(member))]
    seen: dict[int, Any] = {}
    for thing in pending:
        if id(thing) not in seen:
            seen[id(thing)] = thing
            pending += [value for _, value in contents(thing)] + _reached_through_code(thing)
    return seen


def _reached_through_code(thing: Any) -> list[Any]:
    """Returns the objects that `thing` does not hold, but that calling it or one of its methods may reach.

    For a function, those are the globals that it mentions. For any other object, they are the methods and properties of
    its class, whose globals the caller's search finds in turn.
    """
    if type(thing) is FunctionType:
        return [namespace[name] for namespace, name in globals_of(thing)]
    return [member for member in class_members(thing).values() if hasattr(type(member), "__get__")]
