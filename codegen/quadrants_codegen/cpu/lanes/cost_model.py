"""The vectoriser's cost model: estimates whether a row is faster when vectorised, and chooses its widths.

Costs are in simple scalar instructions. They need only tell the loops that gain from those that lose, and
`benchmarks/cost_model.py` fits `Weights` to measurements for that purpose.

An inner loop is *data-dependent* if its bounds are not known at the launch, as those of a loop over a particle's
neighbours are not. The model assumes that such a loop is short.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.analysis.uniformity import is_known_at_launch, origins
from quadrants_codegen.cpu.costs import DIVISIONS, trip_count, weight
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.latency import recurrence
from quadrants_codegen.cpu.lanes.reductions import find_reductions
from quadrants_codegen.cpu.lanes.spans import expand_offset, find_runs, find_spans, is_evenly_spaced
from quadrants_codegen.cpu.ops import EACH_LANE, MOST_LANES, PUSH, is_row
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, is_source_loop, used_values, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import i64, void


@dataclass(frozen=True)
class Weights:
    """The model's parameters. Each is a cost, unless its comment says otherwise."""

    # An op on one register. It is below 1, since scalar code also spends instructions on addresses and spills.
    vector_op: float = 0.67
    step: float = 5.1  # Counting and branching, in each step of a row.
    misprediction: float = 3.4  # On average, a scalar branch whose direction differs between iterations.
    divergent_branch: float = 4.9  # Making the masks of a branch's arms, and testing whether each arm is needed.
    rare_branch: float = 4  # For each lane, spilling vectors for a rare arm, which is scalarised.
    shuffle: float = 3.4  # Each further cell in the stride of a wide access.
    most_shuffles: float = 1.8  # For each lane, the cap on the cost of those shuffles.
    value_move: float = 0.87  # Extracting one lane's value from a vector, or inserting it.
    spaced_access: float = 2.4  # For each lane, a gather of evenly spaced cells.
    address_move: float = 6.3  # Extracting one lane's address from a vector.
    cycle: float = 2.6  # Each cycle for which a trip of a loop waits for the previous trip.
    loop_exit: float = 24  # Leaving an inner loop of unknown length, which is often mispredicted.
    inner_row: float = 32  # Starting a vectorised inner loop, and combining its lanes' sums at its end.
    scalarised: float = 2  # Each trip of a loop over the lanes.
    trips: float = 32  # The assumed number of trips of an inner loop whose length is unknown.
    data_dependent_trips: float = 6.9  # The assumed number of trips of a data-dependent loop.
    # These factors say how much longer a divergent loop runs than its average lane needs. A search is a loop that has
    # several exits and follows its own path through memory. Most lanes tend to end it early.
    idle_in_loop: float = 1.5
    idle_in_search: float = 1.9


WEIGHTS = Weights()
LEAST_GAIN = 1.25  # A loop whose estimated speed-up is below this stays scalar.
_LEAST_LOSS = 1.5  # An inner loop is scalarised if vector code for it would be slower by this factor.
# A row of 64-bit values has its width halved, but not to less than this.
_FEWEST_LANES = 4
_LONGEST_WINDOW = 32  # A clamped range whose bound is longer than this is assumed to be much shorter.
_DATA_DEPENDENT_LANES = 8  # The width of a vectorised data-dependent loop.
_DATA_DEPENDENT_LENGTH = 6  # How many of those lanes a step tends to use.
# In vector instructions: the most that interleaving may grow a step to, and the most that is emitted twice.
_SHORT_BODY, _LONG_BODY = 200, 500
# How the probabilities of independent conditions combine.
_LOGIC: dict[ops.Op, Callable[..., float]] = {
    ops.NOT: lambda a: 1 - a,
    ops.AND: lambda a, b: a * b,
    ops.OR: lambda a, b: a + b - a * b,
    ops.SELECT: lambda test, a, b: test * a + (1 - test) * b,
}


