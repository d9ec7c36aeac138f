"""Packings, which say in which word, and in which of its bits, each element of a quantised field is stored."""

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
    """A hidden field of words, and the members that each word holds.

    For a `BitpackedFields`, a word holds one element of each member. A quant array has one member, and a word holds a
    small grid of its elements, of the shape `word_shape`.
    """

    words: Any
    members: list[PackedMember]
    # It is () unless this is a quant array. The elements are in row-major order, from the lowest bit.
    word_shape: Shape = ()
    array_offset: Shape | None = None  # The first index of a quant array, whose words count from 0.
    node: Any = None  # The parent of a quant array.

    @property
    def shape(self) -> Shape:
        """The shape of the quantised fields."""
        shape: Shape = self.words.shape
        return tuple(count * extent for count, extent in zip(shape, self.word_shape)) if self.word_shape else shape

    @property
    def offset(self) -> Shape | None:
        """The first index of the quantised fields."""
        return self.array_offset if self.word_shape else self.words._offset

    @property
    def elements_per_word(self) -> int:
        """The number of a member's elements in one word."""
        return math.prod(self.word_shape)

    def locate(self, indices: Sequence[Any]) -> tuple[list[Any], Any]:
        """Returns the indices of an element's word, and the number of bits that earlier elements take in that word."""
        if not self.word_shape:
            return list(indices), 0
        word, position = [], 0
        for index, first, extent in zip(indices, self.offset or (0,) * len(indices), self.word_shape):
            outer, inner = divmod(index - first, extent) if extent > 1 else (index - first, 0)
            word.append(outer)
            position = position * extent + inner
        return word, position * self.members[0].format.bits

    def _starts(self, dtype: Any) -> NDArray[Any]:
        """Returns the first bit of each element in a word, shaped to broadcast in `spread` and `gather`."""
        starts: NDArray[Any] = np.arange(self.elements_per_word, dtype=dtype) * self.members[0].format.bits
        return starts.reshape([n for extent in self.word_shape for n in (1, extent)])

    def spread(self, words: NDArray[Any]) -> NDArray[Any]:
        """Returns an array with a word for each element, shifted so that the element lies where its member says."""
        if not self.word_shape:
            return words
        split = words.reshape([n for count in words.shape for n in (count, 1)])
        return (split >> self._starts(words.dtype)).reshape(self.shape)  # type: ignore[no-any-return]

    def gather(self, spread: NDArray[Any]) -> NDArray[Any]:
        """Undoes `spread`, and returns the words. In a quant array, the bits above each element must be 0."""
        if not self.word_shape:
            return spread
        split = spread.reshape([n for pair in zip(self.words.shape, self.word_shape) for n in pair])
        axes = tuple(range(1, split.ndim, 2))
        return np.bitwise_or.reduce(split << self._starts(spread.dtype), axes)  # type: ignore[no-any-return]


Location = tuple[Packing, PackedMember]  # Where a field of quantised scalars is stored.
