"""One pass of a radix sort: count each chunk's digits, turn the counts into positions, and move the elements there."""

from typing import Any

from quadrants._frontend.func_definition import func
from quadrants._lang.dtypes import PUBLIC, i32, u32
from quadrants._lang.functions import bit_cast, cast, select
from quadrants._lang.iteration import loop_config, static
from quadrants.algorithms._crews import BLOCK_DIM, Crews
from quadrants.simt import block
from quadrants.simt._support import ADD
from quadrants_codegen.ir.types import signed, unsigned

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
assert DIGITS == BLOCK_DIM  # A GPU ranks a tile with a thread for each digit.


def ordered_bits(key: Any) -> Any:
    """An unsigned integer that sorts as the key does, with NaN last."""
    type = key.node.type
    word = PUBLIC[unsigned(type.bits)]
    bits, top = bit_cast(key, word), word(1 << type.bits - 1)
    if not type.is_float:
        return bits ^ top if type.is_signed else bits
    return select(key != key, ~word(0), bits ^ (cast(bit_cast(key, signed(type.bits)) >> type.bits - 1, word) | top))


@func
def _digit(key: Any, shift: Any, mask: Any) -> Any:
    return cast(ordered_bits(key) >> shift, i32) & mask


@func
def _count(crews: Any, keys: Any, counts: Any, shift: Any, mask: Any) -> None:
    loop_config(block_dim=crews.size)
    for index in range(crews.threads):
        chunk, thread, begin, end = crews.place(index)
        bins = block.SharedArray(DIGITS, i32)
        for digit in range(thread, DIGITS, crews.size):
            bins[digit] = 0
        block.sync()
        for k in range(begin + thread, end, crews.size):
            bins[_digit(keys[k], shift, mask)] += 1
        block.sync()
        for digit in range(thread, DIGITS, crews.size):
            counts[chunk * DIGITS + digit] = bins[digit]


@func
def _position(crews: Any, counts: Any) -> None:
    """Each count becomes the number of keys with a smaller digit, or with that digit in an earlier chunk."""
    loop_config(block_dim=crews.size)
    for thread in range(crews.size):
        carry = i32(0)
        for step in range(DIGITS // crews.size):
            digit, total = step * crews.size + thread, i32(0)
            for chunk in range(crews.count):
                total += i32(counts[chunk * DIGITS + digit])
            position, carry = crews.scan(carry, total, ADD.combine)
            for chunk in range(crews.count):
                count = i32(counts[chunk * DIGITS + digit])
                counts[chunk * DIGITS + digit] = position
                position += count


@func
def _move(crews: Any, route: Any, counts: Any, shift: Any, mask: Any) -> None:
    keys = static(route.keys)
    loop_config(block_dim=crews.size)
    for index in range(crews.threads):
        chunk, thread, begin, end = crews.place(index)
        following = block.SharedArray(DIGITS, i32)  # Where the next key with each digit goes.
        for digit in range(thread, DIGITS, crews.size):
            following[digit] = i32(counts[chunk * DIGITS + digit])
        if static(crews.is_solo):
            for k in range(begin, end):
                digit = _digit(keys[k], shift, mask)
                position = following[digit]
                following[digit] = position + 1
                route.move(k, position)
        else:
            bins, smaller = block.SharedArray(DIGITS, i32), block.SharedArray(DIGITS, i32)
            for first in range(begin, end, crews.size):
                is_inside = first + thread < end
                digit = _digit(keys[first + thread], shift, mask) if is_inside else i32(DIGITS - 1)
                rank = block.radix_rank_match_atomic_or(u32(digit), DIGITS, DIGIT_BITS, 0, DIGIT_BITS, bins, smaller)
                if is_inside:
                    route.move(first + thread, following[digit] + rank - smaller[digit])
                block.sync()
                following[thread] += bins[thread]


class Route:
    """From the keys, and perhaps values, to their other homes."""

    def __init__(self, *pairs: tuple[Any, Any]) -> None:
        self.pairs, self.keys = pairs, pairs[0][0]

    def move(self, k: Any, position: Any) -> None:
        for source, destination in self.pairs:
            destination[position] = source[k]

    def reversed(self) -> "Route":
        return Route(*((destination, source) for source, destination in self.pairs))


@func
def copy(route: Any, n: Any) -> None:
    for k in range(n):
        route.move(k, k)


def sort_by_digit(route: Route, n: Any, scratch: Any, shift: Any, mask: Any) -> None:
    """Stable. `scratch` needs `DIGITS` cells for one chunk, unless there is nothing to sort."""
    crews = Crews(n, scratch.shape[0] // DIGITS, fewest=i32(n > 0))
    _count(crews, route.keys, scratch, shift, mask)
    _position(crews, scratch)
    _move(crews, route, scratch, shift, mask)


def digits(end_bit: int) -> list[tuple[int, int]]:
    """The shift and the mask of each pass."""
    return [(shift, (1 << min(DIGIT_BITS, end_bit - shift)) - 1) for shift in range(0, end_bit, DIGIT_BITS)]
