"""A kernel's side of a link: emits the IR for `pipe.cells()`, `pipe.push` and `pipe.pop`.

A cell reads the other side's counter before a fence, which gives acquire order, and writes its own counter after a
fence, which gives release order. A cell never spins. If it cannot go on, it records what it waits for, and yields.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._frontend.binding import KernelTrace
from quadrants._frontend.graphs import GraphState
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.trace import Extension, ParallelLoopState, Trace, tracing
from quadrants._lang.values import Scalar, constant, describe
from quadrants._pipe.grid import Direction
from quadrants._pipe.links import COLUMN, FREE, INCOMING, OUTGOING, READY, ROW, Links, Site
from quadrants._pipe.rounds import LocalPipe
from quadrants._pipe.stages import CELLS, CellLoop, capture, make_resumable
from quadrants.tile._formulas import Formula, allocate, each, fill
from quadrants.tile._value import Tile, stored
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, const, extent
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u32
from quadrants_codegen.passes.yields import YIELD


class _Buffers(NamedTuple):
    """The IR's buffers for the arrays of one `Links`."""

    table: Buffer
    counters: Buffer
    stops: Buffer
    rings: Buffer


@dataclass
class _OpenLoop:
    """A loop over cells that is being traced, or has been."""

    parallel: ParallelLoopState
    cell: Node  # The current cell's number among the cells of this process.
    code: CellLoop


class PipeExtension(Extension):
    """The state that the tracing of one kernel keeps about its pipes and its loops over cells."""

    trace: KernelTrace

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.buffers: dict[Links, _Buffers] = {}
        self.loops: list[_OpenLoop] = []

    def buffers_of(self, links: Links) -> _Buffers:
        """Returns the buffers of a pipe's arrays, which become hidden parameters of the kernel on first use."""
        if links not in self.buffers:
            parts = links.table.storage, links.counters.storage, links.stops.storage, links.rings
            named = zip(_Buffers._fields, parts)
            self.buffers[links] = _Buffers(*(capture(self.trace, part, f"pipe.{name}") for name, part in named))
        return self.buffers[links]

    def open(self, local: LocalPipe, cell: Node) -> list[Scalar]:
        """Begins the body of a loop over cells, and returns the row and the column of the current cell."""
        trace, table = self.trace, self.buffers_of(local.links).table
        graph = trace.extensions.get(GraphState)
        if trace.parallel is None or trace.depth > 1 or (graph and graph.open):
            raise QuadrantsSyntaxError(
                "A loop over pipe.cells() must be parallel: put it at the top level of the kernel, outside every "
                "runtime loop and branch. To repeat something, loop inside it."
            )
        self.loops.append(_OpenLoop(trace.parallel, cell, CellLoop(local.links.cells, table)))
        self.join(local, "cells")
        trace.b.emit(CELLS, attr=self.loops[-1].code)
        return [Scalar(trace.b.load(table, [cell, const(i32, column)])) for column in (ROW, COLUMN)]

    def join(self, local: LocalPipe, user: str) -> _OpenLoop:
        """Records that the current loop over cells uses a pipe, and returns that loop. `user` is the method's name."""
        if not self.loops or self.loops[-1].parallel is not self.trace.parallel:
            raise QuadrantsSyntaxError(f"In a kernel, pipe.{user} can only be used inside a loop over pipe.cells().")
        loop, buffers = self.loops[-1], self.buffers_of(local.links)
        if local not in loop.code.stage.pipes:
            if loop.code.stage.pipes and not local.matches(loop.code.stage.pipes[0]):
                raise QuadrantsTypeError("Pipes that are used in one loop must have the same grid and communicator.")
            loop.code.stage.pipes.append(local)
            loop.code.waits.append((buffers.stops, buffers.counters))
        return loop

    @contextlib.contextmanager
    def slot(self, local: LocalPipe, direction: Node, is_push: bool) -> Iterator[Sequence[Node]]:
        """Emits a push or a pop around the body of the `with`, and gives the indices of its slot in `rings`.

        The code before the body waits until the slot is available, and the code after it advances this side's counter.
        """
        loop, b = self.join(local, "push" if is_push else "pop"), self.trace.b
        table, counters, stops, rings = self.buffers_of(local.links)
        loop.code.stage.sites.append(Site(is_push, b.position))
        site = const(i32, len(loop.code.stage.sites))
        ours, theirs = (READY, FREE) if is_push else (FREE, READY)

        def read_state() -> tuple[Term, Term, Term]:
            """Loads the link's number, its number of slots, and this side's counter.

            Loading them again after the wait is cheaper than saving them across a yield.
            """
            column = Term(b, direction) + (OUTGOING if is_push else INCOMING)
            link = Term(b, b.load(table, [loop.cell, column.node]))
            return link, Term(b, b.cast(extent(rings, 1), i32)), counter(link * 2 + ours)

        def counter(index: Term) -> Term:
            return Term(b, b.access(ops.VOLATILE_LOAD, counters, [index.node]))

        with b.loop():
            link, slots, count = read_state()
            blocking, awaited = count, link * 2 + theirs  # The ring is empty while the counters are equal.
            if is_push:  # The ring is full while they are `slots` apart. Link 0 is always both empty and full.
                blocking = link.eq(0).select(count, (count >= slots).select(count - slots, count + slots))
            b.exit_if(counter(awaited).ne(blocking).node)
            # These are the columns SITE, DIRECTION, AWAITED and SEEN.
            for number, value in enumerate((site, direction, awaited.node, blocking.node)):
                b.store(stops, value, [loop.cell, const(i32, number)])
            b.emit(YIELD)
        b.emit(ops.GRID_FENCE)
        link, slots, count = read_state()
        # The count is below `2 * slots`, so this is `count % slots` without a division.
        yield link.node, (count >= slots).select(count - slots, count).node
        b.emit(ops.GRID_FENCE)
        following = (count + 1).eq(slots * 2).select(0, count + 1)
        b.access(ops.ATOMIC_EXCHANGE, counters, [(link * 2 + ours).node], following.node)

    def finish(self) -> None:
        trace = self.trace
        if any(loop.parallel.uses_blocks for loop in self.loops):
            raise QuadrantsSyntaxError(
                "Cells are suspended one by one, so a loop over pipe.cells() has no blocks or subgroups."
            )
        if self.loops and (graph := trace.extensions.get(GraphState)) and graph.labels:
            raise QuadrantsSyntaxError("A kernel with a loop over pipe.cells() cannot have checkpoints.")

    def restructure(self) -> None:
        if self.loops:
            self.trace.translation.driver = make_resumable(self.trace)


