"""Privatisation: gives each worker a private copy of an array that a loop only accumulates into, as a histogram does.

    parallel i                          =>      copy = allocate, if that pays
        atomic_add(bins[x[i]], 1)               parallel i
                                                    if is_plain: copy[x[i]] += 1
                                                    else: atomic_add(bins[x[i]], 1)
                                                add `copy` to `bins`, stripe by stripe

Whether the copies pay is decided at each launch, so the real atomics remain in a branch of their own. If the loop runs
on one worker, `copy` is an alias of the array itself. It is also an alias for the calling thread if there is no memory
for its copy, and the helpers then merge theirs only once that thread has finished. If the array's accumulation range is
speculative, an update beyond the range stays atomic.

Requires: chunks are planned.
Ensures: the privatised atomics act on a buffer in the shared space, where they need not be atomic. No
`accumulation_range` remains.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.analysis.sharing import Sharing, combining_op
from quadrants_codegen.cpu.accumulation_ranges import is_accumulation
from quadrants_codegen.cpu.costs import trip_count
from quadrants_codegen.cpu.offsets import offset_range
from quadrants_codegen.cpu.ops import ACCUMULATION_RANGE, ALLOCATE, EACH_LANE, FORK, POOL, Row, row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, accesses, const, parallel_loop
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64
from quadrants_codegen.passes.atomics import identity, is_identity, remark_on
from quadrants_codegen.target import Lowering, compiler_pass

MOST_BYTES = 256 << 20  # The most bytes that all the copies of one array may take together.
_CELLS_PER_UPDATE = 2  # Clearing and merging more cells than this for each update costs as much as the atomics would.
_ASSUMED_TRIPS = 8  # The trips of an inner loop whose length is unknown.
_STRIPE = 1 << 12  # The number of cells that are merged under one lock.
_MOST_INLINE = 3  # More real atomics than this share one loop, which compiles faster.

_Apply = Callable[[Op, tuple[Node, ...]], None]


class _PrivateCopy(NamedTuple):
    """A worker's copy of one array, which covers the offsets from `begin` to `end`."""

    buffer: Buffer
    begin: Node
    end: Node  # It equals `begin` if the launch has made no copy.
    is_plain: Node  # Whether the updates may be plain, since the launch has copies or only one worker.
    limit: Node  # If the updates are plain, those at offsets below this limit go to `buffer`.


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def privatise_arrays(kernel: Kernel, lowering: Lowering) -> Kernel:
    return replace(kernel, body=_WorkerPrivatiser(kernel, lowering).task(kernel.body))


def _count_updates(region: Region, times: float, counts: dict[Node, float]) -> dict[Node, float]:
    """Records in `counts` how often each atomic is expected to run if the region runs `times` times.

    Returns `counts`.
    """
    for node in region:
        if node.op.effect is Effect.UPDATE and node.attr.space is not Space.SHARED:
            counts[node] = times
        for inner in node.regions:
            trips: float
            if node.op is ops.IF:
                trips = 0 if Hint.RARE in node.hints else 0.5
            else:
                trips = trip_count(node) or _ASSUMED_TRIPS
            _count_updates(inner, min(times * trips, 1 << 20), counts)
    return counts


