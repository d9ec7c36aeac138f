"""Loop fission at barriers: runs a block as a sequence of loops over its threads, one for each phase.

    a(); barrier; b()       =>      for thread in block: a()
                                    for thread in block: b()

Uniform work, such as counting the trips of a loop that holds a barrier, is done once, outside those loops. A value that
a thread carries from one phase to another is recomputed if it follows from the thread's number, and is otherwise saved
in an array.

If only some threads jump over a barrier, those threads are *parked*: an array records the label that each has jumped
to, and they skip every phase until the block reaches that label.
"""

from contextlib import nullcontext

from quadrants_codegen.cpu.blocks.threads import BARRIERS, BlockThreads, fail_at
from quadrants_codegen.cpu.blocks.uniformity import BlockUniformity
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, accesses, const, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, u1
from quadrants_codegen.passes.cuts import Carrier
from quadrants_codegen.passes.yields import relocated, with_plain_loops

# These are values of the array `parked`. Any other value is the number of the labelled region at whose end the thread
# resumes.
_WORKING, _QUIT = 0, 1


def in_phases(body: Region, threads: BlockThreads) -> Region:
    """Returns code that runs `body` for every thread of a block, phase by phase."""
    body = with_plain_loops(body, lambda node: node.op in BARRIERS)
    fission = _Fission(body, threads)
    fission.emit_region(body)
    b = Builder()
    if fission.has_parked:
        with threads.each(b) as thread:
            b.store(fission.parked, _WORKING, [thread])
    return b.region + fission.b.region


