"""The quantised types as users see them, and the functions of `qd.types.quant` that make them."""

import builtins
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quadrants import _session
from quadrants._errors import QuadrantsRuntimeError, QuadrantsTypeError, also
from quadrants._lang.dtypes import PUBLIC, PackedType, ValueType, scalar_type
from quadrants._lang.matrix import checked_shape
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.values import describe
from quadrants._quant.fields import QuantField, QuantMatrixField, QuantScalarField
from quadrants._quant.formats import FRACTION_BITS, FixedFormat, FloatFormat, IntFormat, QuantFormat
from quadrants._services import Services
from quadrants_codegen.ir.types import Type, f32, unsigned

_BadType = also(QuadrantsRuntimeError, ValueError)


@dataclass(frozen=True, repr=False)
class QuantType(PackedType):
    """The type of a quantised scalar, vector or matrix.

    Only a field stores values in it. Elsewhere, as for a member of a struct in a variable, it acts as its compute type.
    """

    _formats: tuple[QuantFormat, ...]  # The format of each entry, row by row.
    _shape: tuple[builtins.int, ...] = ()

    def __repr__(self) -> str:
        shown = self._formats[:1] if len(set(self._formats)) == 1 else self._formats
        entries = ", ".join(map(repr, shown))
        if not self._shape:
            return entries
        return f"{'vector' if len(self._shape) == 1 else 'matrix'}({', '.join(map(str, self._shape))}, {entries})"

    def to_string(self) -> str:
        return repr(self)

    @property
    def _computed(self) -> ValueType:
        """The ordinary type, of the same shape, in which kernels load and store values."""
        scalar = PUBLIC[self._formats[0].compute]
        return MatrixType(self._shape, scalar) if self._shape else scalar

    def _leaves(self) -> list[Type]:
        return self._computed._leaves()

    def _flatten(self, value: Any) -> list[Any]:
        return self._computed._flatten(value)

    def _assemble(self, leaves: Iterator[Any]) -> Any:
        return self._computed._assemble(leaves)

    def _matrix(self, shape: tuple[Any, ...], dtype: Any) -> "QuantType":
        """Returns a vector or matrix type. `dtype` is this type, or nested lists with a type for each entry."""
        shape = checked_shape(shape)
        given = np.full(shape, self) if dtype is self else np.array(dtype, object)
        if given.shape != shape and (*given.shape, 1) != shape:
            raise _BadType(f"Entries of the shape {shape} need one dtype, or lists of that shape, not {given.shape}.")
        if not all(isinstance(entry, QuantType) and not entry._shape for entry in given.flat):
            raise _BadType(f"If one entry is quantised, each must be a quantised scalar, unlike {dtype}.")
        formats = tuple(entry._formats[0] for entry in given.flat)
        if len({format.compute for format in formats}) > 1:
            raise _BadType(f"The entries of a vector or matrix must have the same compute type, unlike {dtype}.")
        return QuantType(formats, shape)

    def _field(self, name: str, companions: tuple[str, ...], shape: Any) -> QuantField:
        """Returns an unplaced field of this type, and refuses the arguments of `qd.field` that it cannot have."""
        _session.current()
        if companions:
            raise QuadrantsRuntimeError(f"needs_{companions[0]} needs a plain float dtype, not the quantised {self}.")
        if shape is not None:
            raise QuadrantsRuntimeError(
                f"A field of {self} takes no `shape`. Place it in a qd.BitpackedFields, or in a quant_array."
            )
        entries = [QuantScalarField(QuantType((format,)), format, name) for format in self._formats]
        return QuantMatrixField(entries, self._shape, name) if self._shape else entries[0]

    def field(self, shape: Any = None, **kwargs: Any) -> Any:
        """Returns a field of this type. See `qd.field`."""
        return Services.field(self, shape, **kwargs)


def _count(name: str, value: Any, least: builtins.int, most: builtins.int) -> builtins.int:
    """Returns the argument `name` as an int, and raises unless it lies from `least` to `most`."""
    if not hasattr(value, "__index__"):
        raise QuadrantsTypeError(f"`{name}` must be an integer, not {describe(value)}.")
    if not least <= value <= most:
        raise _BadType(f"`{name}` must be from {least} to {most}, not {value}.")
    return operator.index(value)


def int(bits: builtins.int, signed: bool = True, compute: Any = None) -> QuantType:
    """Returns the type of an integer of `bits` bits, which wraps when it is out of range.

    Kernels read it as `compute`, which is by default `int` or its unsigned form.
    """
    default = _session.config().default_ip
    if compute is not None:
        type = scalar_type(compute)
    else:
        type = default if signed else unsigned(default.bits)
    if not type.is_integer:
        raise _BadType(f"A quantised integer is computed in an integer type, not in {type}.")
    return QuantType((IntFormat(_count("bits", bits, 1, 64), bool(signed), type),))


def fixed(
    bits: builtins.int,
    signed: bool = True,
    max_value: builtins.float = 1.0,
    compute: Any = None,
    scale: builtins.float | None = None,
) -> QuantType:
    """Returns the type of a fixed-point number: a multiple of `scale`, whose count takes `bits` bits.

    Without a `scale`, the counts span the values below `max_value`. Kernels read it as `compute`, by default `float`.
    """
    bits, signed = _count("bits", bits, 1, 64), bool(signed)
    type = scalar_type(builtins.float if compute is None else compute)
    if not type.is_float:
        raise _BadType(f"A fixed-point number is computed in a float type, not in {type}.")
    name, given = ("max_value", max_value) if scale is None else ("scale", scale)
    if not 0 < given < math.inf:
        raise _BadType(f"`{name}` must be positive and finite, not {given}.")
    magnitude_bits = bits - 1 if signed else bits
    step = builtins.float(given) / (2**magnitude_bits if scale is None else 1)
    format = FixedFormat(bits, signed, type, step)
    if not (least := builtins.float(np.finfo(format.working.dtype).tiny)) <= step <= 1 / least:
        raise _BadType(f"A step of {step} is beyond the range of {format.working}.")
    return QuantType((format,))


def float(exp: builtins.int, frac: builtins.int, signed: bool = True, compute: Any = None) -> QuantType:
    """Returns the type of a float with `exp` bits of exponent and `frac` other bits, which include any sign.

    Kernels read it as an `f32`.
    """
    if compute is not None and scalar_type(compute) is not f32:
        raise _BadType(f"A quantised float is computed in f32, not in {scalar_type(compute)}.")
    exp = _count("exp", exp, 1, 8)  # Neither part may have more bits than it has in an f32.
    frac = _count("frac", frac, 1, FRACTION_BITS + 1 if signed else FRACTION_BITS)
    return QuantType((FloatFormat(exp + frac, bool(signed), f32, exp),))
