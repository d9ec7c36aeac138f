"""Legality for inner loops: finds the loops whose trips depend on each other only through reductions, such as sums."""

from collections.abc import Mapping

from quadrants_codegen.analysis.control import Arm, exits_of
from quadrants_codegen.cpu.costs import trip_count
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.spans import expand_offset
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, accesses, walk, writes
from quadrants_codegen.ir.ops import Effect, Op

_FEWEST_TRIPS = 4
_ALLOWED = (Effect.PURE, Effect.REGION, Effect.EXIT)


def find_reductions(loop: Node, scopes: Mapping[Buffer, tuple[Arm, ...]], may_store: bool) -> dict[Buffer, Op] | None:
    """Returns the slots that an innermost loop reduces into, each with its op, or None if it cannot be vectorised.

    The result is also None for a loop with very few trips, or with neither reductions nor stores. Layouts must be
    lowered. `may_store` says that no two arrays overlap, so that the loop may also store to cells that each trip owns.
    """
    body = list(walk(loop.regions[0]))
    trips = trip_count(loop)
    is_counted = loop.op is ops.FOR and loop.type.bits >= 32 and ops.BREAK not in exits_of(loop.regions[0])
    if not is_counted or (trips is not None and trips < _FEWEST_TRIPS):
        return None
    for node in body:
        is_slot = node.op.effect in ops.ACCESSES and node.attr.is_slot
        is_plain = (node.op is ops.LOAD or (node.op is ops.STORE and may_store)) and node.attr.space is not Space.LOCAL
        if node.op in ops.LOOPS or not (is_slot or is_plain or node.op.effect in _ALLOWED):
            return None
    totals = {}
    found = accesses(loop.regions[0])
    stored = [nodes for array, nodes in found.items() if not array.is_slot and any(map(writes, nodes))]
    if stored and not all(_are_owned(nodes, Divergence([loop], loop)) for nodes in stored):
        return None
    for variable, nodes in found.items():
        # A slot that the loop changes, and that outlives a trip, must be a reduction.
        if variable.is_slot and (loop, 0) not in scopes[variable] and any(node.op is ops.STORE for node in nodes):
            if not (op := _combining_op(variable, nodes, body)):
                return None
            totals[variable] = op
    return totals if totals or stored else None


def _are_owned(nodes: list[Node], divergence: Divergence) -> bool:
    """Returns whether no two trips reach the same cell through these accesses to one array.

    That holds if all offsets have the same linear terms, and their constants lie within one stride of each other.
    """
    if not all(node.indices and divergence.stride(node.args[0]) for node in nodes):
        return False
    constants, sums = zip(*(expand_offset(node.args[0]) for node in nodes))
    is_fixed = divergence.computed_in_step.isdisjoint(sums[0])  # A load may give another value in each trip.
    is_close = max(constants) - min(constants) < abs(divergence.stride(nodes[0].args[0]) or 0)
    return is_fixed and is_close and all(terms == sums[0] for terms in sums)


def _combining_op(variable: Buffer, nodes: list[Node], body: Region) -> Op | None:
    """Returns the op by which a slot is reduced, or None if the slot is not a reduction.

    `nodes` has the loop's accesses to the slot. The slot's value may only flow through that one op, or through selects,
    and back into the slot. A float sum or product must also allow reassociation.
    """
    held = {node for node in nodes if node.op is ops.LOAD}  # The values that hold the running result.
    found: set[Op] = set()
    stored = {node.args[0] for node in nodes if node.op is ops.STORE}
    for node in body:
        positions = [number for number, arg in enumerate(node.args) if arg in held]
        if not positions or (node.op is ops.STORE and node.attr is variable):
            continue
        # `total - x` is a sum, but `x - total` is not.
        if node.op is ops.SUB and positions != [0]:
            return None
        op = ops.ADD if node.op is ops.SUB else node.op
        # The attribute of a float op says whether it has fast math.
        must_keep_order = node.type.is_float and op in (ops.ADD, ops.MUL) and not node.attr
        if op is ops.SELECT:
            # Both choices must be the running result, and the condition must not depend on it.
            if positions != [1, 2]:
                return None
        elif op not in ops.ATOMIC_OF or len(positions) > 1 or must_keep_order:
            return None
        else:
            found.add(op)
        held.add(node)
    is_wide_enough = variable.type.bits >= 32
    return found.pop() if len(found) == 1 and stored <= held and is_wide_enough else None
