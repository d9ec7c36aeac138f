"""Describes the arrays and scalars of one launch, as the manifest has them."""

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

_LARGEST_EXACT = 2**53 - 1  # In JavaScript.
_is_read: weakref.WeakKeyDictionary[Buffer, bool] = weakref.WeakKeyDictionary()


def _reads(kernel: Kernel, buffer: Buffer) -> bool:
    if buffer not in _is_read:
        read = Interface(kernel).read
        _is_read.update({each: each in read for each in kernel.buffers})
    return _is_read[buffer]


def identity(launch: ObservedLaunch) -> Record:
    """What every record of a launch begins with. The runtime sees a launch whole, so there is one subtask."""
    name, (file, line) = launch.translation.kernel.name, launch.translation.location
    digest = hashlib.sha256(f"{name} {line} {file}".encode(errors="surrogatepass")).hexdigest()
    return {"task_id": word(launch.task_id), "subtask_id": word(0), "func_id": f"0x{digest[:16]}", "kernel": name}


def scalars(launch: ObservedLaunch) -> Iterator[Record]:
    """Each entry of a vector, matrix or struct is one."""
    words = iter(launch.scalars)
    for path, type, _ in launch.translation.values:
        leaves = type._leaves()
        for number, (leaf, bits) in enumerate(zip(leaves, words)):
            name = path.name if len(leaves) == 1 else f"{path.name}[{number}]"
            found = {"dtype": leaf.name, "bits": word(bits), "value": _readable(leaf, bits)}
            yield {"arg_index": path.parameter, "name": name, **found}


def _readable(type: Type, bits: int) -> Any:
    """A string where a number would not survive."""
    value = type.from_bits(bits)
    if type.is_float:
        return float(str(value)) if math.isfinite(value) else str(value)
    return value.item() if abs(int(value)) <= _LARGEST_EXACT else str(value)


class ArrayArgument:
    def __init__(self, launch: ObservedLaunch, number: int, arg_index: int, name: str) -> None:
        kernel, source = launch.translation.kernel, launch.translation.arrays[number]
        self.array, self.is_written = launch.arrays[number], launch.written[number]
        # None for a captured field, and in PyTorch's backward pass, which no longer has the arguments.
        self.given = unwrap(source.path.follow(launch.arguments)) if source.path and launch.arguments else None
        self._kernel, self._buffer = kernel, kernel.buffers[number]
        self._form, self._arg_index, self._name = source.form, arg_index, name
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
        return INPUT if not self.is_written else INOUT if _reads(self._kernel, self._buffer) else OUTPUT

    def values(self) -> NDArray[Any]:
        """As `to_numpy` gives them."""
        view = logical_view(self.array, self._mapping)
        return logical_values(self.array, self._mapping, self._extents) if view is None else memory.read(view)

    def describe(self, owner: int) -> Record:
        array, view, shape = self.array, logical_view(self.array, self._mapping), self.shape
        size, (begin, end) = array.dtype.itemsize, byte_span(array)
        raw_shape, offsets = self._place_in_base() or (array.shape, self._form.offset or ())
        strides = (array if view is None else view).strides
        if self.is_sparse:  # Its pool has no shape that a reader could use, so it is described as its dense copy.
            raw_shape, strides = shape, memory.packed_strides(shape, size)
        elif any(stride % size for stride in strides):  # So is a misaligned member of packed records.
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
        """For a view of a NumPy array: that array's shape, and the index in it of the view's first element."""
        view: Any = self.array
        base = getattr(view, "base", None)
        if not (isinstance(base, np.ndarray) and base.dtype == view.dtype and view.size and view.ndim):
            return None
        is_allocation = base.dtype == np.uint8 and base.ndim == 1 and not isinstance(self.given, np.ndarray)
        if is_allocation or not base.flags.forc or (view.size == base.size and view.flags.c_contiguous):
            return None
        start = (address_of(view) - address_of(base)) // base.itemsize
        sizes = [base.nbytes, *view.strides]
        is_pitched = sizes[-1] == base.itemsize and all(0 < b <= a and not a % b for a, b in itertools.pairwise(sizes))
        if base.ndim != view.ndim and is_pitched:  # NumPy forgets a reshape in between, but the strides tell of it.
            shape = tuple(outer // inner for outer, inner in itertools.pairwise(sizes))
            return shape, tuple(map(int, np.unravel_index(start, shape)))
        return base.shape, tuple(map(int, np.unravel_index(start, base.shape, "C" if base.flags.c_contiguous else "F")))


def arrays(launch: ObservedLaunch) -> list[ArrayArgument]:
    """Captured fields are numbered after the parameters. No two arrays have the same name."""
    captured, names, found = itertools.count(len(launch.arguments)), Counter[str](), []
    for number, buffer in enumerate(launch.translation.kernel.buffers):
        source = launch.translation.arrays[number]
        # Only the compiler captures an ndarray, for a pipe.
        if source.is_bookkeeping or (source.path is None and source.form.strides is None):
            continue
        parameter = _parameter(launch, source, buffer.name)
        names[buffer.name] += 1
        name = buffer.name if names[buffer.name] == 1 else f"{buffer.name}#{names[buffer.name]}"
        found.append(ArrayArgument(launch, number, next(captured) if parameter is None else parameter, name))
    return found


def _parameter(launch: ObservedLaunch, source: ArrayInput, name: str) -> int | None:
    """The compiler also captures a field that is a template or lies in one, though a user sees an argument."""
    if source.path:
        return source.path.parameter
    root = name.partition(".")[0].partition("[")[0]
    for number, (parameter, given) in enumerate(zip(launch.translation.parameters, map(unwrap, launch.arguments))):
        if parameter == root or (isinstance(given, Storage) and given._array is source.captured):
            return number
    return None
