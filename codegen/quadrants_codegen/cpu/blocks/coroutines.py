"""Runs the threads of a block as coroutines, for a block in which one thread may wait for another in a loop.

    while flag[0] == 0: pass        =>      loop
                                                for thread in block:
                                                    resume the thread until its next yield

Each barrier, and each trip of a waiting loop, is a yield point. The scheduler works as the interpreter's does. In a
subgroup, the threads that are earliest in the program text go on first, so threads that diverge at a branch reconverge
after it. A block barrier opens when no thread can move.
"""

from quadrants_codegen.cpu.blocks.threads import BARRIERS, SUBGROUP_SIZE, BlockThreads, fail_at
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, accesses, const, slot, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u1
from quadrants_codegen.passes.yields import FINISHED, RUNNING, YIELD, relocated, resumable, with_plain_loops

# These say what a suspended thread waits for, or how it has finished.
_NOTHING, _SUBGROUP, _BLOCK, _ENDED, _QUIT = range(5)


def as_coroutines(body: Region, threads: BlockThreads) -> Region:
    """Returns code that runs `body` for every thread of a block, by resuming the threads in turn.

    Requires: each trip of a waiting loop has a `yield`.
    """
    b = Builder()
    with b.into([]) as program:
        yields = _BarriersToYields(b)
        body = with_plain_loops(body, lambda node: node.op in BARRIERS or node.op is YIELD)
        # A running thread's state is `_QUIT`, which stays if it jumps out of the label around the whole body. A thread
        # that has quit is excused from barriers, but one that has reached its end is not.
        b.store(yields.awaited, _QUIT)
        with b.labelled(body[0].attr):
            yields.inline(body[0].regions[0])
            if not b.has_exited:
                b.store(yields.awaited, _ENDED)
    private = {buffer for buffer in accesses(program) if buffer.space is Space.LOCAL}
    coroutine = resumable(program, private)
    per_thread = {kept: threads.array(kept.name, kept.type, kept.shape) for kept in [*coroutine.state, yields.awaited]}
    points, awaited = per_thread[coroutine.point], per_thread[yields.awaited]

    def earliest_point(begin: Node, end: Node) -> Node:
        """Emits the search for the earliest yield point at which any of these threads is suspended."""
        least = b.variable("earliest", const(i32, FINISHED))
        with b.count(begin, end) as thread:
            b.store(least, b(ops.MIN, b.load(least), b.load(points, [thread])))
        return b.load(least)

    with threads.each(b) as thread:
        b.store(points, RUNNING, [thread])
        b.store(awaited, _NOTHING, [thread])
    zero = const(i32, 0)
    count = Term(b, threads.present)
    with b.loop():
        # Resume every thread that can move, and repeat that until none can.
        moved = b.variable("moved", const(u1, False))
        with b.count(zero, b(ops.QUOTIENT, (count + (SUBGROUP_SIZE - 1)).node, SUBGROUP_SIZE)) as subgroup:
            begin = b(ops.MUL, subgroup, SUBGROUP_SIZE)
            end = b(ops.MIN, b(ops.ADD, begin, SUBGROUP_SIZE), threads.present)
            point = Term(b, earliest_point(begin, end))
            with b.count(begin, end) as thread:
                what = Term(b, b.load(awaited, [thread]))
                is_unblocked = what.eq(_NOTHING)
                is_at_earliest_barrier = what.eq(_SUBGROUP) & point.eq(Term(b, b.load(points, [thread])))
                with b.when((is_unblocked | is_at_earliest_barrier).node):
                    b.store(moved, True)
                    b.region += relocated(_ThreadNumbering(thread).region(coroutine.region), per_thread, [thread])
        b.exit_if(b.load(moved), ops.CONTINUE)

        # Every thread has now finished or reached a block barrier. Open the barrier, and check that none has missed it.
        point = Term(b, earliest_point(zero, threads.present))
        b.exit_if(point.eq(FINISHED).node)
        missing = b.variable("missing", const(u1, False))
        with threads.each(b) as thread:
            what = Term(b, b.load(awaited, [thread]))
            is_elsewhere = what.ne(_QUIT) & point.ne(Term(b, b.load(points, [thread])))
            b.store(missing, b(ops.OR, b.load(missing), is_elsewhere.node))
            b.store(awaited, what.eq(_BLOCK).select(_NOTHING, what).node, [thread])
        for stop, barrier in yields.checked.items():
            fail_at(b, barrier, b(ops.AND, b.load(missing), point.eq(coroutine.numbers[stop]).node))
    return b.region


class _BarriersToYields(Rewriter):
    """Turns every barrier into a yield point, before which the thread stores what it waits for."""

    def __init__(self, b: Builder) -> None:
        super().__init__()
        self.b = b
        self.awaited = slot("awaited", i32)
        self.checked: dict[Node, Node] = {}  # For the yield point of each checked barrier, that barrier.

    def stop(self, what: int) -> Node:
        """Emits a yield point at which the thread waits for `what`, and returns the `yield` node."""
        self.b.store(self.awaited, what)
        stop = self.b.emit(YIELD)
        self.b.store(self.awaited, _QUIT)
        return stop

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.BLOCK_BARRIER:
            stop = self.stop(_BLOCK)
            if node.attr:
                self.checked[stop] = node
        elif node.op is ops.SUBGROUP_BARRIER or node.op is YIELD:
            self.stop(_NOTHING if node.op is YIELD else _SUBGROUP)
        elif node.op is ops.LOOP and any(inner.op is ops.SUBGROUP_BARRIER for inner in walk([node])):
            with self.b.loop():
                self.inline(node.regions[0])
                # Otherwise a thread in the next trip could meet, at a barrier, one that is still in this trip.
                self.stop(_SUBGROUP)
        else:
            return self.copy(node, args)
        return None


class _ThreadNumbering(Rewriter):
    """Replaces each `thread` op by the given value."""

    def __init__(self, thread: Node) -> None:
        super().__init__()
        self.thread = thread

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        return self.thread if node.op is ops.THREAD else self.copy(node, args)
