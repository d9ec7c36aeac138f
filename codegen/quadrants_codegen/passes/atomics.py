"""Atomic demotion and reduction in registers: removes the atomics that need not be atomic.

In a parallel loop, `+=` on an array is an atomic, which costs many times as much as a plain update.

    parallel for i:                         sum = 0
        atomic_add(y[i], 1)                 parallel for i:
        atomic_add(total[0], x[i])    =>        y[i] = y[i] + 1
                                                sum = sum + x[i]
                                            atomic_add(total[0], sum)

Requires: tasks are split, slots are forwarded, and indices are logical.
Ensures: an atomic is a plain update if it is on a local, in a serial task, or on a cell that only one iteration writes.
An atomic that always names the same cell, and whose old value is unused, accumulates in a register of each thread.
After the loop, each subgroup combines those registers and applies one atomic.

A plain update is right only while no other launch writes the array. A device whose launches overlap must ensure that
for the arrays in `Lowering.plainly_updated`, or else name them in `Variant.contended`. Contended arrays keep their real
atomics, as do the arrays that a spin-wait loop observes.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from quadrants_codegen.analysis.sharing import Sharing, combining_op
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder, Hints
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, const, parallel_loop, walk
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import Type, f16, f32, i32
from quadrants_codegen.passes.decompositions import same_bits, updated
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_TOTALS = 64  # The most accumulators for one array. More would not stay in registers.


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def relax_atomics(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Demotes the atomics on owned cells, then those with a sole writer, and reduces what it can of the rest."""
    task = kernel.body
    if not any(node.op.effect is Effect.UPDATE for node in walk(task)):
        return kernel
    waiting = waiting_loops(task) if lowering.target.launches_overlap else {}
    # The arrays through which another launch may deal with this one, and whose atomics must therefore stay.
    watched = {node.attr for observations in waiting.values() for node in observations}
    watched |= {kernel.buffers[number] for number in lowering.variant.contended}
    loop = parallel_loop(task)
    if not loop:
        return _Demoter(lowering, "it runs in one thread", lambda atomic: atomic.attr not in watched).kernel(kernel)
    sharing = lowering.sharing(kernel, loop)

    def is_owned(atomic: Node) -> bool:
        return not sharing.communicates and atomic.attr not in watched and sharing.owns(atomic)

    task = _Demoter(lowering, "one iteration owns the cell", is_owned, loop.attr.fast_math).region(task)
    sharing = lowering.sharing(kernel, parallel_loop(task) or loop)  # The old analysis names the old nodes.

    # Other iterations may never see a sole writer's plain store, so none may be waiting for it. Any `while` loop might.
    may_wait = sharing.communicates or any(node.op is ops.LOOP for node in walk(task))

    def is_sole_writer(atomic: Node) -> bool:
        return sharing.is_sole_writer(atomic) and atomic.attr not in watched and not may_wait

    if any(node.op.effect is Effect.UPDATE and is_sole_writer(node) for node in walk(task)):
        reason = "no other iteration writes the cell"
        task = _Demoter(lowering, reason, is_sole_writer, loop.attr.fast_math, (Hint.WAS_ATOMIC,)).region(task)
        sharing = lowering.sharing(kernel, parallel_loop(task) or loop)
    return replace(kernel, body=reduce_in_registers(task, sharing, lowering))


def reduce_in_registers(
    task: Region, sharing: Sharing, lowering: Lowering, among: Container[Node] | None = None
) -> Region:
    """Gives an accumulator to the atomics that name one cell throughout the loop of `sharing`.

    If `among` is given, only the atomics in it are considered.
    """
    return _Reducer(sharing, lowering, among).region(task)


def remark_on(atomic: Node, verdict: str, lowering: Lowering) -> None:
    """Adds a remark that names an atomic and its array, followed by `verdict`."""
    lowering.remark(atomic, f"{atomic.op} on `{atomic.attr.name}` {verdict}")


def identity(op: Op, type: Type) -> Node:
    """Returns the identity element of `op`, which leaves every value unchanged, bit for bit.

    For floats, that is -0.0 for a sum, and NaN for a minimum or a maximum.
    """
    if type.is_float:
        return const(type, {ops.ADD: -0.0, ops.MUL: 1.0}.get(op, float("nan")))
    return const(type, {ops.MUL: 1, ops.AND: -1, ops.MIN: type.highest, ops.MAX: type.lowest}.get(op, 0))


def is_identity(b: Builder, op: Op, value: Node) -> Node:
    """Emits a test of whether a value is the identity element of `op`."""
    if value.type.is_float and op in (ops.MIN, ops.MAX):
        return b(ops.NE, value, value)
    return same_bits(b, value, identity(op, value.type))


def may_alias(a: Sequence[Node], b: Sequence[Node]) -> bool:
    """Returns whether two tuples of indices may name the same cell. Only unequal constants rule that out."""
    return not any(x.op is y.op is ops.CONST and x.attr != y.attr for x, y in zip(a, b))


