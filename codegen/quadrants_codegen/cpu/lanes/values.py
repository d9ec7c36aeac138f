"""The values and the slots of one step of a row.

A uniform or linear value becomes a scalar, that of lane 0, and a varying one becomes a vector.
"""

from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.vectors import Mask, VectorBuilder
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, slot
from quadrants_codegen.ir.types import f64, vector
from quadrants_codegen.passes.atomics import identity

_LOGIC, _DEEPEST_LOGIC = (ops.AND, ops.OR, ops.NOT, ops.SELECT), 3


class StepValues:
    def __init__(self, v: VectorBuilder, divergence: Divergence, outer: "StepValues | None") -> None:
        """`outer` has the code around the row, whose vectors have the row's first width."""
        self.v, self.b, self.divergence, self.stride = v, v.b, divergence, divergence.stride
        self.made: dict[Node, Node] = dict(outer.made) if outer else {}
        self.outer: StepValues = outer or self
        self.slots: dict[Buffer, Buffer] = {}
        self.arrays: dict[Buffer, Buffer] = outer.arrays if outer else {}
        self.saving: Buffer | None = outer.saving if outer else None  # If kept, the work that lanes have saved so far.

    def __getitem__(self, value: Node) -> Node:
        return self.made.get(value, value)

    def vector(self, value: Node) -> Node:
        stride = self.stride(value)
        return self[value] if stride is None else self.v.splat(self[value], stride)

    def mask(self, condition: Node, depth: int = 0) -> Node:
        """Logic on masks is cheaper than on conditions that must then be made a mask."""
        b, v, op = self.b, self.v, condition.op
        if op not in _LOGIC or self.stride(condition) == 0 or depth > _DEEPEST_LOGIC:
            return v.mask(self.vector(condition))
        args = condition.args
        if op is ops.SELECT and args[0] in args[1:]:  # This is how `and` and `or` arrive.
            op, args = (ops.AND, args[:2]) if args[0] is args[2] else (ops.OR, args[1:])
        operands = [self.mask(arg, depth + 1) for arg in args]
        if op is ops.SELECT:
            choice, yes, no = operands
            return b(ops.OR, b(ops.AND, choice, yes), b(ops.AND, b(ops.NOT, choice), no))
        return b(op, *operands)

    def compute(self, node: Node) -> Node:
        """A pure op."""
        b, stride = self.b, self.stride(node)
        if stride is not None:
            return self.first_lane(node, [self[arg] for arg in node.args], stride)
        operands = tuple(map(self.vector, node.args))
        if node.op is ops.SELECT and node.args[0].op in _LOGIC and node.type.bits == self.v.mask_type.bits > 1:
            operands = self.v.condition(self.mask(node.args[0])), *operands[1:]
        if node.op is ops.QUOTIENT and node.type.bits <= 32 and node.args[1].op is not ops.CONST:
            return self.quotient(node, operands)
        return b.emit(node.op, self.v.type(node.type), operands, node.attr)

    def first_lane(self, node: Node, operands: list[Node], stride: int) -> Node:
        """An inactive lane's index may have passed the top of its type, so it is the lowest lane that is widened."""
        b = self.b
        if node.op is not ops.CAST or stride >= 0:
            return b.emit(node.op, node.type, tuple(operands), node.attr, node.hints)
        fall = stride * (self.v.width - 1)
        return b(ops.SUB, b.cast(b(ops.ADD, operands[0], fall), node.type), fall)

    def quotient(self, node: Node, operands: tuple[Node, ...]) -> Node:
        """Processors divide integers one by one. An f64 has digits enough for the truncated quotient to be exact."""
        b, v, divisor = self.b, self.v, node.args[1]
        if self.stride(divisor) == 0:  # The excess outweighs the roundings, and is too small to carry.
            inverse = b(ops.DIV, 1 + 2.0**-40, b.cast(self[divisor], f64))
            return v.cast(b(ops.MUL, v.cast(operands[0], f64), v.splat(inverse)), node.type)
        return v.cast(b(ops.DIV, *(v.cast(operand, f64) for operand in operands)), node.type)

    def reduce(self, node: Node, mask: Mask) -> Node:
        v = self.v
        active = v.where(mask, self.vector(node.args[0]), lambda: v.splat(identity(node.attr, node.type)))
        return v.extract(v.fold(node.attr, active))

    # ------------------------------------------------------------ locals

    def _lanes_of(self, variable: Buffer) -> Buffer:
        """A slot that outlives the row has the row's first width, and narrower steps use its first lanes."""
        owner = self.outer if self.divergence.outlives(variable, self.divergence.row) else self
        if variable not in owner.slots:
            owner.slots[variable] = slot(variable.name, vector(variable.type, owner.v.width))
        return owner.slots[variable]

    def read(self, variable: Buffer) -> Node:
        return self.v.permute(range(self.v.width), self.b.load(self._lanes_of(variable)))

    def write(self, variable: Buffer, value: Node) -> None:
        v, vec = self.v, self._lanes_of(variable)
        if (count := vec.type.lanes) > v.width:
            padded = v.permute((lane % v.width for lane in range(count)), value)
            value = v.permute((lane + count * (lane >= v.width) for lane in range(count)), padded, self.b.load(vec))
        self.b.store(vec, value)

    def array(self, local: Buffer) -> Buffer:
        """A local array whose contents vary has a vector for each of its cells."""
        if local not in self.arrays:
            self.arrays[local] = Buffer(local.name, local.type, Space.LOCAL, (local.cells * self.outer.v.width,))
        return self.arrays[local]
