"""Function outlining: moves the large branches and loops of a large serial task into functions.

    if mode == 1:                       if mode == 1:
        ...500 nodes that use a,  =>        b = part(a, b)
           and change b...

Each function is a task of its own, which is compiled when it is first called. So a program does not pay for code that
it never runs, kernels that hold the same loop share its code, and LLVM never sees a function that is too large for it.

Requires: the region is one task. It is left alone unless it is serial, and the target has calls.
"""

from collections import Counter

from quadrants_codegen.analysis.effects import Effects, effects_of
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Label, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import (
    Node,
    Region,
    accesses,
    cells_of,
    const,
    free_values,
    is_local_access,
    parallel_loop,
    slot,
    walk,
    writes,
)
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32
from quadrants_codegen.target import Lowering

LARGE_TASK = 1000  # A task with fewer nodes is compiled whole, so that its launches never stop to compile.
_LEAST_OUTLINED = 120  # Fewer nodes take less time to compile than LLVM needs to start on a module.
_MOST_PASSED = 0.25  # The most values that a call may pass in and out, for each node of its function.
_MOST_STACK_BYTES = 8 << 10  # The most memory that the local arrays of one function may take.
# These ops mean nothing outside the task that holds them.
_NEED_THEIR_TASK = (ops.PARALLEL, ops.INDEX, ops.ITERATION, ops.RANDOM, ops.LANE)

_Exit = tuple[Op, Label | None]


def can_be_called(code: Effects) -> bool:
    """Returns whether code can run as a task that another task calls."""
    arrays = [buffer for buffer in code.buffers if buffer.space in (Space.LOCAL, Space.SHARED) and not buffer.is_slot]
    if any(array.space is Space.SHARED for array in arrays):
        return False
    is_small = sum(array.cells * array.type.size for array in arrays) <= _MOST_STACK_BYTES
    return is_small and not any(op.effect is Effect.SYNC or op in _NEED_THEIR_TASK for op in code.ops)


def outline_large_regions(task: Region, lowering: Lowering) -> Region:
    """Returns the task with its large regions replaced by calls. The nodes of `task` may be changed in place."""
    if not lowering.target.has_calls or parallel_loop(task):
        return task
    nodes = list(walk(task))
    # A task that may wait stays whole, since the analysis of spin-wait loops sees one task at a time.
    if len(nodes) < LARGE_TASK or waiting_loops(task) or any(node.op is ops.VOLATILE_LOAD for node in nodes):
        return task
    uses = Counter(node.attr for node in nodes if is_local_access(node))
    return _Outliner(uses).region(task)[0]