class CostEstimate(NamedTuple):
    """The estimated cost of some code, both as scalar code and vectorised."""

    scalar: float  # The cost of one scalar iteration.
    vector: float  # The cost of one vector step at the processor's width.
    scattered: float = 0  # The part of `vector` that is spent on one lane after another.
    saved: float = 0  # What vectorising inner loops saves the scalar code. It has been subtracted from `scalar`.

    def plus(self, other: "CostEstimate", scalar_times: float = 1, vector_times: float = 1) -> "CostEstimate":
        """Returns the sum with another estimate, whose scalar code and vector code run the given numbers of times."""
        return CostEstimate(
            self.scalar + other.scalar * scalar_times,
            self.vector + other.vector * vector_times,
            self.scattered + other.scattered * vector_times,
            self.saved + other.saved * scalar_times,
        )


class CostModel:
    """The estimates for one row, which are computed when the model is created."""

    def __init__(
        self,
        row: Node,
        divergence: Divergence,
        processor: Processor,
        length: int = MOST_LANES,
        has_atomics: bool = True,
    ) -> None:
        """`length` is the row's expected number of iterations. Without `has_atomics`, atomics are plain updates."""
        self.length, self.has_atomics = length, has_atomics
        self.row, self.divergence, self.processor, self.lanes = row, divergence, processor, processor.lanes
        self.spans = find_spans(row, divergence)
        self.runs = find_runs(row, divergence, self.spans)
        # The scattered addresses whose extraction has already been counted.
        self.addresses: set[frozenset[Node]] = set()
        self.used = used_values([row])
        # The nodes that only compute offsets, which cost next to nothing.
        self.addressing = _addressing(row)
        self.slow_loops: set[Node] = set()  # The inner loops that are faster when they are scalarised.
        self.estimate = self.of(row.regions[0])

    @property
    def gain(self) -> float:
        """The estimated speed-up of vector code over scalar code."""
        # The 1 is the scalar loop's own counting, which `step` stands for in vector code.
        return (self.estimate.scalar + 1) * min(self.lanes, self.length) / (self.estimate.vector + WEIGHTS.step)

    def __str__(self) -> str:
        """Describes the estimate, for a remark."""
        share = self.estimate.scattered / max(self.estimate.vector, 1)
        scattered = f", with {share:.0%} of the work on cells that are not side by side" if share >= 0.2 else ""
        return f"an estimated gain of {self.gain:.1f}{scattered}"

    def widths(self) -> tuple[int, ...]:
        """Returns the widths of the row's full steps and of its masked steps.

        A full step may be several registers wide, which LLVM calls interleaving. That hides the latency of dependent
        ops, as long as the values that loops carry still fit in registers. If the body is too long to emit twice, or
        the row too short for full steps, the result has only the width of the masked steps.
        """
        divergence = self.divergence
        nodes = list(walk(self.row.regions[0]))
        # This is the length of a step in instructions. A weight measures time and not length, so it is capped.
        size = sum(self.registers(node) * min(weight(node), 25) for node in nodes if node not in self.addressing)
        size += sum(2 * min(abs(span.stride) - 1, 4) for span in self.spans.values())  # These are the shuffles.
        loops = [self.row, *(node for node in nodes if node.op in ops.LOOPS and trip_count(node) != 1)]
        # This is the most registers that any loop keeps occupied from one trip to the next.
        carried = max(sum(max(1, live.type.bits // 32) for live in self.live_vectors(loop)) for loop in loops)
        lanes = self.lanes
        sizes = [self.registers(node) for node in nodes if node not in self.addressing]
        if sizes.count(2) > sizes.count(1) and lanes > _FEWEST_LANES:  # Most values have 64 bits.
            lanes = lanes // 2
            size = size / 2
            carried = carried // 2
        # `most` limits how many registers wide a full step is. The wider a step is, the more lanes are idle in a
        # divergent loop. Work that is done lane by lane gains nothing from a wider step either.
        most = 2 if any(map(divergence.diverges, loops[1:])) else 4
        if self.estimate.scattered > self.estimate.vector / 3:
            most = 1
        # The polynomial of a transcendental function is a long chain, which only a second vector can overlap.
        has_chains = any(node.op in ops.TRANSCENDENTALS and divergence.stride(node) != 0 for node in nodes)
        longest = {4: _SHORT_BODY, 2: _SHORT_BODY * (3 if has_chains else 1)}
        # The other registers are left for temporary values.
        room = self.processor.registers * 5 // 8
        fits = (n for n in (4, 2) if n <= most and n * size <= longest[n] and n * carried <= room)
        width = min(lanes * next(fits, 1), MOST_LANES, _power_of_two_within(self.length))
        width, lanes = min(width, divergence.shortest_period), min(lanes, divergence.shortest_period)
        # Only full steps use the assumptions, so a row that has any is worth much more code.
        is_worth_twice = size <= _LONG_BODY * (10 if divergence.assumed else 1)
        return (width, lanes) if is_worth_twice and width >= lanes else (lanes,)

    def live_vectors(self, loop: Node) -> list[Buffer | Node]:
        """Returns the varying slots and values that stay in registers throughout a loop."""
        divergence = self.divergence
        inside = dict.fromkeys(walk([loop]))
        slots = {node.attr for node in inside if node.op.effect in ops.ACCESSES and node.attr in divergence.slots}
        values = {arg for node in inside for arg in node.args if arg not in inside and divergence.stride(arg) is None}
        return [*(slot for slot in slots if divergence.outlives(slot, loop)), *values]

    def registers(self, node: Node) -> float:
        """Returns how many vector registers a node fills at the processor's width.

        A scalar node counts as half of one.
        """
        if self.divergence.stride(node) is not None and node.op is not ops.STORE:
            return 0.5
        type = node.attr.type if node.op is ops.STORE else node.type
        # A comparison gives a u1, which counts as one register. A narrowing cast fills as many as its operand does.
        return max([type.bits, *(arg.type.bits for arg in node.args[-1:])]) / 32 if type.bits > 1 else 1

    def of(self, region: Region) -> CostEstimate:
        """Returns the estimate for a region."""
        total = CostEstimate(0, 0)
        for node in region:
            if Hint.WATERFALL in node.hints:  # Scalar code has no waterfall loop, and the lanes are assumed to agree.
                total = total.plus(self.of(node.regions[0])).plus(CostEstimate(-1.5, 3))
            elif node.op is EACH_LANE:
                total = total.plus(self.scalarised(node, self.of(node.regions[0])))
            elif node.op is ops.IF:
                total = total.plus(self.branch(node))
            else:
                total = total.plus(self.loop(node) if node.op in ops.LOOPS else self.single(node))
        return total

    def branch(self, node: Node) -> CostEstimate:
        """Returns the estimate for an `if`.

        Scalar code runs one arm, and vector code runs both if the branch diverges.
        """
        diverges = self.divergence.stride(node.args[0]) != 0
        if Hint.CHECK in node.hints:
            return CostEstimate(0.5, 1)
        if Hint.RARE in node.hints:
            return CostEstimate(0.5, WEIGHTS.rare_branch * self.lanes if diverges else 1)
        # Scalarised code runs only for the lanes that pass the test, so its cost depends on how many do.
        if [inner.op for inner in node.regions[0]] == [EACH_LANE]:
            chance = _chance(node.args[0], {})
            return CostEstimate(1, 1).plus(self.of(node.regions[0]), chance, chance)
        arms = node.regions[:1] if Hint.IS_PLAIN in node.hints else node.regions  # Real atomics are not expected.
        # An exit counts as predictable, since `loop_exit` has the cost of mispredicting it.
        is_predictable = not diverges or node in self.divergence.exiting
        scalar = 1 if is_predictable else WEIGHTS.misprediction
        total = CostEstimate(scalar, WEIGHTS.divergent_branch if diverges else 1)
        for arm in map(self.of, arms):
            if diverges:  # Work that is done lane by lane is done only for the lanes that take the arm.
                arm = arm._replace(vector=arm.vector - arm.scattered / 2, scattered=arm.scattered / 2)
            total = total.plus(arm, 1 / len(arms), 1 if diverges else 1 / len(arms))
        return total

    def loop(self, node: Node) -> CostEstimate:
        """Returns the estimate for an inner loop, and adds the loop to `slow_loops` if it should be scalarised."""
        # Each trip also counts and branches.
        body = self.of(node.regions[0]).plus(CostEstimate(2, 2))
        trips: float | None = likely_trips(node)
        leaving = 0 if trips else WEIGHTS.loop_exit
        if not trips:
            trips = WEIGHTS.data_dependent_trips if node.op is ops.FOR and is_data_dependent(node) else WEIGHTS.trips
        inner_gain = self.inner_gain(node, trips)
        # A trip lasts at least as long as its loop-carried dependence, in vector code too.
        if inner_gain == 1 and trips > 1:
            waiting = WEIGHTS.cycle * recurrence(node, self.divergence.scopes)
            body = body._replace(scalar=max(body.scalar, waiting), vector=max(body.vector, waiting))
        idle = 1.0
        if self.divergence.diverges(node) and trips > 1 and not self.is_sliding_window(node):
            is_search = _count_exits(node) > 1 and body.scattered > 0
            idle = WEIGHTS.idle_in_search if is_search else WEIGHTS.idle_in_loop
        total = CostEstimate(leaving, leaving).plus(body, trips, trips * idle)
        if is_source_loop(node) and self.scalarised(node, total).vector * _LEAST_LOSS < total.vector:
            self.slow_loops.add(node)
        # The scalar alternative is not wholly scalar, since this loop may be vectorised in it. That lowers its cost.
        saved = max(0, (total.scalar - leaving) * (1 - 1 / inner_gain) - WEIGHTS.inner_row)
        return total.plus(CostEstimate(-saved, 0, 0, saved))

    def is_sliding_window(self, loop: Node) -> bool:
        """Returns whether a loop has one stride in both bounds and no `break`, so all lanes make as many trips."""
        strides = set(map(self.divergence.stride, loop.args))
        return len(strides) == 1 and None not in strides and ops.BREAK not in exits_of(loop.regions[0])

    def scalarised(self, node: Node, code: CostEstimate) -> CostEstimate:
        """Returns the estimate for running a construct lane by lane, given the estimate `code` for the construct.

        Each varying input is stored as a vector, and loaded again by each lane.
        """
        inside = set(walk([node]))
        inputs = sum(self.divergence.stride(value) is None for value in used_values([node]) - inside)
        cost = (code.scalar + code.saved + WEIGHTS.scalarised + inputs / 2) * self.lanes + inputs
        return code._replace(vector=cost, scattered=cost)

    def gain_of_llvm(self) -> float:
        """Returns the speed-up that LLVM's vectoriser would reach on the row.

        LLVM takes no loop with gathers or branches. It also gains nothing on a data-dependent sum, which is short,
        since its vector code takes 32 trips at a time.
        """
        has_branches = any(node.regions or node.op in ops.TRANSCENDENTALS for node in self.row.regions[0])
        only_sums = not any(node.op is ops.STORE and node.indices for node in self.row.regions[0])
        is_simple = not (self.estimate.scattered or has_branches or (only_sums and is_data_dependent(self.row)))
        return max(1, self.gain) if is_simple else 1

    def inner_gain(self, loop: Node, trips: float) -> float:
        """Returns the speed-up that an inner loop would get if the row stayed scalar.

        The loop would then be vectorised by `vectorise_inner.py`, or by LLVM.
        """
        if (totals := find_reductions(loop, self.divergence.scopes, may_store=True)) is not None:
            inner = inner_model(loop, totals, self.processor)
            return max(1, inner.gain) if is_row(self.row) and self.row.attr.allows_inner_lanes else inner.gain_of_llvm()
        body = list(walk(loop.regions[0]))
        carries = recurrence(loop, self.divergence.scopes) or any(
            n.op is ops.STORE and n.attr.is_slot and self.divergence.outlives(n.attr, loop) for n in body
        )
        if loop.op is not ops.FOR or carries or any(n.op in ops.LOOPS or n.op.effect is Effect.EXIT for n in body):
            return 1
        atomics = [n for n in body if n.op.effect is Effect.UPDATE]
        if not atomics and trips < 2 * self.lanes:
            return 1
        inner = CostModel(loop, Divergence([loop], loop), self.processor, has_atomics=self.has_atomics)
        # An atomic on a private copy is about to become a plain update, so our own vectoriser can still take the loop.
        return max(1, 0.8 * (inner.gain if atomics else inner.gain_of_llvm()))

    def single(self, node: Node) -> CostEstimate:
        """Returns the estimate for a node that has no regions."""
        if node.op is PUSH:
            return CostEstimate(2 * len(node.args) + 1, 4 * len(node.args) + 4)
        if node in self.addressing:
            return CostEstimate(0.5 if self.divergence.stride(node) is None else 0, 0)
        if node.op.effect in ops.ACCESSES and not node.attr.is_slot:
            return self.access(node)
        scalar = weight(node)
        if self.divergence.stride(node) == 0 and node.op.effect is Effect.PURE:
            return CostEstimate(scalar / 4, scalar / 4)  # A uniform op is often hoisted.
        if node.op in DIVISIONS and scalar > 1:
            if node.type.bits == 64:  # The division is done lane by lane.
                return CostEstimate(scalar, (scalar + 2 * WEIGHTS.value_move) * self.lanes)
            # The division is done in f64 (see `StepValues.quotient`).
            return CostEstimate(scalar, 3 * scalar)
        # Most processors build a vector product of 64-bit integers from several of 32 bits.
        is_long_product = node.op is ops.MUL and node.type.is_integer and node.type.bits == 64
        instructions = scalar * self.registers(node) * (4 if is_long_product else 1)
        return CostEstimate(scalar, instructions * WEIGHTS.vector_op)

    def access(self, node: Node) -> CostEstimate:
        """Returns the estimate for an access to an array."""
        scalar = weight(node)
        lanes = self.lanes
        if node.op.effect is Effect.UPDATE and (node.attr.space is Space.SHARED or not self.has_atomics):
            # The atomic becomes a load, an op and a store.
            scalar = 3
        stride = self.divergence.stride(node.args[0]) if node.indices else 0
        if span := self.spans.get(node):
            shuffles = min(WEIGHTS.shuffle * (abs(span.stride) - 1), WEIGHTS.most_shuffles * lanes)
            return CostEstimate(scalar, node.attr.type.size / 4 * (2 + shuffles))
        if stride == 1 and node.attr.space is Space.SHARED:
            return CostEstimate(scalar, scalar * self.registers(node))
        if stride == 0 and (node.op is ops.LOAD or node.attr.space is Space.LOCAL):
            return CostEstimate(scalar, scalar)
        if stride == 0 and node.op.combines and node not in self.used:
            # The lanes are reduced first, and one atomic applies the result.
            return CostEstimate(scalar, scalar + 8)
        cost = lanes * self.scattered_access(node, scalar)
        return CostEstimate(scalar, cost, cost)

    def scattered_access(self, node: Node, scalar: float) -> float:
        """Returns the cost of a gather or a scatter for each lane.

        `scalar` is the cost of the access in scalar code.
        """
        _, terms = expand_offset(node.args[0])
        # These are the terms that must be extracted from a vector. Accesses with the same terms share that work.
        address = frozenset(term for term in terms if not is_evenly_spaced(term, self.divergence))
        shared_by = len(self.runs[node].members) if node in self.runs else 1
        if not address and node.op is ops.LOAD:
            return WEIGHTS.spaced_access / shared_by
        cost = (scalar + WEIGHTS.value_move) / shared_by
        if not address or address not in self.addresses:
            self.addresses.add(address)
            cost += WEIGHTS.address_move
        return cost


def _power_of_two_within(number: int) -> int:
    """Returns the largest power of two that is at most `number`."""
    return 1 << (number.bit_length() - 1)


def _chance(condition: Node, known: dict[Node, float]) -> float:
    """Returns a guess at the probability of a condition, and memoises the guesses in `known`.

    Two integers are seldom equal, as an index is seldom at an edge.
    """
    if condition.op in (ops.EQ, ops.NE) and condition.args[0].type.is_integer:
        return 0.02 if condition.op is ops.EQ else 0.98
    if condition.op is ops.CONST:
        return float(condition.attr)
    # Results are memoised, since an `or` names its first operand twice.
    if condition.op in _LOGIC and condition not in known:
        known[condition] = _LOGIC[condition.op](*(_chance(arg, known) for arg in condition.args))
    return known.get(condition, 0.5)


def _count_exits(loop: Node) -> int:
    """Returns the number of ways to leave a trip or the loop, not counting failed checks.

    An unknown bound counts as one.
    """
    count = sum(1 for node in loop.regions[0] if exits_of([node]) and Hint.CHECK not in node.hints)
    if loop.op is ops.FOR and trip_count(loop) is None:
        count += 1
    return count


def likely_trips(loop: Node) -> int | None:
    """Returns a loop's likely number of trips, or None if that is unknown.

    A range that is clamped to both ends of an array is probably much shorter than the array, so a long bound of that
    kind is ignored.
    """
    is_clamped = [bound.op for bound in loop.args] == [ops.MAX, ops.MIN]
    trips = trip_count(loop)
    return None if trips and is_clamped and trips > _LONGEST_WINDOW else trips


def is_data_dependent(loop: Node) -> bool:
    """Returns whether a loop's length depends on the data, and not only on constants and the launch's arguments."""
    return not likely_trips(loop) and not all(map(_is_launch_constant, loop.args))


def _is_launch_constant(bound: Node) -> bool:
    """Returns whether a bound is known at the launch.

    Parameters count as known, since the vector version of a serial loop gets the extents of arrays that way.
    """
    return all(node.op is ops.PARAMETER or is_known_at_launch(node) for node in origins(bound))


def inner_model(loop: Node, totals: Iterable[Buffer], processor: Processor) -> CostModel:
    """Returns the cost model for vectorising an inner loop, which reduces into the slots `totals`."""
    if trips := likely_trips(loop):
        lanes = length = _power_of_two_within(trips)
    elif is_data_dependent(loop):
        lanes, length = _DATA_DEPENDENT_LANES, _DATA_DEPENDENT_LENGTH
    else:
        lanes = length = MOST_LANES
    # These stores stand before the loop, so that the analysis sees that the totals outlive it.
    starts = [Node(ops.STORE, void, (const(total.type, 0),), total) for total in totals]
    return CostModel(loop, Divergence([*starts, loop], loop), replace(processor, most_lanes=lanes), length)


def _addressing(row: Node) -> set[Node]:
    """Returns the nodes that compute 64-bit offsets. They are mostly free, or are counted with their access."""
    found: set[Node] = set()
    pending = [node.args[0] for node in walk([row]) if node.op.effect in ops.ACCESSES and node.indices]
    while pending:
        node = pending.pop()
        if node not in found and node.type is i64 and node.op in (ops.ADD, ops.MUL, ops.CAST):
            found.add(node)
            pending += node.args
    return found
