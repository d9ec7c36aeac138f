"""Finds spin-wait loops: the loops in which a thread may be waiting for another thread's write.

    while volatile_load(flag) == 0:     # This loop ends only if another thread gets to run.
        pass

Optimisations that are right for other loops can make such a loop hang. Examples are running the threads one after
another, and delaying the atomic that the loop waits for. The analysis errs towards reporting a wait.

An *observation* is a read or a fence by which a loop can notice the other thread's write.
"""

import enum
from collections.abc import Container

from quadrants_codegen.analysis.uniformity import varying_values
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Node, Region, is_source_loop, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect


class Peers(enum.Enum):
    """The threads that a loop may be waiting for. The closer they are, the more kinds of read can observe them."""

    # Threads that run at the same time. Only volatile loads, atomics and fences observe their writes.
    THREADS = enum.auto()
    # The other lanes of a SIMD vector. A plain load observes their atomics too.
    LANES = enum.auto()
    # The other threads of a block on the CPU, which run one after another from barrier to barrier.
    BLOCK = enum.auto()


def waiting_loops(region: Region, peers: Peers = Peers.THREADS) -> dict[Node, list[Node]]:
    """Returns each loop that may wait, with its observations.

    A `for` loop counts only if it polls and can end early, as a wait with a timeout does. A `while` loop that merely
    searches, as an insertion into a hash table does, cannot be told from a wait, and so counts too.
    """
    nodes = list(walk(region))
    if peers is Peers.THREADS and not any(map(_reads_afresh, nodes)):
        return {}
    used = used_values(region)
    found = {}
    changes = [node for node in nodes if writes(node) and node.attr.space is not Space.LOCAL]
    # The buffers in which an ordinary read can see a peer's write. See `Peers`.
    watched = {node.attr for node in changes if peers is Peers.BLOCK or node.op.effect is Effect.UPDATE}
    for loop in nodes:
        if not is_source_loop(loop):
            continue
        inside = list(walk(loop.regions[0]))
        observations = _observations(inside, used) if peers is not Peers.BLOCK else []
        if observations and loop.op is ops.FOR:
            may_end_early = any(node.op in (ops.BREAK, ops.LEAVE) for node in inside)
            observations = _polling(loop, observations) if may_end_early else []
        if peers is not Peers.THREADS and loop.op is ops.LOOP:
            reads = [
                node for node in inside if node.op.effect in ops.ACCESSES and node in used and node.attr in watched
            ]
            if peers is Peers.BLOCK:
                observations += _repeated_without_barrier(loop, reads)
            else:
                observations += [read for read in reads if read.op is ops.LOAD]
        if observations:
            found[loop] = observations
    return found


def has_polling_loop(region: Region) -> bool:
    """Returns whether some loop repeats the very same observation in each trip, so that it almost surely waits."""
    return any(_polling(loop, observations) for loop, observations in waiting_loops(region).items())


def may_communicate(nodes: list[Node]) -> bool:
    """Returns whether the nodes, which may come from several functions, could be part of a loop that waits."""
    used_atomics = {arg for node in nodes for arg in node.args if arg.op.effect is Effect.UPDATE}
    if any(node.op in (ops.VOLATILE_LOAD, ops.GRID_FENCE) for node in nodes):
        return True
    return any(atomic.attr.space is not Space.LOCAL and not _draws_ticket(atomic) for atomic in used_atomics)


def _reads_afresh(node: Node) -> bool:
    """Returns whether a node can make another thread's write visible: a volatile load, an atomic or a grid fence.

    Shared memory does not count, since the threads of a block are sure to run together.
    """
    if node.op is ops.VOLATILE_LOAD or node.op.effect is Effect.UPDATE:
        return node.attr.space is not Space.SHARED
    return node.op is ops.GRID_FENCE


def _observations(inside: list[Node], used: Container[Node]) -> list[Node]:
    """Returns the observations among the nodes of a loop. A read counts only if its value is used.

    A counter that the loop only draws tickets from is left out, since it advances without any other thread.
    """
    fresh = [node for node in inside if _reads_afresh(node)]

    def only_counts(node: Node) -> bool:
        return _draws_ticket(node) and all(other.op is node.op for other in fresh if other.attr is node.attr)

    return [node for node in fresh if (node in used or node.op is ops.GRID_FENCE) and not only_counts(node)]


def _draws_ticket(node: Node) -> bool:
    """Returns whether a node is like `atomic_add(counter, 1)`, which gives a new number each time."""
    return node.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB) and node.args[-1].op is ops.CONST and bool(node.args[-1].attr)


def _polling(loop: Node, observations: list[Node]) -> list[Node]:
    """Returns the observations that poll. An atomic polls only if its operands are the same in every trip."""
    written = {node.attr for node in walk([loop]) if writes(node)}

    def is_invariant(node: Node) -> bool:
        return node.op.effect is Effect.POSITION or (node.op is ops.LOAD and node.attr not in written)

    changing = varying_values(loop.regions[0], [loop], is_invariant)
    return [node for node in observations if node.op.effect is not Effect.UPDATE or changing.isdisjoint(node.args)]


def _repeated_without_barrier(loop: Node, reads: list[Node]) -> list[Node]:
    """Returns the reads that a loop repeats without a barrier, which would let the block's other threads run.

    A plain load counts only if it reads the same cell in every trip.
    """
    if any(node.op is ops.BLOCK_BARRIER for node in loop.regions[0]):
        return []
    changing = varying_values(loop.regions[0], (), lambda node: node.op.effect is Effect.POSITION)
    return [read for read in reads if read.op is not ops.LOAD or changing.isdisjoint(read.args)]
