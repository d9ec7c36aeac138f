"""Analysis: what the working lanes of a block have, and do, alike."""

from quadrants_codegen.analysis.control import local_scopes, nodes_containing
from quadrants_codegen.cpu.blocks.threads import BARRIERS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.nodes import Node, Region, accesses, walk, writes
from quadrants_codegen.ir.ops import Effect


class BlockUniformity:
    """Requires: a body from `with_plain_loops`. It starts by assuming the best, and learns until nothing changes."""

    def __init__(self, body: Region) -> None:
        self.locals = {buffer: nodes for buffer, nodes in accesses(body).items() if buffer.space is Space.LOCAL}
        self.barrier_holders = nodes_containing(body, lambda node: node.op in BARRIERS)
        self.labels = {node.attr for node in self.barrier_holders if node.op is ops.LABELLED}
        self.scopes = {
            slot: id(path[-1][0].regions[path[-1][1]] if path else body) for slot, path in local_scopes(body).items()
        }

        self.varying: set[Node | Buffer] = {buffer for buffer in self.locals if not buffer.is_slot}
        self.divergent_labels: set[Label] = set()  # Blocks that lanes may leave at different times.
        self.collective: set[Node] = set()  # Barriers, and the constructs that the block goes through as a whole.
        self.once: set[Node] = set()  # Other nodes that are done once for all lanes.
        known = -1
        while known < (known := len(self.varying) + len(self.divergent_labels)):
            self.collective, self.once = set(), set()
            self.region(body, frozenset())

    def region(self, region: Region, converged: frozenset[Label | int]) -> None:
        """`whole` has the blocks, and the ids of the regions, all of whose lanes are still together here."""
        converged |= {id(region)}
        for node in region:
            is_uniform = self.varying.isdisjoint(node.args)
            if node in self.barrier_holders or (is_uniform and self.guards_barrier_jump(node)):
                self.collective.add(node)
                diverges = not is_uniform or node.attr in self.divergent_labels
                for arm in node.regions:
                    self.region(arm, frozenset() if diverges else converged | {node.attr})
            elif is_uniform and self.is_done_once(node, converged):
                self.once.add(node)
            else:
                self.varying.add(node)
                for inner in walk([node]):
                    if writes(inner) and inner.attr in self.locals:
                        self.varying.add(inner.attr)
                    elif inner.op is ops.LEAVE and inner.attr in self.labels:
                        self.divergent_labels.add(inner.attr)

    def guards_barrier_jump(self, node: Node) -> bool:
        """Whether it is a jump over a barrier, or a branch to one."""
        return node.op is ops.IF and any(
            (inner.op is ops.LEAVE and inner.attr in self.labels) or self.guards_barrier_jump(inner)
            for region in node.regions
            for inner in region
        )

    def is_done_once(self, node: Node, converged: frozenset[Label | int]) -> bool:
        if node.op is ops.LEAVE:
            return node.attr in converged and node.attr not in self.divergent_labels
        if node.op in (ops.LOAD, ops.STORE) and node.attr in self.locals and node.attr not in self.varying:
            return node.op is ops.LOAD or self.scopes[node.attr] in converged
        return node.op.effect is Effect.PURE
