"""The ops that only the CPU has, and their attributes. The ops on vectors are in `lanes/ops.py`.

A lowered task is a program that each worker runs. In it, a buffer in the shared space belongs to one worker, and is
shared only by the iterations that this worker runs.
"""

from dataclasses import dataclass

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, LoopPlan, Word
from quadrants_codegen.ir.nodes import Node, Region, parallel_loop
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import i64, u1, void

LONGEST_ROW = 1 << 12  # The most iterations in a piece, and so in a row.
MOST_LANES = 32  # The width of the widest vector step.


@dataclass(frozen=True)
class Row(LoopPlan):
    """The attribute of a `for` loop whose iterations may run in any order, as those of a parallel loop may.

    A row has at most `LONGEST_ROW` iterations, unless it is an inner row. Without `widths`, it is scalar. Otherwise
    each vector step runs several iterations, one in each lane. The last width is that of the masked steps. If there are
    two, the first is that of the full steps, in which every lane is active. In a vectorised row, an atomic outside
    `each_lane` is done once for all lanes.
    """

    widths: tuple[int, ...] = ()
    why_scalar: str | None = None  # The reason why the row must stay scalar, or None if vectorising it is legal.
    # Guesses at the last extents of arrays, such as 3 for an array that is indexed as `x[i, 0]` to `x[i, 2]`.
    likely_extents: tuple[tuple[Word, int], ...] = ()
    is_forced: bool = False  # Whether the program has asked for vectorisation, whatever it costs.
    allows_inner_lanes: bool = False  # Whether a loop within the row may be vectorised, if the row itself is not.
    has_full_steps_only: bool = False  # Whether the row's length is a positive multiple of its only width.
    is_inner: bool = False  # Whether the row is a loop of the user's within an iteration. It may then have any length.


@dataclass(frozen=True)
class WorkQueue:
    """A worker's queue of deferred work. It has a slot for its length, and an array for each field of an entry."""

    length: Buffer
    columns: tuple[Buffer, ...]


# fork(iterations) starts the pool on the loop whose `ChunkPlan` is the attribute. It gives the number of workers that
# may run the loop.
FORK = Op("fork", Effect.ACTION, 1, result=i64, attribute=(LoopPlan,))
POOL = Op("pool", Effect.ACTION, result=i64, attribute=(str,))  # Calls the pool's function `qd_<attribute>`.

# wait(since) may yield the core to other threads, and this launch's arrays to other launches. It gives the time at
# which the loop began to wait. The operand is 0 in a loop's first `wait`, and after that the result of the previous
# one.
WAIT = Op("wait", Effect.ACTION, 1, result=i64)

# allocate(begin, end, value) gives the shared buffer `attr[0]` the cells from `begin` to `end`, fills them with
# `value`, and gives `end`. If the range is empty or there is no memory, the buffer becomes an alias of `attr[1]`, and
# the result is `begin`.
ALLOCATE = Op("allocate", Effect.ACTION, 3, result=i64, attribute=(tuple,))

# accumulation_range(first, last) declares that, along the first axis of the array `attr`, the loop's accumulations stay
# within these indices and its other accesses stay outside them. With the hint USUAL_BOUND, the loop has no other
# accesses to the array, and a few accumulations may go past `last`.
ACCUMULATION_RANGE = Op("accumulation_range", Effect.ACTION, 2, result=void, attribute=(Buffer,))

# burn(fuel) uses up that much fuel, and calls the pool's safepoint if none is left (see `emitter.py`).
BURN = Op("burn", Effect.ACTION, 1, result=void)
FIRST_ACTIVE = Op("first_active", Effect.ACTION, 1)  # Gives every lane the first active lane's operand.
# Gives whether the divergent loops of the vector steps so far have kept so few lanes active that scalar code would have
# been faster.
WERE_LANES_IDLE = Op("were_lanes_idle", Effect.ACTION, 0, result=u1)
# Gives the value at which the parallel loop's last index stops in this row.
ROW_END = Op("row_end", Effect.POSITION, 0)
# Runs its region as scalar code, for one active lane after another.
EACH_LANE = Op("each_lane", Effect.REGION, 0, result=void, regions=1)
# add_run(offset, values...) adds the values to consecutive cells of a worker's own array. It stands directly in an
# `each_lane`.
ADD_RUN = Op("add_run", Effect.ACTION, result=void, attribute=(Buffer,))
# Each active lane appends the operands to the queue, as one entry.
PUSH = Op("push", Effect.ACTION, result=void, attribute=(WorkQueue,))


def is_row(node: Node) -> bool:
    return node.op is ops.FOR and isinstance(node.attr, Row)


def row_of(task: Region) -> Node | None:
    """Returns the row of a task's parallel loop, or None if the task has no parallel loop or no row yet."""
    loop = parallel_loop(task)
    return next(filter(is_row, loop.regions[0]), None) if loop else None
