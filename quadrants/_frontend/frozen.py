"""Warnings about the globals and members that tracing has frozen, which means turned into constants.

A kernel that reads the global `dt` keeps the value that `dt` had when the kernel was compiled. Under `debug=True`, each
launch reads `dt` again, and warns if it has changed. A kernel that is declared pure gets a warning if it reads a global
at all.

`Snapshot` keeps a similar record for another purpose. A snapshot must never miss a change, whereas this module must
never warn of something that the kernel did not use, such as a frame counter that is stored beside `dt`.
"""

import enum
import inspect
from collections.abc import Hashable, Sequence
from contextlib import suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np

from quadrants import _hooks
from quadrants._frontend.introspection import dotted_names, is_library_module, is_users
from quadrants._frontend.paths import Item, Path
from quadrants._frontend.templates import template_key
from quadrants._lang.dtypes import ValueType
from quadrants._lang.references import TakesReferences
from quadrants._lang.values import NUMBERS, Value, is_array
from quadrants._storage.tensor import unwrap
from quadrants._storage.trees import Placeable
from quadrants_codegen.ir.attributes import Position

_CONSTANTS = (*NUMBERS, str, type(None), range, Value, ValueType)
_CONTAINERS = (list, tuple, dict)
_MOST_ITEMS = 1024  # A container or a NumPy array with more items than this is not compared.
_PLAIN_DESCRIPTORS = (FunctionType, MemberDescriptorType, staticmethod, classmethod, TakesReferences)
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)


class _Origin(NamedTuple):
    """Where an object was read from, so that it can be read again.

    The path starts at `home`, which is a module's namespace or a closure's cell. Without a `home`, it starts at one of
    the kernel's arguments.
    """

    path: Path
    home: dict[str, Any] | CellType | None = None

    def then(self, step: str | Item) -> "_Origin":
        return _Origin(self.path.then(step), self.home)

    def read(self, arguments: Sequence[Any]) -> Any:
        return self.path.follow(arguments if self.home is None else [self.home])

    @property
    def identity(self) -> Hashable:
        return id(self.home), self.path.parameter, self.path.steps


class _Read(NamedTuple):
    """A value that tracing read, with its origin and the position of the first read."""

    origin: _Origin
    position: Position | None
    value: Any


