"""Uniformity analysis for a block: finds the values and the control flow that all its working threads share."""

from quadrants_codegen.analysis.control import local_scopes, nodes_containing
from quadrants_codegen.cpu.blocks.threads import BARRIERS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.nodes import Node, Region, accesses, walk, writes
from quadrants_codegen.ir.ops import Effect


class BlockUniformity:
    """The uniformity of one thread's body, which must come from `with_plain_loops`.

    The analysis starts by assuming that every slot and label is uniform, and iterates to a fixed point.
    """

    def __init__(self, body: Region) -> None:
        self.locals = {buffer: nodes for buffer, nodes in accesses(body).items() if buffer.space is Space.LOCAL}
        self.barrier_holders = nodes_containing(body, lambda node: node.op in BARRIERS)
        # The labelled regions that hold a barrier.
        self.labels = {node.attr for node in self.barrier_holders if node.op is ops.LABELLED}
        self.scopes: dict[Buffer, int] = {}  # For each local, the id of the innermost region with all of its accesses.
        for local, path in local_scopes(body).items():
            if path:
                owner, arm = path[-1]
                self.scopes[local] = id(owner.regions[arm])
            else:
                self.scopes[local] = id(body)

        # The values and the locals that may differ between threads. Local arrays are always among them.
        self.varying: set[Node | Buffer] = {buffer for buffer in self.locals if not buffer.is_slot}
        self.divergent_labels: set[Label] = set()  # The labelled regions that threads may leave at different times.
        self.collective: set[Node] = set()  # Barriers, and the constructs that the block goes through as a whole.
        self.once: set[Node] = set()  # The other nodes that are done once for all threads.
        while True:
            known = len(self.varying) + len(self.divergent_labels)
            self.collective, self.once = set(), set()
            self.region(body, frozenset())
            if len(self.varying) + len(self.divergent_labels) == known:
                break

    def region(self, region: Region, converged: frozenset[Label | int]) -> None:
        """Classifies the nodes of a region.

        `converged` has the labels, and the ids of the regions, for which all threads that entered are still here.
        """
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
        """Returns whether a node is an `if` that holds a jump over a barrier, directly or within further `if` nodes."""
        return node.op is ops.IF and any(
            (inner.op is ops.LEAVE and inner.attr in self.labels) or self.guards_barrier_jump(inner)
            for region in node.regions
            for inner in region
        )

    def is_done_once(self, node: Node, converged: frozenset[Label | int]) -> bool:
        """Returns whether a node with uniform operands can be executed once, on behalf of all threads."""
        if node.op is ops.LEAVE:
            return node.attr in converged and node.attr not in self.divergent_labels
        if node.op in (ops.LOAD, ops.STORE) and node.attr in self.locals and node.attr not in self.varying:
            # One store serves all threads only if none has branched off within the slot's scope.
            return node.op is ops.LOAD or self.scopes[node.attr] in converged
        return node.op.effect is Effect.PURE
