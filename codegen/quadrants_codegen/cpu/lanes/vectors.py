"""Builds the IR for vectors of one width, and for the masks that say which lanes are active.

Without mask registers, a mask is a vector of integers that are 0 or -1, and that are as wide as the values that the row
compares. LLVM would rather keep a vector of bits, but it then packs and unpacks that vector wherever it passes from one
basic block to another.
"""

from collections.abc import Callable, Iterable

from quadrants_codegen.cpu.lanes.ops import BITS, EXTRACT, INSERT, INTEGERS, LOWEST_BIT, MASK, PERMUTE, SPLAT, in_memory
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, const
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import Type, i32, i64, u1, u64, vector

Mask = Node | None  # None means that every lane is active.


class VectorBuilder:
    """A wrapper around a `Builder` that emits operations on vectors and masks of one width."""

    def __init__(self, b: Builder, width: int, mask_element: Type, processor: Processor) -> None:
        self.b, self.width, self.processor = b, width, processor
        self.mask_type = vector(mask_element, width)
        self.conditions: dict[Node, Node] = {}  # For some masks, the vector of u1 that the mask was made from.

    def type(self, element: Type) -> Type:
        return vector(element, self.width)

    def splat(self, value: Node, stride: int = 0) -> Node:
        """Returns the vector whose lane k is `value + k * stride`."""
        b = self.b
        type = self.type(value.type)
        same = const(type, value.attr) if value.op is ops.CONST else b.emit(SPLAT, type, (value,))
        return b(ops.ADD, same, self.integers(value.type, range(0, stride * self.width, stride))) if stride else same

    def integers(self, element: Type, values: Iterable[int]) -> Node:
        return self.b.emit(INTEGERS, self.type(element), attr=tuple(values))

    def multiples(self, step: Node) -> Node:
        """Returns the vector whose lane k is `k * step`.

        Without mask registers, it is built lane by lane. A gather takes it apart again, so LLVM never builds it.
        """
        b = self.b
        vec = self.splat(step)
        if step.op is ops.CONST:
            return self.integers(step.type, (lane * int(step.attr) for lane in range(self.width)))
        if self.processor.has_mask_registers:
            return b(ops.MUL, vec, self.integers(step.type, range(self.width)))
        for lane in range(self.width):
            vec = b.emit(INSERT, vec.type, (vec, const(i32, lane), b(ops.MUL, step, lane)))
        return vec

    def extract(self, vec: Node, lane: Node | int = 0) -> Node:
        return self.b.emit(EXTRACT, vec.type.element, (vec, lane if isinstance(lane, Node) else const(i32, lane)))

    def permute(self, lanes: Iterable[int], *vecs: Node) -> Node:
        """Returns the given lanes of one or two vectors. The second vector's lanes are numbered after the first's."""
        lanes = tuple(lanes)
        if len(vecs) == 1 and lanes == tuple(range(vecs[0].type.lanes)):
            return vecs[0]
        return self.b.emit(PERMUTE, vector(vecs[0].type.element, len(lanes)), vecs, lanes)

    def cast(self, vec: Node, element: Type) -> Node:
        return self.b.cast(vec, element.shaped_as(vec.type))

    def to_memory(self, vec: Node) -> Node:
        return self.b.cast(vec, in_memory(vec.type))

    def fold(self, op: Op, vec: Node, lanes: int = 1) -> Node:
        """Combines the two halves of a vector with `op`, again and again, until only `lanes` lanes are left."""
        while (half := vec.type.lanes // 2) >= lanes:
            vec = self.b(op, *(self.permute(range(start, start + half), vec) for start in (0, half)))
        return vec

    def pick(self, cells: Iterable[tuple[Node, int]]) -> Node:
        """Returns a vector that is made of the given (vector, lane) pairs. All those vectors have the result's type.

        The sources are never concatenated first, since LLVM scalarises a vector whose length is no power of two.
        """
        cells = list(cells)
        sources = list(dict.fromkeys(source for source, _ in cells))
        width = len(cells)
        # Blends keep each value in its lane, so they only serve if no two cells come from the same lane.
        by_lane = {lane: source for source, lane in cells}
        if len(sources) > 1 and len(by_lane) == width and not self.processor.has_mask_registers:
            # If no instruction permutes two vectors at once, blends followed by one permutation are faster.
            blend = sources[0]
            for source in sources[1:]:
                lanes = [width + lane if by_lane[lane] is source else lane for lane in range(width)]
                blend = self.permute(lanes, blend, source)
            return self.permute((lane for _, lane in cells), blend)
        # The first permutation takes the cells of two sources, and each later one adds those of another source.
        first = sources[:2]
        found = self.permute((lane + width * first.index(x) if x in first else 0 for x, lane in cells), *first)
        for source in sources[2:]:
            lanes = [width + lane if x is source else k for k, (x, lane) in enumerate(cells)]
            found = self.permute(lanes, found, source)
        return found

    def transposed(self, rows: list[Node]) -> list[Node]:
        """Transposes four vectors, as a 4 x 4 matrix in each group of four lanes."""

        def interleave(first: Node, second: Node, run: int) -> list[Node]:
            """Returns the low and the high halves of each group, with runs of `run` lanes from each vector in turn."""
            # For each of a group's four results, this says which vector it comes from, and from which lane.
            places = [(k // run % 2, k // (2 * run) * run + k % run) for k in range(4)]
            groups = range(0, self.width, 4)
            low = [which * self.width + group + lane for group in groups for which, lane in places]
            high = [lane + 2 for lane in low]
            return [self.permute(low, first, second), self.permute(high, first, second)]

        (low, high), (other_low, other_high) = interleave(rows[0], rows[1], 1), interleave(rows[2], rows[3], 1)
        return [*interleave(low, other_low, 2), *interleave(high, other_high, 2)]

    def either(
        self, conditions: list[Node], usually: Callable[[], list[Node]], otherwise: Callable[[], list[Node]]
    ) -> list[Node]:
        """Emits a branch, and returns the values of `usually()` if all conditions hold, or else of `otherwise()`."""
        b = self.b
        if not conditions:
            return usually()
        with b.nested(ops.IF, (self.all_of(conditions),), hints=(Hint.USUAL,)) as branch:
            results = [b.variable("either", value) for value in usually()]
        with b.otherwise(branch):
            for result, value in zip(results, otherwise()):
                b.store(result, value)
        return list(map(b.load, results))

    def all_of(self, conditions: list[Node]) -> Node:
        return conditions[0] if len(conditions) == 1 else self.b(ops.AND, conditions[0], self.all_of(conditions[1:]))

    # ------------------------------------------------------------ masks

    def active(self, mask: Mask) -> Node:
        """Returns a mask as a node, even if every lane is active."""
        return mask or const(self.mask_type, -1)

    def mask(self, condition: Node) -> Node:
        """Converts a vector of u1 to a mask."""
        return condition if self.mask_type.element is u1 else self.b.emit(MASK, self.mask_type, (condition,))

    def condition(self, mask: Mask) -> Node:
        """Converts a mask to a vector of u1."""
        if mask is None or mask.type.element is u1:
            return mask or const(self.type(u1), True)
        return self.conditions.get(mask) or self.b(ops.LT, mask, 0)

    def both(self, mask: Mask, other: Node) -> Node:
        return self.b(ops.AND, mask, other) if mask else other

    def bits(self, mask: Mask) -> Node:
        """Converts a mask to an integer with one bit for each lane."""
        return self.b.emit(BITS, u64, (self.condition(mask),))

    def first_active(self, bits: Node) -> Node:
        return self.b.emit(LOWEST_BIT, i64, (bits,))

    def _in_one_register(self, op: Op, mask: Node) -> Node:
        """Folds a mask until it fits in one register, so that one instruction can test it."""
        return self.fold(op, mask, self.processor.vector_bits // mask.type.bits)

    def any(self, mask: Node) -> Node:
        return self.b(ops.NE, self.bits(self._in_one_register(ops.OR, mask)), 0)

    def all(self, mask: Node) -> Node:
        folded = self._in_one_register(ops.AND, mask)
        return self.b(ops.EQ, self.bits(folded), (1 << folded.type.lanes) - 1)

    def where(self, mask: Mask, value: Node, otherwise: Callable[[], Node]) -> Node:
        """Returns `value` in the active lanes, and `otherwise()` in the others."""
        return self.b(ops.SELECT, self.condition(mask), value, otherwise()) if mask else value
