"""Flattens a kernel before it is differentiated: inlines its calls, lowers `random`, and merges aliased buffers."""

from collections.abc import Mapping
from dataclasses import replace

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, Region
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.passes.notes import attach_notes
from quadrants_codegen.passes.random import lower_random
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.target import Code, Lowering, Target


class _AutodiffTarget(Target):
    """A target that compiles nothing, and only tells the inliner to leave composite functions whole."""

    name = "autodiff"
    keeps_composites = True
    # The stack for recursion is small, since each iteration must clear the adjoint of all of it.
    stack_bytes = 16 << 10

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        raise NotImplementedError


def flattened(kernel: Kernel, aliases: Mapping[Buffer, Buffer]) -> Region:
    """Returns the kernel's body with no `random`, and with no calls but those of composite functions.

    `aliases` merges buffers that are the same array.
    """
    body = Lowering(_AutodiffTarget()).run(kernel, inline_calls, attach_notes, lower_random).body
    return simplified(_AliasMerger(aliases).region(body) if aliases else body)


def without_prints(kernel: Kernel) -> Kernel:
    """Returns the kernel without its `print` statements, for a launch that is being repeated."""
    return replace(kernel, body=_PrintRemover().region(flattened(kernel, {})))


class _PrintRemover(Rewriter):
    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        return None if node.op is ops.PRINT else self.copy(node, args)


class _AliasMerger(Rewriter):
    """Redirects the accesses of each buffer in `aliases` to the buffer that it maps to."""

    def __init__(self, aliases: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self.aliases = aliases

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect in ops.ACCESSES:
            return self.b.emit(node.op, node.type, args, self.aliases.get(node.attr, node.attr), node.hints)
        return self.copy(node, args)
