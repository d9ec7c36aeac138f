"""The formats of quantised numbers, and how each turns a value into a *code* of a few bits and back.

A code is a u32, or a u64 if it has more than 32 bits. `decode` is given zeros above the code's bits, and `encode` may
leave anything there. Both are written with the operators of `Term`, so they emit IR in a kernel, and compute with NumPy
when they are given a `HostTerm`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from quadrants._quant.terms import bits_of, maximum, minimum
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f32, f64, i32, signed, u32, u64

FRACTION_BITS = 23  # The number of fraction bits in an f32.
_LEADING_ONE = 1 << FRACTION_BITS
_SIGN, _INFINITY, _NAN = 0x8000_0000, 0x7F80_0000, 0x7FC0_0000


def code_type(bits: int) -> Type:
    return u32 if bits <= 32 else u64


@dataclass(frozen=True, repr=False)
class QuantFormat(ABC):
    """The encoding of one quantised scalar. Kernels load and store its values in the type `compute`."""

    bits: int  # The number of bits that a value takes in a word.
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
    """An integer in two's complement, which wraps when it is out of range."""

    def __repr__(self) -> str:
        return self._integer_name(self.bits)

    def encode(self, value: Term) -> Term:
        return value.cast(code_type(self.bits))

    def decode(self, code: Term) -> Term:
        spare = code.type.bits - self.bits
        # Shifting up and then arithmetically down again extends the sign.
        extended = (code << spare).cast(signed(code.type.bits)) >> spare if self.is_signed else code
        return extended.cast(self.compute)


@dataclass(frozen=True, repr=False)
class FixedFormat(QuantFormat):
    """A fixed-point number: a whole count of steps of `scale`. Halves round away from zero, and the count wraps."""

    scale: float

    def __repr__(self) -> str:
        return f"qfx(d={self._integer_name(self.bits)} c={self.compute} s={self.scale})"

    @property
    def count_format(self) -> IntFormat:
        """The integer format that reads the same bits as the count of steps."""
        type = code_type(self.bits)
        return IntFormat(self.bits, self.is_signed, signed(type.bits) if self.is_signed else type)

    @property
    def working(self) -> Type:
        """The float type in which values are scaled. It is at least f32, since an f16 cannot count the steps."""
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
    """A float that has, from the lowest bit up: its digits, a sign if it is signed, and its exponent.

    A stored exponent of 0 means that the value is zero. A float with an exponent of its own has a hidden leading one,
    as an f32 has. A float that shares its exponent has none.
    """

    exponent_bits: int

    def __repr__(self) -> str:
        return f"qfl(d={self._integer_name(self.own_bits)} e=qu{self.exponent_bits} c={self.compute})"

    @property
    def own_bits(self) -> int:
        """The number of bits for the digits and the sign, which are never shared."""
        return self.bits - self.exponent_bits

    @property
    def digits(self) -> int:
        """The number of bits for the digits alone."""
        return self.own_bits - 1 if self.is_signed else self.own_bits

    @property
    def _offset(self) -> int:
        """The difference between the exponent biases of an f32 and of this format."""
        return 128 - (1 << self.exponent_bits - 1)

    def _split(self, value: Term) -> tuple[Term, Term]:
        """Returns the bits of an f32 without its sign, and the sign bit at its place in a code. All NaNs become one."""
        bits = bits_of(value)
        magnitude = bits & ~_SIGN
        is_nan = magnitude > _INFINITY
        sign = is_nan.select(0, bits >> 31 << self.digits) if self.is_signed else bits.constant(0)
        return is_nan.select(_NAN, magnitude), sign

    def _limited(self, magnitude: Term) -> Term:
        """Saturates a magnitude to the format's range. Only 8 bits of exponent leave room for infinity and NaN."""
        return minimum(magnitude, (self._offset + (1 << self.exponent_bits) << FRACTION_BITS) - 1)

    def _joined(self, magnitude: Term, code: Term, is_zero: Term) -> Term:
        """Returns the f32 that has the bits `magnitude` and the sign of `code`, or 0 if `is_zero`."""
        bits = magnitude | (code >> self.digits << 31) if self.is_signed else magnitude
        return is_zero.select(0, bits).bitcast(f32)

    def encode(self, value: Term) -> Term:
        magnitude, sign = self._split(value)
        dropped = FRACTION_BITS - self.digits
        # Adding half of the last digit rounds to the nearest, and a carry out of the digits raises the exponent.
        rounded = self._limited(magnitude + (1 << dropped >> 1))
        exponent, digits = rounded >> FRACTION_BITS, (rounded & _LEADING_ONE - 1) >> dropped
        return (exponent > self._offset).select((exponent - self._offset << self.own_bits) | sign | digits, 0)

    def decode(self, code: Term) -> Term:
        exponent, digits = code >> self.own_bits, code & (1 << self.digits) - 1
        magnitude = (exponent + self._offset << FRACTION_BITS) | (digits << FRACTION_BITS - self.digits)
        return self._joined(magnitude, code, exponent.eq(0))

    def decode_shared(self, code: Term, exponent: Term) -> Term:
        """Returns the value of a code whose exponent is shared.

        The scaling is done on the bits, since a GPU may flush a subnormal factor to zero.
        """
        digits = code & (1 << self.digits) - 1
        # The highest digit has the weight that the exponent gives. `raised` is that scaling, as a change to an f32's
        # exponent.
        raised = exponent + self._offset - (127 + self.digits - 1) << FRACTION_BITS
        magnitude = digits.cast(i32).cast(f32).bitcast(u32) + raised
        return self._joined(magnitude, code, digits.eq(0) | (magnitude.cast(i32) < _LEADING_ONE))


def encode_shared(formats: Sequence[FloatFormat], values: Sequence[Term]) -> tuple[Term, list[Term]]:
    """Encodes floats that share an exponent. Returns the exponent of the largest, and a code for each."""
    offset = formats[0]._offset
    parts = [format._split(value) for format, value in zip(formats, values)]
    magnitudes = [formats[0]._limited(magnitude) for magnitude, _ in parts]
    top = functools.reduce(maximum, magnitudes) >> FRACTION_BITS
    codes = []
    for format, magnitude, (_, sign) in zip(formats, magnitudes, parts):
        exponent, significand = magnitude >> FRACTION_BITS, (magnitude & _LEADING_ONE - 1) | _LEADING_ONE
        # A smaller value is shifted further, to align it with the shared exponent. One extra bit is kept for rounding.
        # The shift stops at 31, which already gives 0.
        halves = significand >> minimum(top - exponent + (FRACTION_BITS - format.digits), 31)
        digits = minimum(halves + 1 >> 1, (1 << format.digits) - 1)
        codes.append(((top > offset) & (exponent > 0)).select(digits | sign, 0))
    return maximum(top, offset) - offset, codes
