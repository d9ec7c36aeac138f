"""A fast path for launching one specialisation many times on the same arrays, as automatic differentiation does."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from quadrants._devices.base import Array, PartialLaunch
from quadrants._runtime import observers
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.specialisation import Specialisation


class CallValues(NamedTuple):
    """The inputs of a launch other than its arrays."""

    scalars: list[int]
    arguments: Sequence[Any]
    seed: int


class PreboundLauncher:
    """Launches a specialisation on fixed arrays, which it examines only at first.

    The first two launches take the ordinary path, and later ones skip its checks. `arrays` are those of the kernel's
    first buffers. Each launch supplies the remaining arrays, which must be contiguous and overlap nothing.
    """

    def __init__(self, specialisation: Specialisation, arrays: list[Array]) -> None:
        self._specialisation, self._arrays = specialisation, arrays
        self._launches = 0
        self._partial: PartialLaunch | None = None

    def launch(self, call: CallValues, more: Sequence[Array] = ()) -> Any:
        """Launches with the fixed arrays followed by `more`, and returns the kernel's result."""
        specialisation = self._specialisation
        if self._partial and not observers.active:
            return specialisation.result(self._partial(call.scalars, more, call.seed))
        arrays = [*self._arrays, *more]
        result = specialisation.launch(BoundArguments(call.scalars, arrays, call.arguments, seed=call.seed))
        self._launches += 1
        # A launcher that is used only once would not repay the work of binding the arrays.
        if self._launches == 2 and specialisation.only_runs_program:
            # An array that has to be copied needs the ordinary path at every launch.
            if all(map(operator.is_, specialisation.usable(arrays), arrays)):
                program = specialisation.program(specialisation.variant(arrays))
                self._partial = program.partial(specialisation.module, self._arrays)
        return result
