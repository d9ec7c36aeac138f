"""Run a block as loops over its lanes, one for each *stretch* of work between barriers.

What all lanes do alike, such as counting a loop that holds a barrier, is done once, outside those loops. What a lane
carries from one stretch to another is computed again if it follows from the lane's number, and else kept in an array.
A lane that parts from the others at a jump over a barrier is *parked*: it sits out until they reach its destination.
"""

from contextlib import nullcontext

from quadrants_codegen.cpu.blocks_lanes import BARRIERS, Lanes, fail_at
from quadrants_codegen.cpu.blocks_uniformity import Uniformity
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, accesses, const, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, u1
from quadrants_codegen.passes.cuts import Carrier
from quadrants_codegen.passes.yields import relocated, with_plain_loops

_WORKING, _QUIT = 0, 1  # Any other parked lane has the number of the block at whose end it goes on.


def in_stretches(body: Region, lanes: Lanes) -> Region:
    body = with_plain_loops(body, lambda node: node.op in BARRIERS)
    fission = _Fission(body, lanes)
    fission.together(body)
    b = Builder()
    if fission.has_parked:
        with lanes.each(b) as thread:
            b.store(fission.parked, _WORKING, [thread])
    return b.region + fission.b.region


class _Fission(Rewriter):
    thread: Node
    end_of_stretch: Label

    def __init__(self, body: Region, lanes: Lanes) -> None:
        super().__init__()
        self.lanes, self.alike = lanes, Uniformity(body)
        self.carrier = Carrier(self, body, lambda value: lanes.array("saved", value.type))
        self.touches = {buffer: len(accesses) for buffer, accesses in self.alike.locals.items()}
        self.homes: dict[Buffer, Buffer] = {}
        self.pending: Region = []  # The stretch so far.
        self.pending_reads: set[Buffer] = set()

        self.parked, self.has_parked = lanes.array("parked", i32), False
        self.numbers: dict[Label, int] = {}  # Of the blocks that lanes leave at different times.
        self.awaited: set[Label] = set()  # Those for whose end some lanes may be waiting now.
        self.quit: Label = body[0].attr

    # ------------------------------------------------------------ what the block does once

    def together(self, region: Region) -> None:
        for node in region:
            if self.b.has_exited:
                return
            if node in self.alike.joint:
                self.flush()
                self.b.position = node.position
                self.construct(node)
            elif node in self.alike.once:
                if node.op is ops.LEAVE or (node.op is ops.STORE and node.attr in self.pending_reads):
                    self.flush()
                self.inline([node])
            elif not self.can_recompute(node):
                self.pending.append(node)
                self.pending_reads.update(accesses([node]))
        self.flush()

    def can_recompute(self, node: Node) -> bool:
        is_cheap = node.op is ops.THREAD or (node.op.effect is Effect.PURE and not node.type.is_float)
        return is_cheap and self.carrier.recompute(node, self.alike.varying)

    def construct(self, node: Node) -> None:
        b = self.b
        if node.op is ops.LABELLED and node.attr in self.alike.parting:
            self.parting_block(node.attr, node.regions[0])
        elif node.op is ops.LABELLED:
            with b.labelled(node.attr):
                self.together(node.regions[0])
        elif node.op is ops.LOOP:
            self.awaited.update(n.attr for n in walk([node]) if n.op is ops.LEAVE and n.attr in self.numbers)
            with b.loop():
                if self.awaited:
                    b.exit_if(b(ops.NOT, self.any_lane(ops.EQ, _WORKING)))
                self.together(node.regions[0])
        elif node.op is ops.IF and node.args[0] in self.alike.varying:
            self.parting_branch(node)
        elif node.op is ops.IF:
            with b.when(self.values.get(node.args[0], node.args[0])) as branch:
                self.together(node.regions[0])
            with b.otherwise(branch):
                self.together(node.regions[1])
        elif node.attr and not self.awaited <= {self.quit}:
            fail_at(b, node, b(ops.AND, self.any_lane(ops.EQ, _WORKING), self.any_lane(ops.LT, _QUIT)))

    def any_lane(self, comparison: ops.Op, number: int) -> Node:
        """Whether `number` compares so with what some lane has in `parked`."""
        b, self.has_parked = self.b, True
        found = b.variable("found", const(u1, False))
        with self.lanes.each(b) as thread:
            b.store(found, b(ops.OR, b.load(found), b(comparison, number, b.load(self.parked, [thread]))))
        return b.load(found)

    def parting_block(self, label: Label, region: Region) -> None:
        b = self.b
        number = self.numbers[label] = _QUIT if label is self.quit else _QUIT + 1 + len(self.numbers)
        self.together(region)
        if label in self.awaited and label is not self.quit:
            with self.lanes.each(b) as thread:
                parked = b.load(self.parked, [thread])
                b.store(self.parked, b(ops.SELECT, b(ops.EQ, parked, number), _WORKING, parked), [thread])
        self.awaited.discard(label)
        del self.numbers[label]

    def parting_branch(self, node: Node) -> None:
        """The lanes of one side, and then those of the other."""
        (yes, no), b, end, otherwise = node.regions, Builder(node.position), Label(), Label()
        with b.labelled(otherwise) as first:
            with b.when(node.args[0]) as branch, b.otherwise(branch):
                b.emit(ops.LEAVE, attr=otherwise)
            b.region += yes
            if no and not b.has_exited:
                b.emit(ops.LEAVE, attr=end)
        self.alike.joint.add(first)
        self.alike.parting.add(otherwise)
        self.parting_block(end, [first, *no])

    # ------------------------------------------------------------ what each lane does

    def flush(self) -> None:
        nodes, self.pending, self.pending_reads = self.pending, [], set()
        if not nodes:
            return
        b, self.end_of_stretch = self.b, Label()
        parks = {node.attr for node in walk(nodes) if node.op is ops.LEAVE and node.attr in self.numbers}
        for buffer, here in accesses(nodes).items():
            if buffer in self.alike.varying and buffer not in self.homes and len(here) < self.touches[buffer]:
                self.homes[buffer] = self.lanes.array(buffer.name, buffer.type, buffer.shape)
        with self.lanes.each(b) as self.thread:
            is_working = b(ops.EQ, b.load(self.parked, [self.thread]), _WORKING) if self.awaited else None
            with b.into([]) as work, b.when(is_working) if is_working else nullcontext():
                self.carrier.restore(nodes, [self.thread])
                with b.labelled(self.end_of_stretch) if parks else nullcontext():
                    self.carrier.emit(nodes, [self.thread])
            b.region += relocated(work, self.homes, [self.thread])
        self.awaited |= parks
        self.has_parked |= bool(parks)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.THREAD:
            return self.thread
        if node.op is not ops.LEAVE or node.attr not in self.numbers:
            return self.copy(node, args)
        self.b.store(self.parked, self.numbers[node.attr], [self.thread])
        return self.b.emit(ops.LEAVE, attr=self.end_of_stretch)
