"""Keys for compile-time arguments. Two templates share a translation if their keys are equal."""

import struct
from collections.abc import Hashable
from types import MethodType
from typing import Any

import numpy as np

from quadrants._frontend.introspection import attributes
from quadrants._lang.matrix import Matrix
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.struct import Struct
from quadrants._storage.tensor import Tensor

_BY_VALUE = frozenset({int, bool, str, bytes, type(None), MatrixType, np.dtypes.VoidDType})
_COMPOSITE = (float, np.generic, range, Tensor, Matrix, MethodType, tuple, list, frozenset, dict, Struct)
_AS_PYTHON = frozenset({np.int64, np.float64, np.bool_})  # Narrower NumPy scalars round or wrap in `qd.static`.
_WITHOUT_ATTRIBUTES = frozenset({float, tuple, list, dict})


def template_key(
    value: Any, watched: list[Any], opened: tuple[int, ...] | None = None, is_for_func: bool = False
) -> Hashable:
    """Returns the key of a template. Values and containers count by type and contents, so 1, 1.0 and True differ.

    Other objects count by identity. They are appended to `watched`, since the key is valid only for as long as they
    live. Only `state_key` passes `opened`, which makes comparable objects count by their attributes. It holds the ids
    of the enclosing objects, so that a cycle ends.

    If `is_for_func`, an object through which a launch may pass arrays or numbers counts by identity too. A kernel takes
    those anew at each launch, but a func's code refers to the ones that it was traced with.
    """
    kind: Any = type(value)
    if kind in _BY_VALUE:
        return kind, value
    if kind in _AS_PYTHON:
        return template_key(value.item(), watched)
    if isinstance(value, _COMPOSITE) and not (is_for_func and _may_bring_inputs(value)):
        return kind, *_summary(value), *[template_key(part, watched, opened, is_for_func) for part in _parts(value)]
    if opened is not None and id(value) not in opened and is_comparable(value):
        # A class that is written in C shows its state only through `==` and `repr`.
        state = attributes(value)
        return kind, hash(value), template_key(state, watched, (*opened, id(value))) if state else (value, repr(value))
    watched.append(value)
    return id(value)


def state_key(value: Any, watched: list[Any]) -> Hashable:
    """Returns a key like that of `template_key`, in which a comparable object counts by its class, hash and attributes.

    The object's `__eq__` is not trusted, since it may ignore an attribute that a kernel reads, and takes 1 for 1.0.
    """
    return template_key(value, watched, ())


def is_comparable(value: Any) -> bool:
    """Returns whether the class of `value` defines both `__eq__` and `__hash__`, and this object can be hashed."""
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or kind.__hash__ is object.__hash__:
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _may_bring_inputs(value: Any) -> bool:
    """Returns whether a launch may take an array or a number from this composite value.

    That is so for a tensor, and for a subclass of a container, such as a named tuple, whose attributes
    `template_primitives=False` reads at each launch.
    """
    return isinstance(value, (Tensor, tuple, list, dict)) and type(value) not in _WITHOUT_ATTRIBUTES


def _summary(value: Any) -> tuple[Hashable, ...]:
    """Returns what identifies a composite value, apart from its parts."""
    if isinstance(value, float):
        return (struct.pack("d", value),)  # Bits are compared, since 0.0 == -0.0 and NaN != NaN.
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, range):
        return value.start, value.stop, value.step
    if isinstance(value, Matrix):
        return value.shape, value._type
    if isinstance(value, Tensor) and not value._impl._is_fixed:  # Each launch brings the memory and the extents.
        return value._impl._form, value.has_grad(), value.has_dual()
    return ()


def _parts(value: Any) -> Any:
    """Returns the objects inside a composite value that its key must cover."""
    if isinstance(value, Tensor):
        return [value._impl] if value._impl._is_fixed else []
    if isinstance(value, Matrix):
        return value._entries
    if isinstance(value, Struct):
        return value._struct_type, value._members
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    parts: Any = ()
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, (tuple, list, frozenset)):
        parts = value
    # The second test holds if the value has no `__dict__`, or is a dict that serves as its own `__dict__`.
    if type(value) in _WITHOUT_ATTRIBUTES or getattr(value, "__dict__", value) is value:
        return parts
    return *parts, vars(value)
