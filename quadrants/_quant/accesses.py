"""Remembers which nodes of a kernel load or store a one-bit element, so that `bit_slicing` can replace them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from quadrants._lang.trace import Extension, Trace, tracing
from quadrants._lang.values import Scalar
from quadrants._quant.formats import IntFormat
from quadrants._quant.packing import Packing
from quadrants_codegen.ir.nodes import Node


@dataclass(eq=False)
class BitAccess:
    """A load or a store of one element, as it was traced."""

    packing: Packing
    indices: Sequence[Scalar]
    stored: Node | None
    loaded: Any = None
    length: int = 0  # The number of its nodes.


class _BitAccesses(Extension):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.by_first_node: dict[Node, BitAccess] = {}


def accesses_of(trace: Trace) -> dict[Node, BitAccess]:
    """By their first nodes. `trace.extension` would keep funcs from being shared."""
    return trace.extensions.setdefault(_BitAccesses, _BitAccesses(trace)).by_first_node  # type: ignore[no-any-return]


def is_row_of_bits(packing: Packing) -> bool:
    format = packing.members[0].format
    return (
        isinstance(format, IntFormat)
        and format.bits == 1
        and packing.elements_per_word > 1
        and packing.elements_per_word in packing.word_shape
    )


@contextmanager
def recording(packing: Packing, indices: Sequence[Scalar], stored: Node | None = None) -> Iterator[BitAccess]:
    """Notes that the nodes which are emitted inside are one access."""
    trace, access = tracing(), BitAccess(packing, indices, stored)
    region, start = trace.b.region, len(trace.b.region)
    yield access
    if is_row_of_bits(packing):
        access.length = len(region) - start
        accesses_of(trace)[region[start]] = access
