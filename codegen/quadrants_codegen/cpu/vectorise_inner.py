"""Inner-loop vectorisation: if the parallel loop stays scalar, vectorises loops within it, such as one over neighbours.

    for j in range(a, b):       =>      partial = 0                     (a slot with a value in each lane)
        total += x[j]                   for j in range(a, b) {Row}:
                                            partial += x[j]
                                        total += lane_reduce(partial)

Each trip of such a loop must write only cells of its own, and pass nothing but reductions on to the next trip. The
lanes' partial results are combined as late as possible. If stream compaction pays (`stream_compaction.py`), the loop
only fills a queue, and further rows do its work from that queue.

Requires: the widths of the parallel loop's row are chosen.
Ensures: some innermost `for` loops have become rows with widths.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from quadrants_codegen.analysis.control import exits_of, local_scopes, nodes_containing
from quadrants_codegen.cpu.costs import trip_count
from quadrants_codegen.cpu.lanes.cost_model import LEAST_GAIN, CostModel, inner_model, is_data_dependent
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.reductions import find_reductions
from quadrants_codegen.cpu.ops import MOST_LANES, PUSH, Row, WorkQueue, row_of
from quadrants_codegen.cpu.processor import Processor, processor_of
from quadrants_codegen.cpu.stream_compaction import Compaction, find_compaction
from quadrants_codegen.cpu.vectorise import LEFT_TO_LLVM
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, accesses, const, is_source_loop, slot, walk
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64, unsigned
from quadrants_codegen.passes.atomics import identity
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_ROWS = 9  # The most inner loops that are vectorised in one task, since each takes time to compile.
_FEWEST_FOR_FULL_STEPS = 64  # A loop of fewer trips than this gets only masked steps.
_TRIPS_PER_BATCH = 256  # The most trips of a filter between two checks of whether its queue is filling up.


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def vectorise_inner_loop(kernel: Kernel, lowering: Lowering) -> Kernel:
    row = row_of(kernel.body)
    if not row or row.attr.widths:
        return kernel
    if row.attr.allows_inner_lanes:
        if privatised := set(filter(_accumulates_in_a_copy, _scalar_loops(kernel))):
            kernel = _Unswitcher(kernel, privatised).kernel(kernel)
        for _ in range(_MOST_ROWS):
            chosen = _best_loop(kernel, processor_of(lowering))
            if not chosen:
                break
            lowering.remark(chosen.loop, f"the inner loop {chosen.verdict}")
            kernel = chosen.kernel(kernel)
    for loop in _scalar_loops(kernel):
        lowering.remark(loop, f"the inner loop {LEFT_TO_LLVM}")
    return kernel


def _scalar_loops(kernel: Kernel) -> list[Node]:
    """Returns the user's loops within the row that are still scalar and may yet be vectorised."""
    row = row_of(kernel.body)
    assert row
    return [loop for loop in walk([row]) if is_source_loop(loop) and Hint.AS_WRITTEN not in loop.hints]


def _best_loop(kernel: Kernel, processor: Processor) -> "_InnerVectoriser | None":
    """Returns a rewriter for the inner loop that gains most from vectorisation, or None if no loop gains enough."""
    row = row_of(kernel.body)
    scopes = local_scopes(kernel.body)
    assert row
    gaining = []
    for loop in _scalar_loops(kernel):
        if (totals := find_reductions(loop, scopes, may_store=not row.attr.why_scalar)) is not None:
            model = inner_model(loop, totals, processor)
            if model.gain >= LEAST_GAIN * model.gain_of_llvm() or processor.always_vectorises:
                gaining.append((loop, totals, model))
    # The gain is weighted by the cost of a trip, so that a long body is preferred.
    best = max(gaining, key=lambda each: each[2].gain * each[2].estimate.scalar, default=None)
    return _InnerVectoriser(row, *best) if best else None


