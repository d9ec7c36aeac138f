"""The ops that only the CPU has.

A task is a program for each *worker*, which is a thread of the pool. A shared buffer belongs to one worker.
"""

from dataclasses import dataclass

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, LoopPlan, Word
from quadrants_codegen.ir.nodes import Node, Region, parallel_loop
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import i64, u1, void

LONGEST_ROW = 1 << 12
MOST_LANES = 32


@dataclass(frozen=True)
class Row(LoopPlan):
    """The `attr` of a `for` over at most `LONGEST_ROW` iterations that may run in any order, as a parallel loop's.

    With no `widths` it is scalar. Otherwise it takes several iterations a step, as lanes: the last width under a mask,
    and the first, if there are two, where every lane is active. In such a row an atomic that is not within
    `each_lane` is done once for all lanes.
    """

    widths: tuple[int, ...] = ()
    why_scalar: str | None = None  # Why it must stay scalar.
    likely_extents: tuple[tuple[Word, int], ...] = ()  # 3, for an array that is indexed as `x[i, 0]` to `x[i, 2]`.
    is_forced: bool = False  # Whether the program has asked for lanes, whatever they cost.
    allows_inner_lanes: bool = False  # Whether a loop within it may get lanes, if it does not.
    has_full_steps_only: bool = False  # Whether its length is a positive multiple of its one width.
    is_inner: bool = False  # Whether it is a loop of the program's, within an iteration. It may then have any length.


@dataclass(frozen=True)
class WorkQueue:
    length: Buffer
    columns: tuple[Buffer, ...]


# (iterations): how many workers may run the loop, whose Plan is the attribute.
FORK = Op("fork", Effect.ACTION, 1, result=i64, attribute=(LoopPlan,))
POOL = Op("pool", Effect.ACTION, result=i64, attribute=(str,))  # Calls the pool's function of that name.

# (since): may let other threads have the core, and other launches have this one's arrays. The operand is 0 in a loop's
# first `wait`, and then the result of the one before: the time at which the loop began to wait.
WAIT = Op("wait", Effect.ACTION, 1, result=i64)

# (begin, end, value): gives the shared buffer `attr[0]` those cells, each with that value, and returns `end`. If there
# are none, or there is no memory for them, the buffer becomes another name for `attr[1]`, and the result is `begin`.
ALLOCATE = Op("allocate", Effect.ACTION, 3, result=i64, attribute=(tuple,))

# (first, last): along the first axis of the array `attr`, the loop's accumulations stay within these indices, and its
# other accesses outside them. With the hint USUAL_BOUND, it has no other accesses, and a few go past the last index.
ACCUMULATION_RANGE = Op("accumulation_range", Effect.ACTION, 2, result=void, attribute=(Buffer,))

BURN = Op("burn", Effect.ACTION, 1, result=void)  # (fuel): calls the pool's safepoint if that uses up the fuel.
FIRST_ACTIVE = Op("first_active", Effect.ACTION, 1)  # The operand of the first active lane, for every lane.
# Whether the waterfall loops of the steps so far have kept so few lanes active that scalar code would have been faster.
WERE_LANES_IDLE = Op("were_lanes_idle", Effect.ACTION, 0, result=u1)
ROW_END = Op("row_end", Effect.POSITION, 0)  # Where the last index of the parallel loop stops in this row.
EACH_LANE = Op("each_lane", Effect.REGION, 0, result=void, regions=1)  # Runs it for one active lane after another.
# (offset, values): adds the values to consecutive cells of a worker's own array. It stands directly in an `each_lane`.
ADD_RUN = Op("add_run", Effect.ACTION, result=void, attribute=(Buffer,))
PUSH = Op("push", Effect.ACTION, result=void, attribute=(WorkQueue,))  # Each active lane appends the operands.


def is_row(node: Node) -> bool:
    return node.op is ops.FOR and isinstance(node.attr, Row)


def row_of(task: Region) -> Node | None:
    loop = parallel_loop(task)
    return next(filter(is_row, loop.regions[0]), None) if loop else None
