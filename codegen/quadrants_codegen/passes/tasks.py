"""Splits a kernel into serial and parallel tasks, and makes the schedule that runs them.

A parallel loop must end before the code after it starts. On a GPU, only a new launch ensures that. So each parallel
loop becomes a task, as does the serial code between two loops.

    first = x[0]                    task 0:  scratch = x[0]
    parallel for i < n + 1:   =>    task 1:  first = scratch
        x[i] -= first                        parallel for i < n + 1:
                                                 x[i] -= first

A `loop` that holds a parallel loop becomes a `Repeat` in the schedule. A `labelled` region that holds one gets a flag
in scratch memory, which says that the region has been left. The later tasks in the region test the flag themselves, so
the host need not.

Requires: each parallel loop is enclosed only by `labelled` and `loop` nodes.
Ensures: a task is serial, or is a prologue and one `parallel` node. No value or local is used by two tasks. A value
that follows from the arguments alone is rematerialised where it is needed, and other values and locals move to scratch
memory.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Region, accesses, const, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.schedule import Repeat, Step, map_steps
from quadrants_codegen.ir.types import u1, void
from quadrants_codegen.passes.cuts import Carrier


class _TaskSource(NamedTuple):
    """The nodes that will become one task."""

    nodes: Region
    labels: tuple[Label, ...]  # The labels of the regions around it that span several tasks, outermost first.
    may_be_left: tuple[Label, ...]  # Those of the labels that an earlier task may have left.


def split_tasks(kernel: Kernel) -> list[Step[Region]]:
    """Returns the kernel's schedule, in which each task is a region."""
    if not any(map(_holds_parallel_loop, kernel.body)):
        return [kernel.body] if kernel.body else []
    partitioner = _Partitioner()
    steps = partitioner.cut(kernel.body, ())
    return _without_empty(map_steps(_TaskRewriter(partitioner.sources, partitioner.flags).task, steps))


def _holds_parallel_loop(node: Node) -> bool:
    is_transparent = node.op in (ops.LABELLED, ops.LOOP)
    return node.op is ops.PARALLEL or (is_transparent and any(map(_holds_parallel_loop, node.regions[0])))


def _without_empty(steps: list[Step[Region]]) -> list[Step[Region]]:
    kept: list[Step[Region]] = []
    for step in steps:
        if isinstance(step, Repeat):
            kept.append(Repeat(_without_empty(step.steps), step.until))
        elif step:
            kept.append(step)
    return kept


class _Partitioner:
    """The first step, which decides where the tasks begin and end, and builds the schedule."""

    def __init__(self) -> None:
        self.sources: list[_TaskSource] = []
        # For each region that spans several tasks, the scratch cell that says whether it has been left.
        self.flags: dict[Label, Buffer] = {}
        self.left: set[Label] = set()  # The labels that the tasks so far may leave.

    def cut(self, region: Region, labels: tuple[Label, ...]) -> list[Step[_TaskSource]]:
        """Returns the steps for a region. `labels` are those of the regions around it, outermost first."""
        steps: list[Step[_TaskSource]] = []
        serial: Region = []
        for node in region:
            if not _holds_parallel_loop(node):
                serial.append(node)
            elif node.op is ops.LABELLED:
                # The serial task before the region ends by clearing the region's flag.
                self.flags[node.attr] = flag = Buffer("left", u1, Space.SCRATCH)
                steps += self.add_task([*serial, Node(ops.STORE, void, (const(u1, False),), flag)], labels)
                steps += self.cut(node.regions[0], (*labels, node.attr))
                serial = []
            else:
                steps += self.add_task(serial, labels)
                steps += self.add_task([node], labels) if node.op is ops.PARALLEL else [self.repeat(node, labels)]
                serial = []
        return steps + self.add_task(serial, labels)

    def repeat(self, loop: Node, labels: tuple[Label, ...]) -> Repeat[_TaskSource]:
        """Returns the step for a `loop` that holds a parallel loop.

        The step ends by the flag of the innermost `labelled` around it, which a `leave` of any outer region sets too.
        """
        assert labels, "a loop that holds a parallel loop can only be ended by `leave`"
        return Repeat(self.cut(loop.regions[0], labels), self.flags[labels[-1]])

    def add_task(self, nodes: Region, labels: tuple[Label, ...]) -> list[Step[_TaskSource]]:
        """Returns a list with the step for `nodes`, or an empty list if there are no nodes."""
        if not nodes:
            return []
        self.sources.append(_TaskSource(nodes, labels, tuple(label for label in labels if label in self.left)))
        if labels:
            self.left.update(node.attr for node in walk(nodes) if node.op is ops.LEAVE)
        return [self.sources[-1]]


