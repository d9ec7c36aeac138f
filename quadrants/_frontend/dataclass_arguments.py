"""Binding of Python dataclasses, whose members become kernel arguments as the kernel uses them."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any

from quadrants._frontend.paths import Path
from quadrants._lang.annotations import annotations_of
from quadrants._lang.values import Described


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


@functools.lru_cache(maxsize=1024)
def _member_annotations(kind: type) -> dict[str, Any]:
    """Returns the annotation of each field of a dataclass, including the inherited fields."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        found |= annotations_of(base, strict=False)
    return {member.name: found.get(member.name) for member in dataclasses.fields(kind)}


class DataclassView(Described):
    """A proxy for a dataclass argument, which binds each member when the kernel first reads it.

    Methods and properties receive the proxy as `self`, so the members that they read are bound too.
    """

    _kind = "dataclass"

    def __init__(self, bind: Callable[[Path, Any, Any], Any], path: Path, value: Any) -> None:
        self.__bind, self.__path, self.__value = bind, path, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__value)

    def __getattr__(self, name: str) -> Any:
        kind, path = type(self.__value), self.__path.then(name)
        annotations = _member_annotations(kind)  # type: ignore[arg-type]
        # A method or a property is bound to the proxy. A cached property is read like a member.
        if name not in annotations:
            shared = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
            if hasattr(shared, "__get__") and not isinstance(shared, functools.cached_property):
                return shared.__get__(self, kind)  # type: ignore[union-attr]
        annotation = annotations.get(name)
        # Without its annotation, a `Final` member is bound as a guarded constant.
        member = self.__bind(path, None if _is_final(annotation) else annotation, getattr(self.__value, name))
        vars(self)[name] = member  # Later reads find the member without calling `__getattr__`.
        return member


def _is_final(annotation: Any) -> bool:
    return annotation is typing.Final or typing.get_origin(annotation) is typing.Final


def is_final_member(owner: Any, name: str) -> bool:
    """Returns whether `owner` is a dataclass that declares the member as `Final`, which makes it a constant."""
    return is_dataclass_instance(owner) and _is_final(_member_annotations(owner.__class__).get(name))
