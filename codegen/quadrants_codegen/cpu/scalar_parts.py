"""Partial scalarisation: runs part of a row for one lane after another, so that the rest can still be vectorised.

    for i {Row}                         =>      for i {Row}
        x[i] = x[i - 1] + sin(y[i])                 s = sin(y[i])
                                                    each_lane: x[i] = x[i - 1] + s

The loop on the left has a race, but it gives the serial result on one worker, and programs rely on that unawares.
Prints must keep their order too. The statements from the first such node to the last therefore go into an `each_lane`,
and whatever they compute without depending on that order moves in front of it. If the statements are branches, only the
lanes that take one of them enter the `each_lane`.

`check_legality` applies that rewrite. The pass here, `isolate_slow_loops`, scalarises inner loops for speed alone.
"""

from quadrants_codegen.analysis.control import exits_of, nodes_containing
from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.cpu.costs import weight
from quadrants_codegen.cpu.lanes.cost_model import CostModel
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.ops import EACH_LANE, row_of
from quadrants_codegen.cpu.processor import processor_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import (
    Hint,
    Kernel,
    Node,
    Property,
    Region,
    const,
    is_source_loop,
    slot,
    used_values,
    walk,
    writes,
)
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1
from quadrants_codegen.target import Lowering, compiler_pass

# Partial scalarisation pays only if this much work stays outside the `each_lane`, both in total and as a share of the
# row's.
_LEAST_FREE_WORK, _LEAST_FREE_SHARE = 12, 0.4


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def isolate_slow_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Puts an `each_lane` around each inner loop, such as a search, that the cost model finds slower in lanes."""
    row = row_of(kernel.body)
    if not row or row.attr.why_scalar or not any(map(is_source_loop, walk([row]))):
        return kernel
    slow = CostModel(row, Divergence(kernel.body, row, assumes=True), processor_of(lowering)).slow_loops
    return _LoopIsolator(slow).kernel(kernel) if slow else kernel


class _LoopIsolator(Rewriter):
    """Wraps the outermost of the given loops in `each_lane` nodes."""

    def __init__(self, loops: set[Node]) -> None:
        super().__init__()
        self.loops = loops.difference(*(walk(loop.regions[0]) for loop in loops))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.loops:
            return self.copy(node, args)
        with self.b.nested(EACH_LANE):
            return self.copy(node, args)


def scalar_nodes(row: Node, sharing: Sharing) -> dict[Node, str]:
    """Returns the nodes of a row that must run in the order of the iterations, each with the reason."""
    found = {node: "it prints" for node in walk(row.regions[0]) if node.op is ops.PRINT}
    for buffer, accesses in sharing.accesses.items():
        if _may_read_what_others_wrote([node for node in accesses if not sharing.owns(node)], sharing):
            found |= dict.fromkeys(accesses, f"one iteration may read what another writes to `{buffer.name}`")
    if not found:
        return found
    # Such a row gains little from vectorisation, so every access that may race keeps its order too.
    for buffer, accesses in sharing.accesses.items():
        if not sharing.is_owned(buffer) and any(map(writes, accesses)) and len({x.indices for x in accesses}) > 1:
            found = dict.fromkeys(accesses, f"two iterations may use the same cell of `{buffer.name}`") | found
    return found


def _may_read_what_others_wrote(accesses: list[Node], sharing: Sharing) -> bool:
    """Returns whether one of these accesses to an array may read what another iteration has plainly stored.

    Two different loop-invariant indices, as in `u[t + 1, i] = u[t, i - 1]`, are assumed to have different values.
    """
    stored = {node.indices for node in accesses if node.op is ops.STORE and Hint.WAS_ATOMIC not in node.hints}
    read = {node.indices for node in accesses if node.op is not ops.STORE}
    return any(
        all(x is y or x in sharing.varies or y in sharing.varies for x, y in zip(written, seen))
        for written in stored
        for seen in read
    )


def _work(node: Node) -> float:
    """Returns a node's cost. An atomic counts as nothing, since it is scalarised wherever it stands."""
    return 0 if node.op.effect is Effect.UPDATE else weight(node)


