"""`StorageLayout`, the base class of layouts, and the two layouts that describe storage which was given none."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from quadrants._errors import also
from quadrants._storage.memory import Shape
from quadrants._storage.nested_mapping import NestedMapping


class StorageLayout(ABC):
    """A formula that says where a tensor keeps each element. To define one, subclass this as a frozen dataclass.

    Equal layouts share compiled kernels, so a layout must be hashable and must never change.
    """

    __module__ = "quadrants.layouts"  # Pickles refer to the class by this public path.

    @abstractmethod
    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the physical shape for a logical one. Raises `ValueError` for a shape that it cannot hold."""

    @abstractmethod
    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the physical index of a logical one. `shape` is the logical shape.

        The items of both arguments may be ints, NumPy arrays or a kernel's runtime values, so the method must compute
        with operators, and must not branch on them.
        """

    def can_preserve_storage_as(self, other: "StorageLayout", rank: int) -> bool:
        """Returns whether a tensor of this layout and rank is already in the layout `other`, without a copy."""
        return self == other

    def _memory_order(self, rank: int) -> Sequence[int]:
        """Returns the axes of a physical array of this rank, from the outermost in memory."""
        return range(rank)

    def _without_table(self, shape: Shape) -> tuple["StorageLayout", NDArray[Any] | None]:
        """Splits this layout into a simpler one and an optional table, through which the first index goes.

        The table is data that each launch passes, so layouts that differ only in their tables share compiled code.
        """
        return self, None


def integer(value: Any, name: str) -> int:
    """Returns an argument as an int, and refuses a bool. `name` names the argument in the error."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    return operator.index(value)


def ceil_div(extent: Any, size: int) -> Any:
    """Divides and rounds up. `extent` may be an int, a NumPy array or a kernel's runtime value."""
    return (extent + (size - 1)) // size


def replaced(values: Any, by_axis: dict[int, Any]) -> tuple[Any, ...]:
    """Returns a shape or an index in which some axes have other values."""
    return tuple(by_axis.get(axis, value) for axis, value in enumerate(values))


_BadAxis = also(ValueError, IndexError, pickles_whole=True)  # NumPy's error for a bad axis has the same two bases.


def normalised(axis: int, rank: int, name: str) -> int:
    """Returns an axis as a number from 0, where a negative one counts from the end."""
    if not -rank <= axis < rank:
        raise _BadAxis(f"{name} is {axis}, which is out of range for a tensor of {rank} dimensions.")
    return axis % rank


@dataclass(frozen=True)
class StridedLayout(StorageLayout):
    """A layout in which neighbours along the axis `dim` are neighbours in memory. Other axes may have any strides."""

    __module__ = "quadrants.layouts"

    dim: int = -1

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", integer(self.dim, "dim"))

    def _axes(self, rank: int) -> list[int]:
        """Returns the axes of new storage, from the outermost in memory: `dim` and the last axis change places."""
        contiguous = normalised(self.dim, max(rank, 1), "dim")
        axes = list(range(rank))
        if axes:
            axes[contiguous], axes[-1] = axes[-1], axes[contiguous]
        return axes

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
    """The layout of a field without a contiguous axis: one in nested nodes, or interleaved with another."""

    __module__ = "quadrants.layouts"

    axes: Shape  # The logical axis of each physical one, as in a `NestedMapping`.
    extents: Shape

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != (own := NestedMapping(self.axes, self.extents).shape(self.extents)):
            raise ValueError(f"This is the layout of a field of shape {own}, and cannot hold {shape}.")
        return self.extents

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(NestedMapping(self.axes, self.extents).physical(index))
