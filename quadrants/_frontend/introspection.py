"""Finds the objects that plain Python code can reach from a given object or function.

The frontend runs plain Python helpers without seeing what they read. To guard a translation, it must therefore assume
that a helper has read anything that it could reach.
"""

import dis
import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from quadrants._frontend.paths import Apply, Item, Step
from quadrants._lang.values import NUMBERS

_ATOMS = (*NUMBERS, str, bytes, type(None), CodeType, FrameType, ModuleType)
_COMPILER = ("quadrants._frontend", "quadrants._runtime", "quadrants._devices", "quadrants_codegen")
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "quadrants", "quadrants_codegen"}


def attributes(owner: Any) -> dict[str, Any]:
    """Returns the attributes that an object stores in its `__dict__` or its slots, without running any of its code."""
    found = {name: value for name, value in (_dict_of(owner) or {}).items() if isinstance(name, str)}
    for kind in type(owner).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # The slot is empty.
                    found[name] = slot.__get__(owner)
    return found


def _dict_of(owner: Any) -> dict[Any, Any] | None:
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None


def contents(owner: Any) -> list[tuple[Step, Any]]:
    """Returns each object that `owner` refers to and that may refer to others, with the path step that leads to it.

    Attributes and items get ordinary steps. Whatever else the garbage collector sees in `owner` gets a `_Referent`.
    """
    kind = type(owner)  # `isinstance` would wake a lazy proxy.
    if issubclass(kind, _ATOMS) or str(kind.__module__).startswith(_COMPILER):
        return []
    members = {name: value for name, value in class_members(owner).items() if not hasattr(type(value), "__get__")}
    if not issubclass(kind, type):
        members |= attributes(owner)
    found = [*_items(owner), *members.items()]
    if not issubclass(kind, (FunctionType, type)):  # Their referents lead to whole modules.
        named = {id(value) for _, value in found} | {id(_dict_of(owner)), id(kind)}
        referents = enumerate(gc.get_referents(owner))
        found += [(Apply(_Referent(number)), value) for number, value in referents if id(value) not in named]
    return [(step, value) for step, value in found if not issubclass(type(value), _ATOMS)]


def _items(owner: Any) -> list[tuple[Step, Any]]:
    """Returns the items of a container, the target of a weak reference, or the closure and defaults of a function."""
    kind = type(owner)
    if issubclass(kind, dict):
        return [(Item(key), value) for key, value in dict.items(owner)]
    if issubclass(kind, (list, tuple, deque)):
        return [(Item(number), value) for number, value in enumerate(owner)]
    if issubclass(kind, np.ndarray) and owner.dtype == object:
        return [(Item(index), value) for index, value in np.ndenumerate(owner)]
    if issubclass(kind, weakref.ref):
        return [(Apply(weakref.ref.__call__), weakref.ref.__call__(owner))]
    names = ("__closure__", "__defaults__", "__kwdefaults__") if kind is FunctionType else ()
    return [(name, getattr(owner, name)) for name in names]


@dataclass(frozen=True)
class _Referent:
    """A path step into an object that gives no other access to its contents, such as a set or an iterator."""

    number: int

    def __call__(self, owner: Any) -> Any:
        return gc.get_referents(owner)[self.number]


def is_users(definition: Any) -> bool:
    """Returns whether a function or class is the user's. A library's code cannot name the user's objects."""
    return not is_library_name(str(definition.__module__))


def is_library_name(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def is_library_module(thing: Any) -> bool:
    return isinstance(thing, ModuleType) and is_library_name(thing.__name__)


def class_members(owner: Any) -> dict[str, Any]:
    """Returns the members that the user's classes define for `owner`, which may be a class itself."""
    kinds = filter(is_users, reversed((owner if issubclass(type(owner), type) else type(owner)).__mro__))
    return {name: value for kind in kinds for name, value in vars(kind).items()}


def names_in(code: CodeType) -> list[str]:
    """Returns the names of the globals and attributes that a function's code mentions, also in nested functions."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant)]
    return [*code.co_names, *inner]


def dotted_names(code: CodeType) -> list[tuple[bool, list[str]]]:
    """Returns each variable that a function loads, as whether it is a global and its dotted name.

    For `config.grid.size`, where `config` is a global, that is `(True, ["config", "grid", "size"])`.
    """
    found = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in dotted_names(constant)]
    name: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            # This extends the list that is already in `found`.
            name.append(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            # One instruction may load two locals.
            name = [step.argval[-1] if isinstance(step.argval, tuple) else step.argval]
            found.append((step.opname == "LOAD_GLOBAL", name))
        elif step.opname != "EXTENDED_ARG":
            name = []
    return found


def globals_of(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the namespace and the name of each global that a user's function may read, in its module or in another."""
    if not is_users(function):
        return
    names = dict.fromkeys(names_in(function.__code__))
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for name in filter(namespace.__contains__, names):
            yield namespace, name
            module = namespace[name]
            if isinstance(module, ModuleType) and not is_library_name(module.__name__):
                if not any(vars(module) is seen for seen in namespaces):
                    namespaces.append(vars(module))
