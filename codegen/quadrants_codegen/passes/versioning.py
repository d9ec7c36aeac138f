"""Give a serial loop a second version that runs in vector lanes, if its iterations look independent.

This is loop versioning. The second version is a function that holds the loop as a `parallel` on one thread. It is
called for the largest multiple of the lanes, and returns where it stopped. The original loop does the rest. If the
function reports that lanes did not pay, the loops around it do not call it again.

A function is compiled when it is first called, so a loop that turns out to be short never pays for vector code. Only
then is it known which arrays overlap, so the proof of independence waits until then too (`cpu/vectorise_serial.py`).
This pass only leaves out the loops that are plainly not worth that attempt.
"""

from collections import Counter
from collections.abc import Sequence

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.analysis.effects import CallGraph
from quadrants_codegen.analysis.uniformity import is_known_at_launch
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, ParallelOptions, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import (
    Hint,
    Kernel,
    Node,
    Region,
    accesses,
    cells_of,
    const,
    is_source_loop,
    parallel_loop,
    walk,
    walk_with_callees,
    writes,
)
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1, unsigned
from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.passes.outline import LARGE_TASK, free_values
from quadrants_codegen.target import Lowering

_MOST_INLINED = 30_000  # Nodes. Funcs that each call the next several times would otherwise grow exponentially.
_MOST_CELLS_PASSED = 64
# Lanes idle in each loop that can `break`, so the cost model refuses a deeper nest. Asking it takes all the passes.
_MOST_SEARCHES = 3
_KEEP_THEIR_ORDER = (ops.FAIL, ops.PRINT, ops.VOLATILE_LOAD, ops.CLOCK, ops.LANE, ops.QUIT)


def version_serial_loops(task: Region, lowering: Lowering) -> Region:
    if not lowering.target.serial_lanes or parallel_loop(task) or waiting_loops(task):
        return task
    versioner = _Versioner(task, lowering)
    body = versioner.region(task, 0)
    return [*versioner.opening.region, *body]


def _is_side_by_side(access: Node, moving: set[Node]) -> bool:
    """Whether only the last index moves with the loop, apart from those of a vector's or a matrix's entry."""
    axes = [axis for axis, index in enumerate(access.indices) if index in moving]
    return len(axes) == 1 and all(extent is not None and extent <= 4 for extent in access.attr.shape[axes[0] + 1 :])


def _written(body: Region, index: Node) -> tuple[list[Node], set[Node]]:
    """The writes to arrays in a loop's body, and the values that are computed from the loop's index."""
    moving = {index}
    for node in walk(body):
        if node.op.effect is Effect.PURE and not moving.isdisjoint(node.args):
            moving.add(node)
    return [node for node in walk(body) if writes(node) and node.attr.space is not Space.LOCAL], moving


def _walks_through_arrays(body: Region, index: Node) -> bool:
    """Whether each write names the loop's index, and most of them do so in a way that suits lanes."""
    written, moving = _written(body, index)
    if any(moving.isdisjoint(node.indices) for node in written):
        return False
    return 2 * sum(_is_side_by_side(node, moving) for node in written) > len(written)


def _nested_searches(region: Region) -> int:
    """How deeply the loops that can end by a `break` are nested."""
    return max(
        (
            _nested_searches(inner) + (node.op in ops.LOOPS and ops.BREAK in exits_of(inner))
            for node in region
            for inner in node.regions
        ),
        default=0,
    )