class _TaskRewriter(Rewriter):
    """The second step, which emits each task, and passes values and locals between tasks through scratch memory."""

    source: _TaskSource

    def __init__(self, sources: list[_TaskSource], flags: dict[Label, Buffer]) -> None:
        super().__init__()
        self.flags = flags
        statements = dict.fromkeys(node for source in sources for node in source.nodes)
        self.carrier = Carrier(self, list(statements), lambda value: Buffer("value", value.type, Space.SCRATCH))
        for node in statements:
            if node.op.effect is Effect.PURE:
                self.carrier.recompute(node, statements)
        users = Counter(
            buffer for source in sources for buffer in accesses(source.nodes) if buffer.space is Space.LOCAL
        )
        # The locals that several tasks use, each with the scratch buffer that replaces it.
        self.moved = {buffer: replace(buffer, space=Space.SCRATCH) for buffer, count in users.items() if count > 1}
        # The values of the slots that the current parallel loop only reads, which are loaded before it.
        self.hoisted: dict[Buffer, Node] = {}
        # The label of the region around the current serial task.
        self.end = Label()

    def task(self, source: _TaskSource) -> Region:
        """Returns the code of one task, which is empty if the task has nothing to do."""
        b = self.b = Builder(source.nodes[0].position)
        self.source = source
        self.values, self.hoisted = {}, {}
        self.end = Label()
        self.carrier.restore(source.nodes)
        skipped = const(u1, False)
        for label in source.may_be_left:
            skipped = b(ops.OR, skipped, b.load(self.flags[label]))
        nodes = source.nodes
        if nodes[0].op is ops.PARALLEL:
            self.parallel(nodes[0], skipped)
        elif all(node in self.carrier.depths for node in nodes):
            return []  # Each task that needs these values rematerialises them.
        elif source.labels:
            self.serial_in_labelled(nodes, skipped)
        else:
            self.carrier.emit(nodes)
        return b.region

    def serial_in_labelled(self, nodes: Region, skipped: Node) -> None:
        """Emits a serial task within a region that spans several tasks. The task does nothing if `skipped` holds."""
        b, last = self.b, nodes[-1]
        if last.op is ops.STORE and last.attr in self.flags.values():
            # This store clears the flag of a region that begins after the task. If the task never gets that far, the
            # region must be skipped, so it counts as left until then.
            b.store(last.attr, True)
        with b.labelled(self.end):
            if skipped.op is not ops.CONST:
                b.exit_if(skipped, ops.LEAVE, self.end)
            self.carrier.emit(nodes)

    def parallel(self, loop: Node, skipped: Node) -> None:
        """Emits a parallel task, whose loop has no iterations if `skipped` holds."""
        for buffer, nodes in accesses([loop]).items():
            if buffer in self.moved and not buffer.shape and all(node.op is ops.LOAD for node in nodes):
                self.hoisted[buffer] = self.b.load(self.moved[buffer])
        begin, end, *rest = (self.values.get(arg, arg) for arg in loop.args)
        self.copy(loop, (begin, self.b(ops.SELECT, skipped, begin, end, hints=(Hint.RARE,)), *rest))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.LEAVE and node.attr in self.flags:  # Leaving a region also leaves the regions inside it.
            for label in self.source.labels[self.source.labels.index(node.attr) :]:
                self.b.store(self.flags[label], True)
            return self.b.emit(ops.LEAVE, attr=self.end)
        if node.op.effect in ops.ACCESSES and node.attr in self.moved:
            return self.hoisted.get(node.attr) or self.b.emit(node.op, node.type, args, self.moved[node.attr])
        return self.copy(node, args)
