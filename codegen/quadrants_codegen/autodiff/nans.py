"""Under `debug=True`, finds the operation in which a tangent first becomes NaN, and makes the launch fail there.

Both arms of a `select` are computed, as are those of a short conditional expression. So the NaN of `sqrt(x)` in
`sqrt(x) if x > 0 else 0` counts only once its arm has been chosen. An adjoint needs no such care, since it is zero in
the other arm.
"""

from collections.abc import Mapping, Sequence

from quadrants_codegen.autodiff.activity import forward_edges
from quadrants_codegen.autodiff.rules import differentiable_operands, fail_on_nan
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.term import Term


class TangentChecks:
    """Emits the checks for one kernel, while forward mode rewrites it."""

    def __init__(self, b: Builder, body: Region) -> None:
        self.b = b
        edges = forward_edges(body)
        self.optional: set[Node] = set()  # The values that matter only if a `select` chooses them.
        for node in reversed([node for node in walk(body) if node.op.effect is Effect.PURE]):
            users = edges.get(node, ())
            if all(isinstance(user, Node) and (user.op is ops.SELECT or user in self.optional) for user in users):
                self.optional.add(node)
        # For each of those values: the operations that may have put a NaN in its tangent, each with whether it has.
        self.suspects: dict[Node, dict[Node, Term]] = {}

    def check(self, node: Node, args: Sequence[Node], tangents: Mapping[Node, Node]) -> None:
        """Checks the tangent of a pure op of the primal, whose operands have become `args`.

        If the op's value is optional, the check is put off until a value that is not optional uses it.
        """
        b = self.b
        suspects: dict[Node, Term] = {}
        tangent = Term(b, tangents[node])
        # This op has made the NaN if its own tangent is NaN, and those of its operands are not. Only NaN differs from
        # itself.
        is_new = tangent.ne(tangent)
        for position in differentiable_operands(node):
            if seed := tangents.get(node.args[position]):
                is_new &= Term(b, seed).eq(Term(b, seed))
                for origin, has_nan in self.suspects.get(node.args[position], {}).items():
                    if node.op is ops.SELECT:
                        has_nan &= Term(b, args[0]) if position == 1 else ~Term(b, args[0])
                    suspects[origin] = suspects[origin] | has_nan if origin in suspects else has_nan
        suspects[node] = is_new
        if node in self.optional:
            self.suspects[node] = suspects
        else:
            for origin, has_nan in suspects.items():
                fail_on_nan(b, has_nan.node, origin.op, origin.position)
