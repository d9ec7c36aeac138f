"""Loop versioning: gives a serial loop a second version that can be vectorised, if its trips look independent.

The second version is a function that holds the loop as a `parallel` on one thread. It is called for the largest
multiple of the vector width, and returns where it has stopped. The original loop does the remaining trips.

    for i in range(n):              start = 0
        y[i] = exp(x[i])      =>    if n >= 8 and lanes_pay:
                                        start, lanes_pay = vector_version(0, n - n % 8)
                                    for i in range(start, n):
                                        y[i] = exp(x[i])

If the function reports that vectorising did not pay, later trips of the loops around it do not call it again.

A function is compiled when it is first called, so a loop that turns out to be short never pays for vector code. Only
then is it known which arrays overlap, so the proof of independence waits until then too (`cpu/vectorise_serial.py`).
This pass only leaves out the loops that are plainly not worth that attempt.

Requires: the region is one task. It is left alone unless it is serial, and the target has `serial_lanes`.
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
    free_values,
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
from quadrants_codegen.passes.outline import LARGE_TASK
from quadrants_codegen.target import Lowering

# The most nodes that inlining may add to a loop. Functions that each call the next several times grow exponentially.
_MOST_INLINED = 30_000
# The most cells of locals that the call may pass.
_MOST_CELLS_PASSED = 64
# The deepest nest of loops that can `break`. Lanes idle in each such loop, so the cost model would refuse a deeper
# nest, but only after all the passes have run.
_MOST_BREAKING_LOOPS = 3
# A loop that holds one of these ops must run its trips in order.
_KEEP_THEIR_ORDER = (ops.FAIL, ops.PRINT, ops.VOLATILE_LOAD, ops.CLOCK, ops.LANE, ops.QUIT)


def version_serial_loops(task: Region, lowering: Lowering) -> Region:
    """Returns the task with a second version of each promising loop. The nodes of `task` may be changed in place."""
    if not lowering.target.serial_lanes or parallel_loop(task) or waiting_loops(task):
        return task
    versioner = _Versioner(task, lowering)
    body = versioner.region(task, 0)
    return [*versioner.prologue.region, *body]


def _has_unit_stride(access: Node, varying: set[Node]) -> bool:
    """Returns whether consecutive trips access consecutive elements.

    That is so if only the last index depends on the loop's index. Trailing axes of up to 4 cells are taken to be the
    entries of a vector or a matrix, and are ignored.
    """
    axes = [axis for axis, index in enumerate(access.indices) if index in varying]
    return len(axes) == 1 and all(extent is not None and extent <= 4 for extent in access.attr.shape[axes[0] + 1 :])


def _writes_and_varying_values(body: Region, index: Node) -> tuple[list[Node], set[Node]]:
    """Returns the writes to arrays in a loop's body, and the values that are computed from the loop's index."""
    varying = {index}
    for node in walk(body):
        if node.op.effect is Effect.PURE and not varying.isdisjoint(node.args):
            varying.add(node)
    return [node for node in walk(body) if writes(node) and node.attr.space is not Space.LOCAL], varying


def _writes_consecutively(body: Region, index: Node) -> bool:
    """Returns whether the cell of every write depends on the loop's index, and most writes have a unit stride."""
    written, varying = _writes_and_varying_values(body, index)
    if any(varying.isdisjoint(node.indices) for node in written):
        return False
    return 2 * sum(_has_unit_stride(node, varying) for node in written) > len(written)


def _breaking_depth(region: Region) -> int:
    """Returns how deeply the loops that can end by a `break` are nested within a region."""
    deepest = 0
    for node in region:
        for inner in node.regions:
            depth = _breaking_depth(inner)
            if node.op in ops.LOOPS and ops.BREAK in exits_of(inner):
                depth += 1
            deepest = max(deepest, depth)
    return deepest