class _WorkerPrivatiser(Rewriter):
    """Chooses the arrays of a task to privatise, and rewrites their atomics."""

    def __init__(self, kernel: Kernel, lowering: Lowering) -> None:
        super().__init__()
        task = kernel.body
        loop, row = parallel_loop(task), row_of(task)
        assert loop and row
        self.contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
        self.updates: dict[Buffer, float] = {}  # The expected number of updates to each array in one iteration.
        self.linear = LinearForms()
        self.ops: dict[Buffer, Op] = {}  # The op that combines the updates of each privatised array.
        self.copies: dict[Buffer, _PrivateCopy] = {}
        self.pending: dict[Buffer, list[Node]] = {}  # The chosen atomics that have yet to be emitted.
        counts = _count_updates(row.regions[0], 1, {})
        sharing = lowering.sharing(kernel, loop)
        everywhere = accesses(task)
        markers = [node for node in task if node.op is ACCUMULATION_RANGE]
        # For each array with an accumulation range, the first and the last index of that range.
        self.ranges = {node.attr: node.args for node in markers}
        self.speculative: set[Buffer] = set()  # The arrays whose updates must be tested against their range.
        if loop.attr.needs_atomics:
            self.speculative = {node.attr for node in markers if Hint.USUAL_BOUND in node.hints}
        self.chosen: set[Node] = set()  # The atomics that go to a copy.
        # The other accesses to such an array lie outside its range, so they do not prevent privatisation.
        for array in self.ranges.keys() & everywhere.keys():
            everywhere[array] = [node for node in everywhere[array] if is_accumulation(node, sharing.used)]
        reasons = {
            buffer: _why_not_privatisable(everywhere[buffer], sharing) for buffer in {atomic.attr for atomic in counts}
        }
        for atomic, count in counts.items():
            if reason := sharing.reason_not_to_delay(atomic) or reasons[atomic.attr]:
                if loop.attr.needs_atomics:
                    remark_on(atomic, f"stays atomic: {reason}", lowering)
                else:
                    remark_on(atomic, "is a plain update: it has one thread", lowering)
            elif op := combining_op(atomic):
                remark_on(atomic, "goes to a copy for each thread, unless the array is too large for that", lowering)
                lowering.plainly_updated.add(atomic.attr)
                self.ops[atomic.attr] = op
                self.chosen.add(atomic)
                self.updates[atomic.attr] = self.updates.get(atomic.attr, 0) + count

    def task(self, task: Region) -> Region:
        """Returns the rewritten task, which ends by merging the copies."""
        if not self.ops:
            return [node for node in task if node.op is not ACCUMULATION_RANGE]
        with self.b.into(self.region(task)) as region:
            for array, copy in self.copies.items():
                self.merge(array, copy)
        return region

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ACCUMULATION_RANGE:
            self.ranges[node.attr] = args
            return None
        if node in self.chosen:
            self.pending.setdefault(node.attr, []).append(Node(node.op, node.type, args, node.attr))
            return None
        if node.regions or node.op.effect is Effect.EXIT:
            self.flush()
        made = self.copy(node, args)
        if node.op is FORK:
            self.copies = {array: self.allocate(array, Term(self.b, args[0]), Term(self.b, made)) for array in self.ops}
        return made

    def inline(self, region: Region) -> None:
        super().inline(region)
        self.flush()

    def allocate(self, array: Buffer, iterations: Term, threads: Term) -> _PrivateCopy:
        """Emits the decision whether a copy of an array pays in this launch, and the copy's allocation.

        `threads` is the number of workers that may run the loop.
        """
        b = self.b
        contiguity = self.contiguity.get(array, Contiguity.CONTIGUOUS)
        index_range = self.ranges.get(array, ())
        begin, end = (Term(b, node) for node in offset_range(b, array, contiguity, index_range))
        cells = (end - begin) * threads
        # These count quarters of a cell, since the generated code computes in integers. The number of iterations is
        # capped so that the product cannot overflow.
        quarters = int(4 * _CELLS_PER_UPDATE * self.updates[array])
        affordable = iterations.apply(ops.MIN, iterations, 1 << 32) * quarters
        pays = (threads > 1) & (cells <= MOST_BYTES // array.type.size) & (cells * 4 <= affordable)
        if index_range:  # The range is reversed if an index such as `t + 1` wraps around, under a branch not taken.
            pays &= Term(b, b(ops.LE, *index_range))
        buffer = Buffer(f"{array.name}_copy", array.type, Space.SHARED, (None,))
        operands = begin.node, pays.select(end, begin).node, identity(self.ops[array], array.type)
        # A single worker's copy is the array itself, so no update is beyond it.
        limit = (threads.eq(1).select(i64.highest, end) if array in self.speculative else end).node
        allocated = b.emit(ALLOCATE, i64, operands, (buffer, array))
        return _PrivateCopy(buffer, begin.node, allocated, (pays | threads.eq(1)).node, limit)

    def flush(self) -> None:
        """Emits the pending atomics.

        They are collected so that one branch, and one loop over the lanes, serves many.
        """
        b, pending = self.b, self.pending
        self.pending = {}
        for array, atomics in pending.items():
            copy = self.copies[array]
            with b.nested(ops.IF, (copy.is_plain,), hints=(Hint.IS_PLAIN,)) as branch:
                if array in self.speculative:
                    is_beyond = b(ops.LE, copy.limit, self.highest_offset(atomics))
                    with b.nested(ops.IF, (is_beyond,), hints=(Hint.RARE,)):
                        self.for_each_lane(atomics, functools.partial(self.apply_near_limit, array))
                    with b.when(b(ops.NOT, is_beyond)):
                        self.apply_to_copy(atomics, copy)
                else:
                    self.apply_to_copy(atomics, copy)
            with b.otherwise(branch):
                self.for_each_lane(atomics, functools.partial(self.apply, array))

    def apply_to_copy(self, atomics: list[Node], copy: _PrivateCopy) -> None:
        for atomic in atomics:
            self.b.emit(atomic.op, atomic.type, atomic.args, copy.buffer)

    def highest_offset(self, atomics: list[Node]) -> Node:
        """Emits the maximum of the offsets of some atomics."""
        # Of offsets that differ by a constant, as those of an element's cells do, only the highest is compared.
        highest: dict[object, Node] = {}
        for offset in sorted((atomic.args[0] for atomic in atomics), key=lambda each: self.linear[each].constant):
            highest[self.linear[offset].terms] = offset
        return functools.reduce(functools.partial(self.b, ops.MAX), highest.values())

    def apply(self, array: Buffer, op: Op, args: tuple[Node, ...]) -> None:
        self.b.emit(op, array.type, args, array)

    def apply_near_limit(self, array: Buffer, op: Op, args: tuple[Node, ...]) -> None:
        """Emits an update that goes to the copy if its offset is below the limit, and otherwise to the array.

        A cell below the limit must not get a real atomic, since another worker may be merging into it.
        """
        b, copy = self.b, self.copies[array]
        with b.when(b(ops.LT, args[0], copy.limit)) as branch:
            self.apply(copy.buffer, op, args)
        with b.otherwise(branch):
            self.apply(array, op, args)

    def for_each_lane(self, atomics: list[Node], apply: _Apply) -> None:
        with self.b.nested(EACH_LANE):
            for op in dict.fromkeys(atomic.op for atomic in atomics):
                self.apply_all(op, [atomic.args for atomic in atomics if atomic.op is op], apply)

    def apply_all(self, op: Op, updates: list[tuple[Node, ...]], apply: _Apply) -> None:
        """Calls `apply` for each update. Many updates are first stored in arrays, so that one loop applies them all."""
        b = self.b
        if len(updates) <= _MOST_INLINE:
            for args in updates:
                apply(op, args)
            return
        columns = [Buffer("updates", arg.type, Space.SHARED, (len(updates),)) for arg in updates[0]]
        for number, args in enumerate(updates):
            for column, arg in zip(columns, args):
                b.store(column, arg, [const(i32, number)])
        with b.nested(ops.FOR, (const(i32, 0), const(i32, len(updates))), hints=(Hint.BOOKKEEPING,)) as index:
            apply(op, tuple(b.load(column, [index]) for column in columns))

    def merge(self, array: Buffer, copy: _PrivateCopy) -> None:
        """Emits the loop that merges a worker's copy into the array, in the stripes that the pool hands out.

        Unless the array is contiguous, cells of other arrays may lie between its own. Those must not be written, so
        cells of the copy that still hold the identity are then skipped.
        """
        b, op = self.b, self.ops[array]
        begin, end = Term(b, copy.begin), Term(b, copy.end)
        stripes = (end - begin + (_STRIPE - 1)) >> (_STRIPE.bit_length() - 1)
        is_dense = self.contiguity.get(array, Contiguity.CONTIGUOUS) is Contiguity.CONTIGUOUS and _is_row_major(array)
        # This counts the stripes that this worker has merged.
        turns = b.variable("turns", const(i64, 0))
        with b.nested(ops.LOOP, hints=(Hint.BOOKKEEPING,)):
            stripe = Term(b, b.emit(POOL, i64, (b.load(turns), stripes.node), "next_stripe"))
            b.exit_if((stripe < 0).node)
            b.store(turns, b(ops.ADD, b.load(turns), 1))
            start = begin + stripe * _STRIPE
            with b.nested(ops.FOR, (start.node, b(ops.MIN, (start + _STRIPE).node, copy.end)), Row()) as cell:
                part = b.load(copy.buffer, [cell])
                if not is_dense:
                    b.exit_if(is_identity(b, op, part), ops.CONTINUE)
                b.store(array, b(op, b.load(array, [cell]), part), [cell])


def _is_row_major(array: Buffer) -> bool:
    """Returns whether an array's fixed strides, if it has any, pack its cells in row-major order without gaps."""
    packed = (math.prod(size or 0 for size in array.shape[axis + 1 :]) for axis in range(len(array.shape)))
    return array.strides in (None, tuple(packed))


def _why_not_privatisable(accesses: list[Node], sharing: Sharing) -> str | None:
    """Returns the reason why an array with these accesses cannot be privatised, or None."""
    if any(node.op.effect is not Effect.UPDATE or node in sharing.used for node in accesses):
        return "the loop also reads or writes its array"
    if len({combining_op(node) for node in accesses}) > 1:
        return "the loop has atomics of another kind on its array"
    return None