class _Versioner:
    def __init__(self, task: Region, lowering: Lowering) -> None:
        self.lowering, self.lanes = lowering, lowering.target.serial_lanes
        self.opening = Builder()  # What runs at the start of the task.
        nodes = list(walk(task))
        self.is_large = len(nodes) >= LARGE_TASK or any(node.op is ops.CALL for node in nodes)
        self.uses = Counter(node.attr for node in nodes if node.op.effect in ops.ACCESSES)

    def region(self, region: Region, depth: int) -> Region:
        """`depth` counts the loops around the region. A loop inside one whose length the data decide stays as it is."""
        made: Region = []
        for node in region:
            is_regular = node.op is ops.FOR and all(map(is_known_at_launch, node.args))
            is_candidate = (is_regular or (node.op is ops.FOR and not depth)) and self.is_promising(node)
            if is_candidate and (versioned := self.versioned(node)):
                made += versioned
                continue
            if is_regular or node.op in (ops.IF, ops.LABELLED):
                # The node is changed in place, since the nodes inside a `for` know it as their index.
                node.regions = tuple(self.region(inner, depth + is_regular) for inner in node.regions)
            made.append(node)
        return made

    def is_promising(self, loop: Node) -> bool:
        begin, end = loop.args
        if not is_source_loop(loop) or Hint.AS_WRITTEN in loop.hints or not loop.type.is_signed or loop.type.bits < 32:
            return False
        if begin.op is end.op is ops.CONST and int(end.attr) - int(begin.attr) < self.lanes:
            return False
        body = loop.regions[0]
        if not any(node.op is ops.CALL for node in walk(body)):
            return _walks_through_arrays(body, loop) and self.may_be_reordered(loop)
        written, moving = _written(body, loop)  # The callees' writes are judged after inlining.
        if any(moving.isdisjoint(node.indices) for node in written):
            return False
        return self.may_be_reordered(loop) and CallGraph(body).inlined_size() <= _MOST_INLINED

    def may_be_reordered(self, loop: Node) -> bool:
        """Whether only the cells of arrays could make one iteration depend on another."""
        nodes = list(walk_with_callees(loop.regions[0]))
        labels = {node.attr for node in nodes if node.op is ops.LABELLED}
        if ops.BREAK in exits_of(loop.regions[0]):
            return False
        for node in nodes:
            leaves = node.op is ops.LEAVE and node.attr not in labels
            is_view = node.op.effect in ops.ACCESSES and (node.attr.of or node.attr.space is Space.SHARED)
            if leaves or is_view or node.op in _KEEP_THEIR_ORDER or node.op.effect is Effect.SYNC:
                return False
        if not self.is_large and not any(node.regions or node.op in ops.TRANSCENDENTALS for node in nodes):
            return False  # LLVM vectorises such a loop, but it only gets to try in a small task.
        shared = self.shared_locals(loop)
        is_carried = any(writes(node) for nodes in shared.values() for node in nodes)
        return not is_carried and sum(buffer.cells for buffer in shared) <= _MOST_CELLS_PASSED

    def shared_locals(self, loop: Node) -> dict[Buffer, list[Node]]:
        """The loop's accesses to the locals that other code uses too."""
        found = accesses([loop]).items()
        return {each: nodes for each, nodes in found if each.space is Space.LOCAL and len(nodes) < self.uses[each]}

    def versioned(self, loop: Node) -> Region | None:
        """The call and then the original loop; None if the loop, with its calls inlined, does not suit lanes."""
        b, (begin, end) = Builder(loop.position), loop.args
        free, shared = [x for x in free_values(loop.regions[0]) if x is not loop], list(self.shared_locals(loop))
        function = self.function(loop, free, shared)
        body = next(node for node in function.body if node.op is ops.PARALLEL).regions[0]
        if not _walks_through_arrays(body, index=body[0]) or _nested_searches(body) > _MOST_SEARCHES:
            return None
        length = b.bitcast(b(ops.SUB, b(ops.MAX, begin, end), begin), unsigned(loop.type.bits))
        start = b.variable("start", begin)
        pays = self.opening.variable("lanes_pay", const(u1, True))
        with b.when(b(ops.AND, b(ops.LE, self.lanes, length), b.load(pays))):
            stop = b(ops.ADD, begin, b.bitcast(b(ops.SUB, length, b(ops.AND, length, self.lanes - 1)), loop.type))
            results = b.call(Call(function), [begin, stop, *free, *(b.load(*cell) for cell in cells_of(shared))])
            for variable, result in zip((start, pays), results):
                b.store(variable, result)
        loop.args, loop.hints = (b.load(start), end), (*loop.hints, Hint.REMAINDER)
        return [*b.region, loop]

    def function(self, loop: Node, free: Sequence[Node], shared: list[Buffer]) -> Function:
        """Its parameters are the two bounds, the free values, and the cells of the locals that it only reads."""
        copier = Rewriter()
        b = copier.b = Builder(loop.position)
        types = (loop.type, loop.type, *(value.type for value in free), *(each.type for each, _ in cells_of(shared)))
        begin, end, *others = (b.emit(ops.PARAMETER, type, attr=number) for number, type in enumerate(types))
        copier.values.update(zip(free, others))
        for (buffer, index), value in zip(cells_of(shared), others[len(free) :]):
            b.store(buffer, value, index)
        with b.nested(ops.PARALLEL, (begin, end), ParallelOptions(threads=1)):
            copier.values[loop] = b.emit(ops.INDEX, loop.type, attr=0)
            copier.inline(loop.regions[0])
        b.emit(ops.RETURN, args=(end, const(u1, True)))
        body = inline_calls(Kernel("", b.region), self.lowering).body
        name = f"{loop.position.function}_line_{loop.position.line}_lanes" if loop.position else "lanes"
        return Function(name, types, (loop.type, u1), (), body, is_outlined=True)
