"""Forward mode: computes each active value together with its tangent.

y[i] = sin(x[i])   ->   y[i] = sin(x[i]); y.dual[i] = cos(x[i]) * x.dual[i]
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from quadrants_codegen.autodiff.activity import ValueOrBuffer, active_values
from quadrants_codegen.autodiff.atomics import with_simple_atomics
from quadrants_codegen.autodiff.nans import TangentChecks
from quadrants_codegen.autodiff.prepare import flattened
from quadrants_codegen.autodiff.rules import Calculus, differentiable_operands
from quadrants_codegen.autodiff.spectra import separate_spectra
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, const
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.target import Unsupported


def with_tangents(
    kernel: Kernel, duals: Mapping[Buffer, Buffer], aliases: Mapping[Buffer, Buffer], is_fast: bool, checks_nan: bool
) -> Kernel:
    """Returns a kernel that also computes tangents.

    `duals` maps each array that has tangents to the buffer that holds them. Those buffers come after the kernel's own.
    `aliases` merges buffers that are the same array. `is_fast` allows fast math, and with `checks_nan` a launch fails
    where a tangent first becomes NaN.
    """
    body = with_simple_atomics(flattened(kernel, aliases), duals, lambda atomic, is_shared: False, may_serialise=True)
    active = active_values(body, duals, duals)
    separate_spectra(body, active, is_reverse=False)
    rewriter = _Tangents(active, duals, is_fast)
    rewriter.nans = TangentChecks(rewriter.b, body) if checks_nan else None
    body = rewriter.region(body)
    return replace(kernel, body=body, buffers=[*kernel.buffers, *duals.values()])


class _Tangents(Rewriter):
    """Copies a kernel, and emits each active node's tangent straight after the node."""

    def __init__(self, active: set[ValueOrBuffer], duals: Mapping[Buffer, Buffer], is_fast: bool) -> None:
        super().__init__()
        self.active, self.duals = active, dict(duals)
        self.calculus = Calculus(self.b, is_fast, checks_nan=False)
        self.nans: TangentChecks | None = None
        self.tangents: dict[Node, Node] = {}
        self.of_results: dict[Node, list[Term | None]] = {}  # For each call, the tangents of its results.

    def tangent(self, value: Node) -> Node:
        return self.tangents.get(value) or const(value.type, 0)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if Hint.ZERO_GUARD in node.hints:
            # This `select` replaces a factor by zero where an adjoint is zero. But that adjoint may have a tangent that
            # is not zero, and the tangent needs the factor. So only a factor that is not finite is still replaced.
            is_finite = abs(Term(self.b, args[-1])) < math.inf
            made = self.copy(node, ((Term(self.b, args[0]) & ~is_finite).node, *args[1:]))
        else:
            made = self.copy(node, args)
        if node.op.effect in ops.ACCESSES:
            if node.attr in self.active:
                self.access(node, args[: len(node.indices)])
        elif node in self.active and (tangent := self.derive(node, args, made)):
            self.tangents[node] = tangent
            if self.nans and node.op.effect is Effect.PURE:
                self.nans.check(node, args, self.tangents)
        return made

    def access(self, node: Node, indices: tuple[Node, ...]) -> None:
        """Repeats an access on the buffer of tangents. A local buffer gets such a buffer on first use."""
        if node.attr not in self.duals:
            self.duals[node.attr] = replace(node.attr, name=f"{node.attr.name}.dual")
        is_assignment = node.op in (ops.STORE, ops.ATOMIC_EXCHANGE)
        # An assignment is repeated even for a constant, since it must clear the cell's old tangent.
        if is_assignment or node in self.active or any(value in self.tangents for value in node.values):
            self.tangents[node] = self.b.access(
                node.op, self.duals[node.attr], indices, *map(self.tangent, node.values)
            )

    def derive(self, node: Node, args: tuple[Node, ...], made: Node) -> Node | None:
        """Emits the tangent of a node that is not an access, and returns it, or None if it is zero.

        `made` is the node's copy, and `args` are the copy's operands.
        """
        b = self.b
        if node.op.effect is Effect.PURE:
            total = None
            for position in differentiable_operands(node):
                if seed := self.tangents.get(node.args[position]):
                    total = self.calculus.add(total, self.calculus.chain(node.op, position, made, args, seed))
            return b.cast(total, node.type) if total else None
        if node.op is ops.CALL:
            function = node.attr.function
            results = [b.emit(ops.RESULT, type, (made,), number) for number, type in enumerate(function.results)]
            given = (args, results, map(self.tangent, node.args))
            self.of_results[node] = function.derivative(*([Term(b, value) for value in values] for values in given))
            return None
        if node.op is ops.RESULT:
            term: Term | None = self.of_results[node.args[0]][node.attr]
            return term.node if term else None
        if node.op is ops.SHUFFLE:
            return b.emit(ops.SHUFFLE, node.type, (args[0], self.tangent(node.args[1])))
        raise Unsupported(f"{node.op} has no derivative.", node.position)
