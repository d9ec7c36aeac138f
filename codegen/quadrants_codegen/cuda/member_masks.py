"""Computes the member mask of each shuffle, ballot and warp barrier: the lanes of the warp that reach it together.

PTX wants these lanes named in the instruction. `activemask` will not do, since lanes that have taken different branches
need not have reconverged. So the lanes vote wherever they diverge:

    if c:                  member_mask all; taken = ballot c
        shuffle ...   =>   if c:
                               member_mask taken; shuffle ...

A lane that jumps out of a branch, by `break` or `continue`, first goes to a *join* at the end of that branch. There
another vote tells the remaining lanes that it has gone.

Requires: exits lowered.
Ensures: a `member_mask` stands before each of those ops. The result may have labelled regions again.
"""

from contextlib import ExitStack
from dataclasses import replace

from quadrants_codegen.analysis.control import nodes_containing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, const, slot
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u32, u64, void
from quadrants_codegen.target import Lowering, compiler_pass

# Its operand names the lanes that take part in the next op.
MEMBER_MASK = Op("member_mask", Effect.ACTION, 1, result=void)
BLOCK_DIM = Op("block_dim", Effect.POSITION, 0, result=i32)
WARP_SIZE = 32

_WARP_OPS = (ops.SHUFFLE, ops.BALLOT, ops.SUBGROUP_BARRIER)
_RUNNING, _CONTINUED, _BROKE = range(3)


@compiler_pass(requires=[Property.NO_LEAVE], breaks=[Property.NO_LEAVE])
def add_member_masks(kernel: Kernel, lowering: Lowering) -> Kernel:
    if not any(node.op in _WARP_OPS for node in kernel.nodes()):
        return kernel
    return replace(kernel, body=_MemberMasks(kernel.body).task(kernel.body))


class _MemberMasks(Rewriter):
    """Copies a task, and keeps in `members` the mask of the lanes that reach the current point together."""

    members: Node

    def __init__(self, task: Region) -> None:
        super().__init__()
        self.with_warp_ops = nodes_containing(task, lambda node: node.op in _WARP_OPS)
        self.before_warp_ops: set[Node] = set()  # The nodes that have a warp op after them in their region.
        self.escaping: set[Node] = set()  # Exits, and the branches between them and their loop.
        self.survey(task)
        # Where a lane that jumps meets the others. It is None in a loop without warp ops.
        self.join: Label | None = None
        self.state = slot("state", i32)  # Why a lane came to a join: `_RUNNING`, `_CONTINUED` or `_BROKE`.

    def survey(self, region: Region) -> None:
        """Fills `before_warp_ops` and `escaping` for a region and for all the regions within it."""
        is_followed = False
        for node in reversed(region):
            for inner in node.regions:
                self.survey(inner)
            children = [child for inner in node.regions for child in inner]
            if is_followed:
                self.before_warp_ops.add(node)
            is_followed |= node in self.with_warp_ops
            if node.op.effect is Effect.EXIT or (node.op is ops.IF and not self.escaping.isdisjoint(children)):
                self.escaping.add(node)

    def task(self, task: Region) -> Region:
        """Returns the rewritten task, whose mask starts as all the lanes that the warp has."""
        b = self.b
        thread, block_dim = (Term(b, b.emit(op, i32)).cast(u32) for op in (ops.THREAD, BLOCK_DIM))
        rest = block_dim & (WARP_SIZE - 1)
        is_short = rest.ne(0) & (thread >= block_dim - rest)  # The block's last warp may lack lanes.
        self.members = is_short.select((rest.constant(1) << rest) - 1, u32.highest).node
        self.inline(task)
        return b.region

    def vote(self, members: Node, condition: Node) -> Node:
        """Emits a ballot among `members`, and returns the mask of those for which the condition holds."""
        self.b.emit(MEMBER_MASK, args=(members,))
        return self.b.cast(self.b.emit(ops.BALLOT, u64, (condition,)), u32)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op in _WARP_OPS:
            self.b.emit(MEMBER_MASK, args=(self.members,))
        elif node.op.effect is Effect.EXIT and self.join:
            self.b.store(self.state, _BROKE if node.op is ops.BREAK else _CONTINUED)
            return self.b.emit(ops.LEAVE, attr=self.join)
        elif node.op is ops.IF:
            self.branch(node, args[0])
            return None
        elif node.regions:
            outer = self.members, self.join, self.state
            self.loop(node, args)
            self.members, self.join, self.state = outer
            return None
        return self.copy(node, args)

    def branch(self, node: Node, condition: Node) -> None:
        """Emits an `if` with a mask for each arm, and with a join if lanes may jump from it past a later warp op."""
        b, members, outer_join = self.b, self.members, self.join
        rejoins = node in self.escaping and node in self.before_warp_ops
        with ExitStack() as regions:
            if rejoins:
                self.join = Label()
                regions.enter_context(b.labelled(self.join))
            taken = self.vote(members, condition) if node in self.with_warp_ops else members
            with b.when(condition) as branch:
                self.members = taken
                self.inline(node.regions[0])
            with b.otherwise(branch):
                self.members = b(ops.XOR, members, taken) if node in self.with_warp_ops else members
                self.inline(node.regions[1])
        self.members, self.join = members, outer_join
        if rejoins:  # The lanes that have jumped drop out of the mask, and go on to the next join outwards.
            stays = b(ops.EQ, b.load(self.state), _RUNNING)
            self.members = self.vote(members, stays)
            b.exit_if(b(ops.NOT, stays), ops.LEAVE, outer_join)

    def loop(self, node: Node, args: tuple[Node, ...]) -> None:
        """Emits a loop. If it has warp ops and its lanes may make different trips, each trip votes on who stays."""
        b, body = self.b, node.regions[0]
        is_uniform = all(arg.op.effect is Effect.LEAF for arg in args) and self.escaping.isdisjoint(body)
        if node not in self.with_warp_ops or is_uniform:
            self.join = None
            self.copy(node, args)
        elif Hint.ONCE in node.hints:
            self.trip(body)
        else:
            members = b.variable("members", self.members)
            counter = b.variable("counter", args[0]) if node.op is ops.FOR else None
            with b.loop():
                self.members = b.load(members)
                if counter:
                    index = self.values[node] = b.load(counter)
                    self.leave_unless(b(ops.LT, index, args[1]))
                    b.store(counter, b(ops.ADD, index, 1))
                self.trip(body)
                self.leave_unless(b(ops.NE, b.load(self.state), _BROKE))
                b.store(members, self.members)

    def trip(self, body: Region) -> None:
        """Emits one trip of a loop, with a join at its end for the lanes that `break` or `continue`."""
        members = self.members
        self.join = Label()
        self.state = self.b.variable("state", const(i32, _RUNNING))
        with self.b.labelled(self.join):
            self.inline(body)
        self.members = members

    def leave_unless(self, stays: Node) -> None:
        """Makes the lanes for which `stays` is false leave the loop, and takes them out of the mask."""
        self.members = self.vote(self.members, stays)
        self.b.exit_if(self.b(ops.NOT, stays))
