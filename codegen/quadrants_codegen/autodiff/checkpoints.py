"""Binomial checkpointing: gives the reverse sweep a loop's state at each trip, last trip first, in fixed memory.

If the loop is short enough, its forward sweep saves the state of every trip. Otherwise the reverse sweep runs trips
again from the nearest saved state, and saves new states on the way, spaced as in Griewank's binomial checkpointing.
With room for c states, r more forward runs suffice for (c + r choose r) trips.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, i32, i64

# A loop gets at least this many saved states, even if they exceed its room.
_LEAST_STATES = 6


@contextmanager
def each_cell(b: Builder, array: Buffer) -> Iterator[list[Node]]:
    """Opens a nest of loops over all the cells of a local array, and yields their indices."""
    with ExitStack() as loops:
        bounds = ((const(i32, 0), const(i32, size)) for size in array.shape)
        yield [loops.enter_context(b.nested(ops.FOR, each, hints=(Hint.BOOKKEEPING,))) for each in bounds]


def copy_cells(b: Builder, source: Buffer, goal: Buffer, row: Sequence[Node] = ()) -> None:
    """Emits a copy between two local arrays. If one has an extra first axis, `row` is the index along that axis."""
    with each_cell(b, min(source, goal, key=lambda array: len(array.shape))) as indices:
        first, second = ([*row, *indices] if len(array.shape) > len(indices) else indices for array in (source, goal))
        b.store(goal, b.load(source, first), second)


class Checkpoints:
    """The saved states of one serial loop, and the code that saves and restores them.

    The *state* is the variables that the loop changes and that the reverse of a trip reads.
    """

    def __init__(self, b: Builder, state: Sequence[Buffer], room: int, most_trips: int | None) -> None:
        """`room` is in bytes. `most_trips` is None if the number of trips is known only at run time."""
        self.b = b
        size = sum(variable.cells * variable.type.size for variable in state)
        self.saves_every_trip = most_trips is not None and most_trips <= max(room // size, _LEAST_STATES)
        if self.saves_every_trip:
            self.count = max(most_trips or 0, 1)
        else:
            # Each state then also needs the number of its trip.
            self.count = max(room // (size + i64.size), _LEAST_STATES)
        self.stacks: Mapping[Buffer, Buffer] = {
            variable: Buffer(f"{variable.name}.saved", variable.type, Space.LOCAL, (self.count, *variable.shape))
            for variable in state
        }
        # For each saved state, the trip that begins with it.
        self.trips = Buffer("saved_trips", i64, Space.LOCAL, (self.count,))
        # The row of the latest saved state that is still needed.
        self.top = Buffer("top", i32, Space.LOCAL)

    def _save(self, row: Node) -> None:
        for variable, stack in self.stacks.items():
            copy_cells(self.b, variable, stack, [row])

    def _restore(self, row: Node) -> None:
        for variable, stack in self.stacks.items():
            copy_cells(self.b, stack, variable, [row])

    def begin_trip(self, trip: Node) -> None:
        """Emits the start of a trip in the forward sweep, which saves the state if there is still room."""
        b = self.b
        if self.saves_every_trip:
            self._save(b.cast(trip, i32))
        else:
            with b.when(b(ops.LT, trip, self.count)):
                self._save(b.cast(trip, i32))

    def begin_reverse(self) -> None:
        """Emits the start of the reverse sweep. Recomputation begins with only the state of the first trip."""
        if not self.saves_every_trip:
            self.b.store(self.top, 0)
            self.b.store(self.trips, 0, [const(i32, 0)])

    def go_to(self, goal: Node, total: Node, run_trip: Callable[[Node], None]) -> None:
        """Emits code that restores the state at the start of trip `goal`, in a loop that has made `total` trips.

        `run_trip` emits one trip of the loop, given its number.
        """
        b = self.b
        if self.saves_every_trip:
            return self._restore(b.cast(goal, i32))
        with b.nested(ops.IF, (b(ops.LT, self.count, total),), hints=(Hint.RARE,)) as branch:
            self._recompute(Term(b, goal), run_trip)
        with b.otherwise(branch):
            self._restore(b.cast(goal, i32))

    def _recompute(self, goal: Term, run_trip: Callable[[Node], None]) -> None:
        """Emits a run from the latest saved state to trip `goal`, which saves further states while there is room."""
        b = self.b

        def top() -> Term:
            return Term(b, b.load(self.top))

        self._restore(top().node)
        reached = b.variable("reached", b.load(self.trips, [top().node]))
        with b.loop():
            start = Term(b, b.load(reached))
            b.exit_if(start.eq(goal).node)
            free = self.count - 1 - top()
            stop = start + self._step(goal - start, free)
            with b.count(start.node, stop.node) as trip:
                run_trip(trip)
            b.store(reached, stop.node)
            with b.when((free > 0).node):
                b.store(self.top, (top() + 1).node)
                b.store(self.trips, stop.node, [top().node])
                self._save(top().node)
        # If the latest saved state is the goal's own, the earlier trips that follow cannot use it, so free its row.
        b.store(self.top, (top() - goal.eq(Term(b, b.load(self.trips, [top().node]))).cast(i32)).node)

    def _step(self, gap: Term, free: Term) -> Term:
        """Returns how many of the `gap` trips before the goal to run before saving a state, with `free` rows left.

        The emitted loop finds the least number of runs r for which the reach, (free + r choose r), covers the gap. The
        step is the part of the gap that r - 1 runs can cover, which is the fraction r / (free + r).
        """
        b, length, room = self.b, gap.cast(f32), free.cast(f32)
        runs, reach = b.variable("runs", const(f32, 1)), b.variable("reach", (room + 1).node)
        with b.nested(ops.LOOP, hints=(Hint.BOOKKEEPING,)):
            b.exit_if((free.eq(0) | (Term(b, b.load(reach)) >= length)).node)
            more = Term(b, b.load(runs)) + 1
            b.store(runs, more.node)
            b.store(reach, (Term(b, b.load(reach)) * (room + more) / more).node)
        count = Term(b, b.load(runs))
        step = (length * count / (room + count)).cast(i64)
        return free.eq(0).select(gap, step.apply(ops.MIN, step.apply(ops.MAX, step, 1), gap))
