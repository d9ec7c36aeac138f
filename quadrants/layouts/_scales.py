"""The layouts in which matrix kernels for NVIDIA's Hopper and Blackwell GPUs expect the scales of MX data.

The guide's page on layouts states each formula.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._storage.layouts import StorageLayout, ceil_div, integer, normalised
from quadrants.layouts._blocked import split

_ROWS = 128  # The number of rows in one block of a Blackwell layout.


@dataclass(frozen=True)
class HopperMXScaleLayout(StorageLayout):
    """Hopper's layout of MX scales, for a matrix kernel that has `num_warps` warps.

    The logical shape is `[..., M, K]` if `mx_axis` is the last axis, and `[..., K, M]` if it is the one before.
    """

    __module__ = "quadrants.layouts"  # Pickles refer to the class by this public path.

    mx_axis: int
    num_warps: int

    def __post_init__(self) -> None:
        for name in ("mx_axis", "num_warps"):
            object.__setattr__(self, name, integer(getattr(self, name), name))
        if self.num_warps < 1 or self.num_warps & (self.num_warps - 1):
            raise ValueError(f"num_warps must be a power of two, not {self.num_warps}.")
        # This raises for an `mx_axis` that suits no rank.
        self._is_transposed(max(self.mx_axis + 1, 2))

    def _is_transposed(self, rank: int) -> bool:
        """Returns whether `mx_axis` is the last axis but one, and raises unless it is one of the last two."""
        if self.mx_axis < -2 or normalised(self.mx_axis, rank, "mx_axis") < rank - 2:
            raise ValueError(f"mx_axis must be one of the last two axes, not {self.mx_axis}.")
        return self.mx_axis % rank == rank - 2

    def _oriented(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Swaps the last two values if the layout is transposed. The function is its own inverse."""
        batch, pair = split(self, tuple(values), 2)
        return (*batch, *(pair[::-1] if self._is_transposed(len(values)) else pair))

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *batch, m, k = self._oriented(shape)
        return self._oriented((*batch, self.num_warps * ceil_div(m, 32 * self.num_warps), 64 * ceil_div(k, 2)))

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        (*batch, m, k), warps = self._oriented(index), self.num_warps
        row = warps * (m // (32 * warps)) + m // 16 % warps
        column = 64 * (k // 2) + 32 * (m // (16 * warps) % 2) + 4 * (m % 8) + 2 * (k % 2) + m // 8 % 2
        return self._oriented((*batch, row, column))

    def can_preserve_storage_as(self, other: StorageLayout, rank: int) -> bool:
        if type(self) is not HopperMXScaleLayout or type(other) is not HopperMXScaleLayout:
            return self == other
        return self.num_warps == other.num_warps and self._is_transposed(rank) == other._is_transposed(rank)

    def _memory_order(self, rank: int) -> Sequence[int]:
        return self._oriented(range(rank))


def _blackwell_shape(row_blocks: int, k: int) -> tuple[int, ...]:
    """Returns the physical shape for this many blocks of rows, each with `k` columns."""
    return 1, row_blocks, 2 * ceil_div(k, 8), 2, 256


def _blackwell_index(batch: Sequence[Any], extents: Sequence[Any], rows: Any, r: Any, k: Any) -> tuple[Any, ...]:
    """Returns the physical index of row `r` and column `k` of the matrix at `batch`, which has `rows` rows."""
    matrix = 0
    for index, extent in zip(batch, extents):
        matrix = matrix * extent + index
    block = matrix * ceil_div(rows, _ROWS) + r // _ROWS
    return 0, block, k // 4, r // 16 % 2, 16 * (r % 16) + 4 * (r // 32 % 4) + k % 4


@dataclass(frozen=True)
class BlackwellMXScaleLayout(StorageLayout):
    """Blackwell's layout for the MX scales of weights, whose logical shape is `[..., K, N]`."""

    __module__ = "quadrants.layouts"

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        batch, (k, n) = split(self, shape, 2)
        return _blackwell_shape(math.prod(batch) * ceil_div(n, _ROWS), k)

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return _blackwell_index(index[:-2], shape, shape[-1], index[-1], index[-2])


@dataclass(frozen=True, eq=False)
class BlackwellActMXScaleLayout(StorageLayout):
    """Blackwell's layout for the MX scales of activations, whose logical shape is `[M, K]` or `[B, M, K]`.

    `ragged_metadata` is None, or gives the sizes of consecutive slices of the rows, each of which then starts a new
    block. It is a sequence, an array, or an object that has one as `slice_sizes`. It is read once, and compared by
    identity.
    """

    __module__ = "quadrants.layouts"

    ragged_metadata: Any = None
    _sizes: tuple[int, ...] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.ragged_metadata is not None:
            object.__setattr__(self, "_sizes", _slice_sizes(self.ragged_metadata))

    def __eq__(self, other: Any) -> bool:
        """Compares the metadata by identity, and also the sizes, since the metadata may have been changed."""
        is_same = type(other) is type(self) and other.ragged_metadata is self.ragged_metadata
        return is_same and other._sizes == self._sizes

    def __hash__(self) -> int:
        return hash(self._sizes)

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) not in ((2, 3) if self._sizes is None else (2,)):
            wanted = "[M, K] or [B, M, K]" if self._sizes is None else "[M, K] when it is ragged"
            raise ValueError(f"BlackwellActMXScaleLayout needs the shape {wanted}, but got {shape}.")
        *batch, m, k = shape
        if self._sizes is None:
            return _blackwell_shape(math.prod(batch) * ceil_div(m, _ROWS), k)
        if sum(self._sizes) > m:
            raise ValueError(f"The ragged slices have {sum(self._sizes)} rows in all, but the tensor has only {m}.")
        # There are enough blocks for any sizes: all slices but one may each take a block for a single row.
        others = min(max(len(self._sizes) - 1, 0), m)
        return _blackwell_shape(others + ceil_div(m - others, _ROWS), k)

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        rows = self._without_table(shape)[1]
        return _blackwell_index(index[:-2], shape, shape[-2], index[-2] if rows is None else rows[index[0]], index[-1])

    def _without_table(self, shape: tuple[int, ...]) -> tuple[StorageLayout, NDArray[Any] | None]:
        """Returns the layout without ragged slices, and a table that gives each logical row its row in that layout."""
        if self._sizes is None:
            return self, None
        # The rows that belong to no slice are kept too, at the very end, where there is always room.
        unused = shape[0] - sum(self._sizes)
        sizes = np.array([*self._sizes, unused])
        starts = _ROWS * (np.cumsum(ceil_div(sizes, _ROWS)) - ceil_div(sizes, _ROWS))
        starts[-1] = _ROWS * self.storage_shape(shape)[1] - unused
        # Each row moves by the distance from its slice's logical start to its physical one.
        return BlackwellActMXScaleLayout(), np.arange(shape[0]) + np.repeat(starts - np.cumsum(sizes) + sizes, sizes)


def _slice_sizes(metadata: Any) -> tuple[int, ...]:
    """Returns the checked sizes from any form of `ragged_metadata`."""
    given = getattr(metadata, "slice_sizes", metadata)
    given = given.to_numpy() if hasattr(given, "to_numpy") else given
    sizes = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(sizes, Sequence):
        raise TypeError(f"ragged_metadata must be None, or the size of each slice, not {metadata!r}.")
    sizes = tuple(integer(size, "The size of a ragged slice") for size in sizes)
    if min(sizes, default=0) < 0:
        raise ValueError(f"The size of a ragged slice cannot be negative, but one is {min(sizes)}.")
    return sizes
