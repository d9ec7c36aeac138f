"""Lets a launch resume at a `checkpoint` in the middle of a kernel, by program slicing.

A slot holds the label at which to resume, until that checkpoint is reached. Until then each *segment*, which is a run
of nodes without a checkpoint, is skipped. But later code may need variables that the segment sets. So its *backward
slice* runs in its place: the nodes that compute those variables, without any effect on arrays.

    n = size[0]                 if resume_at != FROM_THE_TOP:
    fill(x, n)                      n = size[0]
    checkpoint 1        =>      else:
    use(x, n)                       n = size[0]; fill(x, n)
                                if resume_at == 1: resume_at = FROM_THE_TOP
                                use(x, n)

Requires: the frontend's kernel.
Ensures: no `checkpoint` remains.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from quadrants_codegen.analysis.control import nodes_containing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.nodes import (
    Kernel,
    Node,
    Region,
    accesses,
    const,
    free_values,
    is_local_access,
    slot,
    walk,
    writes,
)
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, void
from quadrants_codegen.target import Lowering, Target

# Marks a place to resume. Its operand is its label: an integer, which has nothing to do with the IR's `Label`. Only
# `labelled` and `loop` nodes may enclose it.
CHECKPOINT = Op("checkpoint", Effect.ACTION, 1, result=void)
FROM_THE_TOP = i32.lowest  # A launch passes this as its label in order to run the whole kernel.


def with_resume_points(kernel: Kernel, label: Node, target: Target, on_loss: Callable[[Node, Buffer], None]) -> Kernel:
    """Returns a kernel that starts at the checkpoint which the value `label` names.

    A loop with effects cannot be part of a slice. If such a loop changes a local that a later segment needs, `on_loss`
    is called with the loop and the local.
    """
    # Every program imports this module, but few need the inliner here.
    from quadrants_codegen.passes.inline import inline_calls

    target = copy.copy(target)
    target.has_calls = False  # Everything is inlined, since a slice may need only part of a function.
    kernel = inline_calls(kernel, Lowering(target))
    resumer = _Resumer(kernel.body, label, on_loss)
    resumer.enter(kernel.body, None)
    return replace(kernel, body=resumer.b.region)


def _has_effect(node: Node) -> bool:
    """Returns whether a node does something that must not happen in a skipped segment."""
    return node.op in (ops.PARALLEL, ops.PRINT) or (writes(node) and not is_local_access(node))


class _Resumer(Rewriter):
    """The rewriter behind `with_resume_points`. Its constructor finds what each segment gives to later ones."""

    def __init__(self, body: Region, label: Node, on_loss: Callable[[Node, Buffer], None]) -> None:
        super().__init__()
        self.on_loss = on_loss
        self.resume_at = self.b.variable("resume_at", label)
        # The checkpoints, and the nodes that enclose them.
        self.with_checkpoints = nodes_containing(body, lambda node: node.op is CHECKPOINT)
        self.checkpoints_ahead = sum(node.op is CHECKPOINT for node in self.with_checkpoints)
        # For each local, the number of the first segment that accesses it, and of the last that reads it.
        self.first_use: dict[Buffer, int] = {}
        self.last_read: dict[Buffer, int] = {}
        self.slots: dict[Node, Buffer] = {}  # A slot for each value that one segment computes and another uses.
        for number, segment in enumerate(self.segments_of(body)):
            for buffer, nodes in accesses(segment).items():
                if buffer.space is Space.LOCAL:
                    self.first_use.setdefault(buffer, number)
                    if any(node.op is not ops.STORE for node in nodes):
                        self.last_read[buffer] = number
            self.slots |= {value: slot("value", value.type) for value in free_values(segment)}
        self.segments_done = 0
        self.current_slice: set[Node] | None = None  # While a slice is being emitted, this holds its nodes.

    def segments_of(self, region: Region) -> Iterator[Region]:
        """Yields the segments within a region, in program order."""
        for has_checkpoint, nodes in itertools.groupby(region, self.with_checkpoints.__contains__):
            if has_checkpoint:
                yield from (segment for node in nodes for inner in node.regions for segment in self.segments_of(inner))
            else:
                yield list(nodes)

    def is_skipping(self) -> Node:
        """Emits a test of whether the checkpoint to resume at is still to come."""
        return self.b(ops.NE, self.b.load(self.resume_at), FROM_THE_TOP)

    def enter(self, region: Region, loop_start: int | None) -> None:
        """Rewrites a region that may hold checkpoints.

        `loop_start` is the number of the first segment in the outermost loop around the region, if there is such a
        loop.
        """
        for has_checkpoint, nodes in itertools.groupby(region, self.with_checkpoints.__contains__):
            if not has_checkpoint:
                self.segment(list(nodes), loop_start)
                continue
            for node in nodes:
                self.b.position = node.position
                self.construct(node, loop_start)

    def construct(self, node: Node, loop_start: int | None) -> None:
        """Rewrites a checkpoint, or a node that encloses one. A loop ends if a whole trip has been skipped."""
        b = self.b
        if node.op is CHECKPOINT:
            self.checkpoints_ahead -= 1
            start = b.load(self.resume_at)
            b.store(self.resume_at, b(ops.SELECT, b(ops.EQ, start, node.args[0]), const(i32, FROM_THE_TOP), start))
        elif node.op is ops.LABELLED:
            with b.labelled(node.attr):
                self.enter(node.regions[0], loop_start)
        else:
            end = Label()
            with b.labelled(end), b.loop():
                self.enter(node.regions[0], self.segments_done if loop_start is None else loop_start)
                if self.checkpoints_ahead and not b.has_exited:
                    b.exit_if(self.is_skipping(), ops.LEAVE, end)

    def segment(self, nodes: Region, loop_start: int | None) -> None:
        """Emits a segment, and the slice that runs in its place while the launch is skipping."""
        b = self.b
        number = self.segments_done
        self.segments_done += 1
        if not self.checkpoints_ahead:  # No launch skips what follows the last checkpoint.
            return self.inline(nodes)
        needed: set[object] = set(self.slots)
        for buffer, last in self.last_read.items():
            is_carried = loop_start is not None and self.first_use[buffer] < loop_start <= last
            if last > number or is_carried:  # A later segment reads it, in this trip of the loop or in the next.
                needed.add(buffer)
        end = Label()
        with b.labelled(end):
            with b.when(self.is_skipping()):
                self.current_slice = set(self.slice(nodes, needed))
                self.inline(nodes)
                self.current_slice = None
                b.emit(ops.LEAVE, attr=end)
            self.inline(nodes)

    def slice(self, region: Region, needed: set[object]) -> Iterator[Node]:
        """Yields the nodes of a region that contribute to `needed`, which holds values, locals and labels.

        It walks backwards, and adds to `needed` whatever those nodes depend on.
        """
        for node in reversed(region):
            inside = list(walk([node]))
            changed = [n.attr for n in inside if (writes(n) or n.op is ops.LEAVE) and n.attr in needed]
            if node not in needed and not changed:
                continue
            if node.op in (ops.IF, ops.LABELLED):
                needed.add(node.attr)  # A `leave` of this label decides which of the needed nodes run.
                for inner in node.regions:
                    yield from self.slice(inner, needed)
                inside = [node]
            elif node.regions and any(map(_has_effect, inside)):
                for buffer in dict.fromkeys(attr for attr in changed if isinstance(attr, Buffer)):
                    self.on_loss(node, buffer)
                continue
            needed.update(arg for n in inside for arg in n.args)
            needed.update(n.attr for n in inside if is_local_access(n) and n.op is not ops.STORE)
            yield from inside

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if self.current_slice is not None and node not in self.current_slice:
            return None
        args = tuple(b.load(self.slots[old]) if old in self.slots else new for old, new in zip(node.args, args))
        # A node with an effect is in a slice only if it is an atomic whose old value is needed. A load gives that.
        if self.current_slice is not None and _has_effect(node):
            value = b.load(node.attr, args[: len(node.indices)])
        else:
            value = self.copy(node, args)
        if node in self.slots:
            b.store(self.slots[node], value)
        return value
