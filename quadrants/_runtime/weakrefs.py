"""Weak references to any object, including objects that Python cannot refer to weakly.

Keys and guards compare some objects by `id`. Python reuses the address of a dead object, so such a key must be dropped
when its object dies. Most objects allow a weak reference, which reports the death. The others, such as those with
`__slots__`, are kept alive here until their reference count shows that nothing else refers to them.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any


class _WeakrefTarget:
    """A proxy that is referred to weakly in place of an object that allows no weak reference.

    `release_unused` drops the proxy, which fires its weak references, once the proxy is the object's only owner.
    """

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def references(self) -> int:
        return sys.getrefcount(self.thing)


# The keys are the identities of the objects.
_targets: dict[int, _WeakrefTarget] = {}
# The reference count that `references` reports for an object that only its proxy refers to.
_SOLE_OWNER = _WeakrefTarget(object()).references()


def watch(things: Iterable[Any], on_death: Callable[[Any], None]) -> list[Any]:
    """Returns weak references that call `on_death` when one of `things` dies. The caller must keep the result."""
    release_unused()
    return [weakref.ref(_weakly_referable(thing), on_death) for thing in things]


def _weakly_referable(thing: Any) -> Any:
    return thing if type(thing).__weakrefoffset__ else _targets.setdefault(id(thing), _WeakrefTarget(thing))


def release_unused() -> None:
    """Drops each proxy that is the last owner of its object."""
    for address, target in list(_targets.items()):
        if target.references() <= _SOLE_OWNER:
            _targets.pop(address, None)


def _on_collection(phase: str, details: dict[str, int]) -> None:
    """Looks for unused proxies at each full garbage collection."""
    if details["generation"] == 2:
        release_unused()


gc.callbacks.append(_on_collection)
