"""Simplifies divisions and remainders by a constant, using the known ranges of loop indices.

    (4 * i + j) // 4    =>    i + j // 4,    or just i if j is known to lie in [0, 4)
    (4 * i + j) % 4     =>    j % 4,         or just j

A loop over a field that is stored in nested groups of cells computes each index from a group and a position in it, and
each access divides the index again. Cancelling the two steps lets later passes tell which cell the access reaches.

Requires: nothing. The dividend is simplified only if it is linear in indices whose bounds are constants.
"""

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, axes, const
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass

# A sum of loop indices, each with its factor.
Terms = list[tuple[Node, int]]


@compiler_pass()
def fold_divisions(kernel: Kernel, lowering: Lowering) -> Kernel:
    folder = _DivisionFolder(kernel)
    return simplify(folder.kernel(kernel), lowering) if folder.splits else kernel


class _DivisionFolder(Rewriter):
    """Finds the divisions that can be simplified when it is constructed, and then rewrites them."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.linear = LinearForms()
        self.ranges: dict[Node, range] = {}  # The range of each index whose bounds are constants, in program order.
        # For each division, the terms whose factors are multiples of the divisor, and the other terms.
        self.splits: dict[Node, tuple[Terms, Terms]] = {}
        bounds: list[tuple[Node, Node]] = []
        for node in kernel.nodes():
            if node.op is ops.PARALLEL:
                bounds = axes(node)
            elif node.op in (ops.INDEX, ops.FOR):
                begin, end = bounds[node.attr] if node.op is ops.INDEX else axes(node)[0]
                if begin.op is end.op is ops.CONST and begin.attr < end.attr:
                    self.ranges[node] = range(int(begin.attr), int(end.attr))
            elif node.op in (ops.FLOOR_DIV, ops.FLOOR_MOD) and node.args[1].op is ops.CONST and node.args[1].attr > 1:
                self.split(node)

    def value_range(self, terms: Terms, constant: int) -> tuple[int, int]:
        """Returns the lowest and the highest value of the sum of the terms and the constant."""
        ends = [sorted((self.ranges[index][0] * factor, self.ranges[index][-1] * factor)) for index, factor in terms]
        return constant + sum(low for low, _ in ends), constant + sum(high for _, high in ends)

    def split(self, division: Node) -> None:
        """Records a division or a remainder in `splits`, if simplifying it is both safe and useful."""
        form = self.linear[division.args[0]]
        divisor = int(division.args[1].attr)
        factors = dict(form.terms)
        terms = [(index, factors[index]) for index in self.ranges if index in factors]
        # Every term must be an index with a known range, and of the division's own type.
        if len(terms) < len(factors) or any(index.type is not division.type for index in factors):
            return
        # Neither the sum nor any part of it may wrap around.
        magnitudes = [max(map(abs, self.value_range([term], 0))) for term in terms]
        if not division.type.holds(sum(magnitudes) + abs(form.constant)):
            return
        divided = [(index, factor) for index, factor in terms if factor % divisor == 0]
        others = [(index, factor) for index, factor in terms if factor % divisor != 0]
        low, high = self.value_range(others, form.constant)
        if divided or low // divisor == high // divisor:  # Some terms leave the division, or its quotient is constant.
            self.splits[division] = divided, others

    def total(self, terms: Terms, constant: Node, divisor: int = 1) -> Node:
        """Emits the sum of `constant` and the terms, with each factor divided by `divisor`."""
        for index, factor in terms:
            constant = self.b(ops.ADD, self.b(ops.MUL, self.values[index], factor // divisor), constant)
        return constant

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.splits:
            return self.copy(node, args)
        divided, others = self.splits[node]
        divisor = int(args[1].attr)
        constant = self.linear[node.args[0]].constant
        low, high = (end // divisor for end in self.value_range(others, constant))
        if low == high:  # The quotient of the other terms is a constant, so no division is left.
            rest = self.total(others, const(node.type, constant - low * divisor))
            return rest if node.op is ops.FLOOR_MOD else self.total(divided, const(node.type, low), divisor)
        rest = self.b(node.op, self.total(others, const(node.type, constant)), divisor)
        return rest if node.op is ops.FLOOR_MOD else self.total(divided, rest, divisor)
