"""Prototypes: what the launches of one kernel on the same arrays have in common, which is worked out once."""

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

_MOST_PREPARED = 1 << 12  # For each kernel.


class LaunchFootprint(NamedTuple):
    written: Parts  # By the launch.
    needed: Parts  # By its adjoint.


class PreparedLaunch:
    """It holds no argument and no log. `adjoint` is None if the launches pass no gradient on."""

    def __init__(self, operands: Operands, grads: Grads, is_differentiated: bool, is_taped: bool = True) -> None:
        self.operands, self.grads = operands, grads
        self.adjoint = Adjoint(operands, grads, is_taped) if is_differentiated and any(grads) else None
        self.has_foreign = any(variable.is_foreign for variable in operands.variables)
        self.needed_companions = list(self.adjoint.needed_companions()) if self.adjoint and is_taped else []
        self.watchers: list[Any] = []
        self._footprints: dict[Hashable, LaunchFootprint] = {}

    def footprint(self, call: CallValues) -> LaunchFootprint:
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
    """A prototype keeps its arrays and these companions, and so their ids. It is kept until an owner of one dies."""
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