class _BodyCloner(Rewriter):
    """Copies part of a loop for another rewriter.

    The `private` locals, which do not outlive a trip, get fresh buffers, and those in `renamed` get the given ones.
    """

    def __init__(self, outer: Rewriter, private: Iterable[Buffer], renamed: Mapping[Buffer, Buffer] = {}) -> None:
        super().__init__()
        self.b = outer.b
        self.values = dict(outer.values)
        self.slots = {variable: replace(variable) for variable in private} | dict(renamed)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect in ops.ACCESSES and node.attr in self.slots:
            return self.b.emit(node.op, node.type, args, self.slots[node.attr])
        return self.copy(node, args)


def _accumulates_in_a_copy(loop: Node) -> bool:
    """Returns whether an innermost loop's only atomics are the fallbacks of privatised updates at linear offsets."""
    body = list(walk(loop.regions[0]))
    fallbacks = walk([atomic for node in body if Hint.IS_PLAIN in node.hints for atomic in node.regions[1]])
    atomics = {node for node in body if node.op.effect is Effect.UPDATE}
    if loop.op is not ops.FOR or not atomics or not atomics <= set(fallbacks) or any(n.op in ops.LOOPS for n in body):
        return False
    divergence = Divergence([loop], loop)
    return all(atomic.indices and divergence.stride(atomic.args[0]) for atomic in atomics)


class _PlainUpdateCloner(_BodyCloner):
    """Copies a loop, and keeps only the plain arm of each branch between plain updates and real atomics."""

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if Hint.IS_PLAIN not in node.hints:
            return super().visit(node, args)
        self.inline(node.regions[0])
        return None


class _Unswitcher(Rewriter):
    """Loop unswitching: gives each loop a version without real atomics, for launches that have private copies."""

    def __init__(self, kernel: Kernel, loops: set[Node]) -> None:
        super().__init__()
        self.loops = loops
        self.scopes = local_scopes(kernel.body)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.loops:
            return self.copy(node, args)
        b = self.b
        tests = dict.fromkeys(each.args[0] for each in walk([node]) if Hint.IS_PLAIN in each.hints)
        has_copies = functools.reduce(functools.partial(b, ops.AND), (self.values.get(test, test) for test in tests))
        with b.when(has_copies) as branch:
            _PlainUpdateCloner(self, [each for each, path in self.scopes.items() if (node, 0) in path]).copy(node, args)
        with b.otherwise(branch):
            self.copy(node, args).hints += (Hint.AS_WRITTEN,)
        return None


