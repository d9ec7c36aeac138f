"""Calls the special methods and the properties of the user's classes, where Python itself cannot.

Python calls `__add__` or `__getitem__` with runtime values unaided. However, it insists that `__bool__` and `__len__`
return plain numbers, so the frontend calls those itself. The frontend must also recognise an assignment that means a
call of a setter.
"""

import ast
import dataclasses
import functools
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

from quadrants._errors import QuadrantsSyntaxError
from quadrants._frontend.source import Source, is_library
from quadrants._lang.arrays import ArrayView
from quadrants._lang.matrix import MatrixPlace
from quadrants._lang.places import load
from quadrants._lang.references import TakesReferences
from quadrants._lang.struct import Struct, StructPlace
from quadrants._lang.values import Place, Value, is_array, place_of


def _definition(thing: Any, name: str) -> Any:
    """Returns the attribute `name` as the class of `thing` defines it, without binding it, or None."""
    if isinstance(thing, (Place, Value)):
        if not isinstance(thing, (StructPlace, Struct)):
            return None
        type = thing.type if isinstance(thing, StructPlace) else thing._struct_type
        classes = type._class.__mro__ if type else ()
    else:
        classes = thing.__class__.__mro__
    # The last class is `object`, whose methods are not the user's.
    return next((vars(kind)[name] for kind in classes[:-1] if name in vars(kind)), None)


def _is_func(function: Any) -> bool:
    return isinstance(function, TakesReferences)


def _is_users(function: Any) -> bool:
    return _is_func(function) or (inspect.isfunction(function) and not is_library(function.__code__.co_filename))


def _bound(function: Any, thing: Any) -> Callable[..., Any] | None:
    """Returns `function` as a method of `thing` if a kernel may call it with runtime values, and otherwise None.

    A func always qualifies. A plain function qualifies only for a struct, since on any other object it would have its
    effect just once, while the kernel compiles.
    """
    if _is_func(function) or (inspect.isfunction(function) and isinstance(thing, (StructPlace, Struct))):
        return lambda *args: function(thing if _is_func(function) else load(thing), *args)
    return None


def special_method(thing: Any, name: str) -> Callable[..., Any] | None:
    """Returns the user's special method `name`, bound to `thing`, or None if it has none that takes runtime values."""
    return _bound(_definition(thing, name), thing)


def truth(value: Any) -> Any:
    """Returns what a condition should test: the result of the user's `__bool__` or `__len__`, or else `value`."""
    method = special_method(value, "__bool__" if _definition(value, "__bool__") else "__len__")
    return method() if method else value


@dataclasses.dataclass(eq=False, repr=False)
class Accessor(Place):
    """A place that calls a getter and a setter: a property, or an item of an object with `__setitem__`."""

    owner: Any
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    getter: Any  # These two are the functions in the class, which `get` and `set` call.
    setter: Any

    def load(self) -> Any:
        return load(self.get())

    def store(self, value: Any) -> None:
        self.set(value)

    def direct(self) -> Place | None:
        """Returns the array element that the getter and the setter merely forward to, or None.

        `+=` on that element is atomic.
        """
        target = _common_target(self.getter, self.setter)
        # A target `self.a.b[...]` qualifies if `self.a.b` is an array. Any other container's own setter has to run.
        path = target and re.match(r"self\.([\w.]+)\[", target)
        return element_of(self.get()) if path and is_array(operator.attrgetter(path[1])(self.owner)) else None


def _common_target(getter: Any, setter: Any) -> str | None:
    """Returns the text of the one expression that the getter returns and the setter assigns to, or None.

    The getter must end with `return X` and the setter with `X = value`, and they must be alike in all else.
    """
    try:
        reader, writer = (
            (getattr(function, "_source", None) or Source(function)).tree for function in (getter, setter)
        )
    except QuadrantsSyntaxError:  # One of them is missing, or has no source.
        return None
    names, setter_names = ([parameter.arg for parameter in tree.args.args] for tree in (reader, writer))
    reads, writes = _statements(reader), _statements(writer)
    if not reads or not names or names != setter_names[:-1]:
        return None
    target = reads[-1].removeprefix("return ")
    return target if writes == [*reads[:-1], f"{target} = {setter_names[-1]}"] else None


def _statements(function: ast.FunctionDef) -> list[str]:
    """Returns the text of each statement of a function, apart from its docstring."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return [ast.unparse(statement) for statement in body]


def element_of(thing: Any) -> Place | None:
    """Returns the place that `thing` was loaded from, if that is an array's element or a part of one, or else None."""
    place = first = place_of(thing)
    while isinstance(first, StructPlace):
        first = next(iter(first.members.values()), None)
    if isinstance(first, MatrixPlace):
        first = first.at((0,) * len(first.shape))
    return place if isinstance(first, Place) and first.is_in_array else None


def item_target(whole: Any, key: Any, get: Callable[[], Any]) -> Any:
    """Returns the place that `whole[key] = ...` assigns to. `get` evaluates `whole[key]`."""
    if isinstance(whole, (ArrayView, MatrixPlace)):
        return get()
    return _target(whole, [key], get, _definition(whole, "__getitem__"), _definition(whole, "__setitem__"))


def attribute_target(owner: Any, name: str, get: Callable[[], Any]) -> Any:
    """Returns the place that `owner.name = ...` assigns to. `get` evaluates `owner.name`."""
    definition = _definition(owner, name)
    return _target(owner, [], get, definition.fget, definition.fset) if isinstance(definition, property) else get()


def _target(owner: Any, keys: list[Any], get: Callable[[], Any], getter: Any, setter: Any) -> Any:
    """Returns the target of an assignment that may go through the user's getter and setter, which take `keys`."""
    if is_array(owner) or not any(map(_is_users, (getter, setter))):
        return get()
    if bound := _bound(setter, owner):
        return Accessor(owner, get, functools.partial(bound, *keys), getter, setter)
    thing = get() if getter else None
    element = element_of(thing)
    # The getter returned an array's element, so a plain setter will emit a store to that array.
    if element and inspect.isfunction(setter):
        return Accessor(owner, lambda: thing, functools.partial(setter, owner, *keys), getter, setter)
    if element:
        return element
    raise QuadrantsSyntaxError(
        f"This cannot be assigned to, since the class has no {'`__setitem__`' if keys else 'setter for it'} that is a "
        "@qd.func. Plain Python would run once, while the kernel compiles."
    )
