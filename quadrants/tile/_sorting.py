"""Sorting, merging and top-k along a tile's last axis, all by one bitonic sorting network.

The order is largest first, with signed zeros equal, NaN last, and ties going to the smaller index. It is the same on
every backend, since the network compares integers. No branch depends on the data, so several rows can go through the
network side by side, each in one SIMD lane.

A *run* is a range of columns in one row that is sorted on its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.trace import tracing
from quadrants._lang.values import describe
from quadrants.tile._constructors import ci
from quadrants.tile._formulas import (
    allocate,
    checked_integer,
    each,
    get,
    put,
    term,
    unravel,
)
from quadrants.tile._value import Tile, checked_tile, stored
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i32, signed, u1

# The length of the runs that `sort32` makes, and that `merge` expects by default.
_RUN = 32
# A tile with at least this many runs sorts them side by side. With fewer, it is better to vectorise the parallel loop.
_LANES = 16
_LONGEST_IN_LANES = 64  # Longer runs are sorted one at a time, which bounds the network's memory.

Sorted = tuple[Tile, Tile]


def _key(value: Term) -> Term:
    """Returns an integer that sorts as `value` does.

    A float's key is never the lowest integer, which is the key of the padding in short runs.
    """
    if not value.type.is_float:
        return value.cast(i32) if value.type.bits < 32 else value
    bits = value.bitcast(signed(value.type.bits))
    infinity = value.type.to_bits(value.type.convert(np.inf))
    bits = bits.cast(signed(max(32, value.type.bits)))
    magnitude = bits & signed(value.type.bits).highest
    # NaN gets a key just below that of minus infinity. Both zeros get the key 0.
    return (magnitude > infinity).select(-infinity - 1, (bits < 0).select(-magnitude, magnitude))


class _BitonicNetwork:
    """The working arrays of a bitonic sort, with methods that emit its steps.

    A record is a key, an index and, for floats, the original value. Each of those fields has an array in `columns`.
    `lanes` independent sequences are interleaved there, with position p of lane l at `p * lanes + l`.
    """

    def __init__(self, value: Type, index: Type, positions: int, lanes: int) -> None:
        self.b, self.lanes = tracing().b, lanes
        key = signed(max(32, value.bits)) if value.is_float or value.bits < 32 else value
        types = [key, index, value] if value.is_float else [key, index]
        self.padding = [const(key, key.lowest), const(index, index.highest), const(value, 0)]
        self.columns = [allocate(type, (positions, lanes), "records") for type in types]
        self.winners, self.losers = ([allocate(type, (lanes,), "record") for type in types] for _ in range(2))

    def write(self, position: Term, lane: Term, record: Sequence[Node]) -> None:
        for column, field in zip(self.columns, record):
            put(column, position * self.lanes + lane, field)

    def read(self, position: Term, lane: Term) -> list[Term]:
        return [get(column, position * self.lanes + lane) for column in self.columns]

    def compare_exchange(self, low: Term, high: Term, keeps_loser: bool = True) -> None:
        """Orders the records at two positions in every lane: the winner goes to `low`, and the loser to `high`.

        All loads come before any store, so that LLVM can vectorise the loops without proving that `low != high`.
        """
        with each(self.lanes) as (lane,):
            a, b = self.read(low, lane), self.read(high, lane)
            swaps = (a[0] < b[0]) | (a[0].eq(b[0]) & (b[1] < a[1]))
            for winner, loser, x, y in zip(self.winners, self.losers, a, b):
                put(winner, lane, swaps.select(y, x).node)
                put(loser, lane, swaps.select(x, y).node)
        writes = [(low, self.winners)]
        if keeps_loser:
            writes.append((high, self.losers))
        for position, record in writes:
            with each(self.lanes) as (lane,):
                self.write(position, lane, [get(field, lane).node for field in record])

    def step(self, first: int, size: int, half: Term, mask: Term) -> None:
        """Emits one step of the network, on the `size` positions from `first` on.

        Each position in which the bit `half` is clear is compared with the position that differs from it by XOR with
        `mask`.
        """
        with each(size // 2) as (pair,):
            # This inserts a 0 into the pair's number at the bit `half`.
            low = pair + (pair & -half)
            self.compare_exchange(low + first, (low ^ mask) + first)

    def sort(self, first: int, size: int, sorted_length: int) -> None:
        """Sorts the `size` positions from `first` on, given that each group of `sorted_length` is sorted already.

        Both lengths are powers of two. Each merge first compares one half with the mirror image of the other, and then
        halves the distance at each step. All the steps are trips of one loop, which keeps the code small.
        """
        # Merging into groups of 2**k positions takes k steps.
        b, steps = self.b, sum(range(sorted_length.bit_length(), size.bit_length()))
        if steps:
            spans, halves = b.variable("span", const(i32, sorted_length)), b.variable("half", const(i32, sorted_length))
            with each(steps):
                span, half = Term(b, b.load(spans)), Term(b, b.load(halves))
                self.step(first, size, half, half.eq(span).select(half * 2 - 1, half))
                b.store(spans, half.eq(1).select(span * 2, span).node)
                b.store(halves, half.eq(1).select(span * 2, half >> 1).node)

    def merge_top_half(self, size: int) -> None:
        """Merges two adjacent sorted sequences of `size` records, and leaves the best `size`, sorted, in the first."""
        with each(size) as (position,):
            self.compare_exchange(position, 2 * size - 1 - position, keeps_loser=False)
        if size > 1:
            with each(size.bit_length() - 1) as (level,):
                half = term(size // 2) >> level
                self.step(0, size, half, half)


def _sorted_runs(user: str, values: Tile, indices: Any, run: int, keep: int, sorted_length: int = 1) -> Sorted:
    """Sorts each run of `run` columns, and returns the values and the indices of its first `keep` elements.

    Either `keep` equals `run`, or each row is a single run. Groups of `sorted_length` columns are sorted already.
    """
    *leading, width = values.shape
    indices = ci(0, (width,)) if indices is None else checked_tile(indices, user)
    if not indices._type.is_integer:
        raise QuadrantsTypeError(f"{user} needs integer indices, not {describe(indices)}.")
    value_at, index_at = values._read().at, indices._broadcast(values.shape).at
    # The network sorts groups of `size` records, which must be a power of two.
    size = 1 << (keep - 1).bit_length()
    rows = math.prod(leading)
    runs = -(-width // run)  # In each row.
    groups = -(-run // size)  # In each run.
    lanes = _LANES if rows * runs >= _LANES and size <= _LONGEST_IN_LANES else 1
    # A run that is longer than what is kept comes in group by group. Each group is sorted at this position, and then
    # merged into the best records so far.
    incoming = size if groups > 1 else 0
    network = _BitonicNetwork(values._type, indices._type, incoming + size, lanes)
    b = network.b
    shape = (*leading, width if keep == run else keep)
    results = [allocate(tile._type, shape, "sorted") for tile in (values, indices)]

    def locate(batch: Term, lane: Term, position: Term, count: int) -> tuple[Term, Term, Node]:
        """Returns the row and the column of a position in a lane's run, and whether the tile has such an element."""
        number, exists = batch * lanes + lane, Term(b, const(u1, True))
        row, run_number = unravel(number, (rows, runs))
        column = run_number * run + position
        # Each test is emitted only if its sizes do not divide evenly.
        for may_fail, value, limit in (
            (rows * runs % lanes, number, rows * runs),
            (count % size, position, count),
            (width % run, column, width),
        ):
            exists &= value < limit if may_fail else 1
        return row, column, exists.node

    with each(-(-rows * runs // lanes)) as (batch,):
        if incoming:
            with each(size, lanes) as (position, lane):
                network.write(position, lane, network.padding)
        with each(groups) as (group,):
            with each(size, lanes) as (position, lane):
                row, column, exists = locate(batch, lane, group * size + position, run)
                with b.when(exists) as branch:
                    index = (*unravel(row, tuple(leading)), column)
                    value = Term(b, value_at(index))
                    network.write(position + incoming, lane, [_key(value).node, index_at(index), value.node])
                with b.otherwise(branch):
                    network.write(position + incoming, lane, network.padding)
            network.sort(incoming, size, sorted_length)
            if incoming:
                network.merge_top_half(size)
        with each(lanes, keep) as (lane, position):
            row, column, exists = locate(batch, lane, position, size)
            with b.when(exists):
                record = network.read(position, lane)
                _store_record(results, row * shape[-1] + column, record[2 if values._type.is_float else 0], record[1])
    return stored(results[0], shape), stored(results[1], shape)


def _store_record(results: list[Buffer], offset: Term, *fields: Term) -> None:
    for result, field in zip(results, fields):
        put(result, offset, field.cast(result.type).node)


def sort32(values: Tile, indices: Tile) -> Sorted:
    """Sorts each run of 32 columns on its own, and returns `(values, indices)`. The last run may be shorter.

    The indices travel with the values, and one row of them may serve all rows.
    """
    run = min(_RUN, checked_tile(values, "qd.tile.sort32").shape[-1])
    return _sorted_runs("qd.tile.sort32", values, indices, run, run)


def merge(values: Tile, indices: Tile, run: int = _RUN, ways: int | None = None) -> Sorted:
    """Merges sorted runs of `run` columns, and returns `(values, indices)`.

    It merges `ways` neighbouring runs at a time, or by default all the runs of a row.
    """
    width = checked_tile(values, "qd.tile.merge").shape[-1]
    run = checked_integer(run, range(1, i32.highest), "qd.tile.merge: `run`")
    ways = width if ways is None else checked_integer(ways, range(1, i32.highest), "qd.tile.merge: `ways`")
    merged = min(width, run * ways)
    # The network needs a power of two, and `run & -run` is the largest that divides `run`.
    return _sorted_runs("qd.tile.merge", values, indices, merged, merged, sorted_length=run & -run)


def sort(values: Tile, indices: Tile | None = None) -> Sorted:
    """Sorts each row, largest first, and returns `(values, indices)`. By default the indices are the column numbers."""
    width = checked_tile(values, "qd.tile.sort").shape[-1]
    return _sorted_runs("qd.tile.sort", values, indices, width, width)


def topk(values: Tile, k: int, indices: Tile | None = None) -> Sorted:
    """Returns `(values, indices)` for the `k` largest elements of each row, largest first.

    The result is the first `k` columns of `sort(values, indices)`, but the rest is never sorted.
    """
    width = checked_tile(values, "qd.tile.topk").shape[-1]
    return _sorted_runs("qd.tile.topk", values, indices, width, checked_integer(k, range(1, width + 1), "topk: `k`"))
