"""Add to each `fail` the indices of the loops around it, which the frontend has left in `note` nodes.

Requires: calls inlined. Ensures: no `note` remains. The indices become further fields of the message, so only the
cold branch of a check uses them.
"""

from dataclasses import replace

from quadrants_codegen.abi import MESSAGE_FIELDS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import noted
from quadrants_codegen.ir.nodes import Kernel, Node, Region
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass()
def attach_notes(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _Notes().kernel(kernel) if any(node.op is ops.NOTE for node in kernel.nodes()) else kernel


class _Notes(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.open: list[Node] = []  # The notes that hold here, outermost first.

    def region(self, region: Region) -> Region:
        outer = list(self.open)
        rewritten = super().region(region)
        self.open = outer
        return rewritten

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.NOTE:
            self.open.append(Node(ops.NOTE, node.type, args, node.attr))
            return None
        if node.op is not ops.FAIL:
            return self.copy(node, args)
        notes = []
        for note in self.open:
            if len(args) + len(note.args) <= MESSAGE_FIELDS:
                args += note.args
                notes.append(note.attr)
        return self.b.emit(ops.FAIL, args=args, attr=replace(node.attr, parts=(*node.attr.parts, *noted(notes).parts)))
