"""Arrays as automatic differentiation sees them on the host, and saved copies of their contents."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants import _session
from quadrants._devices.base import Array, address_of
from quadrants._storage import memory, pytorch
from quadrants._storage.base import Storage
from quadrants._storage.field import ComponentField
from quadrants._storage.foreign import array_and_form
from quadrants._storage.forms import ArrayForm
from quadrants._storage.sparsity import SparseMapping
from quadrants_codegen.autodiff.footprints import Box
from quadrants_codegen.ir.types import BY_DTYPE, Type


@dataclass(eq=False)
class ArrayVariable:
    """An array's memory and form, together with its tangents (`dual`) while forward mode is on."""

    value: Array
    form: ArrayForm
    dual: "ArrayVariable | None" = None
    is_foreign: bool = False  # Whether another library owns the array, and so can write it unseen.
    is_companion: bool = False  # Whether the array is the `.grad` or the `.dual` of other storage.
    # For one component of a field of vectors or matrices: the whole field, and the component's indices.
    entry_of: "tuple[ArrayVariable, tuple[int, ...]] | None" = None

    @functools.cached_property
    def view_id(self) -> Hashable:
        """A key that is equal for two variables if they are the same view of the same memory."""
        return address_of(self.value), self.value.shape, self.value.strides, self.value.dtype

    @functools.cached_property
    def whole(self) -> Box:
        return tuple((0, extent) for extent in self.value.shape)

    def part(self, box: Box) -> "tuple[ArrayVariable, Box]":
        """Returns the variable and the box by which a tape knows these cells.

        The cells of a component count as those of the whole field, so that the tape sees a write through either.
        `part(())[0]` gives just that variable.
        """
        if not self.entry_of:
            return self, box
        return self.entry_of[0], (*box, *((k, k + 1) for k in self.entry_of[1]))

    def cells(self, index: tuple[int, ...]) -> "tuple[ArrayVariable, Box]":
        """Returns the `part` whose indices begin with `index`."""
        return self.part((*((k, k + 1) for k in index), *self.whole[len(index) :]))

    @property
    def sparse(self) -> SparseMapping | None:
        return self.form.mapping if isinstance(self.form.mapping, SparseMapping) else None

    def in_use(self, box: Box) -> Box:
        """Returns the box without the sparse blocks that have never been used, which are zero and have no memory."""
        return ((box[0][0], max(box[0][0], min(box[0][1], self.sparse.rows()))), *box[1:]) if self.sparse else box

    def windows(self, box: Box) -> list[Array]:
        """Returns a view of the box in the values, and one in the tangents if there are any."""
        return [memory.window(each.value, box) for each in (self, self.dual) if each]

    @functools.cached_property
    def _bytes(self) -> NDArray[np.uint8] | None:
        """The array's memory as bytes, if it is ours and is contiguous on the host, and otherwise None."""
        is_plain = isinstance(self.value, np.ndarray) and self.value.flags.c_contiguous and not self.is_foreign
        return memory.read(self.value).reshape(-1).view(np.uint8) if is_plain else None

    def clear(self, box: Box | None = None) -> None:
        """Sets a box, or else the whole array, to zero, and its tangents too."""
        if not self.sparse and self._bytes is not None and (box is None or box == self.whole):
            self._bytes.fill(0)  # This is `memset`.
        else:
            memory.write(memory.window(self.value, self.in_use(box or self.whole)), np.zeros((), self.value.dtype))
        if self.dual:
            self.dual.clear(box)


def variable_of(storage: Storage, with_dual: bool = False) -> ArrayVariable:
    """Returns the variable for a field or an ndarray. One without a dual is cached in the storage."""
    array, form = storage._live(), storage._form
    assert form
    dual = variable_of(storage.dual) if with_dual and storage.has_dual() else None
    if type(storage) is ComponentField:  # `isinstance` is slow for an abstract class.
        return ArrayVariable(array, form, dual, entry_of=(variable_of(storage._whole, with_dual), storage._entry))
    if dual:
        return ArrayVariable(array, form, dual, is_companion=bool(storage._primal))
    storage._variable = variable = storage._variable or ArrayVariable(array, form, is_companion=bool(storage._primal))
    return variable


def adjoint_variable(companion: Any, element_rank: int, with_dual: bool) -> ArrayVariable:
    """Returns the variable for a gradient, given an item of `Specialisation.companions`.

    A PyTorch tensor without a `.grad` gets one of zeros.
    """
    if isinstance(companion, Storage):
        return variable_of(companion, with_dual)
    return foreign_variable(pytorch.gradient(companion), element_rank)


def foreign_variable(value: Any, element_rank: int) -> ArrayVariable:
    """Returns the variable for another library's array."""
    found = array_and_form(value, element_rank)
    assert found
    return ArrayVariable(*found, is_foreign=True)


def allocate(type: Type, shape: tuple[int, ...], is_zeroed: bool) -> Array:
    """Allocates an array on the device.

    Host memory comes from NumPy, whose allocator reuses freed memory and so saves a page fault for every page.
    """
    if _session.current().device.uses_host_memory:
        return (np.zeros if is_zeroed else np.empty)(shape, type.dtype)
    return memory.allocate(shape, [(type, ())])[0]


def bytes_in(variable: ArrayVariable) -> int:
    return math.prod(variable.value.shape) * variable.value.dtype.itemsize * (2 if variable.dual else 1)


class SavedBox:
    """A copy of what a box of a variable held at one time, with its tangents."""

    def __init__(self, variable: ArrayVariable, box: Box) -> None:
        self.variable, self.box, self._in_use = variable, box, variable.in_use(box)
        self._windows = variable.windows(self._in_use)
        self._copies = list(map(_duplicate, self._windows))
        self.nbytes = math.prod(self._copies[0].shape) * variable.value.dtype.itemsize * len(self._copies)

    def is_current(self) -> bool:
        """Returns whether the box is known to still hold the copy's bits.

        A sparse field, or an array in a device's memory, is never compared, since that would cost more than copying.
        """
        return not self.variable.sparse and all(map(_have_same_bits, self._windows, self._copies))

    def restore(self) -> None:
        """Writes the copy back, and zeroes the sparse blocks that have come into use since it was made."""
        now = self.variable.in_use(self.box)  # This comes first, since the variable may be a pool's counters.
        for window, copy in zip(self._windows, self._copies):
            memory.write(window, copy)
        if now != self._in_use:
            self.variable.clear(((self._in_use[0][1], now[0][1]), *now[1:]))


def _have_same_bits(first: Array, second: Array) -> bool:
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return False
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))


def _duplicate(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array.copy()
    copy = allocate(BY_DTYPE[array.dtype], array.shape, is_zeroed=False)
    memory.write(copy, array)
    return copy
