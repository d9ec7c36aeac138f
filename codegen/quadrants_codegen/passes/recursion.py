"""Recursion elimination: runs recursive functions as a loop over an explicit stack of frames.

SPIR-V has no recursion, and a native stack would overflow without an error message.

The functions of a cycle are merged into one coroutine (see `yields`), which yields at each recursive call. A loop
drives it:

    loop:
        run the coroutine, from its start or from the restored frame
        if it has finished:
            if depth == 0: break
            depth -= 1, and restore the frame stack[depth]      # A return.
        else:
            save the frame to stack[depth], and depth += 1      # A call.

The inliner calls `run_on_stack` for each call into a cycle.
"""

from dataclasses import dataclass, field

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Message, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, accesses, cells_of, const, slot, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import Type, i32, u1
from quadrants_codegen.passes.yields import FINISHED, RUNNING, YIELD, Frame, resumable, with_plain_loops
from quadrants_codegen.target import Unsupported

_ALLOWED_SYNC_OPS = (YIELD, ops.BLOCK_FENCE, ops.GRID_FENCE)  # These do not wait for other threads.
_DEEPEST = 1_000_000  # The most frames that a stack has, however small they are.

# A set of mutually recursive functions. See `CallGraph.cycle`.
Cycle = tuple[Function, ...]


@dataclass
class Stack:
    """The memory for the frames of one cycle."""

    size: int  # The most bytes that it may take.
    rows: dict[Type, Buffer] = field(default_factory=dict)  # For each type, an array with a row for each frame.