class _InnerVectoriser(Rewriter):
    """Makes one inner loop a row, with partial reductions in each lane.

    It also adds a queue for stream compaction, or a scalar version for few trips, where those pay.
    """

    def __init__(self, row: Node, loop: Node, totals: dict[Buffer, Op], model: CostModel) -> None:
        super().__init__()
        self.loop, self.totals = loop, totals
        is_short = is_data_dependent(loop) or (trip_count(loop) or _FEWEST_FOR_FULL_STEPS) < _FEWEST_FOR_FULL_STEPS
        self.row = Row((model.lanes,) if is_short else model.widths(), is_inner=True)
        # With fewer trips than this, a data-dependent loop is faster as scalar code.
        self.shortest = round(model.estimate.vector / model.estimate.scalar) if is_data_dependent(loop) else 0
        self.private = [each for each, path in local_scopes([row]).items() if (loop, 0) in path and each not in totals]
        # The slots of the partial results.
        self.lanes = {total: slot(f"{total.name}_lanes", total.type) for total in totals}
        # The lanes are combined after the outermost loop in which nothing else uses the totals, and which no jump
        # leaves.
        self.outermost = loop
        own = accesses([loop])
        around = nodes_containing(row.regions[0], lambda node: node is loop)
        for owner in reversed([node for node in walk(row.regions[0]) if node in around]):
            inside = accesses([owner])
            if exits_of([owner]) or any(len(inside[total]) > len(own[total]) for total in totals):
                break
            if owner.op in ops.LOOPS:
                self.outermost = owner
        # The loop's accesses to the totals, which go to the partial results instead.
        self.renamed = {node for total in totals for node in own[total]}
        self.verdict = f"is vectorised, {self.row.widths[0]} trips at a time, for {model}"
        self.filter = find_compaction(loop, self.outermost, totals) if totals and is_data_dependent(loop) else None
        if self.filter:
            self.verdict += ", and the trips that pass its test are queued, so that the rest runs on full vectors"
            # The queue may hold one batch when the next is added, and a push writes a whole vector past its end.
            cells = (2 * _TRIPS_PER_BATCH + MOST_LANES,)
            columns = tuple(Buffer("queued", value.type, Space.SHARED, cells) for value in self.filter.columns)
            self.queue = WorkQueue(Buffer("queue", i64, Space.SHARED), columns)

    def inline(self, region: Region) -> None:
        """Rewrites a region. If the region ends with the compacted work, a push on the queue replaces that work."""
        if not (self.filter and region and region[-1] is self.filter.work[-1]):
            return super().inline(region)
        super().inline(region[: -len(self.filter.work)])
        self.b.emit(PUSH, args=tuple(self.values[value] for value in self.filter.columns), attr=self.queue)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node in self.renamed:
            return b.emit(node.op, node.type, args, self.lanes[node.attr])
        if node is self.outermost:
            self.reduce_around(node, args)
        elif node is self.loop:
            self.in_lanes(node, args)
        else:
            return self.copy(node, args)
        return None

    def reduce_around(self, outermost: Node, args: tuple[Node, ...]) -> None:
        """Emits the outermost loop, with the partial results initialised before it and combined after it."""
        b = self.b
        for total, op in self.totals.items():
            b.store(self.lanes[total], identity(op, total.type))
        if self.filter:
            b.store(self.queue.length, 0)
            self.copy(outermost, args)
            self.drain(self.filter)
        elif outermost is self.loop:
            self.in_lanes(outermost, args)
        else:
            self.copy(outermost, args)
        for total, op in self.totals.items():
            part = b.emit(ops.LANE_REDUCE, total.type, (b.load(self.lanes[total]),), op)
            b.store(total, b(op, b.load(total), part))

    def in_lanes(self, loop: Node, bounds: tuple[Node, ...]) -> None:
        """Emits the loop as a row, beside a scalar version for very few trips if that pays."""
        b = self.b
        begin = bounds[0]
        # A row stops when its index equals its end, so the end must not lie before the beginning.
        end = b(ops.MAX, *bounds)
        if self.shortest <= 1:
            return self.as_row(loop, begin, end)
        length = b.bitcast(b(ops.SUB, end, begin), unsigned(loop.type.bits))
        with b.when(b(ops.LT, length, self.shortest)) as branch:
            _BodyCloner(self, self.private).copy(loop, (begin, end)).hints += (Hint.AS_WRITTEN,)
        with b.otherwise(branch):
            self.as_row(loop, begin, end)

    def as_row(self, loop: Node, begin: Node, end: Node) -> None:
        if self.filter:
            self.fill(loop, begin, end, self.filter)
        else:
            self.copy(loop, (begin, end)).attr = self.row

    def fill(self, loop: Node, begin: Node, end: Node, found: Compaction) -> None:
        """Emits the filter. It runs in batches, and drains the queue whenever the next batch might not fit."""
        b = self.b
        position = self.b.variable("position", begin)
        with b.nested(ops.LOOP, hints=(Hint.AS_WRITTEN,)):
            start = b.load(position)
            length = b(ops.MIN, b.bitcast(b(ops.SUB, end, start), unsigned(loop.type.bits)), _TRIPS_PER_BATCH)
            stop = b(ops.ADD, start, b.bitcast(length, loop.type))
            b.store(position, stop)
            self.copy(loop, (start, stop)).attr = self.row
            with b.nested(ops.IF, (b(ops.LT, _TRIPS_PER_BATCH, b.load(self.queue.length)),), hints=(Hint.RARE,)):
                self.drain(found)
                b.store(self.queue.length, 0)
            b.exit_if(b(ops.EQ, stop, end))

    def drain(self, found: Compaction) -> None:
        """Emits a row that does the work for each entry of the queue."""
        b = self.b
        copy = _BodyCloner(self, self.private, self.lanes)
        bounds = const(i64, 0), b.load(self.queue.length)
        with b.nested(ops.FOR, bounds, self.row) as entry:
            for value, column in zip(found.columns, self.queue.columns):
                copy.values[value] = b.load(column, [entry])
            copy.inline([*found.recomputed, *found.work])
