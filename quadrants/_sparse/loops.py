"""Chooses the axes of a parallel loop that uses sparse fields. On the CPU, they decide which cells share a vector.

The vectoriser works along a loop's last axis, its row. So a loop over a node gets a row that runs along a sparse block,
and a dense loop is strip-mined so that each row lies in one sparse block.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from quadrants._sparse.cells import CellEmitter
from quadrants._sparse.collection import over_slots
from quadrants._sparse.index_forms import LoopRow, combined
from quadrants._sparse.levels import Digit, TreePath
from quadrants._sparse.virtual import BufferMeaning
from quadrants_codegen.analysis.linear import Linear, LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, ParallelOptions
from quadrants_codegen.ir.nodes import Node, axes, const, walk
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32

_FEWEST_LANES, _MOST_LANES = 8, 16  # The lengths of row that are tiled. A longer row repays the cost of starting it.
# The most rows that the serial loops of one iteration go through.
_MOST_SERIAL_ROWS = 64
# A dense loop is not cut into strips that have fewer lanes than this.
_SHORTEST_STRIP = 4
_APPEND_COST, _CONTENTION_COST = 25, 150  # The costs of one append and of its cache misses, in simple instructions.


class Tiling(NamedTuple):
    """The division of a sparse block's digits: the last `row` make the row, and `serial` before those are serial loops.

    Any others are axes of the parallel loop. A short row costs more to start than to run, and with serial loops inside
    an iteration, the lanes go through many rows for one start.
    """

    row: int = 1
    serial: int = 0


def tiling_of(path: TreePath, may_merge: bool) -> Tiling:
    """Chooses the tiling of a path's sparse blocks. `may_merge` allows a row of two digits, which 4 x 4 cells need."""
    block, digits = path.block_shape, path.digits
    if not path.pooled or len(block) < 2:
        return Tiling()
    is_short = block[-1] in (2, 4) and digits[-1].axis != digits[-2].axis
    row = 2 if may_merge and is_short else 1
    if not _FEWEST_LANES <= math.prod(block[-row:]) <= _MOST_LANES:
        return Tiling()
    counts = range(len(block) - row + 1)
    return Tiling(row, max(n for n in counts if math.prod(block[len(block) - row - n : -row]) <= _MOST_SERIAL_ROWS))


class SparseBlockLoop(ExitStack):
    """A parallel loop over the pool slots and the cells of a path's sparse blocks, which is open within a `with`.

    The caller first emits what depends only on `slot`, and then calls `enter_block`.
    """

    def __init__(
        self, cells: CellEmitter, path: TreePath, end: Term | None, tiling: Tiling, options: ParallelOptions
    ) -> None:
        super().__init__()
        self._cells, self._path, block = cells, path, path.block_shape
        first_row = max(0, len(block) - tiling.row)
        self._outer, self._row = first_row - tiling.serial, block[first_row:]
        self._serial = block[self._outer : first_row]
        extents = list(block[: self._outer])
        if self._row:
            extents.append(math.prod(self._row))
        self.slot, *self._counters = self.enter_context(over_slots(cells, end, extents, options))
        self.callback(setattr, cells.forms, "row", None)

    def enter_block(self) -> list[Linear]:
        """Opens the serial loops, and returns the digits of the current cell within its sparse block."""
        forms, row, parts = self._cells.forms, self._row, self._counters[self._outer :]
        if row:
            lane = parts[0]
            forms.of(lane.node, range(math.prod(row)))
            if len(row) == 2:
                parts = [lane >> (row[1].bit_length() - 1), lane & (row[1] - 1)]
            forms.row = LoopRow(lane.node, [part.node for part in parts], self._path.digits[-len(row) :])
        serial = [self.enter_context(self._cells.count(0, extent)) for extent in self._serial]
        values = [*self._counters[: self._outer], *serial, *parts]
        return [forms.of(value.node, range(extent)) for value, extent in zip(values, self._path.block_shape)]


def is_faster_on_one_thread(nodes: Sequence[Node], appends: int, threads: int) -> bool:
    """Returns whether a loop that appends to many lists does so little else that one worker beats `threads` of them.

    With several workers, each append takes the cache lines of a length and of a chunk from another core.
    """
    work = len(nodes) + _APPEND_COST * appends
    # One worker takes `work`, and all of them take `(work + contention) / threads`. A loop's work is unknown.
    return not any(node.op in ops.LOOPS for node in nodes) and work * (threads - 1) < _CONTENTION_COST * appends


def strip_length(loop: Node, meanings: Mapping[Buffer, BufferMeaning]) -> int | None:
    """Returns the length of the strips into which a dense loop's last axis should be cut, or None if it should not.

    That is the last extent of a field's sparse blocks, if the loop has constant bounds along its last axis and that
    index walks along those sparse blocks.
    """
    begin, end = axes(loop)[-1]
    linear = LinearForms()
    if not (begin.op is end.op is ops.CONST and all(bound.type is i32 for bound in loop.args)):
        return None
    for node in walk(loop.regions[0]):
        meaning = meanings.get(node.attr) if node.op.effect in ops.ACCESSES else None
        if meaning and meaning.tree_array and (path := meaning.path).pooled and path.block_shape:
            axis, length = path.digits[-1]
            match list(linear[node.args[path.axes.index(axis)]].terms):
                case [(term, 1)] if term.op is ops.INDEX and term.attr == len(axes(loop)) - 1:
                    if length >= _SHORTEST_STRIP and int(end.attr) - int(begin.attr) >= 2 * length:
                        return length
    return None


@contextmanager
def over_strips(
    cells: CellEmitter, bounds: Sequence[Node], length: int, options: ParallelOptions
) -> Iterator[list[Node]]:
    """Opens a dense parallel loop whose last axis is strip-mined: cut into strips of `length`, in the same order.

    Yields the indices that the original loop had.
    """
    b, forms = cells.b, cells.forms
    begin, end = (int(bound.attr) for bound in bounds[-2:])
    strips = range(begin // length, -(-end // length))
    split = (const(i32, bound) for bound in (strips.start, strips.stop, 0, length))
    with b.nested(ops.PARALLEL, (*bounds[:-2], *split), options):
        *outer, strip, lane = (b.emit(ops.INDEX, i32, attr=axis) for axis in range(len(bounds) // 2 + 1))
        last = forms.emit(combined([(forms.of(strip, strips), length), (forms.of(lane, range(length)), 1)]))
        if begin % length or end % length:
            b.exit_if(((last < begin) | (last >= end)).node, ops.CONTINUE)
        # A strip belongs to no tree, so its digit has no axis.
        forms.row = LoopRow(lane, [lane], (Digit(-1, length),))
        yield [*outer, last.node]
    forms.row = None
