"""Records which nodes make up each access to a one-bit element, so that `bit_slicing` can replace them."""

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
    """A load or a store of one element, which was traced as a run of consecutive nodes."""

    packing: Packing
    indices: Sequence[Scalar]
    stored: Node | None  # The value of a store. It is None for a load.
    loaded: Any = None  # The node that gives the value of a load.
    length: int = 0  # The number of nodes in the run.


class _BitAccesses(Extension):
    """The accesses that one trace has recorded."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.by_first_node: dict[Node, BitAccess] = {}


def accesses_of(trace: Trace) -> dict[Node, BitAccess]:
    """Returns the recorded accesses of a trace, each under its first node."""
    # `trace.extension` would keep the calls of a func from sharing one function.
    return trace.extensions.setdefault(_BitAccesses, _BitAccesses(trace)).by_first_node  # type: ignore[no-any-return]


def is_row_of_bits(packing: Packing) -> bool:
    """Returns whether each word holds several one-bit integers, which are neighbours along one axis."""
    format = packing.members[0].format
    return (
        isinstance(format, IntFormat)
        and format.bits == 1
        and packing.elements_per_word > 1
        and packing.elements_per_word in packing.word_shape
    )


@contextmanager
def recording(packing: Packing, indices: Sequence[Scalar], stored: Node | None = None) -> Iterator[BitAccess]:
    """Records the nodes that are emitted within the `with` as one access, if the packing can be bit-sliced."""
    trace, access = tracing(), BitAccess(packing, indices, stored)
    region, start = trace.b.region, len(trace.b.region)
    yield access
    if is_row_of_bits(packing):
        access.length = len(region) - start
        accesses_of(trace)[region[start]] = access
