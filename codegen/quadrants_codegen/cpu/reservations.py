"""Atomic aggregation for counters: reserves the places for a whole row with one atomic.

    for i {Row}                                 =>      for i {Row}
        if x[i] > 0:                                        if x[i] > 0: queue.push(x[i])
            out[atomic_add(count, 1)] = x[i]            first = atomic_add(count, len(queue))
                                                        for k, value in enumerate(queue): out[first + k] = value

The statements that depend on the atomic's old value are its *forward slice*. An iteration only pushes what the slice
needs on a queue, and a loop after the row runs the slice for each entry.

Requires: rows are formed, and indices are logical.
Ensures: this is done for each integer addition to a loop-invariant cell whose forward slice can be deferred.
"""

from dataclasses import dataclass

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.cpu.ops import LONGEST_ROW, MOST_LANES, PUSH, WorkQueue, row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import (
    Hint,
    Kernel,
    Node,
    Property,
    Region,
    accesses,
    const,
    parallel_loop,
    slot,
    walk,
    writes,
)
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.passes.atomics import may_alias, remark_on
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_QUEUES = 16  # The most atomics that are tried in one loop, since each attempt reads the rest of the body.


@dataclass
class _Reservation:
    """An atomic that is deferred to the end of the row, together with its forward slice."""

    atomic: Node
    forward_slice: Region
    values: list[Node]  # The values that the atomic and its slice need from the iteration.
    slots: list[Buffer]  # The slots that the slice only reads. The queue carries their values too.
    queue: WorkQueue


@compiler_pass(requires=[Property.TASK, Property.LOGICAL, Property.NO_LEAVE])
def batch_reservations(kernel: Kernel, lowering: Lowering) -> Kernel:
    loop, row = parallel_loop(kernel.body), row_of(kernel.body)
    assert loop and row
    batcher = _Batcher(lowering.sharing(kernel, row), lowering, loop.attr.threads == 1)
    if not (batcher.sharing.communicates or batcher.sharing.polls or waiting_loops([row])):
        batcher.search(row.regions[0], [], repeats=False)
    return batcher.kernel(kernel) if batcher.batches else kernel


def _forward_slice(atomic: Node, rest: Region) -> Region:
    """Returns the statements of `rest` that depend on an atomic's old value, directly or through locals."""
    forward_slice: Region = []
    tainted: set[object] = {atomic}
    for node in rest:
        inside = list(walk([node]))
        local = [inner for inner in inside if inner.op.effect in ops.ACCESSES and inner.attr.space is Space.LOCAL]
        if any(arg in tainted for inner in inside for arg in inner.args) or any(n.attr in tainted for n in local):
            forward_slice.append(node)
            tainted.update([node], (access.attr for access in local if writes(access)))
    return forward_slice


