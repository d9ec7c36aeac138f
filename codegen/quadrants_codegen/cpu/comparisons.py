"""Two passes that make comparisons of floats cheaper, without changing any result.

`compare_squares` removes the square root from a test of a distance:

    sqrt(x * x + y * y) < 2     =>      x * x + y * y < 4

`order_min_max` reassociates chains of `min` or `max`. Those ops ignore an operand that is NaN, which takes three
instructions on x86, but only one if a given operand is known to be a number. The pass therefore starts the chain from
such an operand, and each step becomes a comparison and a select:

    max(max(a, b), 0.0)         =>      m = a if 0.0 < a else 0.0
                                        b if m < b else m
"""

import numpy as np

from quadrants_codegen.cpu.processor import processor_of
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
    """Returns the op and the operands of an equivalent comparison without a square root, or None if there is none."""
    if node.op not in (ops.LT, ops.LE):
        return None
    is_below = node.args[0].op is ops.SQRT
    root, limit = node.args if is_below else node.args[::-1]
    if root.op is not ops.SQRT or limit.op is not ops.CONST or root.type not in (f32, f64):
        return None
    square = root.args[0]
    # The limit's square must neither underflow nor overflow in f32. A negative operand is ruled out since its root is
    # NaN, which compares differently.
    if not 1e-15 < limit.attr < 1e15 or not _is_never_negative(square):
        return None
    includes_limit = (node.op is ops.LE) == is_below  # Whether the limit itself counts as below.
    least = const(root.type, _least_square(np.nextafter(limit.attr, limit.attr * 2) if includes_limit else limit.attr))
    return (ops.LT, square, least) if is_below else (ops.LE, least, square)


def _least_square(root: np.floating) -> np.floating:
    """Returns the least float whose rounded square root is at least `root`."""
    square = root * root
    while np.sqrt(square) >= root:
        square = np.nextafter(square, square / 2)
    while np.sqrt(square) < root:
        square = np.nextafter(square, square * 2)
    return square


def _is_never_negative(value: Node, depth: int = 6) -> bool:
    """Returns whether a value is a sum of squares and of constants that are not negative.

    The depth is limited, since sums that share their terms would take exponential time.
    """
    if value.op is ops.ADD:
        return depth > 0 and all(_is_never_negative(term, depth - 1) for term in value.args)
    return (value.op is ops.MUL and value.args[0] is value.args[1]) or (value.op is ops.CONST and value.attr >= 0)


class _SquareComparer(Rewriter):
    """Replaces each comparison with a square root by its equivalent without the root, if there is one."""

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (found := _squared(node)):
            return self.copy(node, args)
        op, *operands = found
        return self.b(op, *(self.values.get(operand, operand) for operand in operands))


@compiler_pass()
def order_min_max(kernel: Kernel, lowering: Lowering) -> Kernel:
    if processor_of(lowering).ignores_nans_at_no_cost:
        return kernel
    nodes = list(kernel.nodes())
    return _MinMaxOrderer(nodes).kernel(kernel) if any(map(_is_min_max, nodes)) else kernel


def _is_min_max(node: Node) -> bool:
    return node.op in (ops.MIN, ops.MAX) and node.type in (f32, f64)


class _MinMaxOrderer(Rewriter):
    """Finds the floats that are never NaN, and rewrites each `min` and `max` that has such an operand as selects."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.users: dict[Node, list[Node]] = {}
        for node in nodes:
            for arg in node.args:
                self.users.setdefault(arg, []).append(node)
        # Simple scalar loops are left alone. LLVM may yet vectorise them, and would no longer recognise their
        # reductions.
        self.left_to_llvm: set[Node] = set()
        for node in nodes:
            is_scalar_loop = node.op is ops.FOR and not getattr(node.attr, "widths", ())
            if is_scalar_loop and not any(inner.regions for inner in node.regions[0]):
                self.left_to_llvm.update(walk([node]))
        self.maybe_nan: set[Buffer] = set()  # The slots that may hold NaN.
        while True:  # Every slot is assumed to hold numbers, until a store shows that it may not.
            # The values that are never NaN.
            self.numbers: set[Node] = set()
            for node in nodes:
                loads_number = node.op is ops.LOAD and node.attr.is_slot and node.attr not in self.maybe_nan
                if loads_number or self.is_number_by_operands(node):
                    self.numbers.add(node)
            stores = (node for node in nodes if node.op is ops.STORE and node.attr.is_slot and node.attr.type.is_float)
            doubtful = {node.attr for node in stores if not self.is_number(node.args[0])}
            if doubtful <= self.maybe_nan:
                break
            self.maybe_nan |= doubtful

    def is_number(self, value: Node) -> bool:
        """Returns whether a value is known never to be NaN."""
        # Only NaN differs from itself.
        return bool(value.attr == value.attr) if value.op is ops.CONST else value in self.numbers

    def is_number_by_operands(self, node: Node) -> bool:
        """Returns whether what is known of a node's operands shows that the node is never NaN."""
        if node.op is ops.SELECT:
            return all(map(self.is_number, node.args[1:]))
        return _is_min_max(node) and any(map(self.is_number, node.args))

    def leaves(self, value: Node, op: ops.Op) -> list[Node]:
        """Returns the operands of the tree of `op` nodes at `value`. A node that is shared, or never NaN, is a leaf."""
        is_inner = value.op is op and len(self.users[value]) == 1 and not self.is_number(value)
        return [leaf for arg in value.args for leaf in self.leaves(arg, op)] if is_inner else [value]

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (_is_min_max(node) and self.is_number(node)) or node in self.left_to_llvm:
            return self.copy(node, args)
        b = self.b
        known, other = node.args[::-1] if self.is_number(node.args[1]) else node.args
        result = self.values.get(known, known)
        for leaf in (self.values.get(leaf, leaf) for leaf in self.leaves(other, node.op)):
            is_better = b(ops.LT, leaf, result) if node.op is ops.MIN else b(ops.LT, result, leaf)
            result = b(ops.SELECT, is_better, leaf, result)
        return result
