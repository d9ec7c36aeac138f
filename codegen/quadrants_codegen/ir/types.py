"""The IR's types: scalars, and the SIMD vectors that the CPU's vectoriser makes of them.

The frontend splits the language's vectors, matrices and structs into scalars, so the IR has no types for those.
"""

import functools
from typing import Any

import numpy as np


class Type:
    """A scalar type or a SIMD vector type. Each type has one instance, so types are compared by identity."""

    def __init__(self, name: str, numpy: type) -> None:
        self.name = name
        self.element, self.lanes = self, 0  # A scalar type is its own element type, and has no lanes.
        self.numpy: Any = numpy
        self.dtype: np.dtype[Any] = np.dtype(numpy)
        self.bits = 0 if name == "void" else int(name[1:])
        self.size = self.dtype.itemsize
        self.is_float = name[0] == "f"
        self.is_signed = name[0] == "i"
        self.is_integer = not self.is_float and self.bits > 1
        value_bits = self.bits - 1 if self.is_signed else self.bits
        self.lowest = -(1 << value_bits) if self.is_signed else 0
        self.highest = (1 << value_bits) - 1

    def __repr__(self) -> str:
        return self.name

    def shaped_as(self, other: "Type") -> "Type":
        """Returns this type's element type with as many lanes as `other` has."""
        return vector(self.element, other.lanes) if other.lanes else self.element

    def holds(self, value: int) -> bool:
        """Returns whether an integer is within the range of this integer type."""
        return self.lowest <= value <= self.highest

    def convert(self, value: Any) -> Any:
        """Returns a number as a NumPy scalar of this type. Integers wrap, and floats round or overflow to infinity."""
        if self.is_float:
            with np.errstate(over="ignore"):
                return self.numpy(value)
        if self.bits == 1:
            return np.bool_(value)
        return self.numpy((int(value) - self.lowest) % (1 << self.bits) + self.lowest)

    def to_bits(self, value: Any) -> int:
        """Returns the bit pattern of a NumPy scalar of this type, as an unsigned integer."""
        return int(value.view(unsigned(8 * self.size).dtype))

    def from_bits(self, bits: int) -> Any:
        """Returns the NumPy scalar of this type whose bit pattern is the low bits of `bits`."""
        return unsigned(8 * self.size).convert(bits).view(self.dtype)


@functools.cache
def vector(element: Type, lanes: int) -> Type:
    """Returns the type of a SIMD vector.

    Its `bits`, `size` and other attributes describe one lane. A constant of this type has the same value in every lane.
    """
    made = Type(element.name, element.numpy)
    made.name, made.element, made.lanes = f"{element.name}x{lanes}", element, lanes
    return made


void = Type("void", np.void)  # The type of a node that gives no value.
u1 = Type("u1", np.bool_)
i8, u8 = Type("i8", np.int8), Type("u8", np.uint8)
i16, u16 = Type("i16", np.int16), Type("u16", np.uint16)
i32, u32 = Type("i32", np.int32), Type("u32", np.uint32)
i64, u64 = Type("i64", np.int64), Type("u64", np.uint64)
f16, f32, f64 = Type("f16", np.float16), Type("f32", np.float32), Type("f64", np.float64)

INTEGERS = (i8, u8, i16, u16, i32, u32, i64, u64)
FLOATS = (f16, f32, f64)
NUMBERS = INTEGERS + FLOATS
# The types that bitwise ops accept.
BITS = (u1, *INTEGERS)
ALL = (u1, *NUMBERS)

BY_NAME = {type.name: type for type in ALL}
BY_DTYPE = {type.dtype: type for type in ALL}


def unsigned(bits: int) -> Type:
    return BY_NAME[f"u{bits}"]


def signed(bits: int) -> Type:
    return BY_NAME[f"i{bits}"]
