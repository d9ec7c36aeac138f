"""Recurrence analysis: estimates how long each trip of a loop must wait for the results of the previous trip.

A binary search, or a running sum along a row, is limited by this loop-carried dependence and not by its number of
instructions.
"""

from collections.abc import Mapping

from quadrants_codegen.analysis.control import Arm
from quadrants_codegen.cpu.costs import weight
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, walk

_LOAD, _FLOAT_OP = 5, 3  # Latencies, in cycles.


def recurrence(loop: Node, scopes: Mapping[Buffer, tuple[Arm, ...]]) -> float:
    """Returns the cycles on the longest path from a loop-carried value to that of the next trip, ignoring inner loops.

    `scopes` has, for each local, the regions that enclose all of its accesses.
    """
    stores = [node for node in walk(loop.regions[0]) if node.op is ops.STORE]
    # These are the buffers that the loop stores to and that outlive a trip.
    carried = {node.attr for node in stores if all(owner is not loop for owner, _ in scopes.get(node.attr, ()))}
    # A load with the very indices of a store is taken to read this trip's cell, and not an earlier trip's.
    own_cells = {(node.attr, node.indices) for node in stores if node.indices}
    # The cycle at which each value on such a path is ready, and at which each buffer has had its last store.
    ready: dict[Node | Buffer, float] = dict.fromkeys(carried, 0)

    def follow(region: Region, condition: list[float]) -> None:
        """Fills in `ready` for a region. `condition` has the cycles at which the tests around the region are ready."""
        for node in region:
            inputs = [ready[arg] for arg in node.args if arg in ready]
            if node.op is ops.LOAD and node.attr in ready and (node.attr, node.indices) not in own_cells:
                inputs.append(ready[node.attr] if node.attr.is_slot else 0)
            if node.op is ops.IF:
                for arm in node.regions:
                    follow(arm, condition + inputs)
            elif node.op is ops.STORE and (inputs or condition):
                ready[node.attr] = max([*inputs, *condition, ready.get(node.attr, 0)])
            elif inputs:
                ready[node] = max(inputs) + _latency(node)

    follow(loop.regions[0], [])
    return max((ready[buffer] for buffer in carried), default=0)


def _latency(node: Node) -> float:
    if node.op is ops.LOAD:
        return 0 if node.attr.is_slot else _LOAD
    if any(arg.type.is_float for arg in node.args):
        return weight(node) + (_FLOAT_OP - 1)
    return weight(node)
