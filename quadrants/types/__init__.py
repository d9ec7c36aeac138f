"""The types of values, and the annotations of parameters."""

from typing import Any

from quadrants._api.annotations import NDArray, Template, ndarray, template
from quadrants._api.matrices import matrix, vector
from quadrants._api.structs import struct
from quadrants._lang.dtypes import scalar_type as _scalar_type
from quadrants._lang.matrix_type import MatrixType as _MatrixType
from quadrants._storage.views import BufferViewType
from quadrants._unsupported import stand_ins as _stand_ins
from quadrants.types import annotations, primitive_types, quant
from quadrants.types.primitive_types import (
    f16,
    f32,
    f64,
    float16,
    float32,
    float64,
    i8,
    i16,
    i32,
    i64,
    int8,
    int16,
    int32,
    int64,
    ref,
    u1,
    u8,
    u16,
    u32,
    u64,
    uint1,
    uint8,
    uint16,
    uint32,
    uint64,
)


def sparse_matrix_builder() -> Any:
    """Annotates a parameter that takes a `qd.linalg.SparseMatrixBuilder`."""
    from quadrants.linalg import SparseMatrixBuilder  # Importing it earlier would slow `import quadrants`.

    return SparseMatrixBuilder


def is_integral(dt: Any) -> bool:
    """Returns whether `dt` is an integer type or `u1`."""
    return not is_tensor(dt) and not _scalar_type(dt).is_float


def is_real(dt: Any) -> bool:
    """Returns whether `dt` is a float type."""
    return not is_tensor(dt) and _scalar_type(dt).is_float


def is_signed(dt: Any) -> bool:
    """Returns whether `dt` is a signed integer type."""
    return not is_tensor(dt) and _scalar_type(dt).is_signed


def is_tensor(dt: Any) -> bool:
    """Returns whether `dt` is a vector or matrix type."""
    return isinstance(dt, _MatrixType)


__all__ = [
    "BufferViewType", "annotations", "primitive_types", "sparse_matrix_builder", "quant",
    "NDArray", "Template", "f16", "f32", "f64", "float16", "float32", "float64", "i8", "i16", "i32", "i64", "int8",
    "int16", "int32", "int64", "is_integral", "is_real", "is_signed", "is_tensor", "matrix", "ndarray", "ref", "struct",
    "template", "u1", "u8", "u16", "u32", "u64", "uint1", "uint8", "uint16", "uint32", "uint64", "vector",
]  # fmt: skip
globals().update(_stand_ins("types"))
