"""Reductions, scans, votes and sorting for a *team*: 2**k consecutive threads that act as one subgroup.

A team is what CUDA's cooperative groups call a tile. It may be a whole subgroup, a part of one, or several. All its
algorithms are built on three primitives, a shuffle, a ballot and a barrier, which each kind of team implements in its
own way.

A team in the last block may lack threads at its end, and every algorithm here allows for that.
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
    """Returns this thread's team of `2 ** log2_size` threads. Without a size, the team is the whole subgroup."""
    trace = tracing(user)
    trace.blocks()  # This marks the parallel loop as one that uses blocks.
    width = trace.target.subgroup_size
    size = width if log2_size is ... else 1 << static_int(user, "log2_size", log2_size, 0, _LARGEST_LOG2)
    if trace.parallel is None:
        return _SerialTeam(size, thread_number(user))
    if size > width:
        return _WideTeam(size, thread_number(user))
    return Team(size, Scalar(trace.b.emit(ops.LANE, types.i32)))


class Team:
    """A team that lies within one subgroup, and uses the target's own shuffles and ballots.

    `position` is the thread's number in its subgroup (in the subclasses, in its block), `first` is the position of the
    team's first thread, and `lane` is the thread's number in the team.
    """

    def __init__(self, size: int, position: Any) -> None:
        self.size, self.position = size, position
        self.last = i32(size - 1)  # Typed, as is all arithmetic on lanes, since a literal may have 64 bits.
        self.first, self.lane = position & ~self.last, position & self.last
        # The powers of two below the size, one for each step of a tree or a scan.
        self.distances = [1 << step for step in range(size.bit_length() - 1)]

    @property
    def count(self) -> int:
        """The number of teams in a block."""
        return -(-tracing().blocks().block_dim // self.size)

    # ------------------------------------------------------------ primitives

    def shuffle_scalar(self, value: Scalar, position: Any) -> Any:
        """Returns the `value` of the thread at `position`."""
        b, type = tracing().b, value.node.type
        word = b.cast(value.node, types.u32 if type is types.u1 else type)
        return Scalar(b.cast(b.emit(ops.SHUFFLE, word.type, (to_node(position, types.i32), word)), type))

    def ballot(self, predicate: Any) -> Any:
        """Returns a u64 with a bit set for each active lane of the team whose predicate is not zero."""
        trace = tracing()
        votes: Any = Scalar(trace.b.emit(ops.BALLOT, types.u64, (to_node(is_nonzero(predicate)),)))
        return votes if self.size == trace.target.subgroup_size else votes >> self.first & u64((1 << self.size) - 1)

    def sync(self) -> None:
        tracing().b.emit(ops.SUBGROUP_BARRIER)

    # ------------------------------------------------------------ shuffles

    def shuffle(self, value: Any, lane: Any) -> Any:
        """Returns the `value` of a lane, whose number is taken modulo the team's size. The value may be of any type."""
        position = self.first | lane_number(lane) & self.last
        return each_scalar(lambda x: self.shuffle_scalar(x, position), value)

    def gather(self, value: Scalar, lanes: Sequence[int]) -> list[Any]:
        """Returns the `value` of each of the given lanes. Every lane gets the whole list."""
        if tracing().target.has_shuffles:
            return [self.shuffle_scalar(value, self.first | i32(lane)) for lane in lanes]
        # An emulated shuffle needs barriers, so one exchange serves all lanes.
        return self.gather_in_memory(value, lanes)

    def gather_in_memory(self, value: Scalar, lanes: Sequence[Any]) -> list[Any]:
        """Does the same as `gather`, through shared memory and two barriers."""
        thread = thread_number("A shuffle")
        exchange = workspace("exchange", self.count * self.size, value.node.type)
        exchange[thread] = value
        self.sync()
        taken = [Scalar(exchange[thread & ~self.last | i32(lane)].node) for lane in lanes]
        self.sync()
        return taken

    def shift(self, value: Any, distance: Any) -> Any:
        """Returns the `value` of the lane that is `distance` higher, or this lane's own if the team ends before it."""
        source = self.lane + i32(distance)
        return self.shuffle(value, select(u32(source) < u32(self.size), source, self.lane))

    def neighbour(self, value: Any, distance: int) -> Any:
        """Does the same as `shift` more cheaply, since the result is unspecified where the team has no such lane."""
        return each_scalar(lambda x: self.shuffle_scalar(x, self.position + i32(distance)), value)

    # ------------------------------------------------------------ algorithms, which keep their operands in order

    def reduce(self, value: Any, combine: Combine) -> Any:
        """Combines the values of all lanes in a tree. Only lane 0 has the result."""
        present = popcnt(self.ballot(True))
        for distance in self.distances:
            value = _combined(
                self.lane + i32(distance) < present, combine, value, self.neighbour(value, distance), value
            )
        return value

    def scan(self, value: Any, combine: Combine, reach: Any = None) -> Any:
        """Returns an inclusive scan, by the Hillis-Steele method, of this lane and the `reach` lanes below it.

        By default, it reaches down to lane 0.
        """
        reach = self.lane if reach is None else reach
        for distance in self.distances:
            value = _combined(reach >= distance, combine, self.neighbour(value, -distance), value, value)
        return value

    def exclusive_scan(self, value: Any, combine: Combine, identity: Any) -> Any:
        below = self.neighbour(self.scan(value, combine), -1)
        return either(self.lane == 0, identity, below)

    def segmented_scan(self, value: Any, combine: Combine, head_flag: Any) -> Any:
        """Returns an inclusive scan that starts again in each lane whose `head_flag` is not zero."""
        heads = (self.ballot(head_flag) | 1) << 63 - self.lane  # This lane's bit is now the highest.
        return self.scan(value, combine, clz(heads))

    def all_equal(self, value: Any) -> Any:
        differences: list[Any] = []

        def compare_with_first_lane(x: Scalar) -> Scalar:
            differences.append(x != self.shuffle(x, 0))
            return x

        each_scalar(compare_with_first_lane, value)
        return self.ballot(functools.reduce(lambda a, b: a | b, differences)) == 0

    def sort(self, key: Any, value: Any) -> tuple[Any, Any]:
        """Sorts the lanes' pairs of key and value with a bitonic network, and returns this lane's new pair.

        Every compare-exchange is ascending, so that missing lanes can count as holding the largest keys.
        """
        present = popcnt(self.ballot(True))
        for step, half in enumerate(self.distances):
            # Each merge first pairs a lane with its mirror image, and then halves the distance at each step.
            for flip in [2 * half - 1, *reversed(self.distances[:step])]:
                partner = self.lane ^ i32(flip)
                their_key, their_value = self.shuffle((key, value), partner)
                is_less = (their_key < key) | (their_key == key) & (their_value < value)
                is_more = (their_key > key) | (their_key == key) & (their_value > value)
                swaps = select(partner < self.lane, is_more, is_less & (partner < present))
                key, value = select(swaps, their_key, key), select(swaps, their_value, value)
        return key, value


class _WideTeam(Team):
    """A team that spans several subgroups, and so communicates through shared memory and block barriers."""

    def neighbour(self, value: Any, distance: int) -> Any:
        return self.shift(value, distance)

    def shuffle_scalar(self, value: Scalar, position: Any) -> Any:
        return self.gather_in_memory(value, [position & self.last])[0]

    def gather(self, value: Scalar, lanes: Sequence[int]) -> list[Any]:
        return self.gather_in_memory(value, lanes)

    def ballot(self, predicate: Any) -> Any:
        # Each team has its 64 votes in two words of 32 bits.
        words, row = workspace("votes", (self.count, 2), u32), self.position // self.size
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


class _SerialTeam(Team):
    """The team of serial code, in which only lane 0 exists."""

    def shuffle_scalar(self, value: Scalar, position: Any) -> Any:
        return value

    def ballot(self, predicate: Any) -> Any:
        return u64(is_nonzero(predicate))

    def sync(self) -> None:
        pass


def lane_number(value: Any) -> Any:
    """Converts a user's lane number or offset to an i32, and refuses a value that is no integer."""
    return i32(Scalar(to_index(value)))


def either(condition: Any, a: Any, b: Any) -> Any:
    """Returns `a` if `condition` holds, and otherwise `b`. Unlike `select`, it takes values of any type."""
    return choose(to_condition(condition), lambda: a, lambda: b)


def _combined(condition: Any, combine: Combine, left: Any, right: Any, otherwise: Any) -> Any:
    """Returns `combine(left, right)` if `condition` holds, and else `otherwise`.

    It branches, so that a user's operator is never called on the value of a lane that does not exist.
    """
    return choose(to_condition(condition), lambda: combine(left, right), lambda: otherwise)