class _Outliner:
    """Chooses the regions to outline, from the innermost outwards. Outlined code no longer counts towards sizes."""

    def __init__(self, uses: Counter[Buffer]) -> None:
        self.uses = uses  # The number of accesses to each local in the code that has not been outlined.

    def region(self, region: Region) -> tuple[Region, int]:
        """Outlines the large arms and loops within a region. Returns the new region, and its size in nodes."""
        made: Region = []
        total = len(region)
        for node in region:
            if not node.regions:
                made.append(node)
                continue
            inner = [self.region(each) for each in node.regions]
            if node.op is ops.IF:
                inner = [self.outlined(arm, size) for arm, size in inner]
            # The node is changed in place, since the nodes inside a `for` use it as their index.
            node.regions = tuple(each for each, _ in inner)
            nodes = [node]
            size = sum(size for _, size in inner)
            if node.op in ops.LOOPS:
                nodes, size = self.outlined(nodes, size)
                # The call of an outlined `for` goes under `if begin < end`, so a loop without trips is never compiled.
                if node.op is ops.FOR and nodes != [node]:
                    b = Builder(node.position)
                    with b.when(b(ops.LT, *node.args)):
                        b.region += nodes
                    nodes = b.region
            made += nodes
            total += size
        return made, total

    def outlined(self, region: Region, size: int) -> tuple[Region, int]:
        """Returns a call in place of `region` if that is worthwhile, or else `region`, with the size of the result."""
        if size < _LEAST_OUTLINED or not can_be_called(effects_of(region)):
            return region, size
        own = {buffer: nodes for buffer, nodes in accesses(region).items() if buffer.space is Space.LOCAL}
        # The locals that code outside the region uses too are passed in, and are passed back if the region writes them.
        shared = [buffer for buffer, nodes in own.items() if len(nodes) < self.uses[buffer]]
        written = [buffer for buffer in shared if any(map(writes, own[buffer]))]
        free = free_values(region)
        if len(free) + sum(buffer.cells for buffer in shared + written) > size * _MOST_PASSED:
            return region, size

        extractor = _FunctionExtractor(region)
        function = extractor.function(free, shared, written)
        b = Builder(region[0].position)
        *values, code = b.call(Call(function), [*free, *(b.load(*cell) for cell in cells_of(shared))])
        for (buffer, index), value in zip(cells_of(written), values):
            b.store(buffer, value, index)
        for number, (op, label) in enumerate(extractor.exits, 1):
            b.exit_if(b(ops.EQ, code, number), op, label)
        self.uses.subtract({buffer: len(nodes) for buffer, nodes in own.items()})
        self.uses.update({buffer: len(nodes) for buffer, nodes in accesses(b.region).items()})
        return b.region, len(b.region)


class _FunctionExtractor(Rewriter):
    """Turns a region into a function.

    An exit out of the region becomes a return. The function's last result tells the caller which of `exits` to take,
    counting from 1, and is 0 if the region ran to its end.
    """

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.source = region
        self.end = Label()
        self.code = slot("exit", i32)  # The number of the exit that was taken.
        self.exits: list[_Exit] = []
        self.labels: set[Label] = set()  # The labels that the region itself defines.
        self.loops = 0  # How many of the region's own loops enclose the current node.

    def function(self, free: list[Node], shared: list[Buffer], written: list[Buffer]) -> Function:
        """Returns the function for the region.

        Its parameters are the `free` values, and then the cells of the locals in `shared`, which code outside uses too.
        Its results are the cells of the locals in `written`, and then the number of the exit.
        """
        b = self.b
        types = (*(value.type for value in free), *(buffer.type for buffer, _ in cells_of(shared)))
        parameters = [b.emit(ops.PARAMETER, type, attr=number) for number, type in enumerate(types)]
        self.values.update(zip(free, parameters))
        for (buffer, index), value in zip(cells_of(shared), parameters[len(free) :]):
            b.store(buffer, value, index)
        b.store(self.code, const(i32, 0))
        with b.labelled(self.end):
            self.inline(self.source)
        if not self.exits:  # Nothing leaves the `labelled`, so its nodes take its place.
            b.region += b.region.pop().regions[0]
        results = (*(b.load(*cell) for cell in cells_of(written)), b.load(self.code))
        b.emit(ops.RETURN, args=results)
        position = self.source[0].position
        name = f"{position.function}_line_{position.line}" if position else "part"
        return Function(name, types, tuple(result.type for result in results), (), b.region, is_outlined=True)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect is Effect.EXIT and not self.stays_inside(node):
            if (node.op, node.attr) not in self.exits:
                self.exits.append((node.op, node.attr))
            self.b.store(self.code, self.exits.index((node.op, node.attr)) + 1)
            return self.b.emit(ops.LEAVE, attr=self.end)
        if node.op is ops.LABELLED:
            self.labels.add(node.attr)
        if node.op not in ops.LOOPS:
            return self.copy(node, args)
        self.loops += 1
        made = self.copy(node, args)
        self.loops -= 1
        return made

    def stays_inside(self, exit: Node) -> bool:
        """Returns whether an exit belongs to a loop or a label within the region."""
        return exit.attr in self.labels if exit.op is ops.LEAVE else self.loops > 0
