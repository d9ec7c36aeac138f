"""Legalisation: rewrites each op that the target has no rule for in terms of ops that it has.

For example, CUDA has no atomic product, so `atomic_mul` becomes a compare-and-swap loop. The result of a decomposition
is legalised in turn, until every node has a rule.

Requires: failures and random numbers are lowered.
Ensures: every node that needs a rule has one. If no decomposition leads to that, the pass raises `Unsupported`.
"""

from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, Node, Property
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.decompositions import DECOMPOSITIONS, Decomposition
from quadrants_codegen.target import Key, Lowering, Target, Unsupported, compiler_pass, key_of


@compiler_pass(requires=[Property.NO_RANDOM, Property.NO_FAIL], ensures=[Property.LEGAL])
def legalize(kernel: Kernel, lowering: Lowering) -> Kernel:
    is_legal = all(not node.op.types or key_of(node) in lowering.target.rules for node in kernel.nodes())
    return kernel if is_legal else Legalizer(lowering.target).kernel(kernel)


class Legalizer(Rewriter):
    """The rewriter behind `legalize`. The support matrices run it too, and read from `used` how an op was lowered."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.used: list[Decomposition] = []
        # The ops that are being decomposed, outermost first. A repeat means that the decompositions form a cycle.
        self.expanding: list[Key] = []

    def decomposition(self, node: Node) -> Decomposition | None:
        """Returns the first decomposition that applies to a node. The target's own come before the shared ones."""
        for decomposition in (*self.target.decompositions, *DECOMPOSITIONS):
            if node.op in decomposition.ops and decomposition.applies(node):
                return decomposition
        return None

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        key = key_of(node) if node.op.types else None
        if key is None or key in self.target.rules:
            return self.copy(node, args)
        decomposition = self.decomposition(node)
        if decomposition is None or key in self.expanding:
            op, type, space = self.expanding[0] if self.expanding else key  # The error names the program's own op.
            where = f" in {space.value} memory" if isinstance(space, Space) else ""
            raise Unsupported(f"{self.target.name} does not support {op} on {type}{where}.", node.position)
        self.used.append(decomposition)
        b = Builder(node.position)  # The replacement is built aside, and is then legalised like any other input.
        value = decomposition.build(b, Node(node.op, node.type, args, node.attr))
        self.expanding.append(key)
        self.inline(b.region)
        self.expanding.pop()
        return self.values.get(value, value)
