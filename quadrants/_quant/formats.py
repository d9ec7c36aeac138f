"""The formats of quantised numbers, and how each turns a value into a *code* of a few bits and back.

A code is a u32, or a u64 if it has more than 32 bits. `decode` is given zeros above the code's bits, and `encode` may
leave anything there.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from quadrants._quant.terms import bits_of, maximum, minimum
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f32, f64, i32, signed, u32, u64

FRACTION_BITS = 23  # Those of an f32.
_LEADING_ONE = 1 << FRACTION_BITS
_SIGN, _INFINITY, _NAN = 0x8000_0000, 0x7F80_0000, 0x7FC0_0000


def code_type(bits: int) -> Type:
    return u32 if bits <= 32 else u64


@dataclass(frozen=True, repr=False)
class QuantFormat(ABC):
    bits: int  # All that a value takes in a word.
    is_signed: bool
    compute: Type

    @abstractmethod
    def encode(self, value: Term) -> Term: ...

    @abstractmethod
    def decode(self, code: Term) -> Term: ...

    def _integer_name(self, bits: int) -> str:
        return f"q{'i' if self.is_signed else 'u'}{bits}"


@dataclass(frozen=True, repr=False)
class IntFormat(QuantFormat):
    """Two's complement, which wraps."""

    def __repr__(self) -> str:
        return self._integer_name(self.bits)

    def encode(self, value: Term) -> Term:
        return value.cast(code_type(self.bits))

    def decode(self, code: Term) -> Term:
        spare = code.type.bits - self.bits
        extended = (code << spare).cast(signed(code.type.bits)) >> spare if self.is_signed else code
        return extended.cast(self.compute)


@dataclass(frozen=True, repr=False)
class FixedFormat(QuantFormat):
    """A whole number of steps of `scale`. Halves round away from zero, and the count wraps."""

    scale: float

    def __repr__(self) -> str:
        return f"qfx(d={self._integer_name(self.bits)} c={self.compute} s={self.scale})"

    @property
    def count_format(self) -> IntFormat:
        """The same bits, read as the number of steps."""
        type = code_type(self.bits)
        return IntFormat(self.bits, self.is_signed, signed(type.bits) if self.is_signed else type)

    @property
    def working(self) -> Type:
        """An f16 cannot count the steps."""
        return f64 if self.compute is f64 else f32

    def encode(self, value: Term) -> Term:
        type = code_type(self.bits)
        steps = value.apply(ops.ROUND, value.cast(self.working) * (1 / self.scale))
        # A float beyond an integer's range converts to any value, so the wrapping is done first. It is exact.
        size, period = abs(steps), 2.0**type.bits
        size = size - size.apply(ops.FLOOR, size * (1 / period)) * period
        count = (size < period).select(size, 0).cast(type)  # Infinity and NaN give 0.
        return (steps < 0).select(0 - count, count)

    def decode(self, code: Term) -> Term:
        return (self.count_format.decode(code).cast(self.working) * self.scale).cast(self.compute)


@dataclass(frozen=True, repr=False)
class FloatFormat(QuantFormat):
    """From the lowest bit up: digits, a sign if it has one, and an exponent. An exponent of 0 means zero.

    On its own it has a hidden leading one, as an f32 has. One that shares its exponent has none.
    """

    exponent_bits: int

    def __repr__(self) -> str:
        return f"qfl(d={self._integer_name(self.own_bits)} e=qu{self.exponent_bits} c={self.compute})"

    @property
    def own_bits(self) -> int:
        """The digits and the sign."""
        return self.bits - self.exponent_bits

    @property
    def digits(self) -> int:
        return self.own_bits - self.is_signed

    @property
    def _offset(self) -> int:
        """By how much an f32's stored exponent exceeds this type's, for the same number."""
        return 128 - (1 << self.exponent_bits - 1)

    def _split(self, value: Term) -> tuple[Term, Term]:
        """The bits of an f32 without its sign, and that sign where the code has it. Every NaN becomes the same one."""
        bits = bits_of(value)
        magnitude = bits & ~_SIGN
        is_nan = magnitude > _INFINITY
        sign = is_nan.select(0, bits >> 31 << self.digits) if self.is_signed else bits.constant(0)
        return is_nan.select(_NAN, magnitude), sign

    def _limited(self, magnitude: Term) -> Term:
        """Only eight bits of exponent have room for infinity and NaN. With fewer, what is too large saturates."""
        return minimum(magnitude, (self._offset + (1 << self.exponent_bits) << FRACTION_BITS) - 1)

    def _joined(self, magnitude: Term, code: Term, is_zero: Term) -> Term:
        bits = magnitude | (code >> self.digits << 31) if self.is_signed else magnitude
        return is_zero.select(0, bits).bitcast(f32)

    def encode(self, value: Term) -> Term:
        (magnitude, sign), dropped = self._split(value), FRACTION_BITS - self.digits
        rounded = self._limited(magnitude + (1 << dropped >> 1))
        exponent, digits = rounded >> FRACTION_BITS, (rounded & _LEADING_ONE - 1) >> dropped
        return (exponent > self._offset).select((exponent - self._offset << self.own_bits) | sign | digits, 0)

    def decode(self, code: Term) -> Term:
        exponent, digits = code >> self.own_bits, code & (1 << self.digits) - 1
        magnitude = (exponent + self._offset << FRACTION_BITS) | (digits << FRACTION_BITS - self.digits)
        return self._joined(magnitude, code, exponent.eq(0))

    def decode_shared(self, code: Term, exponent: Term) -> Term:
        """The scaling is done on the bits, since a GPU may flush a subnormal factor to zero."""
        digits = code & (1 << self.digits) - 1
        raised = exponent + self._offset - (127 + self.digits - 1) << FRACTION_BITS
        magnitude = digits.cast(i32).cast(f32).bitcast(u32) + raised
        return self._joined(magnitude, code, digits.eq(0) | (magnitude.cast(i32) < _LEADING_ONE))


def encode_shared(formats: Sequence[FloatFormat], values: Sequence[Term]) -> tuple[Term, list[Term]]:
    """The exponent, which is that of the largest value, and a code for each value."""
    parts, offset = [format._split(value) for format, value in zip(formats, values)], formats[0]._offset
    magnitudes = [formats[0]._limited(magnitude) for magnitude, _ in parts]
    top, codes = functools.reduce(maximum, magnitudes) >> FRACTION_BITS, []
    for format, magnitude, (_, sign) in zip(formats, magnitudes, parts):
        exponent, significand = magnitude >> FRACTION_BITS, (magnitude & _LEADING_ONE - 1) | _LEADING_ONE
        halves = significand >> minimum(top - exponent + (FRACTION_BITS - format.digits), 31)
        digits = minimum(halves + 1 >> 1, (1 << format.digits) - 1)
        codes.append(((top > offset) & (exponent > 0)).select(digits | sign, 0))
    return maximum(top, offset) - offset, codes
