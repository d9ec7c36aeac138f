"""Adds the indices of the enclosing loops to the message of each `fail`, so that an error says where it happened.

The frontend leaves the indices in `note` nodes. They become further fields of the message, so only the cold branch of a
check uses them.

    note "i = {}", i
    if x[i] < 0:            =>      if x[i] < 0:
        fail "Negative."                fail "Negative. This happened in the iteration with i = {}.", i

Requires: calls are inlined.
Ensures: no `note` remains.
"""

from dataclasses import replace

from quadrants_codegen.abi import MESSAGE_FIELDS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import iteration_line
from quadrants_codegen.ir.nodes import Kernel, Node, Region
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass()
def attach_notes(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _NoteAttacher().kernel(kernel) if any(node.op is ops.NOTE for node in kernel.nodes()) else kernel


class _NoteAttacher(Rewriter):
    """Drops each `note`, and adds it to each `fail` in the rest of its region that has room for its fields."""

    def __init__(self) -> None:
        super().__init__()
        self.in_scope: list[Node] = []  # The notes that are in scope, outermost first.

    def region(self, region: Region) -> Region:
        outer = list(self.in_scope)
        rewritten = super().region(region)
        self.in_scope = outer
        return rewritten

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is ops.NOTE:
            self.in_scope.append(Node(ops.NOTE, node.type, args, node.attr))
            return None
        if node.op is not ops.FAIL:
            return self.copy(node, args)
        notes = []
        for note in self.in_scope:
            if len(args) + len(note.args) <= MESSAGE_FIELDS:
                args += note.args
                notes.append(note.attr)
        message = replace(node.attr, parts=(*node.attr.parts, *iteration_line(notes).parts))
        return self.b.emit(ops.FAIL, args=args, attr=message)
