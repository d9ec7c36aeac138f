"""Move the large branches and loops of a large serial task into functions.

Each function is a task of its own, which is compiled when it is first called. So a program does not pay for code that
it never runs, kernels that hold the same loop share its code, and LLVM never sees a function that is too large for it.
"""

from collections import Counter

from quadrants_codegen.analysis.effects import Effects, effects_of
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Label, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, accesses, cells_of, const, parallel_loop, slot, walk, writes
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32
from quadrants_codegen.target import Lowering

LARGE_TASK = 1000  # Nodes. A smaller task is compiled whole, so that its launches never stop to compile.
_LEAST_OUTLINED = 120  # Nodes. Fewer take less time to compile than LLVM needs to start on a module.
_MOST_PASSED = 0.25  # Values that a call passes in and out, for each node of its function.
_MOST_STACK_BYTES = 8 << 10  # For the arrays of one function.
_NEED_THEIR_TASK = (ops.PARALLEL, ops.INDEX, ops.ITERATION, ops.RANDOM, ops.LANE)

_Exit = tuple[Op, Label | None]


def can_be_called(code: Effects) -> bool:
    """Whether code can run as a task that another calls."""
    arrays = [buffer for buffer in code.buffers if buffer.space in (Space.LOCAL, Space.SHARED) and not buffer.is_slot]
    if any(array.space is Space.SHARED for array in arrays):
        return False
    is_small = sum(array.cells * array.type.size for array in arrays) <= _MOST_STACK_BYTES
    return is_small and not any(op.effect is Effect.SYNC or op in _NEED_THEIR_TASK for op in code.ops)


def free_values(region: Region) -> list[Node]:
    """The values that a region uses, and that code outside it computes."""
    inside = dict.fromkeys(walk(region))
    used = (arg for node in inside for arg in node.args if arg not in inside and arg.op.effect is not Effect.LEAF)
    return list(dict.fromkeys(used))


def outline_large_regions(task: Region, lowering: Lowering) -> Region:
    if not lowering.target.has_calls or parallel_loop(task):
        return task
    nodes = list(walk(task))
    if len(nodes) < LARGE_TASK or waiting_loops(task) or any(node.op is ops.VOLATILE_LOAD for node in nodes):
        return task
    uses = Counter(node.attr for node in nodes if node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL)
    return _Outliner(uses).region(task)[0]


class _Outliner:
    """It works from the innermost regions outwards. A region's size leaves out what has been moved out of it."""

    def __init__(self, uses: Counter[Buffer]) -> None:
        self.uses = uses  # How many accesses each local has in the code that has not been moved.

    def region(self, region: Region) -> tuple[Region, int]:
        made: Region = []
        total = len(region)
        for node in region:
            if not node.regions:
                made.append(node)
                continue
            inner = [self.region(each) for each in node.regions]
            if node.op is ops.IF:
                inner = [self.outlined(arm, size) for arm, size in inner]
            # The node is changed in place, since the nodes inside a `for` know it as their index.
            node.regions = tuple(each for each, _ in inner)
            nodes, size = [node], sum(size for _, size in inner)
            if node.op in ops.LOOPS:
                nodes, size = self.outlined(nodes, size)
                if node.op is ops.FOR and nodes != [node]:  # A loop that never runs need not be compiled.
                    b = Builder(node.position)
                    with b.when(b(ops.LT, *node.args)):
                        b.region += nodes
                    nodes = b.region
            made += nodes
            total += size
        return made, total

    def outlined(self, region: Region, size: int) -> tuple[Region, int]:
        """A call in place of `region` if that is worth it, and the size of what stands there now."""
        if size < _LEAST_OUTLINED or not can_be_called(effects_of(region)):
            return region, size
        own = {buffer: nodes for buffer, nodes in accesses(region).items() if buffer.space is Space.LOCAL}
        shared = [buffer for buffer, nodes in own.items() if len(nodes) < self.uses[buffer]]
        written = [buffer for buffer in shared if any(map(writes, own[buffer]))]
        free = free_values(region)
        if len(free) + sum(buffer.cells for buffer in shared + written) > size * _MOST_PASSED:
            return region, size

        mover = _Mover(region)
        function = mover.function(free, shared, written)
        b = Builder(region[0].position)
        *values, code = b.call(Call(function), [*free, *(b.load(*cell) for cell in cells_of(shared))])
        for (buffer, index), value in zip(cells_of(written), values):
            b.store(buffer, value, index)
        for number, (op, label) in enumerate(mover.exits, 1):
            b.exit_if(b(ops.EQ, code, number), op, label)
        self.uses.subtract({buffer: len(nodes) for buffer, nodes in own.items()})
        self.uses.update({buffer: len(nodes) for buffer, nodes in accesses(b.region).items()})
        return b.region, len(b.region)


class _Mover(Rewriter):
    """Makes a function of a region. Its last result says which of the exits out of the region was taken, from 1."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.source, self.end, self.code = region, Label(), slot("exit", i32)
        self.exits: list[_Exit] = []
        self.labels: set[Label] = set()  # Those of the region's own blocks.
        self.loops = 0  # How many of the region's own loops are open.

    def function(self, free: list[Node], shared: list[Buffer], written: list[Buffer]) -> Function:
        b = self.b
        types = (*(value.type for value in free), *(buffer.type for buffer, _ in cells_of(shared)))
        parameters = [b.emit(ops.PARAMETER, type, attr=number) for number, type in enumerate(types)]
        self.values.update(zip(free, parameters))
        for (buffer, index), value in zip(cells_of(shared), parameters[len(free) :]):
            b.store(buffer, value, index)
        b.store(self.code, const(i32, 0))
        with b.labelled(self.end):
            self.inline(self.source)
        if not self.exits:
            b.region += b.region.pop().regions[0]
        results = (*(b.load(*cell) for cell in cells_of(written)), b.load(self.code))
        b.emit(ops.RETURN, args=results)
        position = self.source[0].position
        name = f"{position.function}_line_{position.line}" if position else "part"
        return Function(name, types, tuple(result.type for result in results), (), b.region, is_outlined=True)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect is Effect.EXIT and not (node.attr in self.labels if node.attr else self.loops):
            if (node.op, node.attr) not in self.exits:
                self.exits.append((node.op, node.attr))
            self.b.store(self.code, self.exits.index((node.op, node.attr)) + 1)
            return self.b.emit(ops.LEAVE, attr=self.end)
        if node.op is ops.LABELLED:
            self.labels.add(node.attr)
        self.loops += node.op in ops.LOOPS
        made = self.copy(node, args)
        self.loops -= node.op in ops.LOOPS
        return made
