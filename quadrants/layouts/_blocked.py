"""`BlockedLayout`, which keeps neighbours along several axes close together in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quadrants._storage.layouts import StorageLayout, ceil_div, integer


def split(layout: StorageLayout, values: tuple[Any, ...], count: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits a shape or an index into its leading batch axes and its last `count` axes."""
    if len(values) < count:
        raise ValueError(f"{type(layout).__name__} needs at least {count} dimensions, but got {len(values)}.")
    return values[:-count], values[-count:]


@dataclass(frozen=True)
class BlockedLayout(StorageLayout):
    """A layout that cuts the last axes into row-major blocks of `block_shape`, which lie one after another."""

    __module__ = "quadrants.layouts"  # Pickles refer to the class by this public path.

    block_shape: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.block_shape, Sequence):
            raise TypeError(f"block_shape must be a tuple, such as (8, 8), not {self.block_shape!r}.")
        sizes = tuple(integer(size, "Each extent of block_shape") for size in self.block_shape)
        if min(sizes, default=0) < 1:
            raise ValueError(f"block_shape needs one or more positive extents, but it is {sizes}.")
        object.__setattr__(self, "block_shape", sizes)

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        batch, extents = split(self, shape, len(self.block_shape))
        return (*batch, *map(ceil_div, extents, self.block_shape), *self.block_shape)

    def storage_index(self, index: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Any, ...]:
        batch, inner = split(self, index, len(self.block_shape))
        pairs = list(zip(inner, self.block_shape))
        return (*batch, *[k // size for k, size in pairs], *[k % size for k, size in pairs])
