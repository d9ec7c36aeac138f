"""Run the part of a row that must be scalar for one lane after another, so that the rest can still be vectorised.

A loop such as `x[i] = x[i - 1] + sin(y[i])` gives the serial result on one thread, and programs rely on that unawares.
Prints must keep their order too. The statements from the first such node to the last therefore go into an `each_lane`.
What they compute without depending on that order moves in front of it. If they are branches, only the lanes that take
one of them enter it.
"""

import contextlib

from quadrants_codegen.analysis.control import exits_of, nodes_containing
from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.cpu.costs import weight
from quadrants_codegen.cpu.lanes.cost_model import CostModel
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.ops import EACH_LANE, row_of
from quadrants_codegen.cpu.processor import Processor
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

# With less work outside the `each_lane`, in all or as a share of the row's, lanes are not worth moving anything.
_LEAST_FREE_WORK, _LEAST_FREE_SHARE = 12, 0.4


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def isolate_slow_loops(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Puts an `each_lane` around each inner loop that the cost model expects lanes to slow down, such as a search."""
    row = row_of(kernel.body)
    if not row or row.attr.why_scalar or not any(map(is_source_loop, walk([row]))):
        return kernel
    processor: Processor = lowering.target.processor  # type: ignore[attr-defined]
    slow = CostModel(row, Divergence(kernel.body, row, assumes=True), processor).slow_loops
    return _LoopIsolator(slow).kernel(kernel) if slow else kernel


class _LoopIsolator(Rewriter):
    def __init__(self, loops: set[Node]) -> None:
        super().__init__()
        self.loops = loops.difference(*(walk(loop.regions[0]) for loop in loops))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        with self.b.nested(EACH_LANE) if node in self.loops else contextlib.nullcontext():
            return self.copy(node, args)


def scalar_nodes(row: Node, sharing: Sharing) -> dict[Node, str]:
    """The nodes that cannot run in lanes, each with the reason."""
    found = {node: "it prints" for node in walk(row.regions[0]) if node.op is ops.PRINT}
    for buffer, accesses in sharing.accesses.items():
        if _may_read_what_others_wrote([node for node in accesses if not sharing.owns(node)], sharing):
            found |= dict.fromkeys(accesses, f"one iteration may read what another writes to `{buffer.name}`")
    for buffer, accesses in sharing.accesses.items() if found else ():
        # Lanes gain little in such a row, so it takes no chance with the order of any access.
        if not sharing.is_owned(buffer) and any(map(writes, accesses)) and len({x.indices for x in accesses}) > 1:
            found = dict.fromkeys(accesses, f"two iterations may use the same cell of `{buffer.name}`") | found
    return found


def _may_read_what_others_wrote(accesses: list[Node], sharing: Sharing) -> bool:
    """Two different indices that are both fixed, as in `u[t + 1, i] = u[t, i - 1]`, are taken to differ."""
    stored = {node.indices for node in accesses if node.op is ops.STORE and Hint.WAS_ATOMIC not in node.hints}
    read = {node.indices for node in accesses if node.op is not ops.STORE}
    return any(
        all(x is y or x in sharing.varies or y in sharing.varies for x, y in zip(written, seen))
        for written in stored
        for seen in read
    )


def _work(node: Node) -> float:
    """An atomic runs lane by lane wherever it stands, so it says nothing about what the order costs."""
    return 0 if node.op.effect is Effect.UPDATE else weight(node)


class ScalarPart:
    """The statements of one region that hold all the nodes of a row that must be scalar."""

    def __init__(self, row: Node, scalar: dict[Node, str]) -> None:
        found = nodes_containing(row.regions[0], scalar.__contains__)
        self.region, self.scalar = row.regions[0], scalar
        while True:  # It does not enter a loop, all of whose trips must come before those of the next lane.
            places = [number for number, node in enumerate(self.region) if node in found]
            first = self.region[places[0]]
            arms = [arm for arm in first.regions if not found.isdisjoint(arm)]
            if len(places) > 1 or first.op is not ops.IF or len(arms) != 1:
                break
            (self.region,) = arms
        self.begin, self.end = places[0], places[-1] + 1
        self.statements = self.region[self.begin : self.end]
        self.inside = set(walk(self.statements))
        self.changed = {node.attr for node in self.inside if writes(node)}
        self.early: dict[Node, None] = {}  # What moves in front.
        self.find_early(self.statements, is_certain=True)
        total = sum(map(_work, walk([row])))
        ordered = sum(_work(node) for node in self.inside if node not in self.early)
        is_mostly_free = total - ordered >= max(_LEAST_FREE_WORK, total * _LEAST_FREE_SHARE)
        self.is_promising = not exits_of(self.statements) and (is_mostly_free or self.can_be_skipped(self.statements))

    def find_early(self, region: Region, is_certain: bool) -> None:
        """Finds what can move in front. From an arm, which may not be taken, that is only the test of an `elif`."""
        for node in region:
            is_ready = node not in self.scalar and all(arg in self.early or arg not in self.inside for arg in node.args)
            is_invariant = is_certain and node.op is ops.LOAD and node.attr not in self.changed
            if is_ready and (node.op.effect is Effect.PURE or is_invariant):
                self.early[node] = None
            elif is_ready and node.op is ops.IF and node.regions[1][-1:] and node.regions[1][-1].op is ops.IF:
                self.find_early(node.regions[1], is_certain=False)

    def can_be_skipped(self, region: Region) -> bool:
        """Whether tests that have moved in front can tell that a region does nothing."""
        return all(
            node in self.early or (self.is_decided(node) and any(map(self.can_be_skipped, node.regions)))
            for node in region
        )

    def is_decided(self, node: Node) -> bool:
        return node.op is ops.IF and (node.args[0] in self.early or node.args[0] not in self.inside)


class PartIsolator(Rewriter):
    """A base for the pass that finds obstacles. It emits `part`, if there is one, within an `each_lane`."""

    part: ScalarPart | None = None

    def inline(self, region: Region) -> None:
        b, part = self.b, self.part
        if not part or region is not part.region:
            return super().inline([node for node in region if not part or node not in part.early])
        super().inline([*region[: part.begin], *part.early])
        needed = used_values(region[part.end :])
        kept = {node: slot("kept", node.type) for node in part.statements if node in needed and node not in part.early}
        guard = self.does_anything(part.statements, part) if part.can_be_skipped(part.statements) else const(u1, True)
        with b.when(guard), b.nested(EACH_LANE):
            self.inline(part.statements)
            for node, variable in kept.items():
                b.store(variable, self.values[node])
        self.values |= {node: b.load(variable) for node, variable in kept.items()}
        return super().inline(region[part.end :])

    def does_anything(self, region: Region, part: ScalarPart) -> Node:
        b, found = self.b, const(u1, False)
        for node in region:
            if part.is_decided(node):
                yes, no = (self.does_anything(arm, part) for arm in node.regions)
                test = self.values.get(node.args[0], node.args[0])
                found = b(ops.OR, found, b(ops.OR, b(ops.AND, test, yes), b(ops.AND, b(ops.NOT, test), no)))
            elif node not in part.early:
                return const(u1, True)
        return found
