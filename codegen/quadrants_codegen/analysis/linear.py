"""Writes integer values as linear forms, in order to tell whether two indices differ by a constant.

For example, `2 * (i + 1)` has the terms `{(i, 2)}` and the constant 2, and `i + i` has the same terms and the constant
0. So those two indices are never equal.
"""

from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node


class Linear(NamedTuple):
    """A linear form: a constant, plus the sum of `value * factor` over its terms."""

    terms: frozenset[tuple[Node, int]]
    constant: int


class LinearForms(dict[Node, Linear]):
    """A cache of linear forms, which computes the form of a value when that value is first looked up.

    It assumes that signed indices do not wrap around. A value that is not a linear op is a term of its own.
    """

    def __missing__(self, node: Node) -> Linear:
        if node.op is ops.CONST:
            return Linear(frozenset(), int(node.attr))
        parts = _parts(node)
        if not parts:
            return self.setdefault(node, Linear(frozenset({(node, 1)}), 0))
        factors: dict[Node, int] = {}
        constant = 0
        for part, scale in parts:
            constant += self[part].constant * scale
            for term, factor in self[part].terms:
                factors[term] = factors.get(term, 0) + factor * scale
        return self.setdefault(node, Linear(frozenset(item for item in factors.items() if item[1]), constant))

    def are_apart(self, first: tuple[Node, ...], second: tuple[Node, ...]) -> bool:
        """Returns whether two tuples of indices surely name different cells.

        That is so if, along some axis, they differ by a constant other than 0. The caller must ensure that each value
        in the indices is the same at both accesses.
        """
        forms = ((self[a], self[b]) for a, b in zip(first, second))
        return any(a.terms == b.terms and a.constant != b.constant for a, b in forms)


def _parts(node: Node) -> list[tuple[Node, int]]:
    """Returns the operands of a linear op, each with its factor. The list is empty for any other op."""
    # Unsigned and narrow integers may well be meant to wrap around, so they are not taken apart.
    if not node.args or not all(value.type.is_signed and value.type.bits >= 32 for value in (node, *node.args)):
        return []
    first, last = node.args[0], node.args[-1]
    if node.op is ops.MUL and ops.CONST in (first.op, last.op):
        return [(last, int(first.attr))] if first.op is ops.CONST else [(first, int(last.attr))]
    if node.op is ops.CAST:
        return [(first, 1)] if node.type.bits >= first.type.bits else []
    return list(zip(node.args, _SIGNS.get(node.op, ())))


_SIGNS = {ops.ADD: (1, 1), ops.SUB: (1, -1), ops.NEG: (-1,)}
