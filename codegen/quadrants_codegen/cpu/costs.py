"""Rough estimates of how long scalar code takes, in units of one simple instruction.

They decide the size of chunks, the placing of safepoints and whether to unroll. The vectoriser's own cost model, in
`lanes/cost_model.py`, builds on them.
"""

import itertools
from typing import NamedTuple

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.cpu.ops import LONGEST_ROW, MOST_LANES
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, walk
from quadrants_codegen.ir.ops import Effect

ATOMIC_COST = 40
_SHORT_LOOP = 1 << 14  # A loop whose total cost is known to be below this counts as straight-line code.
SHORT_ARM = 12  # An arm that costs at most this is cheaper to run than to test for.
_PIECE = 1 << 20  # The most work between two of the pool's safepoints.

DIVISIONS = (ops.FLOOR_DIV, ops.FLOOR_MOD, ops.TRUNC_DIV, ops.TRUNC_MOD, ops.QUOTIENT)
_WEIGHTS = {
    **dict.fromkeys((ops.DIV, ops.SQRT, ops.RSQRT), 8),
    **dict.fromkeys(DIVISIONS, 14),
    **dict.fromkeys(ops.TRANSCENDENTALS, 30),
    ops.CALL: 1000,
}


def weight(node: Node) -> float:
    """Returns the cost of one node for one lane, not counting the node's regions."""
    if node.op in DIVISIONS and node.args[1].op is ops.CONST:
        # A division by a power of two becomes a shift, and one by any other constant becomes a multiplication.
        return 1 if int(node.args[1].attr).bit_count() == 1 else 5
    if node.op.effect not in ops.ACCESSES:
        return _WEIGHTS.get(node.op, 1)
    if node.attr.is_slot:
        return 0
    return ATOMIC_COST if node.op.effect is Effect.UPDATE and node.attr.space is not Space.SHARED else 2


def is_short_and_pure(region: Region, most: float = SHORT_ARM) -> bool:
    """Returns whether a region can be executed speculatively, which saves testing whether any lane needs it.

    The region must cost at most `most`, and have no effect other than on slots and by exits.
    """
    total = 0.0
    for node in walk(region):
        total += weight(node)
        is_local = node.op.effect in ops.ACCESSES and node.attr.is_slot
        if total > most or not (is_local or node.op is ops.IF or node.op.effect in (Effect.PURE, Effect.EXIT)):
            return False
    return True


def piece_length(cost: float) -> int:
    """Returns how many iterations of this cost may run between two safepoints, so that Ctrl-C is noticed soon.

    The result is a multiple of the widest vector step.
    """
    return max(1, min(LONGEST_ROW, int(_PIECE / (cost + 1))) // MOST_LANES) * MOST_LANES


def trip_count(loop: Node) -> int | None:
    """Returns an upper bound on how often a node runs its region, or None if no bound is known.

    Compare-and-swap loops and waterfall loops count as one trip, since they seldom repeat.
    """
    if loop.op is ops.LOOP and Hint.OVER_LANES in loop.hints:
        return MOST_LANES
    if loop.op is ops.LOOP:
        return None if {Hint.ONCE, Hint.RETRY, Hint.WATERFALL}.isdisjoint(loop.hints) else 1
    if loop.op is not ops.FOR:
        return 1
    begin, end = loop.args
    forms = LinearForms()
    # `range(max(i - 1, 0), min(i + 2, n))` is no longer than `range(i - 1, i + 2)`.
    begins = [forms[value] for value in (begin.args if begin.op is ops.MAX else [begin])]
    ends = [forms[value] for value in (end.args if end.op is ops.MIN else [end])]
    lengths = [max(0, b.constant - a.constant) for a, b in itertools.product(begins, ends) if a.terms == b.terms]
    return min(lengths, default=None)


class Cost(NamedTuple):
    """The estimated cost of a region."""

    straight: float  # The cost of one pass through the region, not counting its long loops.
    is_bounded: bool  # Whether the region has no long loops.


class Costs:
    """An estimator of costs, which also collects the *long loops*: those whose cost is unknown or large."""

    def __init__(self) -> None:
        self.long_loops: dict[Node, Cost] = {}  # Each long loop that `of` has met, with the cost of its body.

    def of(self, region: Region) -> Cost:
        """Returns the cost of a region, without its rare branches, and records its long loops."""
        total = 0.0
        is_bounded = True
        for node in region:
            total += weight(node)
            if Hint.RARE in node.hints:
                continue
            for inner in node.regions:
                cost = self.of(inner)
                # A loop over the lanes counts once, since these costs are for one lane.
                is_loop = node.op in (ops.LOOP, ops.FOR) and Hint.OVER_LANES not in node.hints
                trips = trip_count(node) if is_loop else 1
                if trips is None or (trips > 1 and (trips * (cost.straight + 1) > _SHORT_LOOP or not cost.is_bounded)):
                    self.long_loops[node] = cost
                    is_bounded = False
                else:
                    total += trips * cost.straight
                    is_bounded &= cost.is_bounded
        return Cost(total, is_bounded)
