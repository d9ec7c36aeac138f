"""Suspend a lane at a yield point, and resume it there later, in IR that is still structured.

`resumable` turns one lane's program into a region that may be run again and again. Each run goes on from the `yield` at
which the last one stopped. All that must last in between is in locals, which `relocated` moves to wherever the caller
keeps each lane's state. Who runs next, and when, is the caller's business.

A slot holds the resume index: the number of a yield point while the lane is suspended, and `RUNNING` otherwise. A run
re-enters the regions around that point, skipping all work, and the point itself sets the slot back to `RUNNING`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from quadrants_codegen.analysis.control import nodes_containing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, accesses, const, slot, walk
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import Type, i32, u1, void
from quadrants_codegen.passes.cuts import Carrier

YIELD = Op("yield", Effect.SYNC, 0, result=void)

RUNNING = 0  # Also where a lane starts. Yield points are numbered from 1, in the order of the text.
FINISHED = i32.highest


def with_plain_loops(body: Region, is_stop: Callable[[Node], bool]) -> Region:
    """A parallel loop's body as one block, in which a loop that holds a stop is a `loop` that only `leave` ends.

    Its body is a block too, followed by the only way round, so a caller may append what ends each round.
    """
    rewriter = _PlainLoops(nodes_containing(body, is_stop))
    with rewriter.b.labelled(end := Label()):
        rewriter.within(body, {ops.CONTINUE: end})
    return rewriter.b.region


class _PlainLoops(Rewriter):
    def __init__(self, holding: set[Node]) -> None:
        super().__init__()
        self.holding = holding
        self.exits: dict[Op, Label] = {}

    def within(self, region: Region, exits: dict[Op, Label]) -> None:
        outer, self.exits = self.exits, exits
        self.inline(region)
        self.exits = outer

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op in self.exits:
            return b.emit(ops.LEAVE, attr=self.exits[node.op])
        if node.op not in (ops.LOOP, ops.FOR):
            return self.copy(node, args)
        if node not in self.holding:
            with b.nested(node.op, args, node.attr, node.hints) as self.values[node]:
                self.within(node.regions[0], {})
            return None
        with b.labelled(end := Label()):
            counter = b.variable("counter", args[0]) if node.op is ops.FOR else None
            with b.loop():
                if counter:
                    index = self.values[node] = b.load(counter)
                    b.exit_if(b(ops.LE, args[1], index), ops.LEAVE, end)
                    b.store(counter, b(ops.ADD, index, 1))
                with b.labelled(again := Label()):
                    self.within(node.regions[0], {ops.BREAK: end, ops.CONTINUE: again})
        return None


class Resumable(NamedTuple):
    region: Region  # It must not be run again once `point` is FINISHED.
    point: Buffer  # The resume index, which the caller starts at RUNNING.
    state: list[Buffer]  # The locals that must last from one run to the next, `point` among them.
    numbers: dict[Node, int]  # Of the given `yield` nodes.


def resumable(body: Region, private: Collection[Buffer]) -> Resumable:
    """Requires: `body` is from `with_plain_loops`, and values from outside it are the same in every run."""
    splitter = _Splitter(body, private)
    b = splitter.b
    with b.labelled(splitter.suspended):
        splitter.enter(body)
        b.store(splitter.point, FINISHED)
    return Resumable(b.region, splitter.point, list(splitter.state), splitter.numbers)


class _Splitter(Rewriter):
    def __init__(self, body: Region, private: Collection[Buffer]) -> None:
        super().__init__()
        self.holding = nodes_containing(body, lambda node: node.op is YIELD)
        self.numbers = {node: n for n, node in enumerate((node for node in walk(body) if node.op is YIELD), 1)}
        self.carrier = Carrier(self, body, lambda value: slot("saved", value.type))
        self.touches = {buffer: len(nodes) for buffer, nodes in accesses(body).items() if buffer in private}
        self.point, self.suspended = slot("resume_at", i32), Label()
        self.state = {self.point: None}
        self.passed = 0  # The number of the last yield point so far.

    def enter(self, region: Region) -> None:
        """Emits a region that is entered both to work and to find the point at which to resume."""
        b, work = self.b, []
        for node in region:
            if node not in self.holding:
                work.append(node)
                continue
            self.work(work)
            work, b.position = [], node.position
            # Any earlier point has set the index back already, so one comparison skips what holds no later one.
            self.passed = self.numbers.get(node, self.passed)
            with b.into([]) as inside:
                self.construct(node)
            with b.when(b(ops.LE, b.load(self.point), self.passed)):
                b.region += inside
        self.work(work)

    def construct(self, node: Node) -> None:
        b = self.b
        if node.op is YIELD:
            arrives = b(ops.EQ, b.load(self.point), RUNNING)
            b.store(self.point, b(ops.SELECT, arrives, self.passed, const(i32, RUNNING)))
            b.exit_if(arrives, ops.LEAVE, self.suspended)
        elif node.op is ops.IF:
            with b.into([]) as first:
                self.enter(node.regions[0])
            point, condition = b.load(self.point), node.args[0]
            holds = b.load(home) if (home := self.carrier.homes.get(condition)) else condition
            with b.when(b(ops.SELECT, b(ops.EQ, point, RUNNING), holds, b(ops.LE, point, self.passed))) as branch:
                b.region += first
            with b.otherwise(branch):
                self.enter(node.regions[1])
        else:
            with b.nested(node.op, attr=node.attr, hints=node.hints):
                self.enter(node.regions[0])

    def work(self, nodes: Region) -> None:
        """Emits nodes that hold no yield point. What they share with other nodes becomes state."""
        if not nodes:
            return
        b = self.b
        for buffer, here in accesses(nodes).items():
            if len(here) < self.touches.get(buffer, 0):
                self.state[buffer] = None
        with b.when(b(ops.EQ, b.load(self.point), RUNNING)):
            self.carrier.restore(nodes)
            self.state |= dict.fromkeys(self.carrier.emit(nodes))


def stored_as(type: Type) -> Type:
    return i32 if type is u1 else type  # Not every GPU can store single bytes.


class Frame:
    """Where the state of a suspended program lies: for each type, in one row of an array of rank 2."""

    def __init__(self, state: Sequence[Buffer]) -> None:
        self.cells: dict[Type, int] = {}  # The length of a row.
        self.offsets: dict[Buffer, int] = {}
        for local in state:
            self.offsets[local] = self.cells.get(stored_as(local.type), 0)
            self.cells[stored_as(local.type)] = self.offsets[local] + local.cells
        self.size = sum(type.size * cells for type, cells in self.cells.items())  # In bytes.

    def save(self, b: Builder, arrays: Mapping[Type, Buffer], row: Node) -> None:
        for local, index, column in self._each_cell(b):
            array = arrays[stored_as(local.type)]
            b.store(array, b.cast(b.load(local, index), array.type), [row, column])

    def restore(self, b: Builder, arrays: Mapping[Type, Buffer], row: Node) -> None:
        for local, index, column in self._each_cell(b):
            b.store(local, b.cast(b.load(arrays[stored_as(local.type)], [row, column]), local.type), index)

    def _each_cell(self, b: Builder) -> Iterator[tuple[Buffer, list[Node], Node]]:
        """What the caller emits for an array stands in loops over that array's axes."""
        for local, first in self.offsets.items():
            with ExitStack() as loops:
                index, offset = [], const(i32, 0)
                for extent in local.shape:
                    index.append(loops.enter_context(b.count(const(i32, 0), const(i32, extent))))
                    offset = b(ops.ADD, b(ops.MUL, offset, extent or 0), index[-1])
                yield local, index, b(ops.ADD, offset, first)


def relocated(region: Region, homes: Mapping[Buffer, Buffer], lane: Sequence[Node]) -> Region:
    """Replaces locals by buffers that have more axes at the end, for which `lane` gives the indices."""
    return _Relocator(homes, tuple(lane)).region(region)


class _Relocator(Rewriter):
    def __init__(self, homes: Mapping[Buffer, Buffer], lane: tuple[Node, ...]) -> None:
        super().__init__()
        self.homes, self.lane = homes, lane

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect not in ops.ACCESSES or node.attr not in self.homes:
            return self.copy(node, args)
        rank = len(node.indices)
        return self.b.emit(node.op, node.type, (*args[:rank], *self.lane, *args[rank:]), self.homes[node.attr])
