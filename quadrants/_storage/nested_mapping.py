"""The mapping that permutes axes or splits them, for `order=`, for `StridedLayout`, and for nested dense nodes.

Each physical axis holds one *digit* of a logical index, as in a mixed-radix number. For example:

    order="ji"                       axes (1, 0)          x[i, j] is at [j, i]
    dense(ij, 4).dense(ij, 8)        axes (0, 1, 0, 1)    x[i, j] is at [i // 8, j // 8, i % 8, j % 8]
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from quadrants._lang.arrays import IndexMapping


@dataclass(frozen=True)
class NestedMapping(IndexMapping):
    """A mapping whose physical axes are digits of the logical indices, with the most significant digits first."""

    axes: tuple[int, ...]  # The logical axis of each physical one.
    extents: tuple[int, ...] = ()  # The physical shape. It is empty unless some index has several digits.

    is_dense = True

    @staticmethod
    def of(axes: Sequence[int], extents: Sequence[int] = ()) -> "NestedMapping | None":
        """Returns the mapping for these physical axes, or None if they are in plain row-major order."""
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
            # The most significant digit needs no division, since it is all that remains of the index.
            if axis in self.axes[:position]:
                remaining[axis], digit = divmod(remaining[axis], self.extents[position])
            else:
                digit = remaining[axis]
            digits.append(digit)
        return digits[::-1]

    def in_physical_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reshapes and transposes a logical array so that its axes are the physical ones. An element's axes stay last.

        The mapping must have `extents`.
        """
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
    """Returns the shape that splits a logical array into digits, and the transposition of those to physical order."""
    positions = sorted(range(len(axes)), key=axes.__getitem__)
    return tuple(extents[position] for position in positions), tuple(map(positions.index, range(len(axes))))
