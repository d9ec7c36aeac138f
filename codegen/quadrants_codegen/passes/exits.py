"""Rewrite blocks and `leave` with loops, flags and `break`.

Requires: tasks split, and failures lowered. Ensures: no `labelled` or `leave` remains.
A block becomes a loop that runs once. A `leave` that crosses other loops sets a flag, which is tested after each.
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
    return _Exits().kernel(kernel) if any(node.op is ops.LABELLED for node in kernel.nodes()) else kernel


@dataclass
class _Level:
    label: Label | None
    flag: Buffer | None = None
    crossed_for: dict[Buffer, None] = field(default_factory=dict)


class _Exits(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.levels: list[_Level] = []

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.LEAVE:
            return self.leave(node.attr)
        if node.op not in (ops.LABELLED, ops.LOOP, ops.FOR):
            return self.copy(node, args)
        b, level = self.b, _Level(node.attr if node.op is ops.LABELLED else None)
        self.levels.append(level)
        with b.into([]) as construct:
            if node.op is ops.LABELLED:
                with b.nested(ops.LOOP, hints=(Hint.ONCE,)):
                    self.inline(node.regions[0])
                    if not b.has_exited:
                        b.emit(ops.BREAK)
            else:
                self.copy(node, args)
        self.levels.pop()
        if level.flag:
            b.store(level.flag, False)
        b.region += construct
        for flag in level.crossed_for:
            b.exit_if(b.load(flag))
        return None

    def leave(self, label: Label) -> Node:
        depth = next(depth for depth, level in enumerate(self.levels) if level.label is label)
        goal, *crossed = self.levels[depth:]
        if crossed:
            goal.flag = goal.flag or slot("leaving", u1)
            self.b.store(goal.flag, True)
            for level in crossed:
                level.crossed_for[goal.flag] = None
        return self.b.emit(ops.BREAK)
