"""Turns a kernel's array argument, whether ours or another library's, into the array that a device takes."""

from typing import Any

import numpy as np

from quadrants import _missing_dtypes, _session
from quadrants._devices import dlpack
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeTypeError
from quadrants._storage import pytorch
from quadrants._storage.base import Storage
from quadrants._storage.forms import ArrayForm, form_of
from quadrants._storage.tensor import unwrap
from quadrants_codegen.ir.types import BY_DTYPE


def array_and_form(value: Any, element_rank: int) -> tuple[Array, ArrayForm] | None:
    """Returns the physical array and the form of an argument, or None if `value` is no array.

    In another library's array, the last `element_rank` axes are taken as those of one element.
    """
    if isinstance(value := unwrap(value), Storage):
        array = value._live()
        assert value._form
        return array, value._form
    if (foreign := borrow(value)) is None:
        return None
    if foreign.dtype.names:
        raise QuadrantsRuntimeTypeError(
            f"This needs scalars, not records. Pass one member, as in a[{foreign.dtype.names[0]!r}]."
        )
    if foreign.dtype not in BY_DTYPE and foreign.dtype.newbyteorder() not in BY_DTYPE:
        advice = _missing_dtypes.for_array(getattr(value, "dtype", foreign.dtype))
        raise QuadrantsRuntimeTypeError(
            advice.lstrip() or f"Kernels take arrays of bools, integers and floats, not of {foreign.dtype}."
        )
    return foreign, form_of(foreign, min(element_rank, len(foreign.shape)))


def borrow(value: Any) -> Array | None:
    """Returns a view of another library's array, or None if `value` is no array.

    The view ignores a tensor's lazy negation, which `pytorch.launching` deals with.
    """
    if isinstance(value, np.ndarray):
        return value if type(value) is np.ndarray else value.view(np.ndarray)
    if isinstance(value, (np.generic, type)):
        return None
    # PyTorch refuses to export a tensor that requires a gradient. The detached tensor shares its version counter.
    if pytorch.is_tensor(value):
        value = value.detach()
    if _session.active and (adopted := _session.active.device.adopt(value)):
        return adopted
    if hasattr(value, "__dlpack__"):
        return dlpack.borrow_on_host(value)
    if hasattr(value, "__array_interface__"):
        return np.asarray(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None
