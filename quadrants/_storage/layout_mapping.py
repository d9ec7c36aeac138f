"""Connects a `StorageLayout` to storage: allocates an array in a layout, and finds the layout of existing storage."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import Array
from quadrants._lang.arrays import IndexMapping
from quadrants._lang.dtypes import i32, i64, scalar_type
from quadrants._lang.functions import cast
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.trace import state
from quadrants._storage import memory
from quadrants._storage.base import Storage
from quadrants._storage.companions import check_companions, with_companions
from quadrants._storage.field import MatrixField, ScalarField
from quadrants._storage.layouts import FieldLayout, StorageLayout, StridedLayout
from quadrants._storage.memory import Shape
from quadrants._storage.ndarray import CLASS_BY_RANK, Ndarray
from quadrants._storage.nested_mapping import NestedMapping
from quadrants_codegen.ir.types import BY_DTYPE, Type

_FIELD_BY_RANK = (ScalarField, MatrixField, MatrixField)


@dataclass(frozen=True)
class LayoutMapping(IndexMapping):
    """The mapping that a `StorageLayout` gives to an array of one logical shape.

    Padding hides the logical shape, so the mapping holds it. An ndarray passes the shape and the table at each launch,
    so that one compiled kernel serves all sizes.
    """

    layout: StorageLayout
    extents: tuple[Any, ...]  # The logical shape.
    is_wide: bool  # Whether an index, or a count of elements, may need 64 bits.
    table: Any = None  # For a ragged layout, the storage in which a kernel looks up the first index.
    # The same table, for Python.
    host_table: NDArray[Any] | None = field(default=None, compare=False)

    def shape(self, extents: Sequence[Any]) -> tuple[Any, ...]:
        return self.extents

    def physical(self, indices: Sequence[Any]) -> list[Any]:
        indices = list(indices)
        table = self.table if state.trace else self.host_table
        if table is not None:
            indices[0] = table[indices[0]]
        if state.trace and self.is_wide:
            indices = [cast(index, i64) for index in indices]
        found = self.layout.storage_index(tuple(indices), self.extents)
        return [int(index) if isinstance(index, np.integer) else index for index in found]

    def for_any_launch(self) -> "LayoutMapping":
        table = None if self.table is None else True  # Only the presence of a table is part of the code.
        return LayoutMapping(self.layout, (None,) * len(self.extents), self.is_wide, table)

    def in_kernel(self, bind_part: Callable[[str, Sequence[Any], Any], Any]) -> "LayoutMapping":
        if None not in self.extents:
            return self
        type = i64 if self.is_wide else i32
        extents = tuple(bind_part(f"shape[{axis}]", ["extents", axis], type) for axis in range(len(self.extents)))
        return dataclasses.replace(self, extents=extents, table=self.table and bind_part("rows", ["table"], None))


def storage_over(
    array: Array,
    element_rank: int = 0,
    mapping: IndexMapping | None = None,
    is_fixed: bool = False,
    offset: Shape | None = None,
) -> Any:
    """Returns an ndarray, or if `is_fixed` a field, whose physical array is `array`. Nothing is copied."""
    type = BY_DTYPE[array.dtype.newbyteorder("=")]
    kind = (_FIELD_BY_RANK if is_fixed else CLASS_BY_RANK)[element_rank]
    made = kind._blank(type, array.shape[len(array.shape) - element_rank :])
    made._attach(array, mapping, offset)
    return made


def allocate(
    type: Type,
    element_shape: Shape,
    shape: Shape,
    layout: StorageLayout,
    is_fixed: bool = False,
    offset: Shape | None = None,
) -> Any:
    """Returns a zeroed ndarray, or if `is_fixed` a field, in a layout. Its extents may be 0."""
    extents = _checked(layout, shape)
    order = list(layout._memory_order(len(extents)))
    (array,) = memory.allocate(tuple(extents[axis] for axis in order), [(type, element_shape)])
    array = memory.untransposed(array, order)
    made = storage_over(array, len(element_shape), _mapping(layout, shape, extents, is_fixed), is_fixed, offset)
    made._layout = layout
    return made


def allocate_for(dtype: Any, shape: Shape, layout: StorageLayout, is_fixed: bool, companions: tuple[str, ...]) -> Any:
    """Allocates the storage of `qd.tensor(dtype, shape, layout=layout)`, with its companions."""
    is_compound = isinstance(dtype, MatrixType)
    type, element_shape = (dtype._leaves()[0], dtype._shape) if is_compound else (scalar_type(dtype), ())
    check_companions(type, companions)
    return with_companions(lambda: allocate(type, element_shape, shape, layout, is_fixed), companions)


def _mapping(layout: StorageLayout, shape: Shape, extents: Shape, is_fixed: bool) -> IndexMapping | None:
    """Returns the mapping that a layout gives. `shape` is logical, and `extents` is physical."""
    if type(layout) is StridedLayout:
        return NestedMapping.of(layout._axes(len(shape)))
    is_wide = max((math.prod(extents), *extents, *shape)) >= 2**31
    layout, rows = layout._without_table(shape)
    if rows is None:
        return LayoutMapping(layout, shape, is_wide)
    table = allocate((i64 if is_wide else i32)._type, (), rows.shape, StridedLayout(), is_fixed)
    table.from_numpy(rows)
    return LayoutMapping(layout, shape, is_wide, table, rows)


def require_layout(layout: Any) -> None:
    if not isinstance(layout, StorageLayout):
        hint = f" Call it: {layout.__name__}(...)." if isinstance(layout, type) else ""
        raise TypeError(f"layout must be one of qd.layouts, such as StridedLayout(-1), not {layout!r}.{hint}")


def _checked(layout: StorageLayout, shape: Shape) -> Shape:
    """Returns the physical shape for a logical one, after checking a layout that the user has defined."""
    if type(layout).__hash__ is None:
        raise TypeError(f"{type(layout).__name__} must be hashable. Define it with @dataclass(frozen=True).")
    is_ours = type(layout).__module__.startswith("quadrants.")
    return layout.storage_shape(shape) if is_ours else _verified(layout, shape)


@functools.lru_cache(maxsize=256)
def _verified(layout: StorageLayout, shape: Shape) -> Shape:
    """Returns the physical shape, after checking that the layout gives each element a place of its own within it.

    Kernels do not check their indices, so a faulty layout would otherwise corrupt memory.
    """
    name, extents = type(layout).__name__, layout.storage_shape(shape)
    if not isinstance(extents, Sequence) or not all(isinstance(n, (int, np.integer)) and n >= 0 for n in extents):
        raise ValueError(f"{name}.storage_shape must give a tuple of extents, but for {shape} it gave {extents!r}.")
    extents = tuple(map(int, extents))
    if not math.prod(shape):
        return extents
    index = layout.storage_index(tuple(np.indices(shape, sparse=True)), shape)
    if not isinstance(index, Sequence) or len(index) != len(extents):
        raise ValueError(f"{name}.storage_index must give a tuple with an index for each axis of {extents}.")
    try:
        offsets = np.ravel_multi_index(index, extents)
    except (TypeError, ValueError):
        raise ValueError(f"For the shape {shape}, {name} gives indices that are not within {extents}.") from None
    is_used = np.zeros(math.prod(extents), bool)
    is_used[offsets] = True
    if np.count_nonzero(is_used) != math.prod(shape):
        raise ValueError(f"For the shape {shape}, {name} gives two elements the same place.")
    return extents


def layout_of(storage: Storage) -> StorageLayout:
    """Returns the layout that the storage was given, or else a layout that describes its arrangement."""
    array, rank = storage._live(), len(storage._shape or ())
    if storage._sparse:
        raise TypeError("A sparse field has no layout, since its blocks move. Copy it to a dense field first.")
    if storage._layout:
        return storage._layout  # type: ignore[no-any-return]
    last = len(array.shape) - len(storage._element_shape) - 1
    axes = storage._mapping.permutation if storage._mapping else range(rank)
    if not rank:
        return StridedLayout()
    # If neighbours along the last physical axis are adjacent in memory, that axis is the contiguous one.
    if axes and array.strides[last] == array.dtype.itemsize * math.prod(storage._element_shape):
        return StridedLayout(axes[-1] - rank)
    return FieldLayout(tuple(getattr(storage._mapping, "axes", range(rank))), array.shape[: last + 1])


@dataclass(frozen=True)
class TensorStorage:
    """The physical side of a tensor, as `tensor.storage` gives it: its layout and its array."""

    layout: StorageLayout
    """Where each element is."""
    data: Ndarray
    """The physical array, with its padding. It shares the tensor's memory."""

    @staticmethod
    def _of(storage: Storage) -> "TensorStorage":
        if isinstance(storage, Ndarray) and not storage._mapping:
            return TensorStorage(layout_of(storage), storage)
        return TensorStorage(layout_of(storage), storage_over(storage._live(), len(storage._element_shape)))
