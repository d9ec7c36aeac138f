"""Stores in a row to members that share an exponent.

In `a[i] = u` and then `b[i] = v`, the first store rounds `u` to suit the old `b[i]`, which may be far larger than `v`.
So the second one stores `u` again, if nothing between them can have changed the word.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from quadrants._lang.trace import Extension, Trace, tracing
from quadrants._lang.values import Scalar
from quadrants._quant.members import PackedMember
from quadrants._quant.packing import Packing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, walk_with_callees, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.term import Term

_Values = dict[PackedMember, Term]


class _WordStore(NamedTuple):
    packing: Packing
    indices: Sequence[Scalar]
    values: _Values
    last_node: Node


class _LatestStore(Extension):
    store: _WordStore | None = None


@contextmanager
def with_earlier_values(packing: Packing, indices: Sequence[Scalar], values: _Values) -> Iterator[_Values]:
    """Gives the values to store. The store must be emitted inside."""
    if all(member.exponent_start is None for member in packing.members):
        yield values
        return
    trace: Trace = tracing()
    latest = trace.extensions.setdefault(
        _LatestStore, _LatestStore(trace)
    )  # `trace.extension` would keep funcs from recursing.
    if (earlier := latest.store) and earlier.packing is packing and _is_same_word(trace.b.region, earlier, indices):
        values = earlier.values | values
    yield values
    shared = {member: value for member, value in values.items() if member.exponent_start is not None}
    latest.store = _WordStore(packing, indices, shared, trace.b.region[-1])


def _is_same_word(region: Region, earlier: _WordStore, indices: Sequence[Scalar]) -> bool:
    for node in reversed(region):
        if node is earlier.last_node:
            return all(_is_same(region, a.node, b.node) for a, b in zip(earlier.indices, indices))
        for inner in walk_with_callees([node]):
            if inner.op.effect is Effect.SYNC or (writes(inner) and inner.attr.space is not Space.LOCAL):
                return False
    return False


def _is_same(region: Region, first: Node, second: Node) -> bool:
    """Whether two nodes are sure to have one value. `second` is the later."""
    if first is second:
        return True
    if first.op is not second.op or first.type is not second.type or first.attr != second.attr:
        return False
    is_steady = first.op.effect is Effect.PURE or (first.op is ops.LOAD and _is_unchanged(region, first, second))
    return is_steady and all(_is_same(region, a, b) for a, b in zip(first.args, second.args))


def _is_unchanged(region: Region, first: Node, second: Node) -> bool:
    """Whether nothing writes the buffer between two loads from it."""
    buffer: Buffer = first.attr
    if first not in region or second not in region:
        return False
    begin, end = sorted((region.index(first), region.index(second)))
    between = list(walk_with_callees(region[begin:end]))
    is_passed = any(node.op is ops.CALL and buffer in node.attr.references for node in between)
    return not is_passed and not any(writes(node) and node.attr is buffer for node in between)
