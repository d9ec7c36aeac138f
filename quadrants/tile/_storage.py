"""Allocates the local arrays that hold a kernel's tiles, and reduces their number once the kernel has been traced.

During tracing, each operation writes to a new array, and each variable copies its first value. Afterwards, a liveness
analysis finds each array's live range. Copy elimination then removes the copies that the program could not tell from
their originals, and arrays whose live ranges do not overlap share memory, as in linear-scan register allocation.
"""

import itertools
from dataclasses import dataclass, field

from quadrants._errors import QuadrantsUnsupportedError
from quadrants._lang.trace import MAX_LOCAL_BYTES, Extension, Trace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, const, writes
from quadrants_codegen.ir.types import Type, i32, u1, void

_LOOPS = (ops.FOR, ops.LOOP, ops.PARALLEL)
_MOST_UNSHARED = 16  # An array of up to this many cells is likely to stay in registers, which sharing would prevent.


@dataclass(eq=False)
class _LiveRange:
    """The span of time in which one array is in use, with its accesses and the times of its writes.

    A time is the number of a node in program order. An array's first access is always a write that defines it.
    """

    loops: tuple[Node, ...]  # The loops that enclose all the accesses.
    begin: int
    end: int = 0
    written: list[int] = field(default_factory=list)
    accesses: list[Node] = field(default_factory=list)


class TileStorage(Extension):
    """The arrays of one kernel's tiles, with the copies between them that `finish` may eliminate."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.arrays: set[Buffer] = set()
        self.copies: list[Node] = []
        # The placeholders that `mark` has emitted.
        self.marks: set[Node] = set()

    def allocate(self, name: str, type: Type, cells: int) -> Buffer:
        if cells * type.size > MAX_LOCAL_BYTES:
            raise QuadrantsUnsupportedError(
                f"A tile of {cells:,} {type} exceeds the limit of {MAX_LOCAL_BYTES >> 10} KiB for a kernel's local "
                "arrays. Loop over smaller tiles."
            )
        array = Buffer(name, type, Space.LOCAL, (cells,))
        self.arrays.add(array)
        return array

    def copy(self, source: Buffer, destination: Buffer) -> None:
        """Emits a loop that copies a whole array, and records it as a candidate for elimination."""
        b = self.trace.b
        with b.count(const(i32, 0), const(i32, destination.cells)) as loop:
            b.store(destination, b.load(source, [loop]), [loop])
        self.copies.append(loop)

    def mark(self) -> Node:
        """Emits a placeholder, so that code can be inserted at this point of the kernel later.

        The placeholder is an `if` whose condition is true. `finish` replaces it by the contents of its first region.
        """
        b = self.trace.b
        node = Node(ops.IF, void, (const(u1, True),), None, ([], []), b.position)
        b.region.append(node)
        self.marks.add(node)
        return node

    def finish(self) -> None:
        """Eliminates copies, lets arrays share memory, and removes the placeholders."""
        if self.arrays or self.marks:
            body = self.trace.kernel.body
            ranges = _LiveRanges(self.arrays, body)
            eliminated = {copy for copy in sorted(self.copies, key=ranges.begin_of) if ranges.eliminate_copy(copy)}
            ranges.share()
            _remove_copies_and_marks(body, eliminated, self.marks)
            self.arrays, self.copies, self.marks = set(), [], set()


class _LiveRanges:
    """The live ranges of all tile arrays in a kernel's body, with the two optimisations that use them."""

    def __init__(self, arrays: set[Buffer], body: Region) -> None:
        self.arrays, self.clock = arrays, itertools.count()
        self.ranges: dict[Buffer, _LiveRange] = {}
        self.times: dict[Node, int] = {}
        # For each loop, the arrays that it uses but does not define. They stay live until the loop ends.
        self.outliving: dict[Node, set[_LiveRange]] = {}
        self.visit(body, ())

    def begin_of(self, node: Node) -> int:
        return self.times.get(node, -1)

    def visit(self, region: Region, loops: tuple[Node, ...]) -> None:
        for node in region:
            now = self.times[node] = next(self.clock)
            for inner in node.regions:
                self.visit(inner, (*loops, node) if node.op in _LOOPS else loops)
            for live_range in self.outliving.pop(node, ()):
                live_range.end = next(self.clock)
            if node.op.effect in ops.ACCESSES and node.attr in self.arrays:
                self.access(node, now, loops)

    def access(self, node: Node, now: int, loops: tuple[Node, ...]) -> None:
        """Extends an array's live range to an access at the time `now`, inside `loops`."""
        live_range = self.ranges.setdefault(node.attr, _LiveRange(loops, now))
        live_range.accesses.append(node)
        if writes(node):
            live_range.written.append(now)
        live_range.end = now
        # `common` counts the loops that enclose both this access and all the earlier ones.
        common = next((n for n, (a, b) in enumerate(zip(live_range.loops, loops)) if a is not b), len(live_range.loops))
        if len(live_range.loops) > common:  # The array outlasts the loops that fill it, so it is live from their start.
            live_range.begin, live_range.loops = self.times[live_range.loops[common]], live_range.loops[:common]
        if len(loops) > common:
            self.outliving.setdefault(loops[common], set()).add(live_range)

    def eliminate_copy(self, copy: Node) -> bool:
        """Makes the destination of a copy another name for its source, if that is safe, and returns whether it did.

        That is safe if the copy is the last use of the source, or if neither array is written while the destination is
        live.
        """
        if copy not in self.times:
            return False
        load, store = copy.regions[0]
        source, destination, now = self.ranges.get(load.attr), self.ranges[store.attr], self.times[store]
        if source is None or source is destination or destination.accesses[0] is not store:
            return False
        is_last_use = source.loops == destination.loops and self.times[source.accesses[-1]] < now
        if not is_last_use and any(now < time <= destination.end for time in source.written + destination.written):
            return False
        del self.ranges[store.attr]
        for node in destination.accesses:
            node.attr = load.attr
        source.accesses = sorted(source.accesses + destination.accesses, key=self.begin_of)
        # The destination's first write was the copy itself.
        source.written += destination.written[1:]
        source.end = max(source.end, destination.end)
        return True

    def share(self) -> None:
        """Merges arrays of one type whose live ranges do not overlap.

        Arrays of different parallel loops, or of a parallel loop and the serial code around it, are never merged.
        """
        # Each pool maps its arrays to the times at which they become free.
        pools: dict[tuple[Node | None, Type], dict[Buffer, int]] = {}
        for array, live_range in sorted(self.ranges.items(), key=lambda item: item[1].begin):
            parallel = next((loop for loop in live_range.loops if loop.op is ops.PARALLEL), None)
            pool, cells = pools.setdefault((parallel, array.type), {}), array.cells
            ended = (other for other, end in pool.items() if end < live_range.begin)
            free = [other for other in ended if min(cells, other.cells) > _MOST_UNSHARED]
            merged = min(free, key=lambda other: abs(other.cells - cells), default=array)
            merged.shape = (max(merged.cells, cells),)
            pool[merged] = live_range.end
            for node in live_range.accesses:
                node.attr = merged


def _remove_copies_and_marks(region: Region, eliminated: set[Node], marks: set[Node]) -> None:
    kept: Region = []
    for node in region:
        for inner in node.regions:
            _remove_copies_and_marks(inner, eliminated, marks)
        if node in marks:
            kept += node.regions[0]
        elif node not in eliminated:
            kept.append(node)
    region[:] = kept
