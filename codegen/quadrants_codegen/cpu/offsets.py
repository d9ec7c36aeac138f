"""Computes the range of offsets that an array's cells occupy."""

from collections.abc import Sequence

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, const, extent
from quadrants_codegen.ir.types import i64
from quadrants_codegen.passes.layouts import strides_of


def offset_range(
    b: Builder, buffer: Buffer, contiguity: Contiguity, index_range: Sequence[Node] = ()
) -> tuple[Node, Node]:
    """Emits the lowest offset of a buffer's cells, and one past the highest. The buffer must not be empty.

    `index_range`, if given, is a first and a last index along the first axis, and only the cells between them count.
    """
    strides = strides_of(b, buffer, contiguity)
    begin = b(ops.MUL, index_range[0], strides[0]) if index_range else const(i64, 0)
    end = b(ops.ADD, begin, 1)
    for axis, stride in enumerate(strides):
        if index_range and axis == 0:
            last = b(ops.SUB, index_range[1], index_range[0])
        else:
            last = b(ops.SUB, extent(buffer, axis), 1)
        reach = b(ops.MUL, last, stride)
        if contiguity is not Contiguity.CONTIGUOUS or buffer.strides:  # The stride may be negative.
            begin, reach = b(ops.ADD, begin, b(ops.MIN, reach, 0)), b(ops.MAX, reach, 0)
        end = b(ops.ADD, end, reach)
    return begin, end
