"""Decides whether the row of a parallel loop is vectorised and at which widths, and prepares its atomics for that.

    for i {Row()}                       =>      for i {Row(widths=(16, 8))}
        atomic_add(total, x[i])                     atomic_add(total, lane_reduce(x[i]))
        atomic_add(bins[k[i]], 1)                   each_lane: atomic_add(bins[k[i]], 1)

The IR is still scalar afterwards. `lanes/widen.py` makes the vectors, near the end of the pipeline.

Requires: arrays are privatised.
Ensures: each `Row` has its widths. No atomic remains on a buffer in the shared space, or in a loop that needs no
atomics. In a vectorised row, an atomic whose lanes all accumulate into one cell is applied once, and any other stands
in an `each_lane`.
"""

from contextlib import AbstractContextManager
from dataclasses import replace

from quadrants_codegen.analysis.sharing import combining_op
from quadrants_codegen.cpu.chunking import ChunkPlan
from quadrants_codegen.cpu.lanes.cost_model import LEAST_GAIN, CostModel
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.ops import RUN
from quadrants_codegen.cpu.lanes.scatters import runs_of
from quadrants_codegen.cpu.ops import ADD_RUN, EACH_LANE, FORK, MOST_LANES, Row, is_row, row_of
from quadrants_codegen.cpu.processor import Processor, processor_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import (
    Hint,
    Kernel,
    Node,
    Property,
    Region,
    is_source_loop,
    parallel_loop,
    used_values,
    walk,
)
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import f16, f32, void
from quadrants_codegen.passes.decompositions import plain_update
from quadrants_codegen.target import Lowering, compiler_pass