class ConstantReads:
    """A record of the constants that tracing takes from globals and templates, which is filled while it runs.

    If `is_thorough`, the record also covers the members of templates, and what properties and plain functions read.
    """

    def __init__(self, is_thorough: bool) -> None:
        self._is_thorough = is_thorough
        # The origin of each object, by its id. The object is kept too, so that its id is not reused.
        self._origins: dict[int, tuple[_Origin, Any]] = {}
        self._reads: dict[Hashable, _Read | None] = {}  # None marks a container of which single items are used.
        # The functions that `_follow` has examined, each with its owner's id.
        self._followed: set[Hashable] = set()

    def note_argument(self, path: Path, value: Any) -> None:
        if self._is_thorough:
            self._remember(_Origin(path), value)

    def note_global(self, home: dict[str, Any] | CellType, name: str, value: Any, position: Position | None) -> None:
        if is_library_module(value):  # `qd` is by far the commonest global.
            return
        step = Item(name) if isinstance(home, dict) else "cell_contents"
        self._note(_Origin(Path(name, 0, (step,)), home), value, position)

    def note_attribute(self, owner: Any, name: str, position: Position | None) -> Any:
        """Records the read of an attribute, without running the user's code.

        Returns its value, or None if it is computed.
        """
        if id(owner) not in self._origins:
            return None
        # An attribute that only `__getattr__` supplies counts as a property without a getter.
        stored = inspect.getattr_static(owner, name, property())
        if isinstance(stored, property):
            self._follow(stored.fget, owner, position)
        elif not hasattr(type(stored), "__get__") or isinstance(stored, _PLAIN_DESCRIPTORS):
            with suppress(AttributeError):  # A slot may be empty.
                value = getattr(owner, name)
                self._note(self._origins[id(owner)][0].then(name), value, position)
                return value
        return None

    def note_item(self, container: Any, key: Any, value: Any, position: Position | None) -> None:
        """Records the read of one item of a container. Changes to the container's other items then give no warning."""
        is_plain = isinstance(container, (*_CONTAINERS, np.ndarray)) and _is_constant_key(key)
        if is_plain and id(container) in self._origins:
            origin = self._origins[id(container)][0]
            self._reads[origin.identity] = None
            # Tracing indexes a NumPy array with a tuple, but a message should say `a[0]`, and not `a[(0,)]`.
            is_wrapped = isinstance(container, np.ndarray) and isinstance(key, tuple) and len(key) == 1
            self._note(origin.then(Item(key[0] if is_wrapped else key)), value, position)

    def _note(self, origin: _Origin, value: Any, position: Position | None) -> None:
        """Records that `value` was read from `origin`. For a plain function, also records what the function reads."""
        self._remember(origin, value)
        if origin.identity not in self._reads and (_is_frozen(value) or isinstance(value, (*_CONTAINERS, np.ndarray))):
            self._reads[origin.identity] = _Read(origin, position, value)
        if isinstance(value, MethodType):
            self._follow(value.__func__, value.__self__, position)
        else:
            self._follow(value, None, position)

    def _remember(self, origin: _Origin, value: Any, depth: int = 3) -> None:
        """Stores the origin of an object, so that later reads of its members can be traced back.

        Plain Python may loop over a container unseen, so its items get their origins now, down to `depth` levels.
        """
        if _is_frozen(value) or is_array(value) or is_library_module(value):
            return
        self._origins[id(value)] = origin, value
        if depth and isinstance(value, _CONTAINERS) and len(value) <= _MOST_ITEMS:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if id(item) not in self._origins:
                    self._remember(origin.then(Item(key)), item, depth - 1)

    def _follow(self, function: Any, owner: Any, position: Position | None) -> None:
        """Records what a plain function reads from its globals, from its closure and, for a method, from `owner`."""
        if not (self._is_thorough and isinstance(function, FunctionType) and is_users(function)):
            return
        if (function, id(owner)) in self._followed:
            return
        self._followed.add((function, id(owner)))
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        for is_global, (name, *attributes) in dotted_names(code):
            with suppress(KeyError, ValueError):  # The name is a built-in or a local, or has no value yet.
                # The first parameter of a method is its owner.
                if owner is not None and not is_global and (name,) == code.co_varnames[:1]:
                    value = owner
                else:
                    home = function.__globals__ if is_global else cells[name]
                    value = home[name] if isinstance(home, dict) else home.cell_contents
                    if not isinstance(value, _CONTAINERS):  # Which of its items the function uses cannot be seen.
                        self.note_global(home, name, value, position)
                for attribute in attributes:
                    value = self.note_attribute(value, attribute, position)

    def warn_of_globals(self, kernel: str) -> bool:
        """Gives one warning that names all the global numbers and fields that a pure kernel read.

        Returns whether it warned.
        """
        reads = [
            read for read in self._reads.values() if read and read.origin.home is not None and _is_data(read.value)
        ]
        if reads:
            names = ", ".join(dict.fromkeys(f"`{read.origin.path.name}`" for read in reads))
            text = (
                f"The kernel `{kernel}` is declared pure, by `fastcache` or `pure`, but reads {names} from outside. "
                "That is safe here, but upstream's Quadrants refuses it. Pass such values as arguments, or remove the "
                "option."
            )
            _hooks.warn_at(reads[0].position, text, UserWarning)
        return bool(reads)

    def finish(self, kernel: str, arguments: Sequence[Any]) -> "FrozenConstants | None":
        """Returns the constants that launches should compare, or None if there are none.

        A value that changed during tracing, such as a counter of calls, is left out.
        """
        kept: list[Any] = []
        entries: dict[int, _FrozenConstant] = {}
        for read in filter(None, self._reads.values()):
            with suppress(*_UNREADABLE):
                key = _key(read.value, kept)
                if key == _key(read.origin.read(arguments), []):
                    old = repr(read.value) if isinstance(read.value, (*NUMBERS, str)) else ""
                    entries[len(entries)] = _FrozenConstant(read.origin, read.position, key, old)
        return FrozenConstants(kernel, entries, kept) if entries else None


