"""Emits code that counts the iterations of a parallel loop.

The counts saturate at `MOST_ITERATIONS`. If they wrapped around, a huge loop could be taken for a short one.
"""

import math
from collections.abc import Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import i64, u64

MOST_ITERATIONS = 1 << 62  # This is centuries of work, and a counter can still step past it without overflowing.


def extents_of(b: Builder, bounds: Sequence[Node]) -> list[Node]:
    """Emits the length of each axis, as an i64. `bounds` holds the begin and the end of each axis in turn."""
    extents = []
    for begin, end in zip(bounds[::2], bounds[1::2]):
        length = b(ops.SUB, b.cast(end, u64), b.cast(begin, u64))  # A u64 holds it exactly if begin < end.
        if may_saturate((begin, end)):
            length = b(ops.MIN, length, MOST_ITERATIONS)
        extents.append(b(ops.SELECT, b(ops.LT, begin, end), b.cast(length, i64), 0))
    return extents


def count_iterations(b: Builder, bounds: Sequence[Node], extents: Sequence[Node]) -> Node:
    """Emits the saturated product of `extents`, as an i64. They must be those that `extents_of` gave for `bounds`."""
    total = const(i64, 1)
    for axis, extent in enumerate(extents):
        if axis and may_saturate(bounds[: 2 * axis + 2]):  # These are the bounds of this axis and the earlier ones.
            total = _saturating_product(b, total, extent)
        else:
            total = b(ops.MUL, total, extent)
    return total


def may_saturate(bounds: Sequence[Node]) -> bool:
    """Returns whether the types and the constants of the bounds allow more than MOST_ITERATIONS iterations."""
    lowest = [int(begin.attr) if begin.op is ops.CONST else begin.type.lowest for begin in bounds[::2]]
    highest = [int(end.attr) if end.op is ops.CONST else end.type.highest for end in bounds[1::2]]
    return math.prod(max(end - begin, 0) for begin, end in zip(lowest, highest)) > MOST_ITERATIONS


def _saturating_product(b: Builder, x: Node, y: Node) -> Node:
    # The product fits in a u64 if the factors have at most 64 significant bits together, and otherwise it exceeds the
    # limit. Counting leading zeros avoids a division, which is slow on GPUs.
    x, y = b.cast(x, u64), b.cast(y, u64)
    overflows = b(ops.LT, b(ops.ADD, b(ops.CLZ, x), b(ops.CLZ, y)), 64)
    return b.cast(b(ops.SELECT, overflows, MOST_ITERATIONS, b(ops.MIN, b(ops.MUL, x, y), MOST_ITERATIONS)), i64)
