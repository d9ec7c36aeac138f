"""Describes the arrays and scalars of one launch, as records for a dump's manifest."""

import hashlib
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import address_of, byte_span
from quadrants._frontend.inputs import ArrayInput
from quadrants._runtime.observers import ObservedLaunch
from quadrants._storage import memory
from quadrants._storage.base import Storage, logical_values, logical_view
from quadrants._storage.memory import Shape
from quadrants._storage.sparsity import SparseMapping
from quadrants._storage.tensor import unwrap
from quadrants.dumps._format import INOUT, INPUT, OUTPUT, Record, word
from quadrants_codegen.abi import Interface
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.types import Type

_LARGEST_EXACT = 2**53 - 1  # This is the largest integer that JavaScript reads exactly from JSON.
_is_read: weakref.WeakKeyDictionary[Buffer, bool] = weakref.WeakKeyDictionary()


def _reads(kernel: Kernel, buffer: Buffer) -> bool:
    """Returns whether the kernel reads `buffer`. The answers for all its buffers are computed once and cached."""
    if buffer not in _is_read:
        read = Interface(kernel).read
        _is_read.update({each: each in read for each in kernel.buffers})
    return _is_read[buffer]


def identity(launch: ObservedLaunch) -> Record:
    """Returns the fields that begin every record of a launch. A launch is recorded whole, so its subtask is 0."""
    name, (file, line) = launch.translation.kernel.name, launch.translation.location
    digest = hashlib.sha256(f"{name} {line} {file}".encode(errors="surrogatepass")).hexdigest()
    return {"task_id": word(launch.task_id), "subtask_id": word(0), "func_id": f"0x{digest[:16]}", "kernel": name}


def scalars(launch: ObservedLaunch) -> Iterator[Record]:
    """Yields a record for each scalar of a launch. Each entry of a vector, a matrix or a struct is one scalar."""
    words = iter(launch.scalars)
    for path, type, _ in launch.translation.values:
        leaves = type._leaves()
        for number, (leaf, bits) in enumerate(zip(leaves, words)):
            name = path.name if len(leaves) == 1 else f"{path.name}[{number}]"
            found = {"dtype": leaf.name, "bits": word(bits), "value": _readable(leaf, bits)}
            yield {"arg_index": path.parameter, "name": name, **found}


def _readable(type: Type, bits: int) -> Any:
    """Returns a scalar's value for JSON: a number, or a string if a JSON number could not hold it."""
    value = type.from_bits(bits)
    if type.is_float:
        return float(str(value)) if math.isfinite(value) else str(value)
    return value.item() if abs(int(value)) <= _LARGEST_EXACT else str(value)


