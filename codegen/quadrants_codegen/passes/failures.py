"""Rewrite `fail` as a `report` and a jump, and later a `report` as a record in scratch memory.

The first lane to report writes its message's number and fields. Every failing lane ends its iteration there, as does
any lane that may be waiting for it. A task that is started after a failure does nothing.

The two steps are apart so that the passes between them see no access to scratch memory, and can vectorise the loop.
"""

from collections.abc import Container
from dataclasses import replace

from quadrants_codegen.abi import DETAILS, STATUS
from quadrants_codegen.analysis.waiting import waiting_loops
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label, Message
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import (
    FIRST_MESSAGE,
    Hint,
    Kernel,
    Node,
    Property,
    Region,
    const,
    is_check,
    parallel_loop,
)
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64, u64, unsigned
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK], ensures=[Property.NO_FAIL], breaks=[Property.NO_LEAVE])
def lower_failures(kernel: Kernel, lowering: Lowering) -> Kernel:
    fails = any(node.op is ops.FAIL for node in kernel.nodes())
    follows_failure = Property.AFTER_FAILURE in kernel.properties
    if not fails and not follows_failure:
        return kernel
    loop = parallel_loop(kernel.body)
    rewriter = _Failures(lowering, fails, follows_failure, waiting_loops([loop]) if fails and loop else {})
    return (
        rewriter.kernel(kernel)
        if loop or lowering.target.has_calls
        else replace(kernel, body=rewriter.serial(kernel.body))
    )


@compiler_pass(requires=[Property.NO_FAIL])
def lower_reports(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Reports(lowering).kernel(kernel) if lowering.message_numbers else kernel


class _Reports(Rewriter):
    def __init__(self, lowering: Lowering) -> None:
        super().__init__()
        self.lowering = lowering

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not ops.REPORT:
            return self.copy(node, args)
        b = self.b
        with b.when(b(ops.EQ, b.access(ops.ATOMIC_CAS, STATUS, (), 0, message_code(b, node.attr, self.lowering)), 0)):
            for number, field in enumerate(args):
                b.store(DETAILS, to_word(b, field), (const(i64, number),))
        return None


def to_word(b: Builder, value: Node) -> Node:
    """A value's bits, zero-extended to the u64 in which a message's field travels."""
    return b.cast(b.bitcast(value, unsigned(value.type.bits)), u64)


def message_code(b: Builder, message: Message, lowering: Lowering) -> Node:
    """The number by which the host knows a message, plus one, so that zero stands for none."""
    return b(ops.ADD, FIRST_MESSAGE, lowering.message_numbers[message] + 1)


class _Failures(Rewriter):
    def __init__(self, lowering: Lowering, fails: bool, follows_failure: bool, waiting: Container[Node]) -> None:
        super().__init__()
        self.lowering, self.fails, self.follows_failure, self.waiting = lowering, fails, follows_failure, waiting
        self.end: Label | None = None  # Where a lane that fails goes on. Without one, it quits the task.

    def serial(self, body: Region) -> Region:
        b, self.end = self.b, Label()
        with b.labelled(self.end):
            if self.follows_failure:
                b.exit_if(b(ops.NE, b.load(STATUS), 0), ops.LEAVE, self.end)
            self.inline(body)
        return b.region

    def parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
        """After a failure the loop has no iterations: the task that failed may never have computed its bounds."""
        b, (begin, end, *others), self.end = self.b, args, Label()
        if self.follows_failure:
            # This loop's own failures have higher numbers, so all the lanes of a block agree on its bounds.
            has_failed = b(ops.LT, b(ops.SUB, b.load(STATUS), 1), FIRST_MESSAGE)
            end = b(ops.SELECT, has_failed, begin, end, hints=(Hint.RARE,))
        with b.nested(ops.PARALLEL, (begin, end, *others), loop.attr):
            if not self.fails:
                return self.inline(loop.regions[0])
            with b.labelled(self.end):
                self.inline(_continue_as_leave(loop.regions[0], self.end))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op is ops.PARALLEL:
            self.parallel(node, args)
        elif node in self.waiting:
            with b.nested(node.op, args) as self.values[node]:
                b.exit_if(b(ops.NE, b.access(ops.VOLATILE_LOAD, STATUS, ()), 0), ops.LEAVE, self.end)
                self.inline(node.regions[0])
        elif is_check(node):
            # The report is rare code for one lane after another, while the jump changes the mask of the lanes.
            with b.nested(ops.IF, args, hints=(Hint.RARE, Hint.CHECK)):
                *preparation, fail = node.regions[0]
                self.inline(preparation)
                b.emit(ops.REPORT, args=tuple(self.values.get(arg, arg) for arg in fail.args), attr=fail.attr)
            with b.nested(ops.IF, args, hints=(Hint.CHECK,)):
                b.emit(ops.LEAVE if self.end else ops.QUIT, attr=self.end)
        elif node.op is ops.FAIL:
            b.emit(ops.REPORT, args=args, attr=node.attr)
            b.emit(ops.LEAVE if self.end else ops.QUIT, attr=self.end)
        else:
            return self.copy(node, args)
        return None


def _continue_as_leave(body: Region, end: Label) -> Region:
    """A parallel loop's own `continue` may not cross the block that now holds its body."""

    def convert(node: Node) -> Node:
        if node.op is ops.IF:
            regions = tuple(_continue_as_leave(region, end) for region in node.regions)
            return Node(ops.IF, node.type, node.args, None, regions, node.position, node.hints)
        return Node(ops.LEAVE, node.type, (), end, (), node.position) if node.op is ops.CONTINUE else node

    return list(map(convert, body))
