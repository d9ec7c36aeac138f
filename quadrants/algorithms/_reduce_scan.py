"""Device-wide reduction and scan by the reduce-then-scan method, written in the kernel language.

A first parallel loop finds the total of each section of the input. A reduction then combines those totals. A scan
instead goes over each section again, starting from the totals of the sections before it.

The input is a function, `source(k)`, that gives element `k`. A scan hands its results to a `ScanSink`, so the same
loops serve prefix sums, selection and reduction by key.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from quadrants._frontend.func_definition import func
from quadrants._lang.dtypes import PUBLIC
from quadrants._lang.functions import bit_cast, cast
from quadrants._lang.iteration import loop_config, static
from quadrants.algorithms._sections import ArraySections
from quadrants.simt._support import Combine, type_of_value
from quadrants_codegen.ir.types import unsigned

Source = Callable[[Any], Any]


class AssociativeOp(NamedTuple):
    """An associative operation with its identity element. If it commutes, threads may interleave their elements."""

    combine: Combine
    identity: Any
    commutes: bool = True


class SectionTotals:
    """The total of each section, stored as raw bits in the caller's scratch array of integers.

    A total may be a tuple, and its scalars may be wider than the array's cells, so it may take several cells.
    `capacity` is the number of totals that fit.
    """

    def __init__(self, scratch: Any, like: Any) -> None:
        self.scratch, self.type, self.bits = scratch, type_of_value(like), scratch.dtype._type.bits
        # For each scalar of a total, and each cell that holds a part of it: the cell's offset and the part's shift.
        self.parts: list[list[tuple[int, int]]] = []
        # The number of cells that one total takes.
        self.words = 0
        for leaf in self.type._leaves():
            self.parts.append(list(enumerate(range(0, leaf.bits, self.bits), self.words)))
            self.words += len(self.parts[-1])
        self.capacity = scratch.shape[0] // self.words

    def store(self, section: Any, total: Any) -> None:
        for value, leaf, parts in zip(self.type._flatten(total), self.type._leaves(), self.parts):
            for word, shift in parts:
                bits = bit_cast(value, unsigned(leaf.bits)) >> shift
                self.scratch[section * self.words + word] = cast(bits, self.scratch.dtype)

    def load(self, section: Any) -> Any:
        def joined(leaf: Any, parts: list[tuple[int, int]]) -> Any:
            bits = PUBLIC[unsigned(leaf.bits)](0)
            for word, shift in parts:
                part = bit_cast(self.scratch[section * self.words + word], unsigned(self.bits))
                bits |= cast(part, unsigned(leaf.bits)) << shift
            return bit_cast(bits, leaf)

        return self.type._assemble(map(joined, self.type._leaves(), self.parts))


@func
def _fold(sections: Any, thread: Any, source: Any, begin: Any, end: Any, operation: Any) -> Any:
    """Combines the elements from `begin` up to `end`. All threads of a block call it, and all get the result."""
    total = operation.identity
    if static(operation.commutes):  # Neighbouring threads read neighbouring elements.
        for k in range(begin + thread, end, sections.block_dim):
            total = operation.combine(total, source(k))
    else:
        share = (end - begin + sections.block_dim - 1) // sections.block_dim
        for k in range(begin + thread * share, min(begin + (thread + 1) * share, end)):
            total = operation.combine(total, source(k))
    return sections.total(total, operation.combine)


@func
def _find_totals(sections: Any, source: Any, operation: Any, totals: Any) -> None:
    """Stores the total of each section.

    If the scratch array has no room, there is one section, and nothing is stored.
    """
    loop_config(block_dim=sections.block_dim)
    for index in range(min(sections.count, totals.capacity) * sections.block_dim):
        section, thread, begin, end = sections.locate(index)
        total = _fold(sections, thread, source, begin, end, operation)
        if thread == 0:
            totals.store(section, total)


@func
def _fold_totals(sections: Any, operation: Any, totals: Any, result: Any) -> None:
    """Combines the totals of all sections in one block, and passes the result to the function `result`."""
    loop_config(block_dim=sections.block_dim)
    for thread in range(sections.block_dim):
        total = _fold(sections, thread, totals.load, 0, sections.count, operation)
        if thread == 0:
            result(total)


@func
def _scan_sections(sections: Any, source: Any, operation: Any, totals: Any, sink: Any) -> None:
    """Scans each section, batch by batch, starting from the combined totals of the sections before it."""
    loop_config(block_dim=sections.block_dim)
    for index in range(sections.threads):
        section, thread, begin, end = sections.locate(index)
        carry = _fold(sections, thread, totals.load, 0, section, operation)
        prepared = sink.prepare(sections, carry, totals, section)
        for first in range(begin, end, sections.block_dim):
            k = first + thread
            is_inside = sections.is_one_thread or k < end
            value = source(k) if is_inside else operation.identity
            before, carry = sections.scan(carry, value, operation.combine)
            if is_inside:
                sink.put(k, before, value, prepared)
        if section == sections.count - 1 and thread == 0:
            sink.finish(carry)


class ScanSink:
    """The consumer of a scan's results. Its methods are called while tracing, and emit the code that stores them."""

    def prepare(self, sections: ArraySections, carry: Any, totals: SectionTotals, section: Any) -> Any:
        """Emits code that runs once for each section, and returns a value that `put` receives as `prepared`.

        `carry` is the total of the earlier sections.
        """
        return 0

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        """Emits the code for element `k`, whose value is `value`. `before` is the total of all the earlier elements."""
        raise NotImplementedError

    def finish(self, total: Any) -> None:
        """Emits code that one thread runs at the end, with the total of all the elements."""


def reduce(source: Source, n: Any, operation: AssociativeOp, scratch: Any, result: Callable[[Any], None]) -> None:
    """Emits the loops that combine `n` elements. `result(total)` emits the code that stores the answer."""
    totals = SectionTotals(scratch, operation.identity)
    sections = ArraySections(n, totals.capacity)
    _find_totals(sections, source, operation, totals)
    _fold_totals(sections, operation, totals, result)


def scan(source: Source, n: Any, operation: AssociativeOp, scratch: Any, sink: ScanSink) -> None:
    """Emits the loops of an exclusive scan of `n` elements, whose results go to `sink`."""
    totals = SectionTotals(scratch, operation.identity)
    sections = ArraySections(n, totals.capacity)
    _find_totals(sections, source, operation, totals)
    _scan_sections(sections, source, operation, totals, sink)
