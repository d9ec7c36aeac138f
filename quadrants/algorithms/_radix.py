"""One pass of a least-significant-digit radix sort, written in the kernel language.

A pass sorts by one digit of 8 bits, in three parallel loops. The first counts the digits in each section of the array,
the second turns those counts into output positions, and the third moves each element to its position.
"""

from typing import Any

from quadrants._frontend.func_definition import func
from quadrants._lang.dtypes import PUBLIC, i32, u32
from quadrants._lang.functions import bit_cast, cast, select
from quadrants._lang.iteration import loop_config, static
from quadrants.algorithms._sections import BLOCK_DIM, ArraySections
from quadrants.simt import block
from quadrants.simt._support import ADD
from quadrants_codegen.ir.types import signed, unsigned

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
assert DIGITS == BLOCK_DIM  # A GPU ranks each batch of keys with one thread for each digit.


def ordered_bits(key: Any) -> Any:
    """Returns an unsigned integer that sorts in the same order as `key`, with NaN last."""
    type = key.node.type
    word = PUBLIC[unsigned(type.bits)]
    bits, top = bit_cast(key, word), word(1 << type.bits - 1)
    if not type.is_float:
        return bits ^ top if type.is_signed else bits
    # The sign bit of a positive float is set, and all bits of a negative one are inverted.
    return select(key != key, ~word(0), bits ^ (cast(bit_cast(key, signed(type.bits)) >> type.bits - 1, word) | top))


@func
def _digit(key: Any, shift: Any, mask: Any) -> Any:
    return cast(ordered_bits(key) >> shift, i32) & mask


@func
def _count_digits(sections: Any, keys: Any, counts: Any, shift: Any, mask: Any) -> None:
    """Writes a histogram of each section's digits to `counts[section * DIGITS + digit]`."""
    loop_config(block_dim=sections.block_dim)
    for index in range(sections.threads):
        section, thread, begin, end = sections.locate(index)
        bins = block.SharedArray(DIGITS, i32)
        for digit in range(thread, DIGITS, sections.block_dim):
            bins[digit] = 0
        block.sync()
        for k in range(begin + thread, end, sections.block_dim):
            bins[_digit(keys[k], shift, mask)] += 1
        block.sync()
        for digit in range(thread, DIGITS, sections.block_dim):
            counts[section * DIGITS + digit] = bins[digit]


@func
def _counts_to_positions(sections: Any, counts: Any) -> None:
    """Replaces each count by the output position of the section's first key with that digit.

    That position is the number of keys that have a smaller digit, or the same digit in an earlier section.
    """
    loop_config(block_dim=sections.block_dim)
    for thread in range(sections.block_dim):
        carry = i32(0)
        for step in range(DIGITS // sections.block_dim):
            digit, total = step * sections.block_dim + thread, i32(0)
            for section in range(sections.count):
                total += i32(counts[section * DIGITS + digit])
            position, carry = sections.scan(carry, total, ADD.combine)
            for section in range(sections.count):
                count = i32(counts[section * DIGITS + digit])
                counts[section * DIGITS + digit] = position
                position += count


@func
def _move(sections: Any, arrays: Any, counts: Any, shift: Any, mask: Any) -> None:
    """Copies each element to its sorted position, given the first positions in `counts`. Ties keep their order."""
    keys = static(arrays.keys)
    loop_config(block_dim=sections.block_dim)
    for index in range(sections.threads):
        section, thread, begin, end = sections.locate(index)
        next_position = block.SharedArray(DIGITS, i32)  # The output position of the next key with each digit.
        for digit in range(thread, DIGITS, sections.block_dim):
            next_position[digit] = i32(counts[section * DIGITS + digit])
        if static(sections.is_one_thread):
            for k in range(begin, end):
                digit = _digit(keys[k], shift, mask)
                position = next_position[digit]
                next_position[digit] = position + 1
                arrays.move(k, position)
        else:
            bins, smaller = block.SharedArray(DIGITS, i32), block.SharedArray(DIGITS, i32)
            for first in range(begin, end, sections.block_dim):
                is_inside = first + thread < end
                # A thread past the end must take part too. With the largest digit, it ranks after all the real keys.
                digit = _digit(keys[first + thread], shift, mask) if is_inside else i32(DIGITS - 1)
                rank = block.radix_rank_match_atomic_or(u32(digit), DIGITS, DIGIT_BITS, 0, DIGIT_BITS, bins, smaller)
                if is_inside:
                    arrays.move(first + thread, next_position[digit] + rank - smaller[digit])
                block.sync()
                next_position[thread] += bins[thread]


class SortArrays:
    """The arrays of one pass, as pairs of a source and a destination: first the keys, and then any values."""

    def __init__(self, *pairs: tuple[Any, Any]) -> None:
        self.pairs, self.keys = pairs, pairs[0][0]

    def move(self, k: Any, position: Any) -> None:
        """Copies element `k` of each source to index `position` of its destination."""
        for source, destination in self.pairs:
            destination[position] = source[k]

    def reversed(self) -> "SortArrays":
        """Returns the arrays of the next pass, in which the sources and the destinations have changed places."""
        return SortArrays(*((destination, source) for source, destination in self.pairs))


@func
def copy(arrays: Any, n: Any) -> None:
    for k in range(n):
        arrays.move(k, k)


def sort_by_digit(arrays: SortArrays, n: Any, scratch: Any, shift: Any, mask: Any) -> None:
    """Emits a stable sort of the first `n` elements by the digit `key >> shift & mask`, into the destinations.

    `scratch` needs `DIGITS` cells for each section, so at least that many unless `n` is 0.
    """
    sections = ArraySections(n, scratch.shape[0] // DIGITS, min_count=i32(n > 0))
    _count_digits(sections, arrays.keys, scratch, shift, mask)
    _counts_to_positions(sections, scratch)
    _move(sections, arrays, scratch, shift, mask)


def digits(end_bit: int) -> list[tuple[int, int]]:
    """Returns the shift and the mask of each pass of a sort by the lowest `end_bit` bits."""
    return [(shift, (1 << min(DIGIT_BITS, end_bit - shift)) - 1) for shift in range(0, end_bit, DIGIT_BITS)]
