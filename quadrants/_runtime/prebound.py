"""Repeated launches of one specialisation on the same arrays, which are then examined only once."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from quadrants._devices.base import Array, PartialLaunch
from quadrants._runtime import observers
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.specialisation import Specialisation


class CallValues(NamedTuple):
    """What a launch has beside its arrays."""

    scalars: list[int]
    arguments: Sequence[Any]
    seed: int


class PreboundLauncher:
    """Launches a kernel on fixed arrays. The first two launches take the ordinary path, and later ones skip its checks.

    `arrays` are those of the kernel's first buffers. Each launch brings the rest, packed and overlapping nothing.
    """

    def __init__(self, specialisation: Specialisation, arrays: list[Array]) -> None:
        self._specialisation, self._arrays, self._launches = specialisation, arrays, 0
        self._partial: PartialLaunch | None = None

    def launch(self, call: CallValues, more: Sequence[Array] = ()) -> Any:
        specialisation = self._specialisation
        if self._partial and not observers.active:
            return specialisation.result(self._partial(call.scalars, more, call.seed))
        arrays = [*self._arrays, *more]
        result = specialisation.launch(BoundArguments(call.scalars, arrays, call.arguments, seed=call.seed))
        self._launches += 1
        if self._launches == 2 and specialisation.is_plain:
            if all(map(operator.is_, specialisation.usable(arrays), arrays)):
                program = specialisation.program(specialisation.variant(arrays))
                self._partial = program.partial(specialisation.module, self._arrays)
        return result
