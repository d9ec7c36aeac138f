"""The coroutine transformation: lets a thread suspend at a `yield` and resume there later, in IR that stays structured.

`resumable` turns one thread's code into a state machine: a region that may be run again and again, and that goes on
each time from the `yield` at which it last stopped. The CPU runs the threads of a block in this way, and recursion
and pipes use it too. The caller decides which thread runs next, and when.

A slot holds the *resume point*: the number of a `yield` while the thread is suspended, and `RUNNING` otherwise. The IR
has no `goto`, so a run enters the regions around that `yield` again, and skips all work on the way.

    a()                 if point == RUNNING: a()
    yield       =>      if point == RUNNING: point = 1; suspend
    b()                 if point == 1: point = RUNNING
                        if point == RUNNING: b()
                        point = FINISHED

All state that must last from one run to the next ends up in locals. The caller can save and restore those with a
`Frame`, or give each thread its own with `relocated`.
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

RUNNING = 0  # A thread also starts with this. The `yield` nodes are numbered from 1, in program order.
FINISHED = i32.highest


def with_plain_loops(body: Region, is_stop: Callable[[Node], bool]) -> Region:
    """Normalises the loops that hold a stop, so that a later pass can suspend or split them.

    A *stop* is a node that satisfies `is_stop`, such as a barrier. Each loop that holds one gets this form, in which a
    slot holds the counter of a `for`:

        labelled end:
            loop:
                labelled again:
                    ...             # `break` is now `leave end`, and `continue` is `leave again`.

    Every trip that goes round thus reaches the end of the `loop`, where a caller may append code. `body` is that of a
    parallel loop. It is wrapped in a `labelled` region too, which its own `continue` leaves.
    """
    rewriter = _LoopNormaliser(nodes_containing(body, is_stop))
    end = Label()
    with rewriter.b.labelled(end):
        rewriter.within(body, {ops.CONTINUE: end})
    return rewriter.b.region


class _LoopNormaliser(Rewriter):
    """The rewriter behind `with_plain_loops`. `with_stops` holds the stops, and the nodes that enclose them."""

    def __init__(self, with_stops: set[Node]) -> None:
        super().__init__()
        self.with_stops = with_stops
        # The label that `break` and `continue` now leave, in the current loop.
        self.exits: dict[Op, Label] = {}

    def within(self, region: Region, exits: dict[Op, Label]) -> None:
        """Rewrites the body of a loop, in which each op in `exits` becomes a `leave` of its label."""
        outer, self.exits = self.exits, exits
        self.inline(region)
        self.exits = outer

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op in self.exits:
            return b.emit(ops.LEAVE, attr=self.exits[node.op])
        if node.op not in (ops.LOOP, ops.FOR):
            return self.copy(node, args)
        if node not in self.with_stops:
            with b.nested(node.op, args, node.attr, node.hints) as loop:
                self.values[node] = loop
                self.within(node.regions[0], {})
            return None
        end, again = Label(), Label()
        with b.labelled(end):
            counter = b.variable("counter", args[0]) if node.op is ops.FOR else None
            with b.loop():
                if counter:
                    index = self.values[node] = b.load(counter)
                    b.exit_if(b(ops.LE, args[1], index), ops.LEAVE, end)
                    b.store(counter, b(ops.ADD, index, 1))
                with b.labelled(again):
                    self.within(node.regions[0], {ops.BREAK: end, ops.CONTINUE: again})
        return None


class Resumable(NamedTuple):
    """A coroutine, as `resumable` returns it."""

    region: Region  # Runs up to the next `yield`. It must not be run again once `point` is FINISHED.
    point: Buffer  # The slot for the resume point, which the caller must set to RUNNING before the first run.
    state: list[Buffer]  # The locals that must last from one run to the next, including `point`.
    numbers: dict[Node, int]  # The number of each `yield` node of the input.


def resumable(body: Region, private: Collection[Buffer]) -> Resumable:
    """Turns a region with `yield` nodes into a coroutine. `private` holds the locals that belong to one thread.

    Requires: `body` comes from `with_plain_loops`, and the values from outside it are the same in every run.
    """
    machine = _StateMachineBuilder(body, private)
    b = machine.b
    with b.labelled(machine.suspended):
        machine.enter(body)
        b.store(machine.point, FINISHED)
    return Resumable(b.region, machine.point, list(machine.state), machine.numbers)


class _StateMachineBuilder(Rewriter):
    """Builds the state machine for `resumable`, and collects the locals that make up its state."""

    def __init__(self, body: Region, private: Collection[Buffer]) -> None:
        super().__init__()
        self.with_yields = nodes_containing(body, lambda node: node.op is YIELD)
        yields = [node for node in walk(body) if node.op is YIELD]
        self.numbers = {node: number for number, node in enumerate(yields, 1)}
        self.carrier = Carrier(self, body, lambda value: slot("saved", value.type))
        # The number of accesses to each private local.
        self.access_counts = {buffer: len(nodes) for buffer, nodes in accesses(body).items() if buffer in private}
        self.point = slot("resume_at", i32)
        self.suspended = Label()  # A thread suspends by leaving this label.
        self.state = {self.point: None}
        self.last_yield = 0  # The number of the last `yield` that has been emitted.

    def enter(self, region: Region) -> None:
        """Emits a region that holds a `yield`. A run enters such a region to work, or to find its resume point."""
        b = self.b
        work: Region = []
        for node in region:
            if node not in self.with_yields:
                work.append(node)
                continue
            self.work(work)
            work = []
            b.position = node.position
            self.last_yield = self.numbers.get(node, self.last_yield)
            with b.into([]) as inside:
                self.construct(node)
            # `last_yield` is now the last `yield` within the node. An earlier resume point would have been set back to
            # RUNNING by now, so one comparison skips the node exactly if the point comes after it.
            with b.when(b(ops.LE, b.load(self.point), self.last_yield)):
                b.region += inside
        self.work(work)

    def construct(self, node: Node) -> None:
        """Emits a `yield`, or a node that encloses one. A resuming run takes the arm that holds its point."""
        b = self.b
        if node.op is YIELD:
            # A running thread suspends here. Any other thread that gets here is resuming at this very `yield`.
            arrives = b(ops.EQ, b.load(self.point), RUNNING)
            b.store(self.point, b(ops.SELECT, arrives, self.last_yield, const(i32, RUNNING)))
            b.exit_if(arrives, ops.LEAVE, self.suspended)
        elif node.op is ops.IF:
            with b.into([]) as first:
                self.enter(node.regions[0])
            point, condition = b.load(self.point), node.args[0]
            home = self.carrier.homes.get(condition)
            holds = b.load(home) if home else condition
            # `last_yield` is now the first arm's last, so a later resume point lies in the second arm.
            with b.when(b(ops.SELECT, b(ops.EQ, point, RUNNING), holds, b(ops.LE, point, self.last_yield))) as branch:
                b.region += first
            with b.otherwise(branch):
                self.enter(node.regions[1])
        else:
            with b.nested(node.op, attr=node.attr, hints=node.hints):
                self.enter(node.regions[0])

    def work(self, nodes: Region) -> None:
        """Emits consecutive nodes without a `yield`, which a resuming run skips.

        The locals and the values that these nodes share with other code become part of the state.
        """
        if not nodes:
            return
        b = self.b
        for buffer, here in accesses(nodes).items():
            if len(here) < self.access_counts.get(buffer, 0):
                self.state[buffer] = None
        with b.when(b(ops.EQ, b.load(self.point), RUNNING)):
            self.carrier.restore(nodes)
            self.state |= dict.fromkeys(self.carrier.emit(nodes))


def stored_as(type: Type) -> Type:
    """Returns the type in which a frame keeps a value of `type`."""
    return i32 if type is u1 else type  # Not every GPU can store single bytes.


class Frame:
    """The layout of a suspended coroutine's state.

    The caller provides an array of rank 2 for each type, and one frame takes a row in each of those arrays.
    """

    def __init__(self, state: Sequence[Buffer]) -> None:
        self.cells: dict[Type, int] = {}  # The length of a row, for each type.
        # The column at which each local begins.
        self.offsets: dict[Buffer, int] = {}
        for local in state:
            self.offsets[local] = self.cells.get(stored_as(local.type), 0)
            self.cells[stored_as(local.type)] = self.offsets[local] + local.cells
        self.size = sum(type.size * cells for type, cells in self.cells.items())  # In bytes.

    def save(self, b: Builder, arrays: Mapping[Type, Buffer], row: Node) -> None:
        """Emits code that copies the state to a row of the arrays."""
        for local, index, column in self._each_cell(b):
            array = arrays[stored_as(local.type)]
            b.store(array, b.cast(b.load(local, index), array.type), [row, column])

    def restore(self, b: Builder, arrays: Mapping[Type, Buffer], row: Node) -> None:
        """Emits code that copies a row of the arrays back to the state."""
        for local, index, column in self._each_cell(b):
            b.store(local, b.cast(b.load(arrays[stored_as(local.type)], [row, column]), local.type), index)

    def _each_cell(self, b: Builder) -> Iterator[tuple[Buffer, list[Node], Node]]:
        """Yields each local, with the indices of a cell and that cell's column.

        For a local array, the builder is inside loops over the array's axes, so the caller's code runs for every cell.
        """
        for local, first in self.offsets.items():
            with ExitStack() as loops:
                index = []
                offset = const(i32, 0)
                for extent in local.shape:
                    index.append(loops.enter_context(b.count(const(i32, 0), const(i32, extent))))
                    offset = b(ops.ADD, b(ops.MUL, offset, extent or 0), index[-1])
                yield local, index, b(ops.ADD, offset, first)


def relocated(region: Region, homes: Mapping[Buffer, Buffer], thread: Sequence[Node]) -> Region:
    """Returns a region in which each local in `homes` is replaced by its home, which has a copy for each thread.

    A home has the local's axes followed by further ones, whose indices are `thread`.
    """
    return _Relocator(homes, tuple(thread)).region(region)


class _Relocator(Rewriter):
    """The rewriter behind `relocated`."""

    def __init__(self, homes: Mapping[Buffer, Buffer], thread: tuple[Node, ...]) -> None:
        super().__init__()
        self.homes, self.thread = homes, thread

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect not in ops.ACCESSES or node.attr not in self.homes:
            return self.copy(node, args)
        rank = len(node.indices)
        return self.b.emit(node.op, node.type, (*args[:rank], *self.thread, *args[rank:]), self.homes[node.attr])