class _Demoter(Rewriter):
    """Replaces the atomics on locals, and those that satisfy `is_plain`, by a load, an op and a store.

    `reason` goes into the remark on each atomic. With `is_fast`, the op on floats uses fast math.
    """

    def __init__(
        self,
        lowering: Lowering,
        reason: str,
        is_plain: Callable[[Node], bool],
        is_fast: bool = False,
        hints: Hints = (),
    ) -> None:
        super().__init__()
        self.lowering, self.reason, self.is_plain, self.is_fast = lowering, reason, is_plain, is_fast
        self.hints = hints  # These are added to the stores.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect is not Effect.UPDATE or not (node.attr.space is Space.LOCAL or self.is_plain(node)):
            return self.copy(node, args)
        if node.attr.space is not Space.LOCAL:
            remark_on(node, f"is a plain update: {self.reason}", self.lowering)
            self.lowering.plainly_updated.add(node.attr)
        atomic = Node(node.op, node.type, args, node.attr)
        b = self.b
        old = b.emit(ops.LOAD, node.type, atomic.indices, node.attr, node.hints)
        if self.is_fast and node.type.is_float and node.op.combines:
            new = b(node.op.combines, old, args[-1], attr=True)
        else:
            new = updated(b, atomic, old)
        b.emit(ops.STORE, args=(*atomic.indices, new), attr=node.attr, hints=self.hints + node.hints)
        return old


class _Reduction(NamedTuple):
    """The accumulator that stands in for one cell during a loop."""

    op: Op
    first: Node  # The first atomic on the cell, which supplies the buffer and the indices.
    total: Buffer


class _Reducer(Rewriter):
    """Redirects the atomics on invariant cells to accumulators, and applies each accumulator after the loop."""

    def __init__(self, sharing: Sharing, lowering: Lowering, among: Container[Node] | None) -> None:
        super().__init__()
        self.sharing, self.lowering, self.among = sharing, lowering, among
        self.is_within_iteration = sharing.loop.attr is None  # Only a parallel loop or a row has an attribute.
        self.reductions: dict[Node, _Reduction] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b, sharing = self.b, self.sharing
        if node is sharing.loop:
            for buffer, nodes in sharing.accesses.items():
                if buffer.space is not Space.SHARED:
                    self.plan(nodes)
            self.copy(node, args)
            finished = dict.fromkeys(self.reductions.values())
            # Indices that the loop computes are not visible after it, so they are computed again. These loads are never
            # emitted, and only serve to name the indices.
            cells = [Node(ops.LOAD, first.type, first.indices, first.attr) for _, first, _ in finished]
            self.inline(sharing.invariant_operands(cells))
            for reduction in finished:
                self.apply(reduction)
            return None
        if node not in self.reductions:
            return self.copy(node, args)
        op, _, total = self.reductions[node]
        if self.is_within_iteration:
            extent = " during an inner loop"
        else:
            extent = "" if sharing.loop.op is ops.PARALLEL else " along the last axis"
        remark_on(node, f"accumulates in registers{extent}", self.lowering)
        # The atomics had no fixed order, so the op may be reassociated (`attr=True`). An `atomic_sub` subtracts from
        # the total, which is later added to the cell.
        b.store(total, b(node.op.combines or op, b.load(total), b.cast(args[-1], total.type), attr=True))
        return None

    def plan(self, nodes: list[Node]) -> None:
        """Emits an accumulator for each cell that can have one. `nodes` are the loop's accesses to one buffer."""
        sharing = self.sharing
        cells: dict[object, _Reduction | None] = {}  # A cell has None if a conflict rules its accumulator out.
        conflicts: dict[Op, list[Node]] = {}  # The accesses that would notice if the atomics of an op were delayed.
        for node in nodes:
            op = combining_op(node)
            if not op or not sharing.has_invariant_cell(node) or sharing.reason_not_to_delay(node):
                continue
            if self.among is not None and node not in self.among:
                continue
            if op not in conflicts:
                conflicts[op] = [other for other in nodes if combining_op(other) is not op or other in sharing.used]
            cell = op, node.indices
            if cell not in cells and len(cells) < _MOST_TOTALS:
                # An f16 total would stop growing after 2048 additions of 1, so it is kept as an f32.
                start = identity(op, f32 if node.type is f16 else node.type)
                has_conflict = any(may_alias(node.indices, other.indices) for other in conflicts[op])
                cells[cell] = None if has_conflict else _Reduction(op, node, self.b.variable("total", start))
            if reduction := cells.get(cell):
                self.reductions[node] = reduction

    def apply(self, reduction: _Reduction) -> None:
        """Emits the one atomic that applies an accumulator to its cell.

        The atomic is skipped if the total is still the identity element. In that case perhaps no iteration has reached
        the original atomic, and its indices may be out of bounds.
        """
        b = self.b
        op, first, accumulator = reduction
        b.position = first.position
        total = b.load(accumulator)
        if self.is_within_iteration:
            is_needed = b(ops.NOT, is_identity(b, op, total))
        else:
            total = b.emit(ops.LANE_REDUCE, accumulator.type, (total,), op)
            is_needed = b(ops.AND, b(ops.NOT, is_identity(b, op, total)), b(ops.EQ, b.emit(ops.LANE, i32), 0))
        with b.when(is_needed):
            indices = [self.values.get(index, index) for index in first.indices]
            b.access(ops.ATOMIC_OF[op], first.attr, indices, b.cast(total, first.type))
