"""Checks upstream's *global data access rule*: that no cell is written after it has been read."""

from collections.abc import Mapping
from dataclasses import replace

from quadrants_codegen.autodiff.prepare import flattened
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message
from quadrants_codegen.ir.nodes import Kernel, Node, writes
from quadrants_codegen.ir.rewriter import Rewriter


def with_validation(kernel: Kernel, marks: Mapping[Buffer, Buffer]) -> Kernel:
    """`marks` has a buffer for each watched array, which is 1 where that was read. They follow the kernel's own."""
    body = _AccessRuleChecker(marks).region(flattened(kernel, {}))
    return replace(kernel, body=body, buffers=[*kernel.buffers, *marks.values()])


class _AccessRuleChecker(Rewriter):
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
