"""Adds checks of upstream's *global data access rule*: that no cell is written after it has been read.

v = x[i]   ->   x.read[i] = 1; v = x[i]
x[j] = w   ->   if x.read[j]: fail; x[j] = w
"""

from collections.abc import Mapping
from dataclasses import replace

from quadrants_codegen.autodiff.prepare import flattened
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message
from quadrants_codegen.ir.nodes import Kernel, Node, writes
from quadrants_codegen.ir.rewriter import Rewriter


def with_validation(kernel: Kernel, marks: Mapping[Buffer, Buffer]) -> Kernel:
    """Returns a kernel that fails if it breaks the rule.

    `marks` maps each checked array to a buffer that is 1 where the array was read. Those buffers come after the
    kernel's own.
    """
    body = _AccessRuleChecker(marks).region(flattened(kernel, {}))
    return replace(kernel, body=body, buffers=[*kernel.buffers, *marks.values()])


class _AccessRuleChecker(Rewriter):
    """Copies a kernel, with a mark before each read of a checked array and a test before each write."""

    def __init__(self, marks: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self.marks = marks

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect in ops.ACCESSES and node.attr in self.marks:
            b, marks, indices = self.b, self.marks[node.attr], args[: len(node.indices)]
            if writes(node):
                text = f"Breaks the global data access rule: this overwrites a cell of `{node.attr.name}` once read."
                with b.when(b(ops.NE, b.load(marks, indices), 0)):
                    b.emit(ops.FAIL, attr=Message((text,), node.position))
            else:
                b.store(marks, 1, indices)
        return self.copy(node, args)
