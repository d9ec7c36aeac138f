"""The mapping of `order=`, `layout=` and nested dense blocks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from quadrants._lang.arrays import IndexMapping


@dataclass(frozen=True)
class NestedMapping(IndexMapping):
    """Each physical axis is one digit of a logical index, and the digits of an index come largest first."""

    axes: tuple[int, ...]  # The logical axis of each physical one.
    extents: tuple[int, ...] = ()  # Needed only if an index has several digits.

    is_dense = True

    @staticmethod
    def of(axes: Sequence[int], extents: Sequence[int] = ()) -> "NestedMapping | None":
        """None if that is plain row-major order."""
        if len(set(axes)) < len(axes):
            return NestedMapping(tuple(axes), tuple(extents))
        return None if list(axes) == sorted(axes) else NestedMapping(tuple(axes))

    @property
    def permutation(self) -> tuple[int, ...] | None:
        return None if self.extents else self.axes

    def shape(self, extents: Sequence[Any]) -> tuple[Any, ...]:
        shape: dict[int, Any] = {}
        for axis, extent in zip(self.axes, extents):
            shape[axis] = shape[axis] * extent if axis in shape else extent
        return tuple(shape[axis] for axis in sorted(shape))

    def physical(self, indices: Sequence[Any]) -> list[Any]:
        remaining, digits = list(indices), []
        for position, axis in reversed(list(enumerate(self.axes))):
            if axis in self.axes[:position]:
                remaining[axis], digit = divmod(remaining[axis], self.extents[position])
            else:
                digit = remaining[axis]
            digits.append(digit)
        return digits[::-1]

    def in_physical_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of a logical array with an axis for each digit. An element's axes stay last. It needs `extents`."""
        split, order = _splitting(self.axes, self.extents)
        element = values.shape[len(set(self.axes)) :]
        return values.reshape(split + element).transpose(*order, *range(len(order), len(order) + len(element)))

    def logical(self, indices: Sequence[Any]) -> list[Any]:
        logical: dict[int, Any] = {}
        for position, (axis, digit) in enumerate(zip(self.axes, indices)):
            logical[axis] = logical[axis] * self.extents[position] + digit if axis in logical else digit
        return [logical[axis] for axis in sorted(logical)]


@functools.lru_cache(maxsize=256)
def _splitting(axes: tuple[int, ...], extents: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The extents of the digits in logical order, and where each physical axis is among them."""
    positions = sorted(range(len(axes)), key=axes.__getitem__)
    return tuple(extents[position] for position in positions), tuple(map(positions.index, range(len(axes))))
