"""Puts the values of a span of stores into the order of memory.

The components of a vector are often computed alike, as in `x[i] + v[i] * dt`. They then need never be taken apart, but
are computed side by side. This is a simple case of superword-level parallelism.
"""

from collections.abc import Mapping

from quadrants_codegen.cpu.lanes.ops import INSERT
from quadrants_codegen.cpu.lanes.spans import AccessSpan
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.ops import CONST, Effect
from quadrants_codegen.ir.types import i32, u1, vector

_DEEPEST_MATCH = 7


def _stored(span: AccessSpan) -> list[Node]:
    return [member.args[1] for member in sorted(span.members, key=span.members.__getitem__)]


def side_by_side(
    values: StepValues, span: AccessSpan, spans: Mapping[Node, AccessSpan], loaded: Mapping[AccessSpan, list[Node]]
) -> list[Node]:
    """As `interleaved`, if the components are computed alike, and otherwise empty. `loaded` has each span of loads."""
    packer, stored = _ComponentPacker(values, spans, loaded), _stored(span)
    is_possible = span.stride > 1 and stored[0].type is not u1 and packer.are_isomorphic(stored, _DEEPEST_MATCH)
    return packer.side_by_side(stored) if is_possible else []


def interleaved(values: StepValues, span: AccessSpan) -> list[Node]:
    """Gives vectors that follow each other in memory."""
    v = values.v
    parts = [v.to_memory(values.vector(value)) for value in _stored(span)]
    cells = [(part, lane) for lane in range(v.width)[:: 1 if span.stride > 0 else -1] for part in parts]
    return [v.pick(cells[start : start + v.width]) for start in range(0, len(cells), v.width)]


class _ComponentPacker:
    def __init__(
        self, values: StepValues, spans: Mapping[Node, AccessSpan], loaded: Mapping[AccessSpan, list[Node]]
    ) -> None:
        self.values, self.spans, self.loaded = values, spans, loaded

    def are_uniform(self, components: list[Node]) -> bool:
        return all(self.values.stride(each) == 0 for each in components)

    def is_whole_span(self, components: list[Node]) -> bool:
        span = self.spans.get(components[0])
        if not span or span.stride != len(components):
            return False
        return [span.members.get(each) for each in components] == [span.lowest + k for k in range(span.stride)]

    def are_isomorphic(self, components: list[Node], depth: int) -> bool:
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
        values, first, count = self.values, components[0], len(components)
        b, v = values.b, values.v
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
