"""Ndarrays: storage whose shape is passed at each launch, so that one compiled kernel serves every size."""

from abc import ABC
from collections.abc import Sequence
from typing import Any

from quadrants._errors import QuadrantsCompilationError
from quadrants._lang.dtypes import scalar_type
from quadrants._lang.matrix import checked_shape
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.trace import state
from quadrants._storage import memory
from quadrants._storage.base import MatrixElements, Storage, checked_extents
from quadrants._storage.companions import check_companions, with_companions
from quadrants._storage.memory import Shape
from quadrants._storage.nested_mapping import NestedMapping
from quadrants._storage.views import BufferView

CAPTURED_NDARRAY = "A kernel cannot capture a qd.ndarray. Pass it as an argument or as a member of one, or use a field."


class Ndarray(Storage, ABC):
    """An array that kernels take as an argument. Make one with `qd.ndarray`."""

    _kind = "qd.ndarray"
    _is_fixed = False

    @property
    def shape(self) -> Any:
        """The extent of each axis, without the axes of a vector or matrix element."""
        if state.trace:
            try:
                return state.trace.view_of(self).shape
            except QuadrantsCompilationError:  # The ndarray is a global, so its shape is a compile-time constant.
                pass
        return super().shape

    @property
    def element_shape(self) -> Shape:
        return self._element_shape

    @property
    def element_type(self) -> Any:
        """The type of an element: a scalar, vector or matrix type."""
        return MatrixType(self._element_shape, self.dtype) if self._element_shape else self.dtype

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and not state.trace:
            return BufferView(self, 0, self.shape[0] if self.shape else 0)[key]
        return super().__getitem__(key)

    def _member_fields(self) -> list["Ndarray"]:
        return [self]

    def _allocate(self, dtype: Any, element_shape: Shape, shape: Any, axes: Sequence[int] | None = None) -> None:
        super().__init__(scalar_type(dtype), element_shape and checked_shape(element_shape))
        shape = checked_extents(shape)
        axes = range(len(shape)) if axes is None else axes
        (array,) = memory.allocate(tuple(shape[axis] for axis in axes), [(self._type, self._element_shape)])
        self._attach(array, NestedMapping.of(axes))


class ScalarNdarray(Ndarray):
    """An ndarray of scalars."""

    def __init__(self, dtype: Any, arr_shape: Any) -> None:
        self._allocate(dtype, (), arr_shape)


class VectorNdarray(MatrixElements, Ndarray):
    """An ndarray of vectors."""

    def __init__(self, n: int, dtype: Any, shape: Any) -> None:
        self._allocate(dtype, (n,), shape)


class MatrixNdarray(MatrixElements, Ndarray):
    """An ndarray of matrices."""

    def __init__(self, n: int, m: int, dtype: Any, shape: Any) -> None:
        self._allocate(dtype, (n, m), shape)


CLASS_BY_RANK = (ScalarNdarray, VectorNdarray, MatrixNdarray)


def make_ndarray(
    dtype: Any, element_shape: Shape, shape: Any, companions: tuple[str, ...] = (), axes: Sequence[int] | None = None
) -> Ndarray:
    """Returns a zeroed ndarray with its companions. `axes` is the order in memory, from the outermost."""
    check_companions(scalar_type(dtype), companions)

    def allocate() -> Ndarray:
        made: Ndarray = object.__new__(CLASS_BY_RANK[len(element_shape)])
        made._allocate(dtype, element_shape, shape, axes)
        return made

    return with_companions(allocate, companions)
