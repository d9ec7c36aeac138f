"""Integer narrowing: does arithmetic on bytes in 16 bits if its range allows, since a vector then has twice the lanes.

    (i32(a) + i32(b)) // 2      =>      i32((u16(a) + u16(b)) // 2)

An image filter widens its pixels to i32 only because that is the default type. Value-range analysis shows that a sum of
nine of them stays below 2,296.

Requires: legality is checked.
"""

import itertools
import operator
from collections.abc import Callable

from quadrants_codegen.cpu.ops import row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Kernel, Node, Property, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import Type, i16, u16
from quadrants_codegen.target import Lowering, compiler_pass

# Each of these ops is monotonic in either operand, so its extremes lie at the corners of the operands' ranges.
_MONOTONIC: dict[ops.Op, Callable[[int, int], int]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.MIN: min,
    ops.MAX: max,
    ops.FLOOR_DIV: operator.floordiv,
    ops.SHR: operator.rshift,
}
# The right operand of these ops must be a constant in this range.
_RIGHT_OPERANDS = {ops.FLOOR_DIV: range(1, 1 << 15), ops.SHR: range(16)}

Bounds = tuple[int, int]


@compiler_pass(requires=[Property.TASK])
def narrow_integers(kernel: Kernel, lowering: Lowering) -> Kernel:
    row = row_of(kernel.body)
    if not row or row.attr.why_scalar:
        return kernel
    bounds: dict[Node, Bounds] = {}
    types: dict[Node, Type] = {}
    for node in walk([row]):
        if not node.type.is_integer or node.type.bits < 32:
            continue
        if node.op is ops.CAST and (source := node.args[0].type).is_integer and source.bits == 8:
            if node.type.holds(source.lowest):
                bounds[node] = source.lowest, source.highest
        elif (found := _bounds_of(node, bounds)) and (type := _type_for(node, found)):
            bounds[node], types[node] = found[0], type
    # A single narrow op would not repay its casts.
    return _Narrower(types).kernel(kernel) if len(types) > 1 else kernel


def _bounds_of(node: Node, known: dict[Node, Bounds]) -> list[Bounds] | None:
    """Returns the bounds of a node's result followed by those of its operands, or None if they are unknown."""
    if node.op not in _MONOTONIC or not all(arg in known or arg.op is ops.CONST for arg in node.args):
        return None
    if node.op in _RIGHT_OPERANDS and (node.args[1] in known or int(node.args[1].attr) not in _RIGHT_OPERANDS[node.op]):
        return None
    operands = [known.get(arg) or (int(arg.attr), int(arg.attr)) for arg in node.args]
    corners = list(itertools.starmap(_MONOTONIC[node.op], itertools.product(*operands)))
    return [(min(corners), max(corners)), *operands]


def _type_for(node: Node, bounds: list[Bounds]) -> Type | None:
    """Returns a 16-bit type that holds all these bounds, or None. The node's own type must hold them too."""
    ends = [end for pair in bounds for end in pair]
    return next((type for type in (u16, i16) if all(type.holds(end) and node.type.holds(end) for end in ends)), None)


class _Narrower(Rewriter):
    """Computes each of the given nodes in its narrow type, and widens the result again for its other users."""

    def __init__(self, types: dict[Node, Type]) -> None:
        super().__init__()
        self.types = types
        self.narrow: dict[Node, Node] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op is ops.CAST and node.type.is_integer and node.args[0] in self.narrow:
            return b.emit(ops.CAST, node.type, (self.narrow[node.args[0]],))
        if node not in self.types:
            return self.copy(node, args)
        operands = []
        for old, new in zip(node.args, args):
            if old in self.narrow:
                operands.append(self.narrow[old])
            else:  # The operand is a constant, or the cast of a byte.
                operands.append(new.args[0] if new.args else new)
        self.narrow[node] = b(node.op, *(b.cast(operand, self.types[node]) for operand in operands))
        return b.cast(self.narrow[node], node.type)
