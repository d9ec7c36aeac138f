"""Divides an array into a few consecutive *sections*, each of which one block processes from end to end.

On a GPU, a block has 256 threads and takes a *batch* of 256 elements at each step. On the CPU, a block has one thread,
so the same source becomes a plain loop. Blocks exchange results only between parallel loops, so no block ever waits for
another.
"""

from typing import Any

from quadrants._lang import functions
from quadrants._lang.dtypes import i32, i64
from quadrants._lang.trace import tracing
from quadrants.simt import block
from quadrants.simt._shared import SharedValues
from quadrants.simt._support import Combine, type_of_value, when
from quadrants.simt._teams import either

BLOCK_DIM = 256
MAX_SECTIONS = 1024  # These fill a GPU, and are few enough for each block to combine all the earlier totals itself.
MAX_ELEMENTS = 2**31 - BLOCK_DIM  # An i32 can then index every thread of the last batch.
# An array is not divided into sections that are shorter than this.
_MIN_LENGTH = 2048


class ArraySections:
    """The division of `n` elements into sections, with the block-wide operations that the algorithms need.

    There are `count` sections: at most `capacity`, which is how many results fit in the scratch array, and at least
    `min_count`. A parallel loop over them has `threads` iterations in blocks of `block_dim`. A section has `length`
    elements, which is a multiple of `block_dim`, unless the end of the array cuts it short.
    """

    def __init__(self, n: Any, capacity: Any, min_count: Any = 1) -> None:
        self.is_one_thread = tracing().target.name in ("cpu", "python")
        self.block_dim = 1 if self.is_one_thread else BLOCK_DIM
        self.n = functions.max(i32(n), 0)
        self.count = i32(functions.max(functions.min(self.n // _MIN_LENGTH, capacity, MAX_SECTIONS), min_count))
        self.threads = self.count * self.block_dim
        self.length = -(-i64(self.n) // functions.max(self.threads, 1)) * self.block_dim

    def locate(self, index: Any) -> tuple[Any, Any, Any, Any]:
        """Returns `(section, thread, begin, end)` for iteration `index` of a parallel loop over `threads`.

        `thread` is the iteration's number in its block, and the section holds the elements from `begin` up to `end`.
        """
        if self.is_one_thread:
            # The barrier stops the CPU from vectorising across sections, which would scatter the accesses.
            block.sync()
        section = index // self.block_dim
        begin, end = (i32(functions.min(k * self.length, self.n)) for k in (section, section + 1))
        return section, i32(0) if self.is_one_thread else index % self.block_dim, begin, end

    def total(self, value: Any, combine: Combine) -> Any:
        """Combines the values of all threads of the block, and returns the result in every thread."""
        return value if self.is_one_thread else block.reduce_all(value, self.block_dim, combine, type_of_value(value))

    def scan(self, carry: Any, value: Any, combine: Combine) -> tuple[Any, Any]:
        """Scans one batch, and returns this thread's exclusive prefix and the carry for the next batch.

        `carry` is the total of all that comes before the batch, and both results include it.
        """
        if self.is_one_thread:
            return carry, combine(carry, value)
        type = type_of_value(value)
        thread = block.thread_idx()
        earlier = block.exclusive_scan(value, self.block_dim, combine, carry, type)
        before = either(thread == 0, carry, combine(carry, earlier))
        shared_total = SharedValues("carry", 1, type)
        with when(thread == self.block_dim - 1):
            shared_total[0] = combine(before, value)
        block.sync()
        return before, shared_total[0]
