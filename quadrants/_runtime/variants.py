"""Finds the variant of a launch: each array's contiguity, which arrays overlap, and which have a short last axis.

`_devices/launcher/overlaps.py` computes the same in native code.
"""

from collections.abc import Sequence

from quadrants._devices.aliasing import share_memory
from quadrants._devices.base import Array, address_of, byte_span, contiguity_of, may_overlap_itself
from quadrants_codegen.abi import FEWEST_ROWS, LONGEST_SHORT_AXIS, Contiguity, Variant, short_axis
from quadrants_codegen.ir.attributes import Buffer


def variant_of(buffers: Sequence[Buffer], arrays: Sequence[Array], written: Sequence[bool]) -> Variant:
    """Returns the variant of `arrays`. `written` says of each array whether the kernel writes to it."""
    contiguity = tuple(map(_contiguity, buffers, arrays))
    overlapping = overlapping_arrays(arrays, written)
    # A written array also counts as overlapping if two of its own indices may name one cell.
    overlapping.update(
        number
        for number, array in enumerate(arrays)
        if written[number] and contiguity[number] is not Contiguity.CONTIGUOUS and may_overlap_itself(array)
    )
    short = []
    for number, (buffer, array) in enumerate(zip(buffers, arrays)):
        axis, shape = short_axis(buffer), array.shape
        # `axis` is 0 if the buffer has no axis that can count as short.
        if axis and 0 < shape[axis] <= LONGEST_SHORT_AXIS and shape[axis - 1] >= FEWEST_ROWS:
            short.append((number, shape[axis]))
    return Variant(contiguity, frozenset(overlapping), frozenset(short))


def _contiguity(buffer: Buffer, array: Array) -> Contiguity:
    # The strides of a record array's member are compiled in, so the same code serves a single record, which has no
    # gaps.
    if buffer.pitch:
        return Contiguity.ANY
    return contiguity_of(array) if buffer.is_dynamic else Contiguity.CONTIGUOUS


def overlapping_arrays(arrays: Sequence[Array], written: Sequence[bool]) -> set[int]:
    """Returns the numbers of both arrays in each pair that shares memory and has at least one written array."""
    found: set[int] = set()
    if len(arrays) < 2 or not any(written):
        return found
    spans = []
    for number, array in enumerate(arrays):
        address, (begin, end) = address_of(array), byte_span(array)
        spans.append((address + begin, address + end, number))
    # Sweep over the address ranges in order. `reaching` has the end and the number of each range that is still open.
    reaching: list[tuple[int, int]] = []
    for begin, end, number in sorted(spans):
        reaching = [(reach, other) for reach, other in reaching if reach > begin]
        for _, other in reaching:
            if (written[number] or written[other]) and share_memory(arrays[number], arrays[other]):
                found |= {number, other}
        reaching.append((end, number))
    return found
