"""Takes other libraries' CUDA arrays without a copy, through DLPack or `__cuda_array_interface__`."""

import math
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from quadrants import _missing_dtypes
from quadrants._devices import dlpack
from quadrants._devices.base import DeviceArray, byte_span
from quadrants._devices.cuda.driver import STREAM, CudaContext
from quadrants._devices.cuda.memory import ForeignMemory
from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError
from quadrants_codegen.ir.types import BY_DTYPE

_DEVICE_TYPES = (dlpack.CUDA, dlpack.CUDA_MANAGED)


def adopt(context: CudaContext, foreign: Any) -> DeviceArray | None:
    """Returns a view of `foreign`, or None if it is no CUDA array. Refuses an array that kernels cannot use."""
    if hasattr(foreign, "__dlpack_device__") and foreign.__dlpack_device__()[0] in _DEVICE_TYPES:
        borrowed = dlpack.borrow(foreign, _DEVICE_TYPES, stream=STREAM)
    elif interface := getattr(foreign, "__cuda_array_interface__", None):
        borrowed = _from_interface(context, interface, foreign)
    else:
        return None
    address, dtype, shape = borrowed.address, borrowed.dtype, borrowed.shape
    strides = borrowed.strides or tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if dtype not in BY_DTYPE:
        # The array's own dtype is preferred, since `__cuda_array_interface__` has no name for bfloat16.
        advice = _missing_dtypes.for_array(getattr(foreign, "dtype", dtype))
        raise _refusal(f"its elements are {dtype}, which is no type of the kernel language.{advice}")
    if 0 not in shape:
        if any(count % dtype.itemsize for count in (address, *strides)):
            raise _refusal("its elements are not aligned")
        _check_device(context, address)
    # The memory must cover the array's whole span, which begins before the first element if a stride is negative.
    memory = ForeignMemory(context, address, 0, borrowed)
    begin, end = byte_span(DeviceArray(memory, 0, dtype, shape, strides))
    memory.address, memory.nbytes = address + begin, end - begin
    return DeviceArray(memory, -begin, dtype, shape, strides)


def _refusal(cause: str) -> Exception:
    return QuadrantsRuntimeTypeError(f"this CUDA array cannot be used: {cause}")


def _check_device(context: CudaContext, address: int) -> None:
    """Refuses an address that is neither on the GPU that runs kernels nor in managed memory."""
    kinds = cu.CUpointer_attribute
    try:
        ordinal = context("cuPointerGetAttribute", kinds.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    except QuadrantsRuntimeError as error:
        raise _refusal(f"the driver does not know its address ({error})") from None
    if ordinal != 0 and not context("cuPointerGetAttribute", kinds.CU_POINTER_ATTRIBUTE_IS_MANAGED, address):
        raise _refusal(f"it is on GPU {ordinal}, and kernels run on GPU 0. Set CUDA_VISIBLE_DEVICES to choose another")


def _from_interface(context: CudaContext, interface: dict[str, Any], owner: object) -> dlpack.BorrowedArray:
    """Reads a `__cuda_array_interface__`, and orders our default stream after the stream that it names."""
    if interface.get("mask") is not None:
        raise _refusal("it has a mask")
    if (stream := interface.get("stream")) not in (None, STREAM):
        context.order(stream, STREAM)
    address, is_read_only = interface["data"]
    strides = tuple(interface["strides"]) if interface.get("strides") else None
    return dlpack.BorrowedArray(
        address or 0, np.dtype(interface["typestr"]), tuple(interface["shape"]), strides, not is_read_only, owner
    )
