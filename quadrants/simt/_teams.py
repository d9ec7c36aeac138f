"""A *team* is 2**k consecutive threads that act as one subgroup. All that they do is built on a shuffle and a ballot.

Teams in the last block may be short of threads at their end, and every algorithm here allows for that.
"""

import functools
from collections.abc import Sequence
from typing import Any

from quadrants._lang import atomics
from quadrants._lang.arithmetic import select
from quadrants._lang.choice import choose
from quadrants._lang.dtypes import i32, u32, u64
from quadrants._lang.functions import clz, popcnt
from quadrants._lang.promotion import to_condition, to_index, to_node
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar
from quadrants.simt._shared import thread_number, workspace
from quadrants.simt._support import Combine, each_scalar, is_nonzero, static_int, when
from quadrants_codegen.ir import ops, types

_LARGEST_LOG2 = 6  # A ballot has 64 bits.


def team(user: str, log2_size: Any = ...) -> "Team":
    """Without a size, the whole subgroup."""
    trace = tracing(user)
    trace.blocks()
    width = trace.target.subgroup_size
    size = width if log2_size is ... else 1 << static_int(user, "log2_size", log2_size, 0, _LARGEST_LOG2)
    if trace.parallel is None:
        return _Loner(size, thread_number(user))
    return (
        Team(size, Scalar(trace.b.emit(ops.LANE, types.i32))) if size <= width else _WideTeam(size, thread_number(user))
    )