class _Fission(Rewriter):
    """Splits a thread's body into phases, and emits a loop over the threads for each phase."""

    thread: Node
    end_of_phase: Label

    def __init__(self, body: Region, threads: BlockThreads) -> None:
        super().__init__()
        self.threads = threads
        self.uniformity = BlockUniformity(body)
        self.carrier = Carrier(self, body, lambda value: threads.array("saved", value.type))
        self.access_counts = {buffer: len(accesses) for buffer, accesses in self.uniformity.locals.items()}
        self.per_thread: dict[Buffer, Buffer] = {}  # The arrays that hold the locals that live across phases.
        self.pending: Region = []  # The nodes of the current phase so far.
        self.pending_buffers: set[Buffer] = set()  # The buffers that those nodes access.

        self.parked = threads.array("parked", i32)
        self.has_parked = False
        # A number for each open labelled region that threads leave at different times.
        self.numbers: dict[Label, int] = {}
        self.awaited: set[Label] = set()  # The labels at which some threads may now be parked.
        self.quit: Label = body[0].attr  # The label around the whole body. A thread that leaves it never resumes.

    # ------------------------------------------------------------ what the block does once

    def emit_region(self, region: Region) -> None:
        """Emits a region for the whole block. The nodes that each thread must run are collected into phases."""
        for node in region:
            if self.b.has_exited:
                return
            if node in self.uniformity.collective:
                self.emit_phase()
                self.b.position = node.position
                self.construct(node)
            elif node in self.uniformity.once:
                # A uniform node is emitted ahead of the pending phase, unless that would skip the phase or change what
                # it reads.
                if node.op is ops.LEAVE or (node.op is ops.STORE and node.attr in self.pending_buffers):
                    self.emit_phase()
                self.inline([node])
            elif not self.can_recompute(node):
                self.pending.append(node)
                self.pending_buffers.update(accesses([node]))
        self.emit_phase()

    def can_recompute(self, node: Node) -> bool:
        """Returns whether a cheap value can be recomputed in each phase that uses it, and if so arranges for that."""
        is_cheap = node.op is ops.THREAD or (node.op.effect is Effect.PURE and not node.type.is_float)
        return is_cheap and self.carrier.recompute(node, self.uniformity.varying)

    def construct(self, node: Node) -> None:
        """Emits a barrier, or a construct that the block goes through as a whole.

        A barrier itself needs no code, unless it is checked: it then fails if some threads are parked and others not.
        """
        b = self.b
        if node.op is ops.LABELLED and node.attr in self.uniformity.divergent_labels:
            self.divergent_region(node.attr, node.regions[0])
        elif node.op is ops.LABELLED:
            with b.labelled(node.attr):
                self.emit_region(node.regions[0])
        elif node.op is ops.LOOP:
            # Threads that park in one trip are still parked in the next, from its start.
            self.awaited.update(n.attr for n in walk([node]) if n.op is ops.LEAVE and n.attr in self.numbers)
            with b.loop():
                if self.awaited:
                    b.exit_if(b(ops.NOT, self.any_thread(ops.EQ, _WORKING)))
                self.emit_region(node.regions[0])
        elif node.op is ops.IF and node.args[0] in self.uniformity.varying:
            self.divergent_branch(node)
        elif node.op is ops.IF:
            with b.when(self.values.get(node.args[0], node.args[0])) as branch:
                self.emit_region(node.regions[0])
            with b.otherwise(branch):
                self.emit_region(node.regions[1])
        elif node.attr and not self.awaited <= {self.quit}:
            # This is a checked barrier. It fails if some thread is working while another is parked and has not quit.
            fail_at(b, node, b(ops.AND, self.any_thread(ops.EQ, _WORKING), self.any_thread(ops.LT, _QUIT)))

    def any_thread(self, comparison: ops.Op, number: int) -> Node:
        """Emits the test whether `comparison(number, parked[thread])` holds for any thread."""
        b = self.b
        self.has_parked = True
        found = b.variable("found", const(u1, False))
        with self.threads.each(b) as thread:
            b.store(found, b(ops.OR, b.load(found), b(comparison, number, b.load(self.parked, [thread]))))
        return b.load(found)

    def divergent_region(self, label: Label, region: Region) -> None:
        """Emits a labelled region that threads leave at different times, and resumes at its end those that left it."""
        b = self.b
        number = _QUIT if label is self.quit else _QUIT + 1 + len(self.numbers)
        self.numbers[label] = number
        self.emit_region(region)
        if label in self.awaited and label is not self.quit:
            with self.threads.each(b) as thread:
                parked = b.load(self.parked, [thread])
                b.store(self.parked, b(ops.SELECT, b(ops.EQ, parked, number), _WORKING, parked), [thread])
        self.awaited.discard(label)
        del self.numbers[label]

    def divergent_branch(self, node: Node) -> None:
        """Emits a divergent `if` that holds a barrier. The threads of each arm are parked while the other arm runs.

        The `if` is first rewritten as jumps, which `divergent_region` can handle:

            end: { otherwise: { if not c: leave otherwise; yes; leave end }; no }
        """
        b = Builder(node.position)
        yes, no = node.regions
        end, otherwise = Label(), Label()
        with b.labelled(otherwise) as first:
            with b.when(node.args[0]) as branch, b.otherwise(branch):
                b.emit(ops.LEAVE, attr=otherwise)
            b.region += yes
            if no and not b.has_exited:
                b.emit(ops.LEAVE, attr=end)
        self.uniformity.collective.add(first)
        self.uniformity.divergent_labels.add(otherwise)
        self.divergent_region(end, [first, *no])

    # ------------------------------------------------------------ what each thread does

    def emit_phase(self) -> None:
        """Emits the pending nodes as one loop over the threads that are not parked."""
        nodes = self.pending
        self.pending = []
        self.pending_buffers = set()
        if not nodes:
            return
        b = self.b
        self.end_of_phase = Label()
        parks = {node.attr for node in walk(nodes) if node.op is ops.LEAVE and node.attr in self.numbers}
        for buffer, here in accesses(nodes).items():
            is_new = buffer in self.uniformity.varying and buffer not in self.per_thread
            if is_new and len(here) < self.access_counts[buffer]:  # Another phase uses it too.
                self.per_thread[buffer] = self.threads.array(buffer.name, buffer.type, buffer.shape)
        with self.threads.each(b) as thread:
            self.thread = thread
            is_working = b(ops.EQ, b.load(self.parked, [self.thread]), _WORKING) if self.awaited else None
            with b.into([]) as work, b.when(is_working) if is_working else nullcontext():
                self.carrier.restore(nodes, [self.thread])
                with b.labelled(self.end_of_phase) if parks else nullcontext():
                    self.carrier.emit(nodes, [self.thread])
            b.region += relocated(work, self.per_thread, [self.thread])
        self.awaited |= parks
        self.has_parked |= bool(parks)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.THREAD:
            return self.thread
        if node.op is not ops.LEAVE or node.attr not in self.numbers:
            return self.copy(node, args)
        self.b.store(self.parked, self.numbers[node.attr], [self.thread])
        return self.b.emit(ops.LEAVE, attr=self.end_of_phase)
