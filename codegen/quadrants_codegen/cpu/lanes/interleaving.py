"""Interleaves the values of a span of stores, so that they are in the order of memory.

    xs = [x0 x1 x2 x3], ys = [y0 y1 y2 y3]      =>      [x0 y0 x1 y1], [x2 y2 x3 y3]

The components of an element are often computed by the same ops, as in `x[i] + v[i] * dt`. Those ops can then work
directly on vectors in the order of memory, and nothing has to be deinterleaved or interleaved. This is a simple case of
SLP.
"""

from collections.abc import Mapping

from quadrants_codegen.cpu.lanes.ops import INSERT
from quadrants_codegen.cpu.lanes.spans import AccessSpan
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.ops import CONST, Effect
from quadrants_codegen.ir.types import i32, u1, vector

# The deepest tree of ops that is compared between components.
_DEEPEST_MATCH = 7


def _stored(span: AccessSpan) -> list[Node]:
    """Returns the values that a span's members store, in the order of their cells."""
    return [member.args[1] for member in sorted(span.members, key=span.members.__getitem__)]


def side_by_side(
    values: StepValues, span: AccessSpan, spans: Mapping[Node, AccessSpan], loaded: Mapping[AccessSpan, list[Node]]
) -> list[Node]:
    """Returns the same vectors as `interleaved`, but computed in the order of memory, or [] if that is not possible.

    `loaded` has the vectors that each span of loads has loaded.
    """
    packer = _ComponentPacker(values, spans, loaded)
    stored = _stored(span)
    is_possible = span.stride > 1 and stored[0].type is not u1 and packer.are_isomorphic(stored, _DEEPEST_MATCH)
    return packer.side_by_side(stored) if is_possible else []


def interleaved(values: StepValues, span: AccessSpan) -> list[Node]:
    """Returns the vectors to store for a span, which follow each other in memory."""
    v = values.v
    parts = [v.to_memory(values.vector(value)) for value in _stored(span)]
    lanes = range(v.width) if span.stride > 0 else reversed(range(v.width))
    cells = [(part, lane) for lane in lanes for part in parts]
    return [v.pick(cells[start : start + v.width]) for start in range(0, len(cells), v.width)]


class _ComponentPacker:
    """Computes the components of an element together, on vectors that are in the order of memory."""

    def __init__(
        self, values: StepValues, spans: Mapping[Node, AccessSpan], loaded: Mapping[AccessSpan, list[Node]]
    ) -> None:
        self.values, self.spans, self.loaded = values, spans, loaded

    def are_uniform(self, components: list[Node]) -> bool:
        return all(self.values.stride(each) == 0 for each in components)

    def is_whole_span(self, components: list[Node]) -> bool:
        """Returns whether the components are the loads of one span, in order and without gaps."""
        span = self.spans.get(components[0])
        if not span or span.stride != len(components):
            return False
        return [span.members.get(each) for each in components] == [span.lowest + k for k in range(span.stride)]

    def are_isomorphic(self, components: list[Node], depth: int) -> bool:
        """Returns whether the components are computed by the same tree of pure ops, from leaves that are easy to pack.

        Those leaves are one shared value, uniform values, or a whole span of loads.
        """
        first = components[0]
        if any(each.type is not first.type for each in components):
            return False
        if len(set(components)) == 1 or self.are_uniform(components) or self.is_whole_span(components):
            return first.type is not u1 or first.op is CONST  # Conditions are slow to shuffle.
        if not depth or any(each.op is not first.op or each.attr != first.attr for each in components):
            return False
        operands = zip(*(each.args for each in components))
        return first.op.effect is Effect.PURE and all(self.are_isomorphic(list(args), depth - 1) for args in operands)

    def side_by_side(self, components: list[Node]) -> list[Node]:
        """Emits isomorphic components, and returns their values as vectors in the order of memory."""
        values, first = self.values, components[0]
        count = len(components)
        b, v = values.b, values.v
        # Each result covers these cells. Cell c holds component `c % count` of lane `c // count`.
        parts = [range(start, start + v.width) for start in range(0, count * v.width, v.width)]
        if first.type is u1 and first.op is CONST and len(set(components)) == 1:
            return [v.splat(first)] * count
        if self.are_uniform(components):
            row = const(vector(first.type, count), 0)
            for number, each in enumerate(components):
                row = b.emit(INSERT, row.type, (row, const(i32, number), values[each]))
            return [v.permute((cell % count for cell in part), row) for part in parts]
        if len(set(components)) == 1:
            return [v.permute((cell // count for cell in part), values.vector(first)) for part in parts]
        if self.is_whole_span(components):
            return self.loaded[self.spans[first]]
        operands = [self.side_by_side(list(args)) for args in zip(*(each.args for each in components))]
        return [b.emit(first.op, v.type(first.type), each, first.attr) for each in zip(*operands)]