class Team:
    """One that lies within a subgroup."""

    def __init__(self, size: int, place: Any) -> None:
        self.size, self.place = size, place
        self.last = i32(size - 1)  # Typed, as is all arithmetic on lanes, since a literal may have 64 bits.
        self.first, self.lane = place & ~self.last, place & self.last
        self.distances = [1 << step for step in range(size.bit_length() - 1)]

    @property
    def count(self) -> int:
        """How many teams a block has."""
        return -(-tracing().blocks().block_dim // self.size)

    # ------------------------------------------------------------ primitives

    def take(self, value: Scalar, place: Any) -> Any:
        b, type = tracing().b, value.node.type
        word = b.cast(value.node, types.u32 if type is types.u1 else type)
        return Scalar(b.cast(b.emit(ops.SHUFFLE, word.type, (to_node(place, types.i32), word)), type))

    def ballot(self, predicate: Any) -> Any:
        """A u64 with a bit for each lane of the team that is here, and whose predicate is not zero."""
        trace = tracing()
        votes: Any = Scalar(trace.b.emit(ops.BALLOT, types.u64, (to_node(is_nonzero(predicate)),)))
        return votes if self.size == trace.target.subgroup_size else votes >> self.first & u64((1 << self.size) - 1)

    def sync(self) -> None:
        tracing().b.emit(ops.SUBGROUP_BARRIER)

    # ------------------------------------------------------------ shuffles

    def shuffle(self, value: Any, lane: Any) -> Any:
        place = self.first | lane_number(lane) & self.last
        return each_scalar(lambda x: self.take(x, place), value)

    def gather(self, value: Scalar, lanes: Sequence[int]) -> list[Any]:
        """The values of these lanes, in every lane."""
        if tracing().target.has_shuffles:
            return [self.take(value, self.first | i32(lane)) for lane in lanes]
        return self.gather_in_memory(value, lanes)  # One exchange serves them all, where shuffles take one each.

    def gather_in_memory(self, value: Scalar, lanes: Sequence[Any]) -> list[Any]:
        thread, offers = thread_number("A shuffle"), workspace("offers", self.count * self.size, value.node.type)
        offers[thread] = value
        self.sync()
        taken = [Scalar(offers[thread & ~self.last | i32(lane)].node) for lane in lanes]
        self.sync()
        return taken

    def shift(self, value: Any, distance: Any) -> Any:
        """From the lane that is `distance` higher. A lane that has none keeps its own value."""
        source = self.lane + i32(distance)
        return self.shuffle(value, select(u32(source) < u32(self.size), source, self.lane))

    def neighbour(self, value: Any, distance: int) -> Any:
        """As `shift`, and cheaper, since a lane that has none may get anything."""
        return each_scalar(lambda x: self.take(x, self.place + i32(distance)), value)

    # ------------------------------------------------------------ algorithms, which keep their operands in order

    def reduce(self, value: Any, combine: Combine) -> Any:
        """The result is in lane 0."""
        present = popcnt(self.ballot(True))
        for distance in self.distances:
            value = _combined(
                self.lane + i32(distance) < present, combine, value, self.neighbour(value, distance), value
            )
        return value

    def scan(self, value: Any, combine: Combine, reach: Any = None) -> Any:
        """Inclusive, over this lane and the `reach` lanes below it: by default, all of them."""
        reach = self.lane if reach is None else reach
        for distance in self.distances:
            value = _combined(reach >= distance, combine, self.neighbour(value, -distance), value, value)
        return value

    def exclusive_scan(self, value: Any, combine: Combine, identity: Any) -> Any:
        below = self.neighbour(self.scan(value, combine), -1)
        return either(self.lane == 0, identity, below)

    def segmented_scan(self, value: Any, combine: Combine, head_flag: Any) -> Any:
        heads = (self.ballot(head_flag) | 1) << 63 - self.lane  # This lane's bit is now the highest.
        return self.scan(value, combine, clz(heads))

    def all_equal(self, value: Any) -> Any:
        differences: list[Any] = []
        each_scalar(lambda x: differences.append(x != self.shuffle(x, 0)) or x, value)  # type: ignore[func-returns-value]
        return self.ballot(functools.reduce(lambda a, b: a | b, differences)) == 0

    def sort(self, key: Any, value: Any) -> tuple[Any, Any]:
        """A bitonic network whose every exchange is ascending, so that absent lanes can count as the largest."""
        present = popcnt(self.ballot(True))
        for step, half in enumerate(self.distances):
            for flip in [2 * half - 1, *reversed(self.distances[:step])]:
                partner = self.lane ^ i32(flip)
                their_key, their_value = self.shuffle((key, value), partner)
                is_less = (their_key < key) | (their_key == key) & (their_value < value)
                is_more = (their_key > key) | (their_key == key) & (their_value > value)
                swaps = select(partner < self.lane, is_more, is_less & (partner < present))
                key, value = select(swaps, their_key, key), select(swaps, their_value, value)
        return key, value


class _WideTeam(Team):
    """One that spans several subgroups, and so goes through shared memory and block barriers."""

    def neighbour(self, value: Any, distance: int) -> Any:
        return self.shift(value, distance)

    def take(self, value: Scalar, place: Any) -> Any:
        return self.gather_in_memory(value, [place & self.last])[0]

    def gather(self, value: Scalar, lanes: Sequence[int]) -> list[Any]:
        return self.gather_in_memory(value, lanes)

    def ballot(self, predicate: Any) -> Any:
        words, row = workspace("votes", (self.count, 2), u32), self.place // self.size
        for word in range(2):
            atomics.atomic_and(words[row, word], 0)
        self.sync()
        with when(is_nonzero(predicate)):
            atomics.atomic_or(words[row, self.lane >> 5], u32(1) << (self.lane & 31))
        self.sync()
        votes = u64(words[row, 1]) << 32 | u64(words[row, 0])
        self.sync()
        return votes

    def sync(self) -> None:
        tracing().b.emit(ops.BLOCK_BARRIER)


class _Loner(Team):
    """The one thread of serial code."""

    def take(self, value: Scalar, place: Any) -> Any:
        return value

    def ballot(self, predicate: Any) -> Any:
        return u64(is_nonzero(predicate))

    def sync(self) -> None:
        pass


def lane_number(value: Any) -> Any:
    return i32(Scalar(to_index(value)))


def either(condition: Any, a: Any, b: Any) -> Any:
    return choose(to_condition(condition), lambda: a, lambda: b)


def _combined(condition: Any, combine: Combine, left: Any, right: Any, otherwise: Any) -> Any:
    """A user's operator never sees the value of a lane that is not there."""
    return choose(to_condition(condition), lambda: combine(left, right), lambda: otherwise)