def run_on_stack(
    b: Builder, cycle: dict[Function, Function], call: Call, args: tuple[Node, ...], stacks: dict[Cycle, Stack]
) -> tuple[Node, ...]:
    """Emits `call` as a loop over a stack of frames, and returns its results.

    `cycle` maps each function of the cycle to a copy that calls no function outside the cycle. `stacks` holds the
    task's stack for each cycle, and the first call into a cycle adds the arrays to its stack.
    """
    stack = stacks[tuple(cycle)]
    merger = _Merger(cycle)
    merger.b.position = b.position
    body = with_plain_loops(merger.merged(), lambda node: node.op is YIELD)
    for node in walk(body):
        if node.op.effect is Effect.SYNC and node.op not in _ALLOWED_SYNC_OPS:
            cause = f"A recursive func cannot use {node.op}, since threads may be at different depths."
            raise Unsupported(cause, node.position)
    # The stacks of other cycles need not be saved, since they are empty whenever this cycle calls itself.
    in_no_frame = {*merger.mailboxes, *(rows for other in stacks.values() for rows in other.rows.values())}
    program = resumable(body, {buffer for buffer in accesses(body) if buffer.space is Space.LOCAL} - in_no_frame)
    frame = Frame(program.state)
    limit = min(_DEEPEST, stack.size // frame.size)
    for type, cells in frame.cells.items():
        stack.rows.setdefault(type, Buffer("stack", type, Space.LOCAL, (max(limit, 1), cells)))

    for mailbox in merger.mailboxes:
        b.store(mailbox, 0)
    # A local lasts only as long as the region that holds all its accesses. These stores outside the loop make the stack
    # last from one trip to the next.
    for rows in stack.rows.values():
        b.store(rows, 0, [const(i32, 0)] * 2)
    merger.send(b, call, args)
    depth = b.variable("depth", const(i32, 0))
    is_returning = b.variable("is_returning", const(u1, False))
    with b.loop():
        with b.when(b.load(is_returning)) as branch:
            frame.restore(b, stack.rows, b.load(depth))
        with b.otherwise(branch):
            b.store(program.point, RUNNING)
        b.region += program.region
        level = b.load(depth)
        has_ended = b(ops.EQ, b.load(program.point), FINISHED)
        b.store(is_returning, has_ended)
        with b.when(has_ended) as branch:
            b.exit_if(b(ops.EQ, level, 0))
            b.store(depth, b(ops.SUB, level, 1))
        with b.otherwise(branch):
            with b.nested(ops.IF, (b(ops.LE, limit, level),), hints=(Hint.RARE,)):
                b.emit(ops.FAIL, attr=_too_deep(call.function, limit + 1, b))  # The innermost call needs no frame.
            frame.save(b, stack.rows, level)
            b.store(depth, b(ops.ADD, level, 1))
    return merger.receive(b, call)


def _too_deep(function: Function, limit: int, b: Builder) -> Message:
    text = (
        f"The recursion of `{function.name}` is deeper than {limit:,} calls, the limit of this backend's stack for it."
    )
    return Message((text,), b.position)


class _Merger(Rewriter):
    """Merges the functions of a cycle into one region, in which each call is a `yield`.

    Arguments and results pass through *mailboxes*, which are slots that belong to no frame. A reference is passed by
    copying its cells in and out, which is exact since no two references are the same buffer.
    """

    # The function whose body is being rewritten.
    function: Function

    def __init__(self, cycle: dict[Function, Function]) -> None:
        super().__init__()
        self.cycle = cycle
        self.callee = slot("callee", i32)
        self.arguments = {f: [slot("argument", type) for type in f.parameters] for f in cycle}
        self.results = {f: [slot("result", type) for type in f.results] for f in cycle}
        self.referenced = {f: [slot("referenced", buffer.type) for buffer, _ in cells_of(f.references)] for f in cycle}
        groups = (*self.arguments.values(), *self.results.values(), *self.referenced.values())
        self.mailboxes = [self.callee, *(mailbox for group in groups for mailbox in group)]
        self.received: dict[Node, tuple[Node, ...]] = {}  # The results of each call.

    def merged(self) -> list[Node]:
        """Returns the merged region, which runs the body of the function that the mailbox `callee` names."""
        b = self.b
        callee = b.load(self.callee) if len(self.cycle) > 1 else const(i32, 0)
        for number, (function, copy) in enumerate(self.cycle.items()):
            self.function = function
            with b.when(b(ops.EQ, callee, number)):
                self.unpack(b, self.function, copy.references)
                self.inline(copy.body)
        return b.region

    def pack(self, b: Builder, function: Function, references: tuple[Buffer, ...]) -> None:
        """Copies the cells of `references` to the mailboxes for the function's references."""
        for mailbox, (buffer, index) in zip(self.referenced[function], cells_of(references)):
            b.store(mailbox, b.load(buffer, index))

    def unpack(self, b: Builder, function: Function, references: tuple[Buffer, ...]) -> None:
        """Copies the mailboxes for the function's references to the cells of `references`."""
        for mailbox, (buffer, index) in zip(self.referenced[function], cells_of(references)):
            b.store(buffer, b.load(mailbox), index)

    def send(self, b: Builder, call: Call, args: tuple[Node, ...]) -> None:
        """Emits the caller's side before a call, which fills the mailboxes."""
        b.store(self.callee, list(self.cycle).index(call.function))
        for mailbox, value in zip(self.arguments[call.function], args):
            b.store(mailbox, value)
        self.pack(b, call.function, call.references)

    def receive(self, b: Builder, call: Call) -> tuple[Node, ...]:
        """Emits the caller's side after a call, which reads the mailboxes. Returns the results."""
        self.unpack(b, call.function, call.references)
        return tuple(map(b.load, self.results[call.function]))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op is ops.PARAMETER:
            return b.load(self.arguments[self.function][node.attr])
        if node.op is ops.RESULT:
            return self.received[node.args[0]][node.attr]  # type: ignore[no-any-return]
        if node.op is ops.CALL:
            self.send(b, node.attr, args)
            b.emit(YIELD)
            self.received[node] = self.receive(b, node.attr)
        elif node.op is ops.RETURN:
            for mailbox, value in zip(self.results[self.function], args):
                b.store(mailbox, value)
            self.pack(b, self.function, self.cycle[self.function].references)
        else:
            return self.copy(node, args)
        return None