def _extension() -> PipeExtension:
    return tracing("A pipe's cells").extension(PipeExtension)


class CellRange(Loopable):
    """The value of `pipe.cells()` in a kernel, which a `for` loop iterates over."""

    def __init__(self, local: LocalPipe) -> None:
        self._local = local

    def _index_space(self) -> IndexSpace:
        extension = _extension()
        count = extension.trace.b.cast(extent(extension.buffers_of(self._local.links).table, 0), i32)
        return IndexSpace([(const(i32, 0), count)], lambda counters: extension.open(self._local, counters[0].node))

    def __iter__(self) -> Any:
        raise QuadrantsSyntaxError("pipe.cells() cannot be unrolled. Loop over it with a plain `for`.")


def _direction(direction: Any) -> Node:
    """Returns a direction as an i32 node. A constant is checked now, and a runtime value by code that this emits."""
    known = constant(direction)
    if isinstance(known, Scalar) and known.node.type.is_integer:
        trace, node = tracing(), known.node
        wide = Term(trace.b, node).cast(node.type if node.type.bits == 64 else u32)
        trace.check(((wide >= 0) & (wide < len(Direction))).node, "The number ", node, " is no qd.Direction.")
        return trace.b.cast(node, i32)
    if not isinstance(known, int) or isinstance(known, bool) or known not in range(len(Direction)):
        raise QuadrantsTypeError(f"A direction is a qd.Direction, such as qd.Direction.EAST, not {describe(known)}.")
    return const(i32, known)


def push(local: LocalPipe, direction: Any, tile: Any) -> None:
    links, extension, node = local.links, _extension(), _direction(direction)
    if node.op is ops.CONST and node.attr == Direction.SOURCE:
        raise QuadrantsTypeError("A kernel cannot push to SOURCE (fault 0x105): only the host feeds it.")
    if not isinstance(tile, Tile) or (tile.shape, tile._type) != (links.shape, links.type):
        raise QuadrantsTypeError(
            f"This pipe carries tiles of dtype {links.type} and shape {links.shape}, but got {describe(tile)}. "
            "Tiles are never converted: use qd.cast or reshape."
        )
    formula, rings = tile._read(), extension.buffers_of(links).rings
    with extension.slot(local, node, is_push=True) as slot, each(*links.shape) as index:
        extension.trace.b.store(rings, formula.at(index), [*slot, *(k.node for k in index)])


def pop(local: LocalPipe, direction: Any) -> Tile:
    links, extension = local.links, _extension()
    b, rings = extension.trace.b, extension.buffers_of(links).rings
    with extension.slot(local, _direction(direction), is_push=False) as slot:
        formula = Formula(lambda index: b.load(rings, [*slot, *(k.node for k in index)]))
        return stored(fill(allocate(links.type, links.shape, "popped"), links.shape, formula), links.shape)
