"""Converts NumPy's structured dtypes to struct types."""

from typing import Any

import numpy as np

from quadrants import _missing_dtypes
from quadrants._errors import QuadrantsRuntimeTypeError
from quadrants._lang.dtypes import PUBLIC, ValueType
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.struct import StructType
from quadrants_codegen.ir.types import BY_DTYPE


def is_record_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.names is not None


def struct_type_of(dtype: np.dtype[Any], owner: str, prefix: str = "") -> StructType:
    """Returns the struct type for a structured dtype.

    A subarray with one axis is a vector, and one with two is a matrix.

    Messages call the array `owner`, and put `prefix` before the name of each member.
    """
    if not dtype.names:
        where = f" in `{prefix[:-1]}`" if prefix else ""
        raise QuadrantsRuntimeTypeError(f"{owner} has records without members{where}.")
    return StructType({name: _member_type(dtype[name], owner, prefix + name) for name in dtype.names}, {})


def _member_type(dtype: np.dtype[Any], owner: str, name: str) -> ValueType:
    scalar, shape = dtype.base.newbyteorder("="), dtype.shape
    if scalar.names is not None and not shape:
        return struct_type_of(dtype, owner, f"{name}.")
    if scalar in BY_DTYPE and len(shape) <= 2 and 0 not in shape:
        return MatrixType(shape, PUBLIC[BY_DTYPE[scalar]]) if shape else PUBLIC[BY_DTYPE[scalar]]
    held = f"an array of shape {shape} of {dtype.base}" if shape else dtype
    raise QuadrantsRuntimeTypeError(
        f"The member `{name}` of {owner} holds {held}, but a struct's member is a bool, an integer or a float, a "
        "vector or matrix of those, or a struct. Pass a view of the other members, as in a[['x', 'y']]."
        + _missing_dtypes.for_type(dtype.base)
    )