class _Versioner:
    """Finds the promising loops of one task, and versions them."""

    def __init__(self, task: Region, lowering: Lowering) -> None:
        self.lowering, self.lanes = lowering, lowering.target.serial_lanes
        self.prologue = Builder()  # The code to run at the start of the task.
        nodes = list(walk(task))
        # The inliner leaves calls only in a large kernel.
        self.is_large = len(nodes) >= LARGE_TASK or any(node.op is ops.CALL for node in nodes)
        self.uses = Counter(node.attr for node in nodes if node.op.effect in ops.ACCESSES)

    def region(self, region: Region, depth: int) -> Region:
        """Returns a region with its outermost promising loops versioned. `depth` counts the loops around the region.

        A loop whose bounds depend on data is a candidate only if no loop encloses it, and loops inside it never are.
        """
        made: Region = []
        for node in region:
            has_known_bounds = node.op is ops.FOR and all(map(is_known_at_launch, node.args))
            is_candidate = (has_known_bounds or (node.op is ops.FOR and not depth)) and self.is_promising(node)
            if is_candidate and (versioned := self.versioned(node)):
                made += versioned
                continue
            if has_known_bounds or node.op in (ops.IF, ops.LABELLED):
                inner_depth = depth + 1 if has_known_bounds else depth
                # The node is changed in place, since the nodes inside a `for` use it as their index.
                node.regions = tuple(self.region(inner, inner_depth) for inner in node.regions)
            made.append(node)
        return made

    def is_promising(self, loop: Node) -> bool:
        """Returns whether a loop passes the cheap tests, which need no inlining."""
        begin, end = loop.args
        if not is_source_loop(loop) or Hint.AS_WRITTEN in loop.hints or not loop.type.is_signed or loop.type.bits < 32:
            return False
        if begin.op is end.op is ops.CONST and int(end.attr) - int(begin.attr) < self.lanes:
            return False
        body = loop.regions[0]
        if not any(node.op is ops.CALL for node in walk(body)):
            return _writes_consecutively(body, loop) and self.may_be_reordered(loop)
        written, varying = _writes_and_varying_values(body, loop)  # The callees' writes are judged after inlining.
        if any(varying.isdisjoint(node.indices) for node in written):
            return False
        return self.may_be_reordered(loop) and CallGraph(body).inlined_size() <= _MOST_INLINED

    def may_be_reordered(self, loop: Node) -> bool:
        """Returns whether the trips can depend on each other only through the cells of arrays.

        It also returns False for a simple loop that LLVM will vectorise by itself.
        """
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
            return False  # LLVM vectorises such a loop, but only gets to try in a small task.
        shared = self.shared_locals(loop)
        # A local that outlives a trip, and that the loop writes, may carry a value from one trip to the next.
        is_carried = any(writes(node) for nodes in shared.values() for node in nodes)
        return not is_carried and sum(buffer.cells for buffer in shared) <= _MOST_CELLS_PASSED

    def shared_locals(self, loop: Node) -> dict[Buffer, list[Node]]:
        """Returns the loop's accesses to the locals that code outside the loop uses too."""
        found = accesses([loop]).items()
        return {each: nodes for each, nodes in found if each.space is Space.LOCAL and len(nodes) < self.uses[each]}

    def versioned(self, loop: Node) -> Region | None:
        """Returns the call of the vector version, followed by the original loop.

        It returns None if the loop, once its calls are inlined, turns out not to suit vectorising.
        """
        b = Builder(loop.position)
        begin, end = loop.args
        free = [value for value in free_values(loop.regions[0]) if value is not loop]
        shared = list(self.shared_locals(loop))
        function = self.function(loop, free, shared)
        body = next(node for node in function.body if node.op is ops.PARALLEL).regions[0]
        # The body begins with its `index` node.
        if not _writes_consecutively(body, index=body[0]) or _breaking_depth(body) > _MOST_BREAKING_LOOPS:
            return None
        length = b.bitcast(b(ops.SUB, b(ops.MAX, begin, end), begin), unsigned(loop.type.bits))
        start = b.variable("start", begin)
        pays = self.prologue.variable("lanes_pay", const(u1, True))
        with b.when(b(ops.AND, b(ops.LE, self.lanes, length), b.load(pays))):
            # This is `begin + length - length % lanes`, since the number of lanes is a power of two.
            stop = b(ops.ADD, begin, b.bitcast(b(ops.SUB, length, b(ops.AND, length, self.lanes - 1)), loop.type))
            results = b.call(Call(function), [begin, stop, *free, *(b.load(*cell) for cell in cells_of(shared))])
            for variable, result in zip((start, pays), results):
                b.store(variable, result)
        loop.args = b.load(start), end
        loop.hints += (Hint.REMAINDER,)
        return [*b.region, loop]

    def function(self, loop: Node, free: Sequence[Node], shared: list[Buffer]) -> Function:
        """Returns the vector version, with its calls inlined.

        Its parameters are the two bounds, the `free` values, and the cells of the `shared` locals, which it only reads.
        Its results are the index at which it has stopped, and whether vectorising paid.
        """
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
        # If the target declines to vectorise, it replaces the whole body by one that returns `begin` and False.
        b.emit(ops.RETURN, args=(end, const(u1, True)))
        body = inline_calls(Kernel("", b.region), self.lowering).body
        name = f"{loop.position.function}_line_{loop.position.line}_lanes" if loop.position else "lanes"
        return Function(name, types, (loop.type, u1), (), body, is_outlined=True)
