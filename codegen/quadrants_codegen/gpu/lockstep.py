"""Makes every thread of a block reach every barrier in a parallel loop's body.

A GPU hangs, or worse, at a barrier that only some threads reach. But the last block may have threads without an
iteration, and other threads may have failed an assertion or ended early. So a thread never jumps past a barrier. It is
*parked* instead: it skips the work of each phase but goes through the barriers, until it comes to the place that it
wanted to jump to.

    if c: continue        if not parked: (if c: parked = True)
    barrier          =>   barrier
    work()                if not parked: work()

`_JumpLowerer` first turns all divergent control flow around barriers into `leave`. `_PhaseMasker` then turns each such
`leave` into parking.

Requires: exits lowered.
Ensures: only conditions that are the same in the whole block enclose a barrier.
"""

from contextlib import ExitStack

from quadrants_codegen.analysis.control import exits_of, nodes_containing
from quadrants_codegen.gpu.grid import arrays_in, bytes_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, slot, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, u32
from quadrants_codegen.passes.cuts import Carrier
from quadrants_codegen.target import Lowering

_VOTE_BYTES = 8  # The shared memory that `Lockstep.any_thread` needs.


def spare_shared_bytes(task: Region, lowering: Lowering) -> int:
    """Returns how much shared memory an earlier pass may add to a task, leaving room for this module's votes."""
    return lowering.target.shared_bytes - bytes_of(arrays_in(task, Space.SHARED)) - _VOTE_BYTES


class Lockstep:
    """Rewrites the body of one parallel loop. Values from outside the body must be the same in all of a block."""

    def __init__(self) -> None:
        self.vote_cells = Buffer("votes", u32, Space.SHARED, (2,))
        self.votes_held = slot("votes_held", u32)  # How many votes the block has held so far.
        self.has_votes = False

    def body(self, body: Region) -> Region:
        """Returns the body, rewritten so that every thread reaches every barrier."""
        jumps = _JumpLowerer(body)
        with jumps.b.labelled(end := Label()):
            jumps.within(body, (end, end))
        masks = _PhaseMasker(jumps.b.region, self)
        masks.b.store(masks.parked, 0)
        masks.emit_for_all(jumps.b.region)
        return masks.b.region

    def prologue(self) -> Region:
        """Returns the code that must run once before the loop, to set up its votes. Call this after `body`."""
        b = Builder()
        if self.has_votes:
            b.store(self.votes_held, 0)
            with b.when(b(ops.EQ, b.emit(ops.THREAD, i32), 0)):
                for cell in range(2):
                    b.store(self.vote_cells, 0, (const(i32, cell),))
            b.emit(ops.BLOCK_BARRIER)
        return b.region

    def any_thread(self, b: Builder, condition: Node) -> Node:
        """Emits a vote, and returns whether the condition holds in any thread of the block.

        A thread votes by storing the number of the vote, so no cell ever needs clearing. Successive votes alternate
        between two cells, so each needs only one barrier.
        """
        self.has_votes = True
        number = b(ops.ADD, b.load(self.votes_held), 1)
        b.store(self.votes_held, number)
        cell = (b(ops.AND, number, 1),)
        with b.when(condition):
            b.store(self.vote_cells, number, cell)
        b.emit(ops.BLOCK_BARRIER)
        return b(ops.EQ, b.load(self.vote_cells, cell), number)


def _with_barriers(region: Region) -> set[Node]:
    return nodes_containing(region, lambda node: node.op is ops.BLOCK_BARRIER)


