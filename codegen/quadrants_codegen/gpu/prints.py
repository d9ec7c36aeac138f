"""Rewrites `print` as a record in a log, which the host formats after the launch.

A record is the number of its message plus one, followed by the bits of each field. A record that does not fit is
counted in `DROPPED` instead, and a zero marks where the log ended.

    print "x is {}", x   =>   at = atomic_add RESERVED, 2; LOG[at] = number + 1; LOG[at + 1] = bits of x

Requires: atomics relaxed.
Ensures: no `print` remains.
"""

from collections.abc import Callable, Iterator, Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u32, u64
from quadrants_codegen.passes.failures import message_code, to_word
from quadrants_codegen.target import Lowering, compiler_pass

LOG_WORDS = 1 << 20

# The host zeroes the counters.
RESERVED = Buffer("log_reserved", u32, Space.SCRATCH)
DROPPED = Buffer("log_dropped", u32, Space.SCRATCH)
LOG = Buffer("log", u64, Space.SCRATCH, (LOG_WORDS,))
COUNTER_BYTES = 16  # The two counters together, since each buffer in scratch memory is padded to 8 bytes.


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def lower_prints(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _PrintLowerer(lowering).kernel(kernel) if LOG in kernel.buffers else kernel


def read_log(find_message: Callable[[int], Message], words: Sequence[int]) -> Iterator[str]:
    """Yields the text of each record in a log that the host has read back."""
    at = 0
    while at < len(words) and words[at]:
        message = find_message(words[at] - 1)
        end = at + 1 + len(message.types)
        yield message.render(words[at + 1 : end])
        at = end


class _PrintLowerer(Rewriter):
    """The rewriter behind `lower_prints`. Each `print` reserves its words of the log with one atomic."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__()
        self.lowering = lowering

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not ops.PRINT:
            return self.copy(node, args)
        b, length = self.b, 1 + len(args)
        # Once the log is full, no thread reserves more, so that the count cannot wrap round.
        has_room = b(ops.LT, b.access(ops.VOLATILE_LOAD, RESERVED), LOG_WORDS)
        written = b.variable("written", has_room)
        with b.when(has_room):
            at = b.access(ops.ATOMIC_ADD, RESERVED, (), length)
            with b.when(b(ops.LE, b(ops.ADD, at, length), LOG_WORDS)) as fits:
                b.store(LOG, b.cast(message_code(b, node.attr, self.lowering), u64), (at,))
                for number, field in enumerate(args, 1):
                    b.store(LOG, to_word(b, field), (b(ops.ADD, at, number),))
            with b.otherwise(fits):
                b.store(written, False)
                with b.when(b(ops.LT, at, LOG_WORDS)):
                    b.store(LOG, 0, (at,))
        with b.when(b(ops.NOT, b.load(written))):
            b.access(ops.ATOMIC_ADD, DROPPED, (), 1)
        return None