class _FrozenConstant(NamedTuple):
    """One constant that a kernel was compiled with. `key` identifies its value at that time."""

    origin: _Origin
    position: Position | None
    key: Hashable
    shown: str  # The text of the old value if it is a number or a string, and otherwise empty.


class FrozenConstants(NamedTuple):
    """The constants that a kernel was compiled with, which each launch compares in debug mode."""

    kernel: str
    entries: dict[int, _FrozenConstant]  # The constants that have not been warned about yet.
    kept: list[Any]  # The objects whose ids are in the keys, kept so that the ids are not reused.

    def warn_of_changes(self, arguments: Sequence[Any]) -> None:
        """Reads each constant again, and warns once of each that has changed."""
        for number, entry in list(self.entries.items()):
            try:
                value = entry.origin.read(arguments)
            except _UNREADABLE:  # A name that has been deleted misleads nobody.
                continue
            if _key(value, []) != entry.key and self.entries.pop(number, None) is not None:
                _hooks.warn_at(entry.position, self._describe(entry, value), UserWarning)

    def _describe(self, entry: _FrozenConstant, value: Any) -> str:
        """Returns the warning for a constant that is now `value`, with advice that suits its kind."""
        name, since = f"`{entry.origin.path.name}`", f"since the kernel `{self.kernel}` was compiled"
        if _function_of(value) or isinstance(value, ValueType):
            old = "uses the old type" if isinstance(value, ValueType) else "runs the old code"
            return f"{name} has been redefined {since}, and the kernel still {old}. Define the kernel again."
        if is_array(value):
            return (
                f"{name} has become another field {since}, and the kernel still uses the old one. Define the kernel "
                "again or, to swap fields, pass them to parameters that are annotated with qd.template()."
            )
        change = f" from {entry.shown} to {value!r}" if entry.shown and isinstance(value, (*NUMBERS, str)) else ""
        advice = "Pass it as an argument, or keep it in a field"
        if entry.origin.home is None and isinstance(value, NUMBERS):
            advice = "Pass it as an argument, keep it in a field, or use @qd.data_oriented(template_primitives=False)"
        return f"{name} has changed{change} {since}, and the kernel still uses the old value. {advice}."


def _is_constant_key(key: Any) -> bool:
    return all(map(_is_constant_key, key)) if isinstance(key, tuple) else isinstance(key, (int, str, enum.Enum))


def _is_field(value: Any) -> bool:
    """Returns whether `value` is a field. Only fields are frozen, since other arrays are passed at each launch."""
    return isinstance(unwrap(value), Placeable)


def _is_data(value: Any) -> bool:
    """Returns whether a pure kernel must not read `value` from a global: it is a field, or a number but no enum."""
    return (isinstance(value, NUMBERS) and not isinstance(value, enum.Enum)) or _is_field(value)


def _function_of(value: Any) -> FunctionType | None:
    """Returns the Python function behind a function, a method or a func, and None for any other object."""
    value = value.__func__ if isinstance(value, MethodType) else value
    value = getattr(value, "__wrapped__", None) if isinstance(value, TakesReferences) else value
    return value if isinstance(value, FunctionType) else None


def _is_frozen(value: Any) -> bool:
    """Returns whether a kernel depends on `value` as a whole.

    For other objects, only the parts that it reads matter.
    """
    return isinstance(value, (*_CONSTANTS, enum.Enum)) or _is_field(value) or _function_of(value) is not None


def _key(value: Any, kept: list[Any], depth: int = 3) -> Hashable:
    """Returns a key that is equal for objects that a kernel could not tell apart.

    For example, a func has the same key after its notebook cell has been run again without a change. The objects whose
    ids are in the key are appended to `kept`. What is too large, or nested deeper than `depth`, has the key None.
    """
    if isinstance(value, enum.Enum):
        return value.name, _key(value.value, kept, depth)
    if isinstance(value, _CONSTANTS) or _is_field(value):
        return template_key(value, kept)
    if not depth:
        return None
    if function := _function_of(value):
        return function.__code__.replace(co_firstlineno=1), _key(function.__defaults__, kept, depth - 1)
    if isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS:
        return value.shape, value.tobytes()
    if isinstance(value, _CONTAINERS) and len(value) <= _MOST_ITEMS:
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return tuple([_key(item, kept, depth - 1) for item in items])
    return None