class _JumpLowerer(Rewriter):
    """Makes `leave` the only way in which threads can diverge around a barrier.

    A divergent `if` that contains a barrier becomes labelled regions. A loop that contains one loses its own exits, and
    is left by `leave` too.
    """

    def __init__(self, body: Region) -> None:
        super().__init__()
        self.with_barriers = _with_barriers(body)
        # The values that may differ between a block's threads. `visit` takes out those that it finds to be uniform.
        self.varying = set(walk(body))
        # The labels that `break` and `continue` go to. It is None in a loop without barriers, which keeps its exits.
        self.exits: tuple[Label, Label] | None = None
        self.may_be_idle = False  # Whether a whole block may come here parked.

    def within(self, region: Region, exits: tuple[Label, Label] | None) -> None:
        """Rewrites a region in which `break` and `continue` go to `exits`."""
        outer, self.exits = self.exits, exits
        self.inline(region)
        self.exits = outer

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        is_uniform = self.varying.isdisjoint(node.args)
        if node.op.effect is Effect.PURE and is_uniform:
            self.varying.discard(node)
        if node.op in (ops.BREAK, ops.CONTINUE) and self.exits:
            end, again = self.exits
            return self.b.emit(ops.LEAVE, attr=end if node.op is ops.BREAK else again)
        if node.op in (ops.LOOP, ops.FOR):
            if node in self.with_barriers:
                self.loop(node, args, is_uniform)
            else:
                with self.b.nested(node.op, args, node.attr, node.hints) as self.values[node]:
                    self.within(node.regions[0], None)
        elif node.op is ops.IF and node in self.with_barriers and not is_uniform:
            self.branch(node, args[0])
        else:
            return self.copy(node, args)
        return None

    def branch(self, node: Node, condition: Node) -> None:
        """Emits both arms of a divergent `if` in sequence. A thread leaves the arm that it does not take."""
        b = self.b
        outer, self.may_be_idle = self.may_be_idle, True
        with b.labelled(end := Label()):
            with b.labelled(otherwise := Label()):
                b.exit_if(b(ops.NOT, condition), ops.LEAVE, otherwise)
                self.inline(node.regions[0])
                if node.regions[1] and not b.has_exited:
                    b.emit(ops.LEAVE, attr=end)
            self.inline(node.regions[1])
        self.may_be_idle = outer

    def loop(self, node: Node, args: tuple[Node, ...], is_uniform: bool) -> None:
        """Emits a loop that contains a barrier. It stays a `for` only if all threads make the same trips."""
        b, body = self.b, node.regions[0]
        end, again = Label(), Label()
        with b.labelled(end):
            if Hint.ONCE in node.hints:
                self.within(body, (end, end))
            elif node.op is ops.FOR and is_uniform and not self.may_be_idle and ops.BREAK not in exits_of(body):
                self.varying.discard(node)
                with b.count(*args) as self.values[node], b.labelled(again):
                    self.within(body, (end, again))
            else:
                counter = b.variable("counter", args[0]) if node.op is ops.FOR else None
                with b.loop(), b.labelled(again):
                    if counter:
                        index = self.values[node] = b.load(counter)
                        b.exit_if(b(ops.LE, args[1], index), ops.LEAVE, end)
                        b.store(counter, b(ops.ADD, index, 1))
                    self.within(body, (end, again))


class _PhaseMasker(Rewriter):
    """Puts each phase under a test that the thread is not parked, and turns a `leave` past a barrier into parking."""

    def __init__(self, body: Region, lockstep: Lockstep) -> None:
        super().__init__()
        self.lockstep = lockstep
        self.with_barriers = _with_barriers(body)
        self.carrier = Carrier(self, body, lambda value: slot("saved", value.type))
        # The number of the labelled region at whose end the thread resumes, or 0 if the thread is not parked.
        self.parked = slot("parked", i32)
        self.numbers: dict[Label, int] = {}  # The number of each labelled region that holds a barrier, from 1.
        self.masked: set[Node] = set()  # The values that parked threads do not compute.
        self.end_of_phase = Label()

    def emit_for_all(self, region: Region) -> None:
        """Emits a region that all threads enter, whether they are parked or not."""
        phase: Region = []
        for node in region:
            if node in self.with_barriers:
                self.emit_phase(phase)
                phase = []
                self.construct(node)
            elif node.op.effect in (Effect.PURE, Effect.POSITION) and self.masked.isdisjoint(node.args):
                self.inline([node])  # Parked threads compute it too, since it may be a bound or a condition below.
            else:
                phase.append(node)
                self.masked.add(node)
        self.emit_phase(phase)

    def is_working(self) -> Node:
        return self.b(ops.EQ, self.b.load(self.parked), 0)

    def construct(self, node: Node) -> None:
        """Emits a barrier, or a node that contains one. A `loop` repeats until every thread of the block is parked."""
        b = self.b
        b.position = node.position
        if node.op is ops.LABELLED:
            number = self.numbers[node.attr] = len(self.numbers) + 1
            self.emit_for_all(node.regions[0])
            parked = b.load(self.parked)  # The threads that have left this region go back to work here.
            b.store(self.parked, b(ops.SELECT, b(ops.EQ, parked, number), 0, parked))
        elif node.op is ops.LOOP:
            with b.loop():
                b.exit_if(b(ops.NOT, self.lockstep.any_thread(b, self.is_working())))
                self.emit_for_all(node.regions[0])
        elif node.op is ops.BLOCK_BARRIER:
            b.emit(node.op, attr=node.attr)
        else:  # This is an `if` or a `for` whose operands are the same in the whole block.
            with b.nested(node.op, tuple(self.values.get(arg, arg) for arg in node.args)) as self.values[node]:
                pass
            for old, new in zip(node.regions, self.values[node].regions):
                with b.into(new):
                    self.emit_for_all(old)

    def emit_phase(self, nodes: Region) -> None:
        """Emits nodes without a barrier, which parked threads skip. Slots carry values from phase to phase."""
        if not nodes:
            return
        b = self.b
        self.end_of_phase = Label()
        parks = any(node.op is ops.LEAVE and node.attr in self.numbers for node in walk(nodes))
        with b.when(self.is_working()), ExitStack() as regions:
            if parks:
                regions.enter_context(b.labelled(self.end_of_phase))
            self.carrier.restore(nodes)
            self.carrier.emit(nodes)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not ops.LEAVE or node.attr not in self.numbers:
            return self.copy(node, args)
        self.b.store(self.parked, self.numbers[node.attr])
        return self.b.emit(ops.LEAVE, attr=self.end_of_phase)
