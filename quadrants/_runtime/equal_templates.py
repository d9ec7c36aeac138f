"""Shares specialisations between templates that are equal, but are not the same object.

A family's key compares most objects by identity, so a program that passes a new `Params(dt=0.1)` at each call would
translate the kernel each time. If the template's class defines `__eq__` and `__hash__`, an earlier translation is
reused instead, provided that nothing which that translation read has changed since.
"""

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from quadrants._config import Config
from quadrants._frontend.snapshot import Snapshot
from quadrants._frontend.templates import state_key
from quadrants._runtime import weakrefs
from quadrants._runtime.specialisation import Specialisation

# The limit is for each kernel. An entry outlives its templates, since the program may yet create equal ones.
_MOST_ENTRIES = 256


class _TemplateRecord(NamedTuple):
    """The conditions under which a specialisation may be reused."""

    key: Hashable
    snapshot: Snapshot
    watchers: list[Any]


def equality_key(templates: Sequence[Any], config: Config, watched: list[Any]) -> Hashable:
    """Returns a key that is the same for equal templates. It covers the options too, since `qd.cfg` can change them."""
    return repr(config), state_key(tuple(templates), watched)


class EqualTemplateCache:
    """The specialisations of one kernel that were made for templates whose classes define `__eq__` and `__hash__`."""

    def __init__(self) -> None:
        self._entries: dict[Specialisation, _TemplateRecord] = {}

    def add(self, key: Hashable, snapshot: Snapshot, specialisation: Specialisation) -> None:
        """Remembers a specialisation, until it is evicted or an object that `snapshot` knows by identity dies."""
        on_death = functools.partial(_discard, weakref.ref(self), weakref.ref(specialisation))
        self._entries[specialisation] = _TemplateRecord(key, snapshot, weakrefs.watch(snapshot.watched, on_death))
        # The list would keep the watched objects alive.
        snapshot.watched.clear()
        specialisation.caches.add(self)
        for oldest in list(self._entries)[:-_MOST_ENTRIES]:
            self.discard(oldest)

    def discard(self, specialisation: Specialisation) -> None:
        self._entries.pop(specialisation, None)

    def candidates(self, key: Hashable, arguments: Sequence[Any]) -> Iterator[Specialisation]:
        """Yields the specialisations that translating for `arguments` would produce again, if their guards hold."""
        for specialisation, entry in list(self._entries.items()):
            if entry.key == key and entry.snapshot.is_current(arguments):
                yield specialisation


def _discard(owner: "weakref.ref[EqualTemplateCache]", member: "weakref.ref[Specialisation]", dead: object) -> None:
    """Removes a specialisation from a cache. This callback of a weak reference must keep neither of them alive."""
    if (cache := owner()) and (specialisation := member()):
        cache.discard(specialisation)
