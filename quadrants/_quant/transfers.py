"""The kernels with which Python fills and copies quantised fields. They are the last four functions here.

NumPy takes a pass over memory for each step of an encoding, so for a large field, compiling a kernel is faster. A
sparse field needs a kernel too, since it may be too large for a NumPy array, and a copy must activate its cells.
"""

import math
from typing import Any

from quadrants import _hooks, _session
from quadrants._config import Arch
from quadrants._lang.annotations import NDArray, Template
from quadrants._lang.arrays import index_list
from quadrants._lang.dtypes import i64
from quadrants._lang.functions import cast
from quadrants._lang.iteration import grouped, static
from quadrants._lang.matrix import Matrix, make

LEAST_FOR_KERNEL = 1 << 20  # NumPy encodes this many scalars in the time that compiling takes.


def is_large(field: Any) -> bool:
    """Returns whether a field should be copied by a kernel, which depends mainly on its size.

    The answer is no on the interpreter, which is slower than NumPy, and under a tape, which would keep the launch's
    arrays.
    """
    is_compiled = _session.config().arch is not Arch.python and not _hooks.intercepting
    return is_compiled and math.prod(field.shape + field._element_shape) >= LEAST_FOR_KERNEL


def _moved(index: Matrix, source: Any, target: Any) -> list[Any]:
    """Converts an index of `source` to the same element's in `target`. None stands for a plain array."""
    old, new = ((field is not None and field._offset) or (0,) * index.n for field in (source, target))
    return [each - before + after for each, before, after in zip(index_list(index), old, new)]


def _element(field: Any, array: Any, index: list[Any]) -> Any:
    """Loads an element for `field` from an array whose last axis runs over the entries of an element."""
    entries = [array[index, k] for k in range(math.prod(field._element_shape))]
    return make(entries, field._element_shape) if field._element_shape else entries[0]


def _entries(element: Any) -> list[Any]:
    return element._entries if isinstance(element, Matrix) else [element]


def _converted(value: Any, source: Any, target: Any) -> Any:
    """Casts a value to the compute type of `target`. A negative float wraps only by way of a signed integer."""
    return cast(cast(value, i64) if source._type.is_float and target._type.is_integer else value, target._type)


def fill_elements(field: Template, element: NDArray) -> None:
    for index in grouped(field):
        field[index] = _element(field, element, static([]))  # type: ignore[index]


def encode_elements(field: Template, array: NDArray) -> None:
    for index in grouped(field):
        field[index] = _element(field, array, _moved(index, field, None))  # type: ignore[index]


def decode_elements(field: Template, array: NDArray) -> None:
    for index in grouped(field):
        for k, entry in static(enumerate(_entries(field[index]))):  # type: ignore[index]
            array[_moved(index, field, None), k] = entry  # type: ignore[index]


def copy_elements(target: Template, source: Template) -> None:
    for index in grouped(source):
        target[_moved(index, source, target)] = _converted(source[index], source, target)  # type: ignore[index]
