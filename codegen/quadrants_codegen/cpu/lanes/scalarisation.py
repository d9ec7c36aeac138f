"""Scalarisation: runs code that has no vector form in a loop over the active lanes.

each_lane                       =>      spill the vector k
    atomic_add(bins[k], 1)              for lane in active lanes:
                                            atomic_add(bins[spilled_k[lane]], 1)
"""

from collections.abc import Iterable

from quadrants_codegen.cpu.lanes.ops import WIDE_LOAD, WIDE_STORE, in_memory
from quadrants_codegen.cpu.lanes.scatters import TransposedOperands
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.cpu.lanes.vectors import Mask
from quadrants_codegen.cpu.ops import ADD_RUN
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, walk, writes
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, i64

_ADDRESSING = (ops.ADD, ops.MUL, ops.CAST)
# The most ops of an offset that are recomputed for each lane.
_DEEPEST_ADDRESS = 8
_MOST_UNROLLED = 6  # LLVM may unroll a loop over the lanes that has at most this many nodes.
_FIRST = const(i32, 0)


def scalarise(values: StepValues, region: Region, construct: Node | None, mask: Mask) -> None:
    """Emits a loop that runs a region for each active lane.

    `construct` is the node that holds the region. It may be None if the region uses no slots.
    """
    b, v, divergence = values.b, values.v, values.divergence
    nodes = dict.fromkeys(walk(region))
    operands = (arg for node in nodes for arg in _scalar_operands(node))
    inputs = _inputs(values, (arg for arg in operands if arg not in nodes), {})
    transposed = TransposedOperands(values, [node for node in region if node.op is ADD_RUN])
    accessed = dict.fromkeys(node.attr for node in nodes if node.op.effect in ops.ACCESSES)
    slots = []  # The varying slots that the region shares with the code around it.
    if construct:
        slots = [each for each in accessed if each in divergence.slots and divergence.outlives(each, construct)]
    changed = {node.attr for node in nodes if writes(node)}
    spilled: dict[Node | Buffer, Buffer] = {each: _spill(values, values.read(each)) for each in slots}
    for value, is_recomputed in inputs.items():
        if not is_recomputed and values.stride(value) is None:
            spilled[value] = _spill(values, values[value])
    # An `add_run` becomes four nodes: two loads, a sum and a store.
    size = len(nodes) + 3 * len(transposed.locations)
    is_short = size <= _MOST_UNROLLED and not mask and not any(node.regions for node in nodes)
    hints = (Hint.OVER_LANES,) if is_short else (Hint.OVER_LANES, Hint.AS_WRITTEN)
    # This is the lane's number or, under a mask, the bits of the lanes that remain.
    state = b.variable("lanes", v.bits(mask) if mask else const(i64, 0))
    with b.nested(ops.LOOP, hints=hints):
        now = b.load(state)
        lane = _LaneRewriter(values, v.first_active(now) if mask else now, inputs, spilled, transposed)
        for each in slots:
            b.store(each, b.load(spilled[each], [lane.number]))
        lane.inline(region)
        for each in filter(changed.__contains__, slots):
            b.store(spilled[each], b.load(each), [lane.number])
        # `now & (now - 1)` clears the lowest set bit, which is that of the lane that has just run.
        following = b(ops.AND, now, b(ops.SUB, now, 1)) if mask else b(ops.ADD, now, 1)
        b.store(state, following)
        b.exit_if(b(ops.EQ, following, 0 if mask else v.width))
    for each in filter(changed.__contains__, slots):
        vec = b.emit(WIDE_LOAD, v.type(in_memory(each.type)), (_FIRST,), spilled[each])
        values.write(each, v.cast(vec, each.type))


def _scalar_operands(node: Node) -> tuple[Node, ...]:
    """Returns the operands that each lane needs as scalars. An `add_run` loads its values from their transposition."""
    return node.args[:1] if node.op is ADD_RUN else node.args


def _inputs(values: StepValues, wanted: Iterable[Node], found: dict[Node, bool], depth: int = 0) -> dict[Node, bool]:
    """Adds to `found` the wanted values that differ between lanes, each with whether to recompute it as a scalar.

    Offsets are recomputed, since vectors of 64-bit integers are slow to multiply and to take apart. Their operands are
    added before them.
    """
    for value in wanted:
        if value not in found and (stride := values.stride(value)) != 0:
            is_offset = stride is None and value.type is i64 and value.op in _ADDRESSING and depth < _DEEPEST_ADDRESS
            if is_offset:
                _inputs(values, value.args, found, depth + 1)
            found[value] = is_offset
    return found


def _spill(values: StepValues, vec: Node) -> Buffer:
    """Stores a vector in a new local array, from which each lane can load its own value."""
    memory = Buffer("spilled", vec.type.element, Space.LOCAL, (vec.type.lanes,))
    values.b.emit(WIDE_STORE, args=(_FIRST, values.v.to_memory(vec)), attr=memory)
    return memory


class _LaneRewriter(Rewriter):
    """Copies a region for one lane.

    It fetches each input where that is first needed, so that a long region does not keep them all in registers.
    """

    def __init__(
        self,
        lanes: StepValues,
        number: Node,
        inputs: dict[Node, bool],
        spilled: dict[Node | Buffer, Buffer],
        transposed: TransposedOperands,
    ) -> None:
        super().__init__()
        self.b, self.lanes, self.number = lanes.b, lanes, number
        self.inputs, self.spilled, self.transposed = inputs, spilled, transposed
        self.taken: dict[Node, Node] = {}  # The inputs that the current region, or one around it, has fetched.

    def region(self, region: Region) -> Region:
        taken = dict(self.taken)
        rewritten = super().region(region)
        self.taken = taken
        return rewritten

    def operand(self, value: Node) -> Node:
        """Returns this lane's value of an operand, and fetches it if the region has not done so yet."""
        if value not in self.inputs:
            return self.values.get(value) or self.lanes[value]
        if value not in self.taken:
            self.taken[value] = self.take(value)
        return self.taken[value]

    def take(self, value: Node) -> Node:
        """Emits this lane's value of an input, which is spilled, recomputed or linear."""
        b = self.b
        if value in self.spilled:
            return b.load(self.spilled[value], [self.number])
        if self.inputs[value]:
            return self.copy(value, tuple(map(self.operand, value.args)))
        step = b.cast(b(ops.MUL, self.number, self.lanes.stride(value) or 0), value.type)
        return b(ops.ADD, self.lanes[value], step)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        args = tuple(map(self.operand, _scalar_operands(node)))
        if node.op is ADD_RUN:
            self.transposed.add(b, node, args[0], self.number)
            return None
        if node.op.effect not in ops.ACCESSES or node.attr not in self.lanes.divergence.arrays:
            return self.copy(node, args)
        # In a varying local array, the lanes' copies of each cell lie side by side.
        cell = b(ops.ADD, b(ops.MUL, b.cast(args[0], i64), self.lanes.v.width), self.number)
        return b.emit(node.op, node.type, (cell, *args[1:]), self.lanes.array(node.attr))
