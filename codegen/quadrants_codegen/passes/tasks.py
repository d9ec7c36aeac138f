"""Split a kernel into serial and parallel tasks, and make the schedule that runs them.

A task is serial, or is a prologue and one `parallel` node. No value or local is used by two tasks: a value that follows
from the arguments alone is computed again where it is needed, and other values and locals move to scratch memory.

A `loop` that holds a parallel loop becomes a `Repeat`. A `labelled` that holds one becomes a flag in scratch memory,
which says that it has been left. The tasks that follow in it test the flag, so the host need not.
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


class _Piece(NamedTuple):
    """The statements that will be one task."""

    nodes: Region
    blocks: tuple[Label, ...]  # The blocks around it that span several tasks, from the outermost.
    may_be_left: tuple[Label, ...]  # Those of them that an earlier task may have left.


def split_tasks(kernel: Kernel) -> list[Step[Region]]:
    if not any(map(_holds_parallel_loop, kernel.body)):
        return [kernel.body] if kernel.body else []
    cutter = _Cutter()
    steps = cutter.cut(kernel.body, ())
    return _without_empty(map_steps(_Splitter(cutter.pieces, cutter.flags).task, steps))


def _holds_parallel_loop(node: Node) -> bool:
    is_transparent = node.op in (ops.LABELLED, ops.LOOP)
    return node.op is ops.PARALLEL or (is_transparent and any(map(_holds_parallel_loop, node.regions[0])))


def _without_empty(steps: list[Step[Region]]) -> list[Step[Region]]:
    return [Repeat(_without_empty(s.steps), s.until) if isinstance(s, Repeat) else s for s in steps if s]


class _Cutter:
    def __init__(self) -> None:
        self.pieces: list[_Piece] = []
        self.flags: dict[Label, Buffer] = {}
        self.left: set[Label] = set()  # The blocks that the pieces so far may leave.

    def cut(self, region: Region, blocks: tuple[Label, ...]) -> list[Step[_Piece]]:
        steps: list[Step[_Piece]] = []
        serial: Region = []
        for node in region:
            if not _holds_parallel_loop(node):
                serial.append(node)
            elif node.op is ops.LABELLED:
                self.flags[node.attr] = flag = Buffer("left", u1, Space.SCRATCH)
                steps += self.piece([*serial, Node(ops.STORE, void, (const(u1, False),), flag)], blocks)
                steps += self.cut(node.regions[0], (*blocks, node.attr))
                serial = []
            else:
                steps += self.piece(serial, blocks)
                steps += self.piece([node], blocks) if node.op is ops.PARALLEL else [self.repeat(node, blocks)]
                serial = []
        return steps + self.piece(serial, blocks)

    def repeat(self, loop: Node, blocks: tuple[Label, ...]) -> Repeat[_Piece]:
        """The loop ends when its innermost block is left, as that block is whenever one around it is."""
        assert blocks, "a loop that holds a parallel loop can only be ended by `leave`"
        return Repeat(self.cut(loop.regions[0], blocks), self.flags[blocks[-1]])

    def piece(self, nodes: Region, blocks: tuple[Label, ...]) -> list[Step[_Piece]]:
        if not nodes:
            return []
        self.pieces.append(_Piece(nodes, blocks, tuple(label for label in blocks if label in self.left)))
        if blocks:
            self.left.update(node.attr for node in walk(nodes) if node.op is ops.LEAVE)
        return [self.pieces[-1]]


class _Splitter(Rewriter):
    piece: _Piece

    def __init__(self, pieces: list[_Piece], flags: dict[Label, Buffer]) -> None:
        super().__init__()
        self.flags = flags
        statements = dict.fromkeys(node for piece in pieces for node in piece.nodes)
        self.carrier = Carrier(self, list(statements), lambda value: Buffer("value", value.type, Space.SCRATCH))
        for node in statements:
            if node.op.effect is Effect.PURE:
                self.carrier.recompute(node, statements)
        users = Counter(buffer for piece in pieces for buffer in accesses(piece.nodes) if buffer.space is Space.LOCAL)
        self.moved = {buffer: replace(buffer, space=Space.SCRATCH) for buffer, count in users.items() if count > 1}
        self.hoisted: dict[Buffer, Node] = {}
        self.end = Label()

    def task(self, piece: _Piece) -> Region:
        b = self.b = Builder(piece.nodes[0].position)
        self.piece, self.values, self.hoisted, self.end = piece, {}, {}, Label()
        self.carrier.restore(piece.nodes)
        skipped = const(u1, False)
        for label in piece.may_be_left:
            skipped = b(ops.OR, skipped, b.load(self.flags[label]))
        nodes = piece.nodes
        if nodes[0].op is ops.PARALLEL:
            self.parallel(nodes[0], skipped)
        elif all(node in self.carrier.depths for node in nodes):  # Whoever needs these values computes them.
            return []
        elif piece.blocks:
            self.serial_in_block(nodes, skipped)
        else:
            self.carrier.emit(nodes)
        return b.region

    def serial_in_block(self, nodes: Region, skipped: Node) -> None:
        """A block that begins after this task counts as left, unless the task comes to its end."""
        b, last = self.b, nodes[-1]
        if last.op is ops.STORE and last.attr in self.flags.values():
            b.store(last.attr, True)
        with b.labelled(self.end):
            if skipped.op is not ops.CONST:
                b.exit_if(skipped, ops.LEAVE, self.end)
            self.carrier.emit(nodes)

    def parallel(self, loop: Node, skipped: Node) -> None:
        reads = [node for node in walk([loop]) if node.op.effect in ops.ACCESSES and node.attr in self.moved]
        changed = {node.attr for node in reads if node.op is not ops.LOAD}
        for buffer in dict.fromkeys(node.attr for node in reads if not node.attr.shape and node.attr not in changed):
            self.hoisted[buffer] = self.b.load(self.moved[buffer])
        begin, end, *rest = (self.values.get(arg, arg) for arg in loop.args)
        self.copy(loop, (begin, self.b(ops.SELECT, skipped, begin, end, hints=(Hint.RARE,)), *rest))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.LEAVE and node.attr in self.flags:
            for label in self.piece.blocks[self.piece.blocks.index(node.attr) :]:
                self.b.store(self.flags[label], True)
            return self.b.emit(ops.LEAVE, attr=self.end)
        if node.op.effect in ops.ACCESSES and node.attr in self.moved:
            return self.hoisted.get(node.attr) or self.b.emit(node.op, node.type, args, self.moved[node.attr])
        return self.copy(node, args)
