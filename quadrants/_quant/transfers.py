"""The kernels that fill and copy quantised fields from Python.

NumPy takes a pass over memory for each step of an encoding, so a large field is worth the time to compile a kernel. A
sparse field needs one, since it may be too large to stand in a NumPy array, and a copy must activate its cells.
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

LEAST_FOR_KERNEL = 1 << 20  # Scalars. NumPy encodes this many in the time that compiling takes.


def is_large(field: Any) -> bool:
    """The interpreter is slower than NumPy, and a tape would keep the arrays of a launch."""
    is_compiled = _session.config().arch is not Arch.python and not _hooks.intercepting
    return is_compiled and math.prod(field.shape + field._element_shape) >= LEAST_FOR_KERNEL


def _moved(index: Matrix, source: Any, target: Any) -> list[Any]:
    """The same element's indices in `target`. None stands for an array, which has no offset."""
    old, new = ((field is not None and field._offset) or (0,) * index.n for field in (source, target))
    return [each - before + after for each, before, after in zip(index_list(index), old, new)]


def _element(field: Any, array: Any, index: list[Any]) -> Any:
    """The array has a last axis over the entries of an element."""
    entries = [array[index, k] for k in range(math.prod(field._element_shape))]
    return make(entries, field._element_shape) if field._element_shape else entries[0]


def _entries(element: Any) -> list[Any]:
    return element._entries if isinstance(element, Matrix) else [element]


def _converted(value: Any, source: Any, target: Any) -> Any:
    """A negative float wraps only by way of a signed integer."""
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
