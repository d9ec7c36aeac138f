"""Turns `break`, `continue` and `leave` into flags and branches, since a jump cannot be run backwards.

    loop:                          loop:
        a()                            broke = False; a()
        if c: (if d: break)   ->       if c: (if d: broke = True)
        b()                            if not broke: b()
                                       if broke: break

Afterwards the only exit is a `break` in an `if` at the very end of a loop's body. An `if` may then hold a parallel
loop, which is not valid IR, so `without_branches_around_parallel_loops` must be the last step of differentiation.
"""

import functools
from collections.abc import Iterable

from quadrants_codegen.analysis.control import nodes_containing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.nodes import Node, Region, const
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1

Destination = Op | Label  # Where an exit goes. The ops `break` and `continue` stand for those of the innermost loop.
Destinations = dict[Destination, None]


def without_exits(body: Region) -> Region:
    return _ExitFlags(body).region(body)


def _destinations_within(construct: Node) -> tuple[Destination, ...]:
    """Returns the destinations of the exits that go no further than this construct."""
    if construct.op is ops.IF:
        return ()
    if construct.op is ops.LABELLED:
        return (construct.attr,)
    return ops.BREAK, ops.CONTINUE


class _ExitFlags(Rewriter):
    """Replaces each exit by a store to its destination's flag, and makes the code after it test that flag."""

    def __init__(self, body: Region) -> None:
        super().__init__()
        self.flags: dict[Destination, Buffer] = {}
        # For each construct, the destinations of the exits that end one of its regions.
        self.inner: dict[Node, Destinations] = {}
        self.escaping: dict[Node, Destinations] = {}  # Those among them that lie outside the construct.
        self.survey(body)

    def survey(self, region: Region) -> Destinations:
        """Fills `inner` and `escaping` for a region, and returns the destinations of the exits that leave it."""
        found = Destinations()
        for node in region:
            if node.op.effect is Effect.EXIT:
                # A `leave` has its label as its attribute, and `break` and `continue` have none.
                found[node.attr or node.op] = None
            elif node.regions:
                destinations = self.inner[node] = {
                    destination: None for inner in node.regions for destination in self.survey(inner)
                }
                caught = _destinations_within(node)
                self.escaping[node] = {destination: None for destination in destinations if destination not in caught}
                found |= self.escaping[node]
        return found

    def is_taken(self, destinations: Iterable[Destination]) -> Node:
        """Emits a test of whether an exit to any of these destinations has been taken."""
        return functools.reduce(
            functools.partial(self.b, ops.OR), [self.b.load(self.flags[destination]) for destination in destinations]
        )

    def inline(self, region: Region) -> None:
        """Emits a region. What follows a construct that an exit can escape from runs only if no exit was taken."""
        b = self.b
        for number, node in enumerate(region):
            b.position = node.position
            if node.op.effect is Effect.EXIT:
                return b.store(self.flags[node.attr or node.op], True)
            if not (destinations := self.escaping.get(node)) or node is region[-1]:
                super().inline([node])
                continue
            rest = region[number + 1 :]
            exits = [bool(arm) and arm[-1].op.effect is Effect.EXIT for arm in node.regions]
            if node.op is ops.IF and any(exits):  # The rest belongs to the other arm, and needs no flag.
                with b.when(self.values.get(node.args[0], node.args[0])) as branch:
                    branch.regions = tuple(
                        self.region(arm if ends else arm + rest) for arm, ends in zip(node.regions, exits)
                    )
            else:
                super().inline([node])
                with b.when(b(ops.NOT, self.is_taken(destinations))):
                    self.inline(rest)
            return None

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Gives a labelled region or a loop its flags. A loop then ends each trip with its one remaining `break`."""
        b, destinations = self.b, self.inner.get(node)
        if node.op is ops.LABELLED:
            self.flags[node.attr] = b.variable("has_left", const(u1, False))
            self.inline(node.regions[0])
            return None
        if not destinations or node.op is ops.IF:
            return self.copy(node, args)
        outer = self.flags
        with b.nested(node.op, args, node.attr, node.hints) as self.values[node]:
            self.flags = outer | {op: b.variable(op.name, const(u1, False)) for op in (ops.BREAK, ops.CONTINUE)}
            self.inline(node.regions[0])
            if ends := [destination for destination in destinations if destination is not ops.CONTINUE]:
                b.exit_if(self.is_taken(ends))
        self.flags = outer
        return None


def without_branches_around_parallel_loops(body: Region) -> Region:
    """Rewrites each `if` that holds a parallel loop as labelled regions, which are allowed to hold one."""
    branches = {node for node in nodes_containing(body, lambda node: node.op is ops.PARALLEL) if node.op is ops.IF}
    return _BranchesToLabelled(branches).region(body) if branches else body


class _BranchesToLabelled(Rewriter):
    """Turns each arm of the given branches into a labelled region, which is left at once if the arm is not taken."""

    def __init__(self, branches: set[Node]) -> None:
        super().__init__()
        self.branches = branches

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.branches:
            return self.copy(node, args)
        b = self.b
        for arm, is_skipped in zip(node.regions, (b(ops.NOT, *args), *args)):
            with b.labelled(end := Label()):
                b.exit_if(is_skipped, ops.LEAVE, end)
                self.inline(arm)
        return None
