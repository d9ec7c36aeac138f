"""Notice of an object's death, so that code which knows it by identity is never given another at the same address.

Most objects allow a weak reference. The others, such as those with `__slots__`, are held here, and are let go once
nothing else refers to them.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any


class _WeakrefTarget:
    """Stands in for an object that allows no weak reference: it dies when the object has no other owner."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def references(self) -> int:
        return sys.getrefcount(self.thing)


_targets: dict[int, _WeakrefTarget] = {}
_SOLE_OWNER = _WeakrefTarget(object()).references()


def watch(things: Iterable[Any], on_death: Callable[[Any], None]) -> list[Any]:
    """Calls `on_death` when one of `things` dies, for as long as the result is kept."""
    release_unused()
    return [weakref.ref(_weakly_referable(thing), on_death) for thing in things]


def _weakly_referable(thing: Any) -> Any:
    return thing if type(thing).__weakrefoffset__ else _targets.setdefault(id(thing), _WeakrefTarget(thing))


def release_unused() -> None:
    for address, target in list(_targets.items()):
        if target.references() <= _SOLE_OWNER:
            _targets.pop(address, None)


def _on_collection(phase: str, details: dict[str, int]) -> None:
    if details["generation"] == 2:
        release_unused()


gc.callbacks.append(_on_collection)
