"""Guards: the facts about its arguments that a translation relies on. A launch plan has a step that checks each."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from quadrants._frontend.paths import Apply, Item, Path
from quadrants._frontend.templates import template_key
from quadrants._storage.tensor import Tensor

_IMMUTABLE = (type(None), bool, int, float, str, bytes)


class HasType(NamedTuple):
    """A guard that the object at `path` has exactly this class."""

    path: Path
    kind: type


class HasKey(NamedTuple):
    """A guard that the object at `path` is the same compile-time constant, as `template_key` defines that."""

    path: Path
    key: Hashable
    example: tuple[Any, ...] = ()  # If not empty, one immutable object that has this key. Comparing with it is quicker.


class SameObject(NamedTuple):
    """A guard that two paths lead to the same object, so that it does not matter which path the program meant."""

    path: Path
    other: Path


Guard = HasType | HasKey | SameObject


def guards_of_constant(path: Path, value: Any, watched: list[Any]) -> Iterator[Guard]:
    """Yields guards that all hold if the object at `path` is the same constant as `value`.

    A list or a tuple gets a guard for each item, since those are quicker to check than one key for the whole. Each
    object that a guard knows by its id is appended to `watched`, as in `template_key`.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        yield HasType(path, kind)
        yield from guards_of_constant(path.then(Apply(len)), len(value), watched)
        for number, item in enumerate(value):
            yield from guards_of_constant(path.then(Item(number)), item, watched)
    # A tensor that wraps a field counts as that field.
    elif isinstance(value, Tensor) and value._impl._is_fixed:
        yield HasType(path, kind)
        yield from guards_of_constant(path.then("_impl"), value._impl, watched)
    else:
        is_immutable = kind in _IMMUTABLE or isinstance(value, (np.integer, np.floating, np.bool_))
        yield HasKey(path, template_key(value, watched), (value,) if is_immutable else ())
