"""The cells of the test matrix. They are listed here, and not taken from the compiler, so that it cannot hide one."""

from typing import NamedTuple

import numpy as np

import quadrants as qd

INTEGERS = ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64")
FLOATS = ("f16", "f32", "f64")
NUMBERS = INTEGERS + FLOATS
SPACES = ("global", "shared")


class Cell(NamedTuple):
    op: str
    dtype: str = ""
    space: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def numpy(self):
        return numpy_dtype(self.dtype)

    @property
    def array(self):
        return qd.types.ndarray(getattr(qd, self.dtype), 1)


def numpy_dtype(name):
    return np.dtype(f"{name[0]}{int(name[1:]) // 8}")


def _product(ops, dtypes, spaces=(None,)):
    return [Cell(op, dtype, space) for op in ops.split() for dtype in dtypes for space in spaces]


ATOMICS = [
    *_product("atomic_add atomic_sub atomic_mul atomic_min atomic_max atomic_exchange atomic_cas", NUMBERS, SPACES),
    *_product("atomic_and atomic_or atomic_xor", INTEGERS, SPACES),
    *_product("volatile_load", NUMBERS, SPACES),
]
BIT_COUNTS = _product("popcnt clz", INTEGERS)
MATHS = [
    *_product("abs min max floor ceil round sqrt rsqrt exp log sin cos tan tanh asin acos atan2 pow", FLOATS),
    *_product("exp2 expm1 log10 log1p sinh cosh cbrt hypot erf", FLOATS),
]
FENCES = _product("block.mem_fence grid.mem_fence", [""])
BARRIERS = _product("block.sync subgroup.sync", [""])
BALLOTS = _product("subgroup.ballot", [""])
SHUFFLES = _product("subgroup.shuffle", NUMBERS)
EVERY_CELL = [*ATOMICS, *BIT_COUNTS, *MATHS, *FENCES, *BARRIERS, *BALLOTS, *SHUFFLES]


def edges(dtype):
    """Values that tell signed from unsigned and narrow from wide, and that a float's bits would put out of order."""
    if dtype.kind == "f":
        return np.array([np.nan, -np.inf, -1000.5, -2.5, -0.0, 0.0, 0.1, 1, 2.5, np.inf], dtype)
    top = 1 << 8 * dtype.itemsize - 1
    patterns = [0, 1, 6, top >> 4 * dtype.itemsize, top - 1, top, top + 5, 2 * top - 1, 0x5A5A5A5A5A5A5A5A % top]
    return np.array(patterns, f"u{dtype.itemsize}").view(dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]


def bits(values):
    """Bit patterns, with every NaN the same."""
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), values.dtype.type("nan"), values)
    return values.view(f"u{values.dtype.itemsize}")
