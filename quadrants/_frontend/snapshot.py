"""A record of the Python state that tracing read, which tells whether tracing again would give the same result.

A template that is a new object must see the present values of globals and members. So it may reuse the translation of
an equal template only if none of the values that tracing read has changed since.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any

from quadrants._frontend.introspection import class_members, globals_of, is_users, names_in
from quadrants._frontend.paths import Path
from quadrants._frontend.templates import state_key

Reader = Callable[[Sequence[Any]], Any]  # A function that reads a value again, given the kernel's arguments.


class Snapshot:
    """The globals, closure cells and attributes that one translation read, each with the key of its value then."""

    def __init__(self) -> None:
        self.watched: list[Any] = []  # The objects whose ids are in the keys.
        # For each location that was read, how to read it again and the key that its value had.
        self._reads: dict[Hashable, tuple[Reader, Hashable]] = {}

    def note_global(self, namespace: dict[str, Any], name: str) -> None:
        self._note((id(namespace), name), lambda _: namespace[name], namespace[name])

    def note_cell(self, cell: Any) -> None:
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            self._note(id(cell), lambda _: cell.cell_contents, cell.cell_contents)

    def note_attribute(self, owner: Any, path: Path | None, name: str) -> None:
        """Records an attribute of `owner`. `path` leads to `owner` if that is inside the arguments.

        A method or a property is not run. The globals and attributes that its code mentions are recorded instead.
        """
        if (id(owner), name) in self._reads:
            return
        member = class_members(owner).get(name)
        function = member.fget if isinstance(member, property) else getattr(member, "func", member)
        if isinstance(function, FunctionType):
            # This entry always holds. It only marks the method as visited, so that the recursion ends.
            self._reads[id(owner), name] = (lambda _: None), state_key(None, [])
            self._note_function(function)
            for inner in names_in(function.__code__):
                self.note_attribute(owner, path, inner)
        elif hasattr(owner, name):
            reader = path.then(name).follow if path else functools.partial(_attribute, _weakly(owner), name)
            self._note((id(owner), name), reader, getattr(owner, name))

    def _note(self, location: Hashable, reader: Reader, value: Any) -> None:
        """Records a value and how to read it again, together with what plain Python could read through that value."""
        if location not in self._reads:
            with contextlib.suppress(RecursionError):  # A container that holds itself has no key.
                self._reads[location] = reader, state_key(value, [])
            function = value.__func__ if isinstance(value, MethodType) else value
            if isinstance(function, FunctionType):
                self._note_function(function)
            elif class_members(value) and not isinstance(value, type):
                for name in list(getattr(value, "__dict__", ())):  # Plain Python may be handed the whole object.
                    if type(vars(value)[name]) in (int, float, bool, str, tuple):
                        self._note((id(value), name), _then(reader, name), vars(value)[name])

    def _note_function(self, function: FunctionType) -> None:
        for namespace, name in globals_of(function):
            self.note_global(namespace, name)
        if is_users(function):
            for cell in function.__closure__ or ():
                self.note_cell(cell)

    def finish(self, arguments: Sequence[Any]) -> None:
        """Drops the values that changed during tracing, such as a counter of calls, and those of temporary objects."""
        self._reads = {
            location: read for location, read in self._reads.items() if _holds(*read, arguments, self.watched)
        }

    def is_current(self, arguments: Sequence[Any]) -> bool:
        """Returns whether every recorded value is unchanged."""
        return all(_holds(*read, arguments, []) for read in self._reads.values())


def _holds(reader: Reader, key: Hashable, arguments: Sequence[Any], watched: list[Any]) -> bool:
    """Returns whether the value that `reader` reads still has `key`.

    If so, the objects whose ids are in the key are appended to `watched`.
    """
    known: list[Any] = []
    try:
        is_same = state_key(reader(arguments), known) == key
    except (AttributeError, LookupError, ValueError):
        return False
    if is_same:
        watched += known
    return is_same


def _then(reader: Reader, name: str) -> Reader:
    return lambda arguments: getattr(reader(arguments), name)


def _attribute(owner: Callable[[], Any], name: str, arguments: Sequence[Any]) -> Any:
    return getattr(owner(), name)


def _weakly(thing: Any) -> Callable[[], Any]:
    """Returns a function that returns `thing`, through a weak reference if its class allows one."""
    return weakref.ref(thing) if type(thing).__weakrefoffset__ else lambda: thing
