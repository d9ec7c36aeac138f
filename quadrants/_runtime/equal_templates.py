"""Sharing specialisations between templates that are equal, but are not the same object."""

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from quadrants._config import Config
from quadrants._frontend.snapshot import Snapshot
from quadrants._frontend.templates import state_key
from quadrants._runtime import weakrefs
from quadrants._runtime.specialisation import Specialisation

_MOST_ENTRIES = 256  # For one kernel. An entry outlives its templates, since an equal one may yet be made.


class _TemplateRecord(NamedTuple):
    key: Hashable
    snapshot: Snapshot
    watchers: list[Any]


def equality_key(templates: Sequence[Any], config: Config, watched: list[Any]) -> Hashable:
    """Equal templates have the same key. The options count too, since `qd.cfg` can change them."""
    return repr(config), state_key(tuple(templates), watched)


class EqualTemplateCache:
    """The specialisations of one kernel that were made for comparable templates."""

    def __init__(self) -> None:
        self._entries: dict[Specialisation, _TemplateRecord] = {}

    def add(self, key: Hashable, snapshot: Snapshot, specialisation: Specialisation) -> None:
        on_death = functools.partial(_discard, weakref.ref(self), weakref.ref(specialisation))
        self._entries[specialisation] = _TemplateRecord(key, snapshot, weakrefs.watch(snapshot.watched, on_death))
        snapshot.watched.clear()
        specialisation.caches.add(self)
        for oldest in list(self._entries)[:-_MOST_ENTRIES]:
            self.discard(oldest)

    def discard(self, specialisation: Specialisation) -> None:
        self._entries.pop(specialisation, None)

    def candidates(self, key: Hashable, arguments: Sequence[Any]) -> Iterator[Specialisation]:
        """Those that translating for `arguments` would give again, provided that their guards hold."""
        for specialisation, entry in list(self._entries.items()):
            if entry.key == key and entry.snapshot.is_current(arguments):
                yield specialisation


def _discard(owner: "weakref.ref[EqualTemplateCache]", member: "weakref.ref[Specialisation]", dead: object) -> None:
    if (cache := owner()) and (specialisation := member()):
        cache.discard(specialisation)
