"""Lowers multidimensional indices to offsets, and prepares those offsets for LLVM's optimiser.

    x[i, j]     =>      x[i * extent(x, 1) + j]                     if x is contiguous
    x[i, j]     =>      x[i * stride(x, 0) + j * stride(x, 1)]      if nothing is known about its strides

Requires: indices are logical.
Ensures: an access to a buffer of rank 1 or more has one index, which is an offset in elements. The offset is an i64, or
an i32 for a local or a shared array.
"""

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, const, extent, word_of
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, i64
from quadrants_codegen.target import Lowering, compiler_pass

# The largest constant that `split_constants` takes out of an index.
_LARGEST_SHIFT = 1 << 12


@compiler_pass(requires=[Property.LOGICAL], breaks=[Property.LOGICAL])
def lower_layouts(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _OffsetLowerer(dict(zip(kernel.buffers, lowering.variant.contiguity))).kernel(kernel)


def strides_of(b: Builder, buffer: Buffer, contiguity: Contiguity) -> list[Node]:
    """Emits the stride of each axis, in elements. It uses the launch's strides only where it cannot derive them."""
    if buffer.strides is not None:
        return [const(i64, stride) for stride in buffer.strides]
    rank = len(buffer.shape)
    if contiguity is not Contiguity.CONTIGUOUS and not buffer.pitch:
        given = [word_of("stride", buffer, axis) for axis in range(rank)]
        return [*given[:-1], const(i64, 1)] if contiguity is Contiguity.UNIT_STRIDE else given
    strides: list[Node] = []
    for axis in reversed(range(rank)):
        if buffer.pitch and axis == buffer.shape.count(None) - 1:  # This is the last axis that runs over the records.
            strides.insert(0, const(i64, buffer.pitch))
        else:
            strides.insert(0, b(ops.MUL, extent(buffer, axis + 1), strides[0]) if strides else const(i64, 1))
    return strides or [const(i64, 1)]


class _OffsetLowerer(Rewriter):
    """Replaces the indices of each access by one offset."""

    def __init__(self, contiguity: dict[Buffer, Contiguity]) -> None:
        super().__init__()
        self.contiguity = contiguity
        # These two hold what has been computed in the current region. Each region starts with both empty.
        self.strides: dict[Buffer, list[Node]] = {}
        self.offsets: dict[tuple[Buffer, tuple[Node, ...]], Node] = {}

    def region(self, region: Region) -> Region:
        outer = self.strides, self.offsets
        self.strides, self.offsets = {}, {}
        rewritten = super().region(region)
        self.strides, self.offsets = outer
        return rewritten

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect not in ops.ACCESSES or not node.attr.shape:
            return self.copy(node, args)
        buffer, rank = node.attr, len(node.attr.shape)
        if buffer not in self.strides:
            self.strides[buffer] = strides_of(self.b, buffer, self.contiguity.get(buffer, Contiguity.CONTIGUOUS))
        offset = self.offset(buffer, args[:rank])
        return self.b.emit(node.op, node.type, (offset, *args[rank:]), buffer)

    def offset(self, buffer: Buffer, indices: tuple[Node, ...]) -> Node:
        """Emits the offset for the first indices of an access, unless the region has computed it already.

        The recursion caches every prefix, so `x[i, 0]` and `x[i, 1]` share the arithmetic for `i`.
        """
        b = self.b
        type = i32 if buffer.space in (Space.LOCAL, Space.SHARED) else i64
        if not indices:
            return const(type, 0)
        if (buffer, indices) not in self.offsets:
            outer = self.offset(buffer, indices[:-1])
            index = b.emit(ops.CAST, type, indices[-1:], hints=(Hint.IN_BOUNDS,))
            stride = b.cast(self.strides[buffer][len(indices) - 1], type)
            self.offsets[buffer, indices] = b(ops.ADD, outer, b(ops.MUL, index, stride))
        return self.offsets[buffer, indices]


@compiler_pass()
def split_constants(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Moves constants out of 32-bit indices, so that neighbouring accesses share their address arithmetic.

        i64(i + 1) * stride     =>      i64(i) * stride + stride

    LLVM may not do this itself, since it cannot know that `i + 1` does not wrap around.
    """
    return _ConstantSplitter().kernel(kernel)


class _ConstantSplitter(Rewriter):
    """Widens `i + c` as `i64(i) + c`, and distributes a product with a run-time stride over that sum."""

    def __init__(self) -> None:
        super().__init__()
        # The widened indices that have the form `index + constant`.
        self.shifted: set[Node] = set()

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op is ops.MUL and args[0] in self.shifted and args[1].op is not ops.CONST:
            return b(ops.ADD, *(b(ops.MUL, term, args[1]) for term in args[0].args))
        if node.op is not ops.CAST or Hint.IN_BOUNDS not in node.hints or args[0].type is not i32:
            return self.copy(node, args)
        index, shift = args[0], 0  # The loop moves constants from `index` to `shift`, and keeps their sum the same.
        while index.op in (ops.ADD, ops.SUB):
            rest, known = index.args
            if index.op is ops.ADD and rest.op is ops.CONST:
                rest, known = known, rest
            if known.op is not ops.CONST or abs(shift) + abs(int(known.attr)) > _LARGEST_SHIFT:
                break
            shift += int(known.attr) if index.op is ops.ADD else -int(known.attr)
            index = rest
        widened = b(ops.ADD, self.copy(node, (index,)), shift)
        if shift and widened.op is ops.ADD:
            self.shifted.add(widened)
        return widened
