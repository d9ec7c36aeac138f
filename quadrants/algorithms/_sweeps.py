"""Reduction and scan over any sequence: one parallel loop finds each chunk's total, and a second uses those totals.

`source(k)` gives element `k`. A scan hands its results to a `sink`, which is what makes it a selection, for example.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from quadrants._frontend.func_definition import func
from quadrants._lang.dtypes import PUBLIC
from quadrants._lang.functions import bit_cast, cast
from quadrants._lang.iteration import loop_config, static
from quadrants.algorithms._crews import Crews
from quadrants.simt._support import Combine, type_of_value
from quadrants_codegen.ir.types import unsigned

Source = Callable[[Any], Any]


class Operation(NamedTuple):
    combine: Combine
    identity: Any
    commutes: bool = True


class Totals:
    """The total of each chunk, kept as bits in the caller's scratch array."""

    def __init__(self, scratch: Any, like: Any) -> None:
        self.scratch, self.type, self.bits = scratch, type_of_value(like), scratch.dtype._type.bits
        # For each scalar of a total, the word and the shift of each of its parts.
        self.parts: list[list[tuple[int, int]]] = []
        self.words = 0
        for leaf in self.type._leaves():
            self.parts.append(list(enumerate(range(0, leaf.bits, self.bits), self.words)))
            self.words += len(self.parts[-1])
        self.room = scratch.shape[0] // self.words

    def store(self, chunk: Any, total: Any) -> None:
        for value, leaf, parts in zip(self.type._flatten(total), self.type._leaves(), self.parts):
            for word, shift in parts:
                bits = bit_cast(value, unsigned(leaf.bits)) >> shift
                self.scratch[chunk * self.words + word] = cast(bits, self.scratch.dtype)

    def load(self, chunk: Any) -> Any:
        def joined(leaf: Any, parts: list[tuple[int, int]]) -> Any:
            bits = PUBLIC[unsigned(leaf.bits)](0)
            for word, shift in parts:
                part = bit_cast(self.scratch[chunk * self.words + word], unsigned(self.bits))
                bits |= cast(part, unsigned(leaf.bits)) << shift
            return bit_cast(bits, leaf)

        return self.type._assemble(map(joined, self.type._leaves(), self.parts))


@func
def _fold(crews: Any, thread: Any, source: Any, begin: Any, end: Any, operation: Any) -> Any:
    """A whole crew combines a range of elements."""
    total = operation.identity
    if static(operation.commutes):  # Neighbouring threads read neighbouring elements.
        for k in range(begin + thread, end, crews.size):
            total = operation.combine(total, source(k))
    else:
        share = (end - begin + crews.size - 1) // crews.size
        for k in range(begin + thread * share, min(begin + (thread + 1) * share, end)):
            total = operation.combine(total, source(k))
    return crews.total(total, operation.combine)


@func
def _find_totals(crews: Any, source: Any, operation: Any, totals: Any) -> None:
    loop_config(block_dim=crews.size)
    for index in range(min(crews.count, totals.room) * crews.size):
        chunk, thread, begin, end = crews.place(index)
        total = _fold(crews, thread, source, begin, end, operation)
        if thread == 0:
            totals.store(chunk, total)


@func
def _fold_totals(crews: Any, operation: Any, totals: Any, result: Any) -> None:
    loop_config(block_dim=crews.size)
    for thread in range(crews.size):
        total = _fold(crews, thread, totals.load, 0, crews.count, operation)
        if thread == 0:
            result(total)


@func
def _scan_chunks(crews: Any, source: Any, operation: Any, totals: Any, sink: Any) -> None:
    loop_config(block_dim=crews.size)
    for index in range(crews.threads):
        chunk, thread, begin, end = crews.place(index)
        carry = _fold(crews, thread, totals.load, 0, chunk, operation)
        prepared = sink.prepare(crews, carry, totals, chunk)
        for first in range(begin, end, crews.size):
            k = first + thread
            is_inside = crews.is_solo or k < end
            value = source(k) if is_inside else operation.identity
            before, carry = crews.scan(carry, value, operation.combine)
            if is_inside:
                sink.put(k, before, value, prepared)
        if chunk == crews.count - 1 and thread == 0:
            sink.finish(carry)


class Sink:
    """Takes the results of a scan."""

    def prepare(self, crews: Crews, carry: Any, totals: Totals, chunk: Any) -> Any:
        """Called once for a chunk. Its result is given to `put`."""
        return 0

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        """`before` combines all the elements before `value`, which is element `k`."""
        raise NotImplementedError

    def finish(self, total: Any) -> None:
        pass


def reduce(source: Source, n: Any, operation: Operation, scratch: Any, result: Callable[[Any], None]) -> None:
    totals = Totals(scratch, operation.identity)
    crews = Crews(n, totals.room)
    _find_totals(crews, source, operation, totals)
    _fold_totals(crews, operation, totals, result)


def scan(source: Source, n: Any, operation: Operation, scratch: Any, sink: Sink) -> None:
    totals = Totals(scratch, operation.identity)
    crews = Crews(n, totals.room)
    _find_totals(crews, source, operation, totals)
    _scan_chunks(crews, source, operation, totals, sink)
