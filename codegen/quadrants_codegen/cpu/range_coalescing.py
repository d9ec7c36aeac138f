"""Range coalescing: joins the ranges of a data-dependent inner loop, where one ends at the start of the next.

    for cell in nearby:                             =>      for cell in nearby:
        for j in range(start[cell], end[cell]):                 ranges.append_or_extend(start[cell], end[cell])
            work(j)                                         for a, b in ranges:
                                                                for j in range(a, b): work(j)

A neighbour search visits 27 grid cells. Its particles are sorted by grid cell, so every three of its ranges are
adjacent. The outer loops now only record the ranges, without a branch, and one loop then walks the joined ranges in the
same order. That loop fills vectors better, and its exit, which the processor cannot predict, is taken a third as often.

Requires: legality is checked, and indices are logical.
"""

from collections.abc import Iterator
from typing import NamedTuple

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.analysis.effects import effects_of
from quadrants_codegen.cpu.costs import trip_count
from quadrants_codegen.cpu.lanes.cost_model import is_data_dependent
from quadrants_codegen.cpu.ops import row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, const, is_source_loop, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_RANGES = 128  # The most ranges that one iteration may record.
_MOVABLE = (Effect.PURE, Effect.REGION, Effect.EXIT)


@compiler_pass(requires=[Property.TASK, Property.LOGICAL, Property.NO_LEAVE])
def coalesce_ranges(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Joins the ranges of each data-dependent loop that a few trips of the loops around it start."""
    row = row_of(kernel.body)
    if not row or not row.attr.allows_inner_lanes:
        return kernel
    found: dict[Node, tuple[Node, int]] = {}
    for loop, around in _data_dependent_loops(row.regions[0], ()):
        count = 1
        chosen = None  # The outermost loop that can record the ranges, and how many it may record.
        for outer in reversed(around):
            if outer.op is not ops.IF:
                # A loop of unknown length counts as too long.
                count *= trip_count(outer) or _MOST_RANGES + 1
            if count > _MOST_RANGES:
                break
            if count > 1 and outer.op is ops.FOR and _can_run_first(outer, loop, lowering.variant.aliased(kernel)):
                chosen = outer, count
        if chosen:
            lowering.remark(loop, "lists that follow each other in memory are walked as one")
            found[chosen[0]] = loop, chosen[1]
    return _RangeCoalescer(found).kernel(kernel) if found else kernel


def _data_dependent_loops(region: Region, around: tuple[Node, ...]) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Yields the outermost data-dependent `for` loops of a region, each with the constructs around it."""
    for node in region:
        if node.op is ops.FOR and is_source_loop(node) and is_data_dependent(node):
            yield node, around
        else:
            for inner in node.regions:
                yield from _data_dependent_loops(inner, (*around, node))


def _can_run_first(outer: Node, loop: Node, aliased: set[Buffer]) -> bool:
    """Returns whether all of `outer` apart from its inner `loop` may run before any trip of that inner loop."""
    body = loop.regions[0]
    trips = set(walk([loop]))
    rest = [node for node in walk([outer]) if node not in trips]
    if ops.BREAK in exits_of(body) or not used_values(body).isdisjoint(rest):
        return False
    effects = effects_of(body)
    for node in rest:
        if node.op is ops.LOAD:
            if node.attr in effects.written or node.attr in aliased:
                return False
        elif writes(node):
            if node.attr.space is not Space.LOCAL or node.attr in effects.buffers:
                return False
        elif node.op.effect not in _MOVABLE:
            return False
    return True


class _RangeTable(NamedTuple):
    """The locals in which an iteration records its ranges."""

    begins: Buffer
    ends: Buffer
    last: Buffer  # A slot with the number of the last range.
    end: Buffer  # A slot with the end of the last range.


class _RangeCoalescer(Rewriter):
    """Splits each chosen outer loop into one that records ranges and one that walks them."""

    def __init__(self, found: dict[Node, tuple[Node, int]]) -> None:
        super().__init__()
        self.found = found  # For each outer loop, its data-dependent loop and the most times that this can run.
        self.recording: dict[Node, _RangeTable] = {}  # The data-dependent loops whose outer loops are being copied now.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node in self.recording:
            self.record(self.recording[node], *args)
        elif node in self.found:
            self.record_and_walk(node, args, *self.found[node])
        else:
            return self.copy(node, args)
        return None

    def record_and_walk(self, outer: Node, args: tuple[Node, ...], loop: Node, most: int) -> None:
        """Emits both loops. The table starts with an empty range, so that there is always a range to extend."""
        b = self.b
        zero = const(loop.type, 0)
        begins, ends = (Buffer(name, loop.type, Space.LOCAL, (most + 1,)) for name in ("begins", "ends"))
        ranges = _RangeTable(begins, ends, b.variable("last", const(i64, 0)), b.variable("end", zero))
        self.recording[loop] = ranges
        for column in (begins, ends):
            b.store(column, zero, [const(i64, 0)])
        self.copy(outer, args)
        del self.recording[loop]
        b.position = outer.position
        with b.count(const(i64, 0), b(ops.ADD, b.load(ranges.last), 1)) as number:
            b.position = loop.position
            self.copy(loop, (b.load(begins, [number]), b.load(ends, [number])))

    def record(self, ranges: _RangeTable, begin: Node, end: Node) -> None:
        """Emits branch-free code that extends the last range if it ends at `begin`, and otherwise appends a range.

        `begin` is always stored in the next entry, but that entry only counts if the last range ends elsewhere.
        """
        b = self.b
        last = b.load(ranges.last)
        # A range that ends before it begins is empty, and must not shorten the range that it extends.
        end = b(ops.MAX, begin, end)
        b.store(ranges.begins, begin, [b(ops.ADD, last, 1)])
        starts_range = b(ops.NE, begin, b.load(ranges.end))
        last = b(ops.ADD, last, b.cast(starts_range, i64))
        b.store(ranges.last, last)
        b.store(ranges.ends, end, [last])
        b.store(ranges.end, end)
