"""Loops over quant arrays: an outer loop over the words, and an inner loop over the elements of a word.

Each thread thus has a whole word, so threads do not contend for it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from quadrants._lang.iteration import IndexSpace
from quadrants._lang.loops import open_loop
from quadrants._lang.ranges import axis
from quadrants._lang.trace import tracing
from quadrants._quant.bit_slicing import slice_last_loop
from quadrants._quant.packing import Packing
from quadrants._storage.memory import Shape
from quadrants_codegen.ir.nodes import slot
from quadrants_codegen.ir.types import u1


def elements_of(packing: Packing, offset: Shape | None) -> IndexSpace:
    """Returns the index space of the elements of a quant array, whose first element has the index `offset`."""
    words: IndexSpace = packing.words._index_space()
    within_word = IndexSpace([axis(0, extent) for extent in packing.word_shape if extent > 1] or [axis(0, 1)])

    @contextmanager
    def open_both() -> Iterator[Sequence[Any]]:
        trace = tracing()
        is_sliced, outer = trace.loop_options.bit_vectorise, trace.parallel
        with open_loop(words) as word:
            first_serial = slot("", u1).serial  # The variables that the loop's body declares get higher numbers.
            with open_loop(within_word) as counters:
                inner, indices = iter(counters), []
                for index, extent, first in zip(word, packing.word_shape, offset or (0,) * len(word)):
                    indices.append(index * extent + (next(inner) if extent > 1 else 0) + first)
                yield indices
            if is_sliced and trace.parallel is not outer:  # The trips of a serial loop must keep their order.
                slice_last_loop(packing, first_serial)

    return IndexSpace(words.bounds + within_word.bounds, opener=open_both)
