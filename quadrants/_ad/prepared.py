"""Caches what the launches of one kernel on the same arrays have in common, since a simulation repeats them."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from quadrants._ad.adjoints import Adjoint, Grads
from quadrants._ad.launches import KEPT_SHAPES, Operands, Parts
from quadrants._runtime import weakrefs
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage.base import Storage
from quadrants._storage.tensor import unwrap

_MOST_PREPARED = 1 << 12  # The size of each kernel's cache.


class LaunchFootprint(NamedTuple):
    """The cells that a launch may write, and those that its adjoint reads."""

    written: Parts
    needed: Parts


class PreparedLaunch:
    """All that a tape or forward mode needs for a launch, apart from its scalars.

    It holds no Python argument and no log, so it can serve many launches. `adjoint` is None if they pass no gradient
    on.
    """

    def __init__(self, operands: Operands, grads: Grads, is_differentiated: bool, is_taped: bool = True) -> None:
        self.operands, self.grads = operands, grads
        self.adjoint = Adjoint(operands, grads, is_taped) if is_differentiated and any(grads) else None
        self.has_foreign = any(variable.is_foreign for variable in operands.variables)
        self.needed_companions = list(self.adjoint.needed_companions()) if self.adjoint and is_taped else []
        # The weak references that drop this launch from the cache when the owner of an array dies.
        self.watchers: list[Any] = []
        self._footprints: dict[Hashable, LaunchFootprint] = {}

    def footprint(self, call: CallValues) -> LaunchFootprint:
        """Returns the footprint of a launch, which is cached by the launch's integer arguments."""
        operands, adjoint = self.operands, self.adjoint
        if not (found := self._footprints.get(key := operands.integers(call.scalars))):
            if len(self._footprints) >= KEPT_SHAPES:
                self._footprints.clear()
            boxes = operands.boxes(call).written, adjoint.needed(call) if adjoint else []
            found = self._footprints[key] = LaunchFootprint(*map(operands.parts, boxes))
        return found


def prepared_launch(
    specialisation: Specialisation,
    bound: BoundArguments,
    kind: Hashable,
    make: Callable[[Specialisation], PreparedLaunch],
    companion: str = "grad",
) -> PreparedLaunch:
    """Returns the cached `PreparedLaunch` for these arrays, or else one that `make` returns.

    `kind` tells apart the callers that prepare a launch in different ways, and `companion` is "grad" or "dual". The key
    also has the ids of the arrays and of those companions. The ids stay valid, since the entry keeps the arrays alive.
    The entry is dropped when the owner of one of them dies. A launch on another library's array is never cached.
    """
    kept, companions = specialisation.derived.setdefault("prepared", {}), specialisation.companions(bound, companion)
    key = kind, companion, *map(id, bound.arrays), *[id(getattr(each, "_array", each)) for each in companions]
    if not (prepared := kept.get(key)):
        prepared = make(weakref.proxy(specialisation))  # A cycle would keep the memory until the collector runs.
        if not prepared.has_foreign:
            if len(kept) >= _MOST_PREPARED:
                kept.clear()
            owners = [*map(unwrap, specialisation.plan.owners(bound)), *companions]
            forget = functools.partial(_forget, weakref.ref(specialisation), key)
            prepared.watchers = weakrefs.watch([each for each in owners if isinstance(each, Storage)], forget)
            kept[key] = prepared
    return prepared  # type: ignore[no-any-return]


def _forget(reference: "weakref.ref[Specialisation]", key: Hashable, dead: object) -> None:
    if specialisation := reference():
        specialisation.derived["prepared"].pop(key, None)