_SHORTEST_ROW = 4
LEFT_TO_LLVM = "is left to LLVM, which vectorises it if it is simple"


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def vectorise(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Vectoriser(kernel.body, lowering).kernel(kernel)


def model_of(task: Region, processor: Processor) -> CostModel | None:
    """Returns the cost model of a task's parallel loop, or None if its rows are too short to vectorise."""
    loop, row = parallel_loop(task), row_of(task)
    assert loop and row
    begin, end = loop.args[-2:]
    length = int(end.attr) - int(begin.attr) if begin.op is end.op is ops.CONST else MOST_LANES
    if length < _SHORTEST_ROW:
        return None
    return CostModel(row, Divergence(task, row, assumes=True), processor, length, loop.attr.needs_atomics)


def remark_on_serial_loops(task: Region, lowering: Lowering) -> None:
    """Makes a remark on each of the user's loops in a serial task, unless a vector version makes its own."""
    for node in task:
        if Hint.REMAINDER not in node.hints:
            if is_source_loop(node):
                lowering.remark(node, f"the loop runs in one thread, and {LEFT_TO_LLVM}")
            for inner in node.regions:
                remark_on_serial_loops(inner, lowering)


class _Vectoriser(Rewriter):
    """Chooses the widths of a task's row when it is created, and then rewrites the row's atomics."""

    divergence: Divergence

    def __init__(self, task: Region, lowering: Lowering) -> None:
        super().__init__()
        loop, row = parallel_loop(task), row_of(task)
        assert loop and row
        self.row = row
        self.used = used_values([row])
        self.lowering = lowering
        self.plan: ChunkPlan = loop.attr
        self.widths: tuple[int, ...] = ()
        self.in_lanes = False  # Whether the node that is being rewritten will run in vector lanes.
        self.open: Node | None = None  # The `each_lane` that the next atomic may join.
        if row.attr.why_scalar:
            verdict = f"not vectorised: {row.attr.why_scalar}"
        else:
            verdict = self.choose(task, processor_of(lowering))
        lowering.remark(loop, f"the parallel loop is {verdict}")
        if self.widths:
            self.remark_on_inner_loops()

    def remark_on_inner_loops(self) -> None:
        scalarised = set(walk([node for node in walk([self.row]) if node.op is EACH_LANE]))
        for inner in filter(is_source_loop, walk([self.row])):
            if inner in scalarised:
                way = "for one lane after another"
            elif self.divergence.diverges(inner):
                way = "in all lanes, until the last of them leaves"
            else:
                way = "in all lanes, in step"
            self.lowering.remark(inner, f"the inner loop runs {way}")

    def choose(self, task: Region, processor: Processor) -> str:
        """Sets the widths and updates the chunk plan if vectorising pays, and returns the verdict for the remark."""
        model = model_of(task, processor)
        if not model:
            return "not vectorised: its last axis is too short"
        self.divergence = Divergence(task, self.row)
        if model.gain < LEAST_GAIN and not (processor.always_vectorises or self.row.attr.is_forced):
            return f"not vectorised: lanes would have {model}"
        self.widths = model.widths()
        cost = self.plan.cost
        if cost:  # A cost of 0 stands for one without a bound.
            # The plan has the cost of one grain, which is now a whole vector step.
            cost = max(1, round(cost * self.widths[0] / max(1, model.gain)))
        self.plan = replace(self.plan, grain=self.widths[0], cost=cost)
        return f"vectorised, {self.widths[0]} iterations at a time, for {model}"

    def inline(self, region: Region) -> None:
        """Rewrites a region.

        If it only scatters additions into private copies, they are grouped into `add_run` nodes.
        """
        if not (self.in_lanes and min(self.widths) >= RUN and region and all(map(self.is_scattered_addition, region))):
            return super().inline(region)
        b = self.b
        runs = list(runs_of(region))
        terms = {atomic: self.values.get(atomic.args[1], atomic.args[1]) for atomic in region}
        terms |= {atomic: b(ops.NEG, term) for atomic, term in terms.items() if atomic.op is ops.ATOMIC_SUB}
        for first, *others in runs:
            if not others:
                super().inline([first])
                continue
            with self.in_each_lane():
                offset = self.values.get(first.args[0], first.args[0])
                b.emit(ADD_RUN, args=(offset, terms[first], *map(terms.__getitem__, others)), attr=first.attr)
        return None

    def is_scattered_addition(self, node: Node) -> bool:
        """Returns whether a node adds a 4-byte value to a private copy at a varying offset, and has no users."""
        is_addition = node.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB) and node.type.size == 4 and node not in self.used
        is_in_copy = is_addition and node.attr.space is Space.SHARED and len(node.indices) == 1
        return is_in_copy and self.divergence.stride(node.args[0]) is None

    def in_each_lane(self) -> AbstractContextManager[Region]:
        """Goes on inside an `each_lane`. Consecutive atomics share one, and so share one loop over the lanes."""
        b = self.b
        if not b.region or b.region[-1] is not self.open:
            self.open = Node(EACH_LANE, void, regions=([],), position=b.position)
            b.region.append(self.open)
        return b.into(b.region[-1].regions[0])

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Rewrites an atomic, or copies any other node and gives it the chosen widths or plan if it takes them."""
        if node.op.effect is Effect.UPDATE:
            atomic = Node(node.op, node.type, args, node.attr)
            return self.in_vectors(node, atomic) if self.in_lanes else self.apply(atomic)
        if node.op is EACH_LANE and not self.widths:
            self.inline(node.regions[0])
            return None
        in_lanes = self.in_lanes
        if node is self.row:
            self.in_lanes = bool(self.widths)
        elif node.op is EACH_LANE:
            self.in_lanes = False
        made = self.copy(node, args)
        self.in_lanes = in_lanes
        if node is self.row:
            made.attr = replace(node.attr, widths=self.widths)
        elif is_row(node):  # This is the loop that merges a private copy.
            made.attr = Row(self.widths[-1:]) if self.widths else None
            made.hints = () if self.widths else (Hint.BOOKKEEPING,)
        elif node.op in (FORK, ops.PARALLEL):
            made.attr = self.plan
        return made

    def apply(self, atomic: Node) -> Node:
        """Emits an atomic, or a plain update if no other worker can reach its cell."""
        if atomic.attr.space is not Space.SHARED and not self.plan.needs_atomics:
            self.lowering.plainly_updated.add(atomic.attr)
        if atomic.attr.space is Space.SHARED or not self.plan.needs_atomics:
            return plain_update(self.b, atomic)
        return self.b.emit(atomic.op, atomic.type, atomic.args, atomic.attr)

    def in_vectors(self, node: Node, atomic: Node) -> Node | None:
        """Emits an atomic of a vectorised row. `node` is the original, and `atomic` has the rewritten operands."""
        b = self.b
        op = combining_op(node)
        stride = self.divergence.stride(node.args[0]) if node.indices else 0
        # Each lane has a different cell of the worker's own array, so a plain vector update is safe.
        if stride and node.attr.space is Space.SHARED:
            return self.apply(atomic)
        # All lanes accumulate into one cell, so their operands are reduced first.
        if stride == 0 and op and node not in self.used:
            type = f32 if node.type is f16 else node.type
            total = b.cast(b.emit(ops.LANE_REDUCE, type, (b.cast(atomic.args[-1], type),), op), node.type)
            return self.apply(Node(node.op, node.type, (*atomic.indices, total), node.attr))
        with self.in_each_lane():
            old = self.apply(atomic)
            kept = b.variable("old", old) if node in self.used else None
        return b.load(kept) if kept else None
