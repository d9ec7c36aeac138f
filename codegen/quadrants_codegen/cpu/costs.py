"""Roughly how long code takes, in units of one simple instruction."""

import itertools
from typing import NamedTuple

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.cpu.ops import LONGEST_ROW, MOST_LANES
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, walk
from quadrants_codegen.ir.ops import Effect

ATOMIC_COST = 40
_SHORT_LOOP = 1 << 14  # A loop that is known to cost less is counted as straight code.
SHORT_ARM = 12
_PIECE = 1 << 20

DIVISIONS = (ops.FLOOR_DIV, ops.FLOOR_MOD, ops.TRUNC_DIV, ops.TRUNC_MOD, ops.QUOTIENT)
_WEIGHTS = {
    **dict.fromkeys((ops.DIV, ops.SQRT, ops.RSQRT), 8),
    **dict.fromkeys(DIVISIONS, 14),
    **dict.fromkeys(ops.TRANSCENDENTALS, 30),
    ops.CALL: 1000,
}


def weight(node: Node) -> float:
    """Of one node for one lane, without its regions."""
    if node.op in DIVISIONS and node.args[1].op is ops.CONST:
        return 1 if int(node.args[1].attr).bit_count() == 1 else 5
    if node.op.effect not in ops.ACCESSES:
        return _WEIGHTS.get(node.op, 1)
    if node.attr.is_slot:
        return 0
    return ATOMIC_COST if node.op.effect is Effect.UPDATE and node.attr.space is not Space.SHARED else 2


def is_short_and_pure(region: Region, most: float = SHORT_ARM) -> bool:
    """Whether to run a region for no lane at all is harmless, and no slower than to ask whether one needs it."""
    total = 0.0
    for node in walk(region):
        total += weight(node)
        is_local = node.op.effect in ops.ACCESSES and node.attr.is_slot
        if total > most or not (is_local or node.op is ops.IF or node.op.effect in (Effect.PURE, Effect.EXIT)):
            return False
    return True


def piece_length(cost: float) -> int:
    """How many iterations the pool may hand out at once, and still hear soon of a Ctrl-C."""
    return max(1, min(LONGEST_ROW, int(_PIECE / (cost + 1))) // MOST_LANES) * MOST_LANES


def trip_count(loop: Node) -> int | None:
    """At most how often a construct runs its region, if that is known."""
    if loop.op is ops.LOOP and Hint.OVER_LANES in loop.hints:
        return MOST_LANES
    if loop.op is ops.LOOP:
        return None if {Hint.ONCE, Hint.RETRY, Hint.WATERFALL}.isdisjoint(loop.hints) else 1
    if loop.op is not ops.FOR:
        return 1
    forms, (begin, end) = LinearForms(), loop.args
    # `range(max(i - 1, 0), min(i + 2, n))` is no longer than `range(i - 1, i + 2)`.
    begins, ends = (
        map(forms.__getitem__, x.args if x.op is op else [x]) for x, op in ((begin, ops.MAX), (end, ops.MIN))
    )
    lengths = [max(0, b.constant - a.constant) for a, b in itertools.product(begins, ends) if a.terms == b.terms]
    return min(lengths, default=None)


class Cost(NamedTuple):
    straight: float  # Of one pass through a region, leaving out the long loops in it.
    is_bounded: bool  # Whether it has no long loops.


class Costs:
    def __init__(self) -> None:
        self.long_loops: dict[Node, Cost] = {}  # With the cost of the body.

    def of(self, region: Region) -> Cost:
        total, is_bounded = 0.0, True
        for node in region:
            total += weight(node)
            for inner in node.regions if Hint.RARE not in node.hints else ():
                cost = self.of(inner)
                trips = trip_count(node) if node.op in (ops.LOOP, ops.FOR) else 1
                if trips is None or (
                    trips > 1
                    and Hint.OVER_LANES not in node.hints
                    and (trips * (cost.straight + 1) > _SHORT_LOOP or not cost.is_bounded)
                ):
                    self.long_loops[node] = cost
                    is_bounded = False
                else:
                    total += (1 if Hint.OVER_LANES in node.hints else trips) * cost.straight
                    is_bounded &= cost.is_bounded
        return Cost(total, is_bounded)
