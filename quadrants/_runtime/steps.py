"""The kinds of step in a launch plan.

A step acts on the object whose number is `source`. It either produces a new object, or is a guard, which returns None
if it holds and `MISMATCH` if it fails.

The method `run` is the definition of a step. The native executor has a fast path for the common kinds of object, and
calls `run` for all others.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quadrants import _missing_dtypes
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeTypeError, QuadrantsTypeError
from quadrants._frontend.templates import template_key
from quadrants._lang.dtypes import ValueType
from quadrants._lang.promotion import type_to_hold
from quadrants._lang.struct import COLLECTIONS
from quadrants._lang.values import NUMBERS, describe, noun
from quadrants._storage.foreign import array_and_form
from quadrants._storage.forms import ArrayForm
from quadrants_codegen.ir.types import Type

MISMATCH: Any = object()  # A step returns this if the plan does not fit the arguments.

_PACKERS = {bits: struct.Struct(f"<{letter}").pack for bits, letter in ((16, "e"), (32, "f"), (64, "d"))}
# Floats below this size fit every float type. `struct` packs them much more quickly than NumPy, but it refuses a value
# that overflows.
_SAFE_FLOAT = 65504.0

Objects = Sequence[Any]  # The tuple of arguments, followed by the result of each earlier step.


class GetAttribute(NamedTuple):
    """Produces the object's attribute `name`."""

    source: int
    name: str

    def run(self, value: Any, objects: Objects = ()) -> Any:
        return getattr(value, self.name)


class GetItem(NamedTuple):
    """Produces the object's item `key`."""

    source: int
    key: Any

    def run(self, value: Any, objects: Objects = ()) -> Any:
        return value[self.key]


class CallFunction(NamedTuple):
    """Produces the result of calling `function` on the object."""

    source: int
    function: Callable[[Any], Any]

    def run(self, value: Any, objects: Objects = ()) -> Any:
        return self.function(value)


class CheckType(NamedTuple):
    """Guards that the object's class is exactly `kind`."""

    source: int
    kind: type

    def run(self, value: Any, objects: Objects = ()) -> Any:
        return None if type(value) is self.kind else MISMATCH


class CheckKey(NamedTuple):
    """Guards that the object has the template key `key`."""

    source: int
    key: Hashable
    example: Any  # See `HasKey`.

    def run(self, value: Any, objects: Objects = ()) -> Any:
        return None if template_key(value, []) == self.key else MISMATCH


class CheckSame(NamedTuple):
    """Guards that the object is identical to the object whose number is `other`."""

    source: int
    other: int

    def run(self, value: Any, objects: Objects = ()) -> Any:
        return None if value is objects[self.other] else MISMATCH


class TakeArray(NamedTuple):
    """Produces the array for the kernel's buffer `number`, and guards that it has the expected form."""

    source: int
    number: int
    form: ArrayForm
    element_rank: int
    captured: Array | None

    def run(self, value: Any, objects: Objects = ()) -> Any:
        if self.captured is not None:
            return self.captured
        try:
            found = array_and_form(value, self.element_rank)
        # The kernel is translated again, which accepts a record array and refuses anything else with the argument's
        # name.
        except QuadrantsRuntimeTypeError:
            return MISMATCH
        return found[0] if found and found[1] == self.form else MISMATCH


class GetLeaves(NamedTuple):
    """Produces the list of the numbers in a vector, a matrix, a struct or a tuple."""

    source: int
    name: str
    type: ValueType

    def run(self, value: Any, objects: Objects = ()) -> Any:
        try:
            return self.type._flatten(value)
        except QuadrantsTypeError as error:
            if isinstance(value, COLLECTIONS):
                raise QuadrantsRuntimeTypeError(f"`{self.name}` does not fit its annotation. {error}") from None
            raise _wrong_value(self.name, self.type, value) from None


class TakeNumber(NamedTuple):
    """Produces the bits of the kernel's scalar `number`. If `is_inferred`, it also guards the value's type."""

    source: int
    number: int
    name: str
    type: Type
    is_inferred: bool

    def run(self, value: Any, objects: Objects = ()) -> Any:
        """Converts a number to the bits of `type`. Raises an error if `value` is no number, or does not fit."""
        name, type = self.name, self.type
        if self.is_inferred and type_to_hold(value) is not type:
            return MISMATCH
        if type.is_float and value.__class__ is float and -_SAFE_FLOAT < value < _SAFE_FLOAT:
            return int.from_bytes(_PACKERS[type.bits](value), "little")
        if not isinstance(value, NUMBERS):
            raise _wrong_value(name, type, value)
        if type.is_float:
            try:
                return type.to_bits(type.convert(value))
            except OverflowError:
                raise QuadrantsRuntimeTypeError(f"`{name}` is too large for {type}.") from None
        if isinstance(value, (float, np.floating)):
            raise QuadrantsRuntimeTypeError(
                f"`{name}` must be {noun(type)}, not {value.__class__.__name__}. Convert it, or change the annotation."
            )
        if type.bits == 1:
            return int(bool(value))
        # An integer is accepted if it fits as either a signed or an unsigned number of this width.
        if not -(1 << type.bits - 1) <= int(value) < 1 << type.bits:
            raise QuadrantsRuntimeTypeError(
                f"`{name}` is {value}, which does not fit in {type}. Annotate a wider type."
            )
        return int(value) % (1 << type.bits)


def _wrong_value(name: str, type: ValueType | Type, value: Any) -> Exception:
    advice = "" if isinstance(value, (np.ndarray, *NUMBERS)) else _missing_dtypes.for_value(value)
    wanted = noun(type) if isinstance(type, Type) else type
    return QuadrantsRuntimeTypeError(f"`{name}` must be {wanted}, not {describe(value)}.{advice}")


PlanStep = GetAttribute | GetItem | CallFunction | CheckType | CheckKey | CheckSame | TakeArray | GetLeaves | TakeNumber
