"""The two checks that a tape offers: `validation`, of the global data access rule, and `grad_check`."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from quadrants._ad.events import Segment, WriteEvent
from quadrants._ad.history import OriginalContents
from quadrants._ad.launches import Operands, workspace_input
from quadrants._ad.variables import ArrayVariable, allocate, variable_of
from quadrants._errors import QuadrantsAssertionError
from quadrants._lang.values import describe
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage import memory
from quadrants._storage.base import Storage
from quadrants._storage.struct_storage import StructStorage
from quadrants._storage.tensor import unwrap
from quadrants_codegen.autodiff.validation import with_validation
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.types import f64, i32

# The steps of the finite differences, relative to the largest value. A large step may cross a kink, and a small one
# suffers from rounding.
_STEPS = (1e-4, 1e-6, 1e-8)
# The relative difference within which a gradient agrees at once.
_TOLERANCE = 0.01
# A gradient may differ from a finite difference by this many times the estimate of the difference's own error.
_MARGIN = 4


class AccessRuleValidator:
    """Implements `Tape(validation=True)`. For each array with a gradient, it marks the cells that have been read."""

    def __init__(self) -> None:
        self._marks: dict[Hashable, ArrayVariable] = {}

    def watch(
        self, operands: Operands, grads: list[ArrayVariable | None]
    ) -> tuple[Operands, list[ArrayVariable | None]]:
        """Returns the operands of a kernel that also checks the rule, and their gradients. The marks have none."""
        watched = [number for number, grad in enumerate(grads) if grad]

        def make() -> Specialisation:
            arrays = [operands.kernel.buffers[number] for number in watched]
            marks = {array: Buffer(f"{array.name}.read", i32, Space.GLOBAL, array.shape) for array in arrays}
            inputs = {buffer: workspace_input(buffer) for buffer in marks.values()}
            return operands.specialise(with_validation(operands.kernel, marks), inputs)

        checking = operands.derive(("validation", *watched), make)
        variables = list(operands.variables)
        for number, source in zip(watched, checking.translation.arrays[len(variables) :]):
            if (view_id := variables[number].view_id) not in self._marks:
                self._marks[view_id] = ArrayVariable(allocate(i32, variables[number].value.shape, True), source.form)
            variables.append(self._marks[view_id])
        return Operands(checking, variables, operands.has_tangents), grads + [None] * len(watched)


def check_gradients(
    arrays: Sequence[Any], loss: ArrayVariable, segments: Sequence[Segment], final: OriginalContents
) -> None:
    """Compares each gradient, along a random direction, with central differences of the recorded launches."""
    if loss.form.type is not f64:
        raise QuadrantsAssertionError(f"grad_check needs a loss of f64, since {loss.form.type} rounds too much.")

    def loss_at(variable: ArrayVariable, values: Any) -> float:
        """Returns the loss that the recorded events give if the array holds `values`, and then rewinds them."""
        memory.write(memory.window(variable.value, [(0, extent) for extent in np.shape(values)]), np.asarray(values))
        for event in (event for segment in segments for event in segment.events):
            event.repeat_plainly()
        found = float(memory.read(loss.value).sum())
        for segment in reversed(segments):
            segment.rewind(final)
        return found

    def check(array: Any, number: int) -> None:
        """Raises an error if one array's gradient is wrong. `number` is its position in the user's list."""
        if not isinstance(array, Storage) or not array.has_grad():
            raise QuadrantsAssertionError(
                f"grad_check takes fields and ndarrays with gradients, not {describe(array)}."
            )
        variable = variable_of(array)
        name = f"`{array._name}`" if array._name else f"array {number}"
        writes = (event for segment in segments for event in segment.events if isinstance(event, WriteEvent))
        if any(not write.grad and write.written[0][0].view_id == variable.part(())[0].view_id for write in writes):
            raise QuadrantsAssertionError(f"grad_check cannot vary {name}, which is written from Python in the block.")
        final.save(variable, variable.whole)
        box = variable.in_use(variable.whole)
        window = memory.window(variable.value, box)
        values = memory.read(window).copy()
        direction = np.random.default_rng(number).uniform(-1, 1, values.shape)
        if variable.sparse:
            variable.sparse.clear_inactive(direction)
        claimed = float((memory.read(memory.window(array.grad._live(), box)) * direction).sum())
        scale = max(1.0, float(abs(values).max(initial=0)))
        slope = _contrary_slope(lambda step: loss_at(variable, values + step * direction), scale, claimed)
        memory.write(window, values)
        if slope is not None:
            raise QuadrantsAssertionError(
                f"grad_check: along a random direction, the gradient of {name} gives a slope of {claimed:.6g}, but "
                f"finite differences give {slope:.6g}."
            )
        print(f"grad_check: the gradient of {name} agrees with finite differences.")

    for number, array in enumerate(map(unwrap, arrays)):
        floats = [m for m in array._member_fields() if m._type.is_float] if isinstance(array, StructStorage) else []
        for member in floats or [array]:
            check(member, number)


def _contrary_slope(function: Callable[[float], float], scale: float, claimed: float) -> float | None:
    """Returns the function's slope at 0 if central differences contradict `claimed`, and otherwise None.

    The steps of the differences are relative to `scale`.
    """
    estimates = []
    for step in (step * scale for step in _STEPS):
        above, below = function(step), function(-step)
        slope = (above - below) / (2 * step)
        if abs(slope - claimed) < _TOLERANCE * abs(claimed):
            return None
        # A slope near zero has no relative error to judge by, and a step that rounding swallows gives zero too.
        rounding = math.ulp(max(abs(above), abs(below))) / step
        error = abs(slope - (function(step / 2) - function(-step / 2)) / step) + rounding
        estimates.append((math.inf if math.isnan(error) else error, slope))
    error, slope = min(estimates)
    return None if abs(slope - claimed) <= _MARGIN * error < math.inf else slope
