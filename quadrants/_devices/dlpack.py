"""Reads and creates DLPack capsules, through which array libraries share memory without a copy.

We read capsules ourselves because `np.from_dlpack` cannot serve: it knows no GPU, and it gives a read-only array for
every producer from before DLPack 1.0, and for every producer at all until NumPy 2.2.5.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants import _missing_dtypes
from quadrants._errors import QuadrantsRuntimeTypeError

# DLPack's device types.
CPU, CUDA, CUDA_PINNED, VULKAN, ROCM_PINNED, CUDA_MANAGED = 1, 2, 3, 7, 11, 13

_HOST_CAN_READ = (CPU, CUDA_PINNED, ROCM_PINNED, CUDA_MANAGED)
_READ_ONLY, _IS_COPIED = 1, 2  # Flags of a versioned tensor.
# DLPack's type code for each kind of NumPy dtype.
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DTYPES = {(TYPE_CODES[dtype.kind], 8 * dtype.itemsize): dtype for dtype in map(np.dtype, "?bBhHiIqQefdFD")}
# Names for type codes, which an error uses if the producer has no `dtype`.
_UNNAMED_DTYPES = {4: "bfloat16", 5: "complex"}
_NUMPY_MAKES_VERSIONED_CAPSULES = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class DLTensor(ctypes.Structure):
    """DLPack's description of an array. A `DLManagedTensor` begins with one, so this class reads that too."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class _ExchangeApi(ctypes.Structure):
    """The first fields of `DLPackExchangeAPI`, a table of C functions that read an array without making a capsule."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_api", ctypes.c_void_p),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
        ("current_work_stream", ctypes.c_void_p),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class BorrowedArray(NamedTuple):
    """An array whose memory belongs to another library. The memory stays valid for as long as this object lives."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # In bytes. None means row-major.
    is_writeable: bool
    producer: object  # The other library's array.
    # The capsule is never marked as consumed, so its own destructor returns the memory to the producer.
    capsule: object = None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """The description from which NumPy makes a view. That view keeps this object alive as its `base`."""
        data = self.address, not self.is_writeable
        return {"version": 3, "data": data, "typestr": self.dtype.str, "shape": self.shape, "strides": self.strides}


def borrow(producer: Any, device_types: tuple[int, ...], **options: Any) -> BorrowedArray:
    """Asks `producer` for its memory, which must be on one of `device_types`. `options` go to its `__dlpack__`."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # The producer is from before DLPack 1.0.
            capsule = producer.__dlpack__(**options)
        tensor, flags = _contents(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        advice = _missing_dtypes.for_array(getattr(producer, "dtype", None))
        raise _refusal(producer, f"{str(error).rstrip('.')}.{advice}") from None
    if tensor.device_type not in device_types:
        place = "a CUDA device" if tensor.device_type == CUDA else f"a device of DLPack type {tensor.device_type}"
        raise _refusal(producer, f"its memory is on {place}. Copy it to the host first.")
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        elements = getattr(producer, "dtype", f"DLPack code {tensor.code}, {tensor.bits} bits")
        advice = _missing_dtypes.for_array(getattr(producer, "dtype", _UNNAMED_DTYPES.get(tensor.code)))
        raise QuadrantsRuntimeTypeError(
            advice.lstrip() or f"The elements ({elements}) are no type of the kernel language."
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    if not tensor.data and 0 not in shape:
        raise _refusal(producer, "it has no memory for its elements. Pass a copy.")
    # A copy counts as read-only, since whatever a kernel wrote to it would be lost.
    is_writeable = not _has_read_only_buffer(producer) if flags is None else not flags & (_READ_ONLY | _IS_COPIED)
    return BorrowedArray(
        (tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, is_writeable, producer, capsule
    )


def borrow_on_host(producer: Any) -> NDArray[Any]:
    """Returns a NumPy view of the producer's memory. The view's `base` is the `BorrowedArray`."""
    borrowed = borrow(producer, _HOST_CAN_READ)
    return np.asarray(borrowed) if borrowed.address else np.empty(borrowed.shape, borrowed.dtype)


def tensor_reader(kind: type) -> int | None:
    """Returns the address of the C function that fills a `DLTensor` from an array of the class `kind`, or None."""
    return _exchange_api(kind).dltensor_from_py_object_no_sync  # type: ignore[no-any-return]


def stream_reader(kind: type) -> int | None:
    """Returns the address of the C function that gives the current stream of the library of `kind`, or None."""
    return _exchange_api(kind).current_work_stream  # type: ignore[no-any-return]


def _exchange_api(kind: type) -> _ExchangeApi:
    """Returns the exchange API of a class. Its functions are null if the class has no version that we know."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return _ExchangeApi()
    api = _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return api if api.major == 1 else _ExchangeApi()


def make_capsule(array: NDArray[Any], device: tuple[int, int], max_version: Any) -> Any:
    """Returns a capsule that keeps `array` alive, and says that its memory is on `device`. The memory is not touched.

    `max_version` is only an upper limit, so on NumPy 2.0 the consumer gets the form from before DLPack 1.0.
    """
    capsule = array.__dlpack__(max_version=max_version) if _NUMPY_MAKES_VERSIONED_CAPSULES else array.__dlpack__()
    tensor, _ = _contents(capsule)
    tensor.device_type, tensor.device_id = device
    return capsule


def _contents(capsule: Any) -> tuple[DLTensor, int | None]:
    """Returns the tensor in a capsule and its flags. The flags are None for a capsule from before DLPack 1.0."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return DLTensor.from_address(pointer), None
    if name == b"dltensor_versioned" and (managed := _VersionedTensor.from_address(pointer)).major == 1:
        return managed.tensor, managed.flags
    raise BufferError("it speaks an unknown version of DLPack.")


def _has_read_only_buffer(producer: Any) -> bool:
    """Returns whether the buffer protocol says that an array is immutable, as JAX's are.

    A capsule from before DLPack 1.0 has no flag for that.
    """
    try:
        return memoryview(producer).readonly
    except (BufferError, TypeError, ValueError):
        return False


def _refusal(producer: Any, cause: str) -> Exception:
    return QuadrantsRuntimeTypeError(f"This backend cannot reach this {type(producer).__name__}: {cause}")
