"""Lowers `fail`, by which a kernel raises an error, in two passes. Compiled code has no exceptions.

`lower_failures` turns a `fail` into a `report` and a jump to the end of the iteration. `lower_reports` later turns the
`report` into a record in scratch memory, which only the first thread to fail gets to write.

    if x < 0:                   if x < 0: report "x is {}", x
        fail "x is {}", x   =>  if x < 0: leave the iteration

    report "x is {}", x     =>  if atomic_cas(status, 0, the message's code) == 0:
                                    details[0] = the bits of x

The passes are separate so that those between them see no access to scratch memory, and can vectorise the loop.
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
    """Replaces each `fail` by a `report` and a jump.

    A spin-wait loop also ends its iteration once any thread has failed, since the write that it waits for may never
    come. A task that is started after a failure does nothing.
    """
    fails = any(node.op is ops.FAIL for node in kernel.nodes())
    follows_failure = Property.AFTER_FAILURE in kernel.properties
    if not fails and not follows_failure:
        return kernel
    loop = parallel_loop(kernel.body)
    rewriter = _FailureLowerer(lowering, fails, follows_failure, waiting_loops([loop]) if fails and loop else {})
    # On a target with calls, a serial task fails by `quit`, which also ends the tasks that have called it.
    if loop or lowering.target.has_calls:
        return rewriter.kernel(kernel)
    return replace(kernel, body=rewriter.serial(kernel.body))


@compiler_pass(requires=[Property.NO_FAIL])
def lower_reports(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Replaces each `report` by code that writes the message's number and fields, unless a failure is recorded."""
    return _ReportLowerer(lowering).kernel(kernel) if lowering.message_numbers else kernel


class _ReportLowerer(Rewriter):
    """The rewriter behind `lower_reports`. Its compare-and-swap on `STATUS` picks the one thread that may write."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__()
        self.lowering = lowering

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not ops.REPORT:
            return self.copy(node, args)
        b = self.b
        earlier = b.access(ops.ATOMIC_CAS, STATUS, (), 0, message_code(b, node.attr, self.lowering))
        with b.when(b(ops.EQ, earlier, 0)):
            for number, field in enumerate(args):
                b.store(DETAILS, to_word(b, field), (const(i64, number),))
        return None


def to_word(b: Builder, value: Node) -> Node:
    """Emits a value's bits, zero-extended to the u64 in which a field of a message is handed to the host."""
    return b.cast(b.bitcast(value, unsigned(value.type.bits)), u64)


def message_code(b: Builder, message: Message, lowering: Lowering) -> Node:
    """Emits the number by which the host knows a message, plus one, so that zero can mean no message."""
    return b(ops.ADD, FIRST_MESSAGE, lowering.message_numbers[message] + 1)


class _FailureLowerer(Rewriter):
    """The rewriter behind `lower_failures`.

    `fails` says whether the task has a `fail`, and `follows_failure` whether it has `Property.AFTER_FAILURE`. `waiting`
    holds the spin-wait loops of the task's parallel loop.
    """

    def __init__(self, lowering: Lowering, fails: bool, follows_failure: bool, waiting: Container[Node]) -> None:
        super().__init__()
        self.lowering, self.fails, self.follows_failure, self.waiting = lowering, fails, follows_failure, waiting
        # The region that a failing thread leaves. If there is none, the thread quits the task.
        self.end: Label | None = None

    def serial(self, body: Region) -> Region:
        """Rewrites a serial task inside a `labelled` region, which a failure leaves."""
        b = self.b
        self.end = Label()
        with b.labelled(self.end):
            if self.follows_failure:
                b.exit_if(b(ops.NE, b.load(STATUS), 0), ops.LEAVE, self.end)
            self.inline(body)
        return b.region

    def parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
        """Rewrites a parallel loop, with its body inside a `labelled` region that a failure leaves.

        After a failure in an earlier task, the loop gets no iterations, since that task may not have computed the
        bounds.
        """
        b = self.b
        begin, end, *others = args
        self.end = Label()
        if self.follows_failure:
            # Only earlier tasks have messages below FIRST_MESSAGE. This loop's own failures are ignored, so that all
            # threads of a block agree on the bounds. A status of 0 wraps around, and is ignored too.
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
        elif node in self.waiting:  # Each trip begins by giving up if any thread has failed.
            with b.nested(node.op, args) as loop:
                self.values[node] = loop
                b.exit_if(b(ops.NE, b.access(ops.VOLATILE_LOAD, STATUS, ()), 0), ops.LEAVE, self.end)
                self.inline(node.regions[0])
        elif is_check(node):
            # The vectoriser treats the two branches differently. The report is rare code that runs for one lane after
            # another, whereas the jump changes the mask of active lanes.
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
    """Replaces each `continue` of a parallel loop by a `leave`, since it must not cross the new `labelled` region."""

    def convert(node: Node) -> Node:
        if node.op is ops.IF:
            regions = tuple(_continue_as_leave(region, end) for region in node.regions)
            return Node(ops.IF, node.type, node.args, None, regions, node.position, node.hints)
        return Node(ops.LEAVE, node.type, (), end, (), node.position) if node.op is ops.CONTINUE else node

    return list(map(convert, body))