class ArrayArgument:
    """One array of a launch, with the logical shape and the values that the user sees."""

    def __init__(self, launch: ObservedLaunch, number: int, arg_index: int, name: str) -> None:
        kernel, source = launch.translation.kernel, launch.translation.arrays[number]
        self.array, self.is_written = launch.arrays[number], launch.written[number]
        # The object that the user passed. It is None for a captured field, and in PyTorch's backward pass, which no
        # longer has the arguments.
        self.given = unwrap(source.path.follow(launch.arguments)) if source.path and launch.arguments else None
        self._kernel, self._buffer = kernel, kernel.buffers[number]
        self._form, self._arg_index, self._name = source.form, arg_index, name
        # A misaligned member of packed records reaches the kernel as smaller words, on an extra last axis. They are
        # joined again here.
        if source.whole_type:
            self.array = memory.read(self.array).view(source.whole_type.dtype)[..., 0]
            self._form = source.form._replace(type=source.whole_type, element_shape=source.form.element_shape[:-1])
        self._is_captured = arg_index >= len(launch.arguments)
        self._mapping = self.given._mapping if isinstance(self.given, Storage) else source.form.mapping
        physical = self.array.shape[: len(self.array.shape) - len(self._form.element_shape)]
        self._extents = self._mapping.shape(physical) if self._mapping else physical
        self.shape = (*self._extents, *self._form.element_shape)
        self.nbytes = math.prod(self.shape) * self.array.dtype.itemsize

    @property
    def is_sparse(self) -> bool:
        return isinstance(self._mapping, SparseMapping)

    @property
    def role(self) -> str:
        if not self.is_written:
            return INPUT
        return INOUT if _reads(self._kernel, self._buffer) else OUTPUT

    def values(self) -> NDArray[Any]:
        """Returns the array's contents, as `to_numpy` would."""
        view = logical_view(self.array, self._mapping)
        return logical_values(self.array, self._mapping, self._extents) if view is None else memory.read(view)

    def describe(self, owner: int) -> Record:
        """Returns the array's record. `owner` is the task id of the launch that last wrote to it."""
        array, view, shape = self.array, logical_view(self.array, self._mapping), self.shape
        size, (begin, end) = array.dtype.itemsize, byte_span(array)
        raw_shape, offsets = self._place_in_base() or (array.shape, self._form.offset or ())
        strides = (array if view is None else view).strides
        # A sparse field's pool has no shape that a reader could use, so the record describes its dense copy.
        if self.is_sparse:
            raw_shape, strides = shape, memory.packed_strides(shape, size)
        # A misaligned member of packed records is described as its copy too.
        elif any(stride % size for stride in strides):
            strides = memory.packed_strides(shape, size)
        return {
            "arg_index": self._arg_index,
            "name": self._name,
            "is_captured": self._is_captured,
            "role": self.role,
            "buffer_addr": word(address_of(array)),
            "buffer_size": end - begin,
            "owner_task_id": word(owner),
            "dtype": self._form.type.name,
            "shape": shape,
            "raw_shape": raw_shape,
            "offsets": [*offsets, *[0] * (len(raw_shape) - len(offsets))],
            "strides": [stride // size for stride in strides],
            "is_contiguous": view is not None and (memory.is_row_major(view) or 0 in shape),
            "is_all_offset_zero": not any(offsets),
        }

    def _place_in_base(self) -> tuple[Shape, Shape] | None:
        """Returns the shape of the NumPy array that this array is a part of, and the index where that part begins.

        The result is None if this array is not a partial view of a contiguous NumPy array.
        """
        view: Any = self.array
        base = getattr(view, "base", None)
        if not (isinstance(base, np.ndarray) and base.dtype == view.dtype and view.size and view.ndim):
            return None
        # A base of plain bytes behind anything but a user's NumPy array is only the memory that was allocated for it.
        is_allocation = base.dtype == np.uint8 and base.ndim == 1 and not isinstance(self.given, np.ndarray)
        if is_allocation or not base.flags.forc or (view.size == base.size and view.flags.c_contiguous):
            return None
        start = (address_of(view) - address_of(base)) // base.itemsize
        # The view is *pitched* if its last stride is one element, and each stride divides the one before it. The ratios
        # of those sizes are then the extents of the array from which the view was cut.
        sizes = [base.nbytes, *view.strides]
        is_pitched = sizes[-1] == base.itemsize and all(0 < b <= a and not a % b for a, b in itertools.pairwise(sizes))
        # NumPy does not record a reshape between the base and the view, but the strides reveal it.
        if base.ndim != view.ndim and is_pitched:
            shape = tuple(outer // inner for outer, inner in itertools.pairwise(sizes))
            return shape, tuple(map(int, np.unravel_index(start, shape)))
        return base.shape, tuple(map(int, np.unravel_index(start, base.shape, "C" if base.flags.c_contiguous else "F")))


def arrays(launch: ObservedLaunch) -> list[ArrayArgument]:
    """Returns the arrays of a launch that a user knows, each with a distinct name.

    Captured fields are numbered after the parameters.
    """
    captured = itertools.count(len(launch.arguments))
    names: Counter[str] = Counter()
    found = []
    for number, buffer in enumerate(launch.translation.kernel.buffers):
        source = launch.translation.arrays[number]
        # A captured ndarray is left out too, since only the compiler captures one, for a pipe.
        if source.is_bookkeeping or (source.path is None and source.form.strides is None):
            continue
        parameter = _parameter(launch, source, buffer.name)
        names[buffer.name] += 1
        name = buffer.name if names[buffer.name] == 1 else f"{buffer.name}#{names[buffer.name]}"
        found.append(ArrayArgument(launch, number, next(captured) if parameter is None else parameter, name))
    return found


def _parameter(launch: ObservedLaunch, source: ArrayInput, name: str) -> int | None:
    """Returns the position of the parameter through which the user passed an array, or None for a global field.

    The compiler captures a field that is a template or lies inside one, but to the user that field is an argument.
    """
    if source.path:
        return source.path.parameter
    root = name.partition(".")[0].partition("[")[0]
    for number, (parameter, given) in enumerate(zip(launch.translation.parameters, map(unwrap, launch.arguments))):
        if parameter == root or (isinstance(given, Storage) and given._array is source.captured):
            return number
    return None
