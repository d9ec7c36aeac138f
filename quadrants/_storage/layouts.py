"""What a layout is, and the two that storage has without being given one."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from quadrants._storage.memory import Shape
from quadrants._storage.nested_mapping import NestedMapping


class StorageLayout(ABC):
    """Where a tensor keeps each element. To define one, subclass this as a frozen dataclass.

    Kernels are compiled once for layouts that are equal, so a layout must be hashable and must never change.
    """

    __module__ = "quadrants.layouts"  # Pickles name it.

    @abstractmethod
    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the physical array, for a logical shape. Raises `ValueError` for one that it cannot hold."""

    @abstractmethod
    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """The physical index of a logical one.

        It is given ints, NumPy arrays and a kernel's runtime values alike, so it must use operators and not branch
        on them.
        """

    def can_preserve_storage_as(self, other: "StorageLayout", rank: int) -> bool:
        """Whether a tensor of this rank and layout is, as it stands, one of the layout `other`."""
        return self == other

    def _memory_order(self, rank: int) -> Sequence[int]:
        """The axes of a physical array of this rank, from the outermost in memory."""
        return range(rank)

    def _without_table(self, shape: Shape) -> tuple["StorageLayout", NDArray[Any] | None]:
        """Sets data apart from code: a layout, and a table through which the first index goes on its way there."""
        return self, None


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    return operator.index(value)


def ceil_div(extent: Any, size: int) -> Any:
    return (extent + (size - 1)) // size


def replaced(values: Any, by_axis: dict[int, Any]) -> tuple[Any, ...]:
    """A shape or an index, with other values on some axes."""
    return tuple(by_axis.get(axis, value) for axis, value in enumerate(values))


class _BadAxis(ValueError, IndexError):
    """As NumPy's own."""


def normalised(axis: int, rank: int, name: str) -> int:
    if not -rank <= axis < rank:
        raise _BadAxis(f"{name} is {axis}, which is out of range for a tensor of {rank} dimensions.")
    return axis % rank


@dataclass(frozen=True)
class StridedLayout(StorageLayout):
    """Neighbours along the axis `dim` are neighbours in memory. The other axes may have any strides."""

    __module__ = "quadrants.layouts"

    dim: int = -1

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", integer(self.dim, "dim"))

    def _axes(self, rank: int) -> list[int]:
        """Those of new storage, from the outermost: `dim` and the last one change places."""
        packed = normalised(self.dim, max(rank, 1), "dim")
        return [packed if axis == rank - 1 else rank - 1 if axis == packed else axis for axis in range(rank)]

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.storage_index(shape, shape)

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(index[axis] for axis in self._axes(len(index)))

    def can_preserve_storage_as(self, other: StorageLayout, rank: int) -> bool:
        if type(self) is StridedLayout and type(other) is StridedLayout:  # A subclass may keep elements anywhere.
            return self._axes(rank) == other._axes(rank)
        return self == other


@dataclass(frozen=True)
class FieldLayout(StorageLayout):
    """That of a field with no packed axis: one in nested blocks, or one whose elements alternate with another's."""

    __module__ = "quadrants.layouts"

    axes: Shape  # As those of a `NestedMapping`.
    extents: Shape

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != (own := NestedMapping(self.axes, self.extents).shape(self.extents)):
            raise ValueError(f"This is the layout of a field of shape {own}, and cannot hold {shape}.")
        return self.extents

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(NestedMapping(self.axes, self.extents).physical(index))
