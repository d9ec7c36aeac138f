"""Lowers `labelled` and `leave` to loops, flags and `break`, for targets that can only leave the innermost loop.

A `labelled` region becomes a loop that runs once. A `leave` that crosses other loops sets a flag, which is tested after
each of them.

    labelled L:                     leaving = False
        for i in range(n):          loop:
            if x[i] < 0:                for i in range(n):
                leave L       =>            if x[i] < 0: leaving = True; break
        rest()                          if leaving: break
                                        rest()
                                        break

Requires: tasks are split, and failures are lowered.
Ensures: no `labelled` or `leave` remains.
"""

from dataclasses import dataclass, field

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, slot
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK], ensures=[Property.NO_LEAVE])
def lower_exits(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _ExitLowerer().kernel(kernel) if any(node.op is ops.LABELLED for node in kernel.nodes()) else kernel


@dataclass
class _Enclosing:
    """A loop or a `labelled` region around the node that is being rewritten."""

    label: Label | None  # A loop has None.
    flag: Buffer | None = None  # The slot that is set while a `leave` of this region is crossing inner loops.
    flags_to_test: dict[Buffer, None] = field(default_factory=dict)  # The flags to test after this construct.


class _ExitLowerer(Rewriter):
    """The rewriter behind `lower_exits`, which keeps a stack of the loops and labels around the current node."""

    def __init__(self) -> None:
        super().__init__()
        self.enclosing: list[_Enclosing] = []

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.LEAVE:
            return self.leave(node.attr)
        if node.op not in (ops.LABELLED, ops.LOOP, ops.FOR):
            return self.copy(node, args)
        b = self.b
        own = _Enclosing(node.attr if node.op is ops.LABELLED else None)
        self.enclosing.append(own)
        # The construct is built aside, since only its body shows whether a flag must be cleared before it.
        with b.into([]) as construct:
            if node.op is ops.LABELLED:
                with b.nested(ops.LOOP, hints=(Hint.ONCE,)):
                    self.inline(node.regions[0])
                    if not b.has_exited:
                        b.emit(ops.BREAK)
            else:
                self.copy(node, args)
        self.enclosing.pop()
        if own.flag:
            b.store(own.flag, False)
        b.region += construct
        for flag in own.flags_to_test:
            b.exit_if(b.load(flag))
        return None

    def leave(self, label: Label) -> Node:
        """Emits a `leave` as a `break`. If it crosses other constructs, it sets a flag for the tests after those."""
        depth = next(depth for depth, outer in enumerate(self.enclosing) if outer.label is label)
        goal, *crossed = self.enclosing[depth:]
        if crossed:
            goal.flag = goal.flag or slot("leaving", u1)
            self.b.store(goal.flag, True)
            for outer in crossed:
                outer.flags_to_test[goal.flag] = None
        return self.b.emit(ops.BREAK)