class ScalarPart:
    """The shortest run of statements, in one region of a row, that holds all the nodes that must be scalar.

    `is_promising` says whether scalarising only those statements is possible, and is likely to pay.
    """

    def __init__(self, row: Node, scalar: dict[Node, str]) -> None:
        found = nodes_containing(row.regions[0], scalar.__contains__)
        self.region, self.scalar = row.regions[0], scalar
        # The search enters branches but no loop, since all of a loop's trips must come before those of the next lane.
        while True:
            places = [number for number, node in enumerate(self.region) if node in found]
            first = self.region[places[0]]
            arms = [arm for arm in first.regions if not found.isdisjoint(arm)]
            if len(places) > 1 or first.op is not ops.IF or len(arms) != 1:
                break
            (self.region,) = arms
        self.begin = places[0]
        self.end = places[-1] + 1
        self.statements = self.region[self.begin : self.end]
        self.inside = set(walk(self.statements))
        self.changed = {node.attr for node in self.inside if writes(node)}
        self.early: dict[Node, None] = {}  # The nodes that move in front of the `each_lane`, in order.
        self.find_early(self.statements, is_certain=True)
        total = sum(map(_work, walk([row])))
        ordered = sum(_work(node) for node in self.inside if node not in self.early)
        is_mostly_free = total - ordered >= max(_LEAST_FREE_WORK, total * _LEAST_FREE_SHARE)
        self.is_promising = not exits_of(self.statements) and (is_mostly_free or self.can_be_skipped(self.statements))

    def find_early(self, region: Region, is_certain: bool) -> None:
        """Adds to `early` the nodes of a region that can move in front of the `each_lane`.

        Of an arm, which may not be taken, only pure ops move, and only from an `else` that ends in an `elif`.
        """
        for node in region:
            is_ready = node not in self.scalar and all(arg in self.early or arg not in self.inside for arg in node.args)
            is_invariant = is_certain and node.op is ops.LOAD and node.attr not in self.changed
            if is_ready and (node.op.effect is Effect.PURE or is_invariant):
                self.early[node] = None
            elif is_ready and node.op is ops.IF and node.regions[1] and node.regions[1][-1].op is ops.IF:
                self.find_early(node.regions[1], is_certain=False)

    def can_be_skipped(self, region: Region) -> bool:
        """Returns whether the conditions that are known before the `each_lane` can show that a region does nothing."""
        return all(
            node in self.early or (self.is_decided(node) and any(map(self.can_be_skipped, node.regions)))
            for node in region
        )

    def is_decided(self, node: Node) -> bool:
        """Returns whether a node is a branch whose condition is known before the `each_lane`."""
        return node.op is ops.IF and (node.args[0] in self.early or node.args[0] not in self.inside)


class PartIsolator(Rewriter):
    """A rewriter that emits `part`, if it is set, within an `each_lane`. The legality pass derives from it."""

    part: ScalarPart | None = None

    def inline(self, region: Region) -> None:
        b, part = self.b, self.part
        if not part:
            return super().inline(region)
        if region is not part.region:
            return super().inline([node for node in region if node not in part.early])
        super().inline([*region[: part.begin], *part.early])
        needed = used_values(region[part.end :])
        # A value cannot be used outside its region, so those that later statements need leave through slots.
        kept = {node: slot("kept", node.type) for node in part.statements if node in needed and node not in part.early}
        guard = self.does_anything(part.statements, part) if part.can_be_skipped(part.statements) else const(u1, True)
        with b.when(guard), b.nested(EACH_LANE):
            self.inline(part.statements)
            for node, variable in kept.items():
                b.store(variable, self.values[node])
        self.values |= {node: b.load(variable) for node, variable in kept.items()}
        return super().inline(region[part.end :])

    def does_anything(self, region: Region, part: ScalarPart) -> Node:
        """Emits the condition under which a lane has any work to do in a region of the scalar part."""
        b = self.b
        found = const(u1, False)
        for node in region:
            if part.is_decided(node):
                yes, no = (self.does_anything(arm, part) for arm in node.regions)
                test = self.values.get(node.args[0], node.args[0])
                found = b(ops.OR, found, b(ops.OR, b(ops.AND, test, yes), b(ops.AND, b(ops.NOT, test), no)))
            elif node not in part.early:
                return const(u1, True)
        return found
