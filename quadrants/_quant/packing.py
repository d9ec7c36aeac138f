"""A field of words, and which of its bits belong to each element of the quantised fields that share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._quant.members import PackedMember
from quadrants._storage.memory import Shape


@dataclass(eq=False)
class Packing:
    """A word holds one element of each member. In a quant array it holds a `block` of the only member's elements."""

    words: Any
    members: list[PackedMember]
    word_shape: Shape = ()  # An extent for each axis. The elements follow each other row by row, from the lowest bit.
    array_offset: Shape | None = None  # The first index of a quant array, whose words count from 0.
    node: Any = None  # The parent of a quant array.

    @property
    def shape(self) -> Shape:
        shape: Shape = self.words.shape
        return tuple(count * extent for count, extent in zip(shape, self.word_shape)) if self.word_shape else shape

    @property
    def offset(self) -> Shape | None:
        return self.array_offset if self.word_shape else self.words._offset

    @property
    def elements_per_word(self) -> int:
        """The number of a member's elements in one word."""
        return math.prod(self.word_shape)

    def locate(self, indices: Sequence[Any]) -> tuple[list[Any], Any]:
        """The indices of an element's word, and how many bits the elements before it take there."""
        if not self.word_shape:
            return list(indices), 0
        word, position = [], 0
        for index, first, extent in zip(indices, self.offset or (0,) * len(indices), self.word_shape):
            outer, inner = divmod(index - first, extent) if extent > 1 else (index - first, 0)
            word.append(outer)
            position = position * extent + inner
        return word, position * self.members[0].format.bits

    def _starts(self, dtype: Any) -> NDArray[Any]:
        """The first bit of each element of a block, shaped to follow each axis of the words with one of its own."""
        starts: NDArray[Any] = np.arange(self.elements_per_word, dtype=dtype) * self.members[0].format.bits
        return starts.reshape([n for extent in self.word_shape for n in (1, extent)])

    def spread(self, words: NDArray[Any]) -> NDArray[Any]:
        """A word for each element, which holds it where its `Member` says."""
        if not self.word_shape:
            return words
        split = words.reshape([n for count in words.shape for n in (count, 1)])
        return (split >> self._starts(words.dtype)).reshape(self.shape)  # type: ignore[no-any-return]

    def gather(self, spread: NDArray[Any]) -> NDArray[Any]:
        """Undoes `spread`. In a quant array, the bits above each element must be 0."""
        if not self.word_shape:
            return spread
        split = spread.reshape([n for pair in zip(self.words.shape, self.word_shape) for n in pair])
        axes = tuple(range(1, split.ndim, 2))
        return np.bitwise_or.reduce(split << self._starts(spread.dtype), axes)  # type: ignore[no-any-return]
