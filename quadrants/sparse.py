"""Sparse grids, whose cells are activated one by one."""

import math as _math
from typing import Any as _Any

import numpy as _np

from quadrants._errors import QuadrantsRuntimeError as _QuadrantsRuntimeError
from quadrants._lang import dtypes as _dtypes
from quadrants._lang.annotations import Template as _Template
from quadrants._lang.iteration import grouped as _grouped
from quadrants._lang.struct import Struct as _Struct
from quadrants._runtime.kernel import Kernel as _Kernel
from quadrants._storage import trees as _trees


def grid(field_dict: dict[str, _Any], shape: _Any) -> _Any:
    """Returns a field of structs with the members in `field_dict`, in one bitmasked node of two or three dimensions."""
    if len(shape) not in (2, 3):
        raise _QuadrantsRuntimeError(f"Only 2D and 3D sparse grids are supported, but the shape is {shape}.")
    made = _Struct.field(field_dict)
    _trees.root.bitmasked(_trees.axes(*range(len(shape))), shape).place(made)
    return made


@_Kernel
def _count_active(x: _Template) -> _dtypes.i64:  # type: ignore[valid-type]
    count = _dtypes.i64(0)
    for _ in _grouped(x):
        count += 1
    return count  # type: ignore[no-any-return]


def usage(x: _Any) -> float:
    """Returns the fraction of a field's cells that are active, rounded to an f32."""
    return float(_np.float32(_count_active(x) / _math.prod(x.shape)))
