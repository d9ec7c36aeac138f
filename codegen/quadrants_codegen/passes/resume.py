"""Let a launch begin at a `checkpoint` in the middle of a kernel.

A slot holds the label at which to begin, until that checkpoint is reached. Meanwhile each *segment*, which is a run of
nodes with no checkpoint in it, is skipped. In its place runs its *slice*: the nodes that compute what other segments
need of it, with no effect on arrays.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from quadrants_codegen.analysis.control import nodes_containing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Region, accesses, const, slot, walk, writes
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, void
from quadrants_codegen.target import Lowering, Target

CHECKPOINT = Op("checkpoint", Effect.ACTION, 1, result=void)  # Its operand is its label. Only blocks and loops hold it.
FROM_THE_TOP = i32.lowest  # In place of a label.


def with_resume_points(kernel: Kernel, label: Node, target: Target, on_loss: Callable[[Node, Buffer], None]) -> Kernel:
    """`on_loss` hears of each skipped loop that would have changed a local which a later segment needs."""
    from quadrants_codegen.passes.inline import inline_calls  # Every program imports this module, but few come here.

    target = copy.copy(target)
    target.has_calls = False  # A slice may need part of a function.
    kernel = inline_calls(kernel, Lowering(target))
    resumer = _Resumer(kernel.body, label, on_loss)
    resumer.enter(kernel.body, None)
    return replace(kernel, body=resumer.b.region)


def _is_local(node: Node) -> bool:
    return node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL


def _has_effect(node: Node) -> bool:
    return node.op in (ops.PARALLEL, ops.PRINT) or (writes(node) and not _is_local(node))


class _Resumer(Rewriter):
    def __init__(self, body: Region, label: Node, on_loss: Callable[[Node, Buffer], None]) -> None:
        super().__init__()
        self.on_loss, self.start = on_loss, self.b.variable("resume_at", label)
        self.holding = nodes_containing(body, lambda node: node.op is CHECKPOINT)
        self.ahead = sum(node.op is CHECKPOINT for node in self.holding)  # How many checkpoints are still to come.
        self.first_use: dict[Buffer, int] = {}  # Of each local, as the number of a segment.
        self.last_read: dict[Buffer, int] = {}
        self.slots: dict[Node, Buffer] = {}  # For the values that one segment gives to another.
        for number, segment in enumerate(self.segments_of(body)):
            for buffer, nodes in accesses(segment).items():
                if buffer.space is Space.LOCAL:
                    self.first_use.setdefault(buffer, number)
                    if any(node.op is not ops.STORE for node in nodes):
                        self.last_read[buffer] = number
            own = dict.fromkeys(walk(segment))
            given = (arg for node in own for arg in node.args if arg not in own and arg.op.effect is not Effect.LEAF)
            self.slots |= {value: slot("value", value.type) for value in given}
        self.passed = 0  # How many segments have been rewritten.
        self.kept: set[Node] | None = None  # While a slice is emitted, its nodes.

    def segments_of(self, region: Region) -> Iterator[Region]:
        for is_holder, nodes in itertools.groupby(region, self.holding.__contains__):
            if is_holder:
                yield from (segment for node in nodes for inner in node.regions for segment in self.segments_of(inner))
            else:
                yield list(nodes)

    def is_skipping(self) -> Node:
        return self.b(ops.NE, self.b.load(self.start), FROM_THE_TOP)

    def enter(self, region: Region, loop_start: int | None) -> None:
        """`loop_start` is the number of the first segment in the outermost loop around the region."""
        for is_holder, nodes in itertools.groupby(region, self.holding.__contains__):
            if not is_holder:
                self.segment(list(nodes), loop_start)
                continue
            for node in nodes:
                self.b.position = node.position
                self.holder(node, loop_start)

    def holder(self, node: Node, loop_start: int | None) -> None:
        b = self.b
        if node.op is CHECKPOINT:
            start, self.ahead = b.load(self.start), self.ahead - 1
            b.store(self.start, b(ops.SELECT, b(ops.EQ, start, node.args[0]), const(i32, FROM_THE_TOP), start))
        elif node.op is ops.LABELLED:
            with b.labelled(node.attr):
                self.enter(node.regions[0], loop_start)
        else:
            with b.labelled(end := Label()), b.loop():
                self.enter(node.regions[0], self.passed if loop_start is None else loop_start)
                if self.ahead and not b.has_exited:
                    b.exit_if(self.is_skipping(), ops.LEAVE, end)

    def segment(self, nodes: Region, loop_start: int | None) -> None:
        b, number, self.passed = self.b, self.passed, self.passed + 1
        if not self.ahead:
            return self.inline(nodes)
        needed: set[object] = set(self.slots)
        for buffer, last in self.last_read.items():
            is_carried = loop_start is not None and self.first_use[buffer] < loop_start <= last
            needed.update([buffer] * (last > number or is_carried))
        with b.labelled(end := Label()):
            with b.when(self.is_skipping()):
                self.kept = set(self.slice(nodes, needed))
                self.inline(nodes)
                self.kept = None
                b.emit(ops.LEAVE, attr=end)
            self.inline(nodes)

    def slice(self, region: Region, needed: set[object]) -> Iterator[Node]:
        """Goes backwards, and adds to `needed` the values, locals and labels on which the slice depends."""
        for node in reversed(region):
            inside = list(walk([node]))
            changed = [n.attr for n in inside if (writes(n) or n.op is ops.LEAVE) and n.attr in needed]
            if node not in needed and not changed:
                continue
            if node.op in (ops.IF, ops.LABELLED):
                needed.add(node.attr)
                for inner in node.regions:
                    yield from self.slice(inner, needed)
                inside = [node]
            elif node.regions and any(map(_has_effect, inside)):
                for buffer in dict.fromkeys(attr for attr in changed if isinstance(attr, Buffer)):
                    self.on_loss(node, buffer)
                continue
            needed.update(arg for n in inside for arg in n.args)
            needed.update(n.attr for n in inside if _is_local(n) and n.op is not ops.STORE)
            yield from inside

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if self.kept is not None and node not in self.kept:
            return None
        args = tuple(b.load(self.slots[old]) if old in self.slots else new for old, new in zip(node.args, args))
        if self.kept is not None and _has_effect(node):  # An atomic, of which only the old value is needed.
            value = b.load(node.attr, args[: len(node.indices)])
        else:
            value = self.copy(node, args)
        if node in self.slots:
            b.store(self.slots[node], value)
        return value
