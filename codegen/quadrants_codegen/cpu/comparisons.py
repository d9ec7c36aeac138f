"""Make comparisons of floats cheaper, without changing any result.

`sqrt(s) < 2` becomes `s < 4`, so that a test of a distance does not wait for the root.

`min` and `max` ignore an operand that is NaN. On x86 that takes three instructions, but only one if a given operand is
known to be a number. In a chain such as `max(max(a, b), 0.0)`, every step is therefore made to take the running result,
which starts from the operand that is known.
"""

import numpy as np

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, const, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import f32, f64
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass()
def compare_squares(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _SquareComparer().kernel(kernel) if any(map(_squared, kernel.nodes())) else kernel


def _squared(node: Node) -> tuple[ops.Op, Node, Node] | None:
    """The comparison that gives the same answer without a root."""
    if node.op not in (ops.LT, ops.LE):
        return None
    is_below = node.args[0].op is ops.SQRT
    root, limit = node.args if is_below else node.args[::-1]
    if root.op is not ops.SQRT or limit.op is not ops.CONST or root.type not in (f32, f64):
        return None
    if not 1e-15 < limit.attr < 1e15 or not _is_never_negative(square := root.args[0]):
        return None
    includes_limit = (node.op is ops.LE) == is_below  # Whether the limit itself counts as below.
    least = const(root.type, _least_square(np.nextafter(limit.attr, limit.attr * 2) if includes_limit else limit.attr))
    return (ops.LT, square, least) if is_below else (ops.LE, least, square)


def _least_square(root: np.floating) -> np.floating:
    """The least float whose rounded root is at least `root`."""
    square = root * root
    while np.sqrt(square) >= root:
        square = np.nextafter(square, square / 2)
    while np.sqrt(square) < root:
        square = np.nextafter(square, square * 2)
    return square


def _is_never_negative(value: Node, depth: int = 6) -> bool:
    """Sums that share their terms would take exponential time, but for the limit on the depth."""
    if value.op is ops.ADD:
        return depth > 0 and all(_is_never_negative(term, depth - 1) for term in value.args)
    return (value.op is ops.MUL and value.args[0] is value.args[1]) or (value.op is ops.CONST and value.attr >= 0)


class _SquareComparer(Rewriter):
    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (found := _squared(node)):
            return self.copy(node, args)
        op, *operands = found
        return self.b(op, *(self.values.get(operand, operand) for operand in operands))


@compiler_pass()
def order_min_max(kernel: Kernel, lowering: Lowering) -> Kernel:
    if lowering.target.processor.ignores_nans_at_no_cost:  # type: ignore[attr-defined]
        return kernel
    nodes = list(kernel.nodes())
    return _MinMaxOrderer(nodes).kernel(kernel) if any(map(_is_min_max, nodes)) else kernel


def _is_min_max(node: Node) -> bool:
    return node.op in (ops.MIN, ops.MAX) and node.type in (f32, f64)


class _MinMaxOrderer(Rewriter):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.users: dict[Node, list[Node]] = {}
        for node in nodes:
            for arg in node.args:
                self.users.setdefault(arg, []).append(node)
        # LLVM would no longer see a reduction in a loop that it may yet vectorise.
        simple = (node for node in nodes if node.op is ops.FOR and not getattr(node.attr, "widths", ()))
        self.left_to_llvm = {x for loop in simple if not any(x.regions for x in loop.regions[0]) for x in walk([loop])}
        self.maybe_nan: set[Buffer] = set()  # The slots that may hold NaN.
        while True:
            self.numbers: set[Node] = set()
            for node in nodes:
                if (
                    node.op is ops.LOAD and node.attr.is_slot and node.attr not in self.maybe_nan
                ) or self.is_number_by_operands(node):
                    self.numbers.add(node)
            stores = (node for node in nodes if node.op is ops.STORE and node.attr.is_slot and node.attr.type.is_float)
            if not (more := {node.attr for node in stores if not self.is_number(node.args[0])} - self.maybe_nan):
                break
            self.maybe_nan |= more

    def is_number(self, value: Node) -> bool:
        return bool(value.attr == value.attr) if value.op is ops.CONST else value in self.numbers

    def is_number_by_operands(self, node: Node) -> bool:
        """Whether a value is never NaN, given what is known of its operands."""
        if node.op is ops.SELECT:
            return all(map(self.is_number, node.args[1:]))
        return any(map(self.is_number, node.args)) if _is_min_max(node) else False

    def leaves(self, value: Node, op: ops.Op) -> list[Node]:
        is_inner = value.op is op and len(self.users[value]) == 1 and not self.is_number(value)
        return [leaf for arg in value.args for leaf in self.leaves(arg, op)] if is_inner else [value]

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (_is_min_max(node) and self.is_number(node)) or node in self.left_to_llvm:
            return self.copy(node, args)
        b, (known, other) = self.b, node.args[::-1] if self.is_number(node.args[1]) else node.args
        result = self.values.get(known, known)
        for leaf in (self.values.get(leaf, leaf) for leaf in self.leaves(other, node.op)):
            is_better = b(ops.LT, leaf, result) if node.op is ops.MIN else b(ops.LT, result, leaf)
            result = b(ops.SELECT, is_better, leaf, result)
        return result
