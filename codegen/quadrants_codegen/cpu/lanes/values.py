"""Maps the values and the locals of a row's scalar body to those of one vector step.

A uniform or linear value becomes a scalar, which is its value in lane 0. A varying value becomes a vector.
"""

from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.vectors import Mask, VectorBuilder
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, slot
from quadrants_codegen.ir.types import f64, vector
from quadrants_codegen.passes.atomics import identity

_LOGIC = (ops.AND, ops.OR, ops.NOT, ops.SELECT)
# How deeply `StepValues.mask` looks through logical ops.
_DEEPEST_LOGIC = 3


class StepValues:
    """The vectorised values, slots and local arrays of one vector step, or of the code around the row.

    `values[node]` is what a scalar node has become.
    """

    def __init__(self, v: VectorBuilder, divergence: Divergence, outer: "StepValues | None") -> None:
        """`outer` belongs to the code around the row, whose vectors have the widest step's width."""
        self.v, self.b, self.divergence, self.stride = v, v.b, divergence, divergence.stride
        # What each scalar node has become.
        self.made: dict[Node, Node] = dict(outer.made) if outer else {}
        self.outer: StepValues = outer or self
        # The vector slot for each varying slot.
        self.slots: dict[Buffer, Buffer] = {}
        # The widened array for each varying local array.
        self.arrays: dict[Buffer, Buffer] = outer.arrays if outer else {}
        # If it is tracked, a slot with the work that vectorising has saved so far.
        self.saving: Buffer | None = outer.saving if outer else None

    def __getitem__(self, value: Node) -> Node:
        return self.made.get(value, value)

    def vector(self, value: Node) -> Node:
        """Returns a value as a vector, even if it is uniform or linear."""
        stride = self.stride(value)
        return self[value] if stride is None else self.v.splat(self[value], stride)

    def mask(self, condition: Node, depth: int = 0) -> Node:
        """Returns a condition as a mask.

        Logical ops are applied to the masks of their operands, which is cheaper than to convert their result.
        """
        b, v, op = self.b, self.v, condition.op
        if op not in _LOGIC or self.stride(condition) == 0 or depth > _DEEPEST_LOGIC:
            return v.mask(self.vector(condition))
        args = condition.args
        if op is ops.SELECT and args[0] in args[1:]:  # The frontend's `and` and `or` arrive as such selects.
            op, args = (ops.AND, args[:2]) if args[0] is args[2] else (ops.OR, args[1:])
        operands = [self.mask(arg, depth + 1) for arg in args]
        if op is ops.SELECT:
            choice, yes, no = operands
            return b(ops.OR, b(ops.AND, choice, yes), b(ops.AND, b(ops.NOT, choice), no))
        return b(op, *operands)

    def compute(self, node: Node) -> Node:
        """Emits a pure op, as a scalar if it is uniform or linear and otherwise as a vector."""
        b = self.b
        stride = self.stride(node)
        if stride is not None:
            return self.first_lane(node, [self[arg] for arg in node.args], stride)
        operands = tuple(map(self.vector, node.args))
        # If masks are integers as wide as the selected values, the condition's logic is cheaper on masks.
        if node.op is ops.SELECT and node.args[0].op in _LOGIC and node.type.bits == self.v.mask_type.bits > 1:
            operands = self.v.condition(self.mask(node.args[0])), *operands[1:]
        if node.op is ops.QUOTIENT and node.type.bits <= 32 and node.args[1].op is not ops.CONST:
            return self.quotient(node, operands)
        return b.emit(node.op, self.v.type(node.type), operands, node.attr)

    def first_lane(self, node: Node, operands: list[Node], stride: int) -> Node:
        """Emits lane 0's value of a uniform or linear op.

        With a negative stride, lane 0 may have wrapped past the top of its type if it is inactive. A cast is therefore
        applied to the last lane, which has the lowest value, and lane 0 is computed from that.
        """
        b = self.b
        if node.op is not ops.CAST or stride >= 0:
            return b.emit(node.op, node.type, tuple(operands), node.attr, node.hints)
        fall = stride * (self.v.width - 1)
        return b(ops.SUB, b.cast(b(ops.ADD, operands[0], fall), node.type), fall)

    def quotient(self, node: Node, operands: tuple[Node, ...]) -> Node:
        """Emits a vector division of integers of up to 32 bits as a division in f64.

        Processors have no vector instruction that divides integers. An f64 has enough digits for the truncated quotient
        to be exact.
        """
        b, v, divisor = self.b, self.v, node.args[1]
        # A uniform divisor becomes a multiplication by its reciprocal. The factor 1 + 2^-40 keeps rounding errors from
        # pushing an exact quotient below its integer, and is too small to lift any other quotient to the next integer.
        if self.stride(divisor) == 0:
            inverse = b(ops.DIV, 1 + 2.0**-40, b.cast(self[divisor], f64))
            return v.cast(b(ops.MUL, v.cast(operands[0], f64), v.splat(inverse)), node.type)
        return v.cast(b(ops.DIV, *(v.cast(operand, f64) for operand in operands)), node.type)

    def reduce(self, node: Node, mask: Mask) -> Node:
        """Emits a `lane_reduce` over the active lanes."""
        v = self.v
        active = v.where(mask, self.vector(node.args[0]), lambda: v.splat(identity(node.attr, node.type)))
        return v.extract(v.fold(node.attr, active))

    # ------------------------------------------------------------ locals

    def _lanes_of(self, variable: Buffer) -> Buffer:
        """Returns the vector slot that stands for a varying slot.

        A slot that outlives the row has the widest step's width, and narrower steps use its first lanes.
        """
        owner = self.outer if self.divergence.outlives(variable, self.divergence.row) else self
        if variable not in owner.slots:
            owner.slots[variable] = slot(variable.name, vector(variable.type, owner.v.width))
        return owner.slots[variable]

    def read(self, variable: Buffer) -> Node:
        """Loads this step's lanes of a varying slot."""
        return self.v.permute(range(self.v.width), self.b.load(self._lanes_of(variable)))

    def write(self, variable: Buffer, value: Node) -> None:
        """Stores this step's lanes of a varying slot, and keeps any further lanes that the slot has."""
        v = self.v
        vec = self._lanes_of(variable)
        if (count := vec.type.lanes) > v.width:
            # The two operands of a permutation must be equally wide, so the value is first repeated to the slot's
            # width.
            padded = v.permute((lane % v.width for lane in range(count)), value)
            lanes = [*range(v.width), *range(count + v.width, 2 * count)]
            value = v.permute(lanes, padded, self.b.load(vec))
        self.b.store(vec, value)

    def array(self, local: Buffer) -> Buffer:
        """Returns the array that stands for a varying local array. It has a vector for each cell of the original."""
        if local not in self.arrays:
            self.arrays[local] = Buffer(local.name, local.type, Space.LOCAL, (local.cells * self.outer.v.width,))
        return self.arrays[local]
