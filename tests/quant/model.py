"""What a quantised number reads back as, in plain Python with exact fractions, and ways to make fields for tests."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import quadrants as qd


def nearest(x):
    """Halves go away from zero."""
    return (-1 if x < 0 else 1) * math.floor(abs(Fraction(x)) + Fraction(1, 2))


def wrapped(n, bits, signed):
    lowest = -(2 ** (bits - 1)) if signed else 0
    return (n - lowest) % 2**bits + lowest


def exponent_of(x):
    return math.frexp(x)[1] - 1


class Int(NamedTuple):
    bits: int
    signed: bool = True
    compute: object = None

    def dtype(self):
        return qd.types.quant.int(*self)

    def stored(self, value):
        return wrapped(int(value), self.bits, self.signed)


class Fixed(NamedTuple):
    bits: int
    signed: bool
    scale: float
    real: type = np.float32

    def dtype(self):
        compute = qd.f32 if self.real is np.float32 else qd.f64
        return qd.types.quant.fixed(self.bits, self.signed, scale=self.scale, compute=compute)

    def steps(self, value):
        return nearest(float(self.real(value) * self.real(1 / self.scale)))

    def value_of(self, steps):
        return float(self.real(wrapped(steps, self.bits, self.signed)) * self.real(self.scale))

    def stored(self, value):
        return self.value_of(self.steps(value))


class Float(NamedTuple):
    exp: int
    frac: int
    signed: bool = True

    @property
    def bits(self):
        return self.exp + self.frac

    @property
    def digits(self):
        return self.frac - self.signed

    @property
    def exponents(self):
        return range(2 - 2 ** (self.exp - 1), 2 ** (self.exp - 1) + 1)

    def dtype(self):
        return qd.types.quant.float(*self)

    def with_sign(self, size, value):
        return float(-size if self.signed and value < 0 else size)

    def stored(self, value):
        size = abs(float(np.float32(value)))
        step = Fraction(2) ** (exponent_of(size) - self.digits)
        largest = (2 - Fraction(1, 2**self.digits)) * 2 ** self.exponents[-1]
        size = min(nearest(Fraction(size) / step) * step, largest)
        return self.with_sign(size, value) if size >= Fraction(2) ** self.exponents[0] else 0.0


def stored_together(kinds, values):
    """For floats that share an exponent."""
    sizes, exponents = [abs(float(np.float32(value))) for value in values], kinds[0].exponents
    if max(sizes) < 2.0 ** exponents[0]:
        return [0.0] * len(values)
    top, results = min(exponent_of(max(sizes)), exponents[-1]), []
    for kind, size, value in zip(kinds, sizes, values):
        step = Fraction(2) ** (top - kind.digits + 1)
        results.append(kind.with_sign(min(nearest(Fraction(size) / step), 2**kind.digits - 1) * step, value))
    return results


def packed(*kinds, bits=32, shape=(), shared_exponent=False, offset=None):
    """A field for each of these models or quantised types, all in one word."""
    fields = [qd.field(kind.dtype() if isinstance(kind, tuple) else kind) for kind in kinds]
    pack = qd.BitpackedFields(max_num_bits=bits)
    pack.place(*fields, shared_exponent=shared_exponent)
    shape = shape if isinstance(shape, tuple) else (shape,)
    (qd.root.dense(qd.axes(*range(len(shape))), shape) if shape else qd.root).place(pack, offset=offset)
    return fields


def quant_array(kind, words, block, bits=32, offset=None):
    """`words` and `block` have an extent for each axis."""
    field, axes = qd.field(kind.dtype()), qd.axes(*range(len(words)))
    qd.root.dense(axes, words).quant_array(axes, block, max_num_bits=bits).place(field, offset=offset)
    return field
