"""Merges consecutive stores to floats that share an exponent, so that the first value does not lose its digits.

In `a[i] = u` followed by `b[i] = v`, the first store rounds `u` to suit the old `b[i]`, which may be far larger than
`v`. So the second store writes `u` again, if nothing between the two can have changed the word.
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
    """A store to one word that has been traced: the values of its members with shared exponents, and its last node."""

    packing: Packing
    indices: Sequence[Scalar]
    values: _Values
    last_node: Node


class _LatestStore(Extension):
    """The trace's most recent store to a word that has a shared exponent."""

    store: _WordStore | None = None


@contextmanager
def with_earlier_values(packing: Packing, indices: Sequence[Scalar], values: _Values) -> Iterator[_Values]:
    """Yields the values to store: `values`, and those of the previous store if that was to the same word.

    The caller must emit the store within the `with`.
    """
    if all(member.exponent_start is None for member in packing.members):
        yield values
        return
    trace: Trace = tracing()
    # `trace.extension` would keep a func from being recursive.
    latest = trace.extensions.setdefault(_LatestStore, _LatestStore(trace))
    if (earlier := latest.store) and earlier.packing is packing and _is_same_word(trace.b.region, earlier, indices):
        values = earlier.values | values
    yield values
    shared = {member: value for member, value in values.items() if member.exponent_start is not None}
    latest.store = _WordStore(packing, indices, shared, trace.b.region[-1])


def _is_same_word(region: Region, earlier: _WordStore, indices: Sequence[Scalar]) -> bool:
    """Returns whether a store at `indices` is sure to find the word as the store `earlier` left it.

    That holds if `earlier` is in this region, has the same indices, and is followed by no array write or fence.
    """
    for node in reversed(region):
        if node is earlier.last_node:
            return all(_is_same(region, a.node, b.node) for a, b in zip(earlier.indices, indices))
        for inner in walk_with_callees([node]):
            if inner.op.effect is Effect.SYNC or (writes(inner) and inner.attr.space is not Space.LOCAL):
                return False
    return False


def _is_same(region: Region, first: Node, second: Node) -> bool:
    """Returns whether two nodes are sure to have the same value. `second` is the later one."""
    if first is second:
        return True
    if first.op is not second.op or first.type is not second.type or first.attr != second.attr:
        return False
    is_steady = first.op.effect is Effect.PURE or (first.op is ops.LOAD and _is_unchanged(region, first, second))
    return is_steady and all(_is_same(region, a, b) for a, b in zip(first.args, second.args))


def _is_unchanged(region: Region, first: Node, second: Node) -> bool:
    """Returns whether two loads from one buffer are both in `region`, and nothing writes the buffer between them."""
    buffer: Buffer = first.attr
    if first not in region or second not in region:
        return False
    begin, end = sorted((region.index(first), region.index(second)))
    between = list(walk_with_callees(region[begin:end]))
    is_passed = any(node.op is ops.CALL and buffer in node.attr.references for node in between)
    return not is_passed and not any(writes(node) and node.attr is buffer for node in between)