class _Batcher(Rewriter):
    """Finds the atomics of a row that can be deferred, and rewrites the row to defer them."""

    def __init__(self, sharing: Sharing, lowering: Lowering, has_one_thread: bool) -> None:
        super().__init__()
        self.sharing, self.lowering, self.has_one_thread = sharing, lowering, has_one_thread
        self.batches: list[_Reservation] = []
        # The reservation that each deferred statement belongs to.
        self.deferred: dict[Node, _Reservation] = {}
        self.attempts = 0
        # In a drain, the slots that hold an entry's values in place of the iteration's own slots.
        self.renamed: dict[Buffer, Buffer] = {}

    def search(self, region: Region, later: list[tuple[Region, int]], repeats: bool) -> None:
        """Defers each atomic in a region that can be deferred, and makes a remark on each candidate.

        `later` has, for each enclosing region, the position at which the iteration goes on after this one. `repeats`
        says whether the region is within an inner loop.
        """
        sharing = self.sharing
        for after, node in enumerate(region, 1):
            if node in self.deferred:
                continue
            for inner in node.regions:
                is_loop = node.op is not ops.IF and Hint.ONCE not in node.hints
                self.search(inner, [*later, (region, after)], repeats or is_loop)
            is_count = node.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB) and node.type.is_integer
            # On one worker, a queue pays only as a way to avoid a branch.
            is_count &= bool(later) or not self.has_one_thread
            if is_count and node in sharing.used and sharing.has_invariant_cell(node) and self.attempts < _MOST_QUEUES:
                self.attempts += 1
                rest = region[after:]
                outer = [inner for nodes, start in later for inner in nodes[start:]]
                forward_slice = _forward_slice(node, rest)
                if repeats:
                    reason: str | None = "it is in an inner loop"
                else:
                    reason = self.why_not_deferrable(node, forward_slice, rest, outer)
                if reason:
                    remark_on(node, f"reserves one by one: {reason}", self.lowering)
                else:
                    remark_on(node, "reserves for many iterations at once", self.lowering)
                    self.defer(node, forward_slice)

    def why_not_deferrable(self, atomic: Node, forward_slice: Region, rest: Region, outer: Region) -> str | None:
        """Returns the reason why an atomic and its forward slice cannot wait until the end of the row, or None.

        `rest` has the statements after the atomic in its own region, and `outer` has those after that region.
        """
        if exits_of(rest[: rest.index(forward_slice[-1]) + 1]):
            return "the iteration may end before it has used the old value"
        if any(node in self.deferred or node.op.effect is Effect.ACTION for node in walk(forward_slice)):
            return "what uses the old value cannot wait"
        moved, everywhere = accesses([atomic, *forward_slice]), accesses([self.sharing.loop])
        deferred = set(forward_slice)
        following = accesses([*(node for node in rest if node not in deferred), *outer])
        for buffer, nodes in moved.items():
            if buffer in self.sharing.aliased:
                return f"`{buffer.name}` overlaps another argument"
            is_changed = any(map(writes, nodes))
            if buffer.space is Space.LOCAL and (is_changed or buffer.shape):
                # The queue carries only slots that the slice just reads. Any other local must belong to the slice
                # alone, and be written before it is read.
                if len(nodes) < len(everywhere[buffer]) or (is_changed and nodes[0].op is not ops.STORE):
                    return f"`{buffer.name}` is shared with the rest of the iteration"
            if any(
                (writes(a) or writes(b)) and may_alias(a.indices, b.indices)
                for a in nodes
                for b in following.get(buffer, ())
            ):
                return f"the iteration goes on to use `{buffer.name}`"
        return None

    def defer(self, atomic: Node, forward_slice: Region) -> None:
        """Records that an atomic and its forward slice move after the row, and makes the queue for their inputs."""
        inside = dict.fromkeys(walk([atomic, *forward_slice]))
        needed = (arg for node in inside for arg in node.args if arg not in inside and arg in self.sharing.varies)
        values = list(dict.fromkeys(needed))
        accessed = accesses(forward_slice)
        slots = [buffer for buffer, nodes in accessed.items() if buffer.is_slot and not any(map(writes, nodes))]
        types = [*(value.type for value in values), *(buffer.type for buffer in slots)]
        columns = tuple(Buffer("queued", type, Space.SHARED, (LONGEST_ROW + MOST_LANES,)) for type in types)
        queue = WorkQueue(Buffer("queue", i64, Space.SHARED), columns)
        self.batches.append(_Reservation(atomic, forward_slice, values, slots, queue))
        self.deferred.update(dict.fromkeys([atomic, *forward_slice], self.batches[-1]))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if batch := self.deferred.pop(node, None):
            if node is batch.forward_slice[-1]:
                entry = (*(self.values[value] for value in batch.values), *map(b.load, batch.slots))
                b.emit(PUSH, args=entry, attr=batch.queue)
            return None
        if node.op.effect in ops.ACCESSES and node.attr in self.renamed:
            return b.emit(node.op, node.type, args, self.renamed[node.attr])
        if node is not self.sharing.loop:
            return self.copy(node, args)
        for batch in self.batches:
            b.store(batch.queue.length, 0)
        self.copy(node, args)
        for batch in self.batches:
            length = b.load(batch.queue.length)
            with b.when(b(ops.LT, 0, length)):
                self.drain(batch, length)
        return None

    def drain(self, batch: _Reservation, length: Node) -> None:
        """Emits the code after the row, which sums the queued increments, applies one atomic, and runs the slices."""
        b, atomic = self.b, batch.atomic
        self.inline(self.sharing.invariant_operands([atomic, *batch.forward_slice]))
        self.renamed = {old: slot(old.name, old.type) for old in batch.slots}

        def step_of(entry: Node) -> Node:
            """Loads an entry of the queue, and returns its increment."""
            loaded = [b.load(column, [entry]) for column in batch.queue.columns]
            self.values.update(zip(batch.values, loaded))
            for new, value in zip(self.renamed.values(), loaded[len(batch.values) :]):
                b.store(new, value)
            return self.values.get(atomic.args[-1], atomic.args[-1])

        total = b.variable("total", const(atomic.type, 0))
        with b.nested(ops.FOR, (const(i64, 0), length), hints=(Hint.BOOKKEEPING,)) as entry:
            b.store(total, b(ops.ADD, b.load(total), step_of(entry)))
        indices = [self.values.get(index, index) for index in atomic.indices]
        following = b.variable("reserved", b.access(atomic.op, atomic.attr, indices, b.load(total)))
        with b.nested(ops.FOR, (const(i64, 0), length), hints=(Hint.BOOKKEEPING,)) as entry:
            old = self.values[atomic] = b.load(following)
            b.store(following, b(ops.ADD if atomic.op is ops.ATOMIC_ADD else ops.SUB, old, step_of(entry)))
            self.inline(batch.forward_slice)
