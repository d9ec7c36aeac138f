# A program uses a value of a scalar type like a Python number, and may pass a Python number where one is expected.
from typing import TypeAlias

from quadrants._lang.annotations import ref

__all__ = [
    "all_types", "f16", "f32", "f64", "float16", "float32", "float64", "i8", "i16", "i32", "i64", "int8", "int16",
    "int32", "int64", "integer_types", "real_types", "ref", "u1", "u8", "u16", "u32", "u64", "uint1", "uint8", "uint16",
    "uint32", "uint64",
]  # fmt: skip

f16: TypeAlias = float
f32: TypeAlias = float
f64: TypeAlias = float
float16: TypeAlias = float
float32: TypeAlias = float
float64: TypeAlias = float
i8: TypeAlias = int
i16: TypeAlias = int
i32: TypeAlias = int
i64: TypeAlias = int
int8: TypeAlias = int
int16: TypeAlias = int
int32: TypeAlias = int
int64: TypeAlias = int
u1: TypeAlias = int
u8: TypeAlias = int
u16: TypeAlias = int
u32: TypeAlias = int
u64: TypeAlias = int
uint1: TypeAlias = int
uint8: TypeAlias = int
uint16: TypeAlias = int
uint32: TypeAlias = int
uint64: TypeAlias = int

real_types: set[type[float]]
integer_types: set[type[int]]
all_types: set[type[float]]
