"""Shared memory, barriers, reductions and scans for a block: `block_dim` consecutive iterations of a parallel loop."""

from collections.abc import Callable
from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import atomics, functions
from quadrants._lang.dtypes import ValueType, i32, u32, value_type
from quadrants._lang.places import declare
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar, describe
from quadrants.simt._shared import SharedArray, SharedValues, thread_number, workspace
from quadrants.simt._support import (
    ADD,
    MAX,
    MIN,
    Combine,
    Monoid,
    counting,
    deprecated,
    fence,
    is_nonzero,
    static_int,
    when,
)
from quadrants.simt._teams import either, team
from quadrants_codegen.ir import ops

__all__ = [
    "SharedArray",
    "exclusive_add",
    "exclusive_max",
    "exclusive_min",
    "exclusive_scan",
    "global_thread_idx",
    "inclusive_add",
    "inclusive_max",
    "inclusive_min",
    "inclusive_scan",
    "mem_fence",
    "mem_sync",
    "radix_rank_match_atomic_or",
    "reduce",
    "reduce_add",
    "reduce_all",
    "reduce_all_add",
    "reduce_all_max",
    "reduce_all_min",
    "reduce_max",
    "reduce_min",
    "sync",
    "sync_all_nonzero",
    "sync_any_nonzero",
    "sync_count_nonzero",
    "thread_idx",
]


def thread_idx() -> Any:
    """Returns this thread's number in its block, as an i32."""
    return thread_number("qd.simt.block.thread_idx")


def global_thread_idx() -> Any:
    """Returns the number of this iteration of the parallel loop, counted from 0."""
    return functions.global_thread_idx()


# ---------------------------------------------------------------- barriers and fences


def sync() -> None:
    """Waits until every thread of the block has reached this barrier.

    What any thread wrote before the barrier, all threads of the block can read after it.
    """
    tracing("qd.simt.block.sync").barrier()


def mem_fence() -> None:
    """Orders this thread's memory accesses, so that the block sees the earlier ones happen before the later ones.

    Unlike `sync`, it does not wait for other threads.
    """
    fence("qd.simt.block.mem_fence", ops.BLOCK_FENCE)


def mem_sync() -> None:
    """Deprecated: use `mem_fence`, which does the same."""
    deprecated("block.mem_sync", "block.mem_fence")
    mem_fence()


def sync_count_nonzero(predicate: Any) -> Any:
    """Waits as `sync` does, and returns the number of the block's threads whose predicate is not zero."""
    tracing("qd.simt.block.sync_count_nonzero").blocks()
    count = workspace("count", 1, i32)
    atomics.atomic_and(count[0], 0)  # Every thread clears it, since any particular thread may have ended.
    sync()
    with when(is_nonzero(predicate)):
        atomics.atomic_add(count[0], 1)
    sync()
    result = Scalar(count[0].node)  # This detaches the value from the cell, which the next call reuses.
    sync()
    return result


def sync_any_nonzero(predicate: Any) -> Any:
    """Waits as `sync` does, and returns 1 if the predicate is non-zero in some thread, and otherwise 0."""
    return i32(sync_count_nonzero(predicate) != 0)


def sync_all_nonzero(predicate: Any) -> Any:
    """Waits as `sync` does, and returns 1 if the predicate is non-zero in every thread, and otherwise 0."""
    return i32(sync_count_nonzero(~is_nonzero(predicate)) == 0)


# ---------------------------------------------------------------- reductions and scans


class _BlockCollective:
    """One call of a block-wide reduction or scan, whose arguments the constructor checks.

    The work has two levels. Each subgroup combines its own values by shuffles, and then the subgroups' totals are
    combined through shared memory. This thread is in subgroup `number`, of `count` in the block.
    """

    def __init__(self, name: str, block_dim: Any, dtype: Any) -> None:
        user = f"qd.simt.block.{name}"
        self.subgroup, self.thread = team(user), thread_number(user)
        block_dim, width = static_int(user, "block_dim", block_dim, 1), self.subgroup.size
        actual = tracing().blocks().block_dim
        if block_dim % width:
            raise QuadrantsTypeError(
                f"{user}: block_dim must be a positive multiple of subgroup size, which is {width}, not {block_dim}."
            )
        if block_dim < actual:
            cause = f"{user}: block_dim is given as {block_dim}, but the loop's is {actual}."
            advice = f"Put qd.loop_config(block_dim={block_dim}) before the loop."
            if block_dim > width:
                raise QuadrantsTypeError(f"{cause} {advice}")
            tracing().warn(
                f"{cause} Each subgroup will work alone, and a device with narrower ones will refuse this. {advice}"
            )
        if (type := value_type(dtype)) is None:
            raise QuadrantsTypeError(f"{user}: dtype must be a type such as qd.f32, not {describe(dtype)}.")
        self.type: ValueType = type
        self.number, self.count = self.thread // width, -(-min(block_dim, actual) // width)

    def fold(self, totals: SharedValues, end: Any, op: Combine) -> Any:
        """Combines the totals of the first `end` subgroups, in order. `end` is at least 1."""
        folded = declare("folded", totals[0])
        with counting(1, end) as number:
            folded.store(op(folded.load(), totals[number]))
        return folded.load()

    def reduce(self, value: Any, op: Combine, for_all: bool) -> Any:
        """Returns the block's total in thread 0, or with `for_all` in every thread."""
        value = self.subgroup.reduce(self.type._convert(value), op)
        if self.count == 1:
            return self.subgroup.shuffle(value, 0) if for_all else value
        totals = SharedValues("totals", self.count, self.type)
        present = workspace("present", 1, i32)  # Counts the subgroups, since a short last block has fewer.
        result = declare("result", value)
        with when(self.thread == 0):
            present[0] = 0
        sync()
        with when(self.subgroup.lane == 0):
            totals[self.number] = value
            atomics.atomic_add(present[0], 1)
        sync()
        with when(self.thread == 0):
            result.store(self.fold(totals, present[0], op))
            if for_all:
                SharedValues("result", 1, self.type)[0] = result.load()
        if not for_all:
            return result.load()
        sync()
        return SharedValues("result", 1, self.type)[0]

    def scan(self, value: Any, op: Combine, identity: Any = None) -> Any:
        """Returns this thread's prefix. The scan is exclusive if an `identity` is given, and otherwise inclusive."""
        subgroup = self.subgroup
        inclusive = own = subgroup.scan(self.type._convert(value), op)
        if identity is not None:
            own = either(subgroup.lane == 0, self.type._convert(identity), subgroup.neighbour(inclusive, -1))
        if self.count == 1:
            return own
        totals, result = SharedValues("running totals", self.count, self.type), declare("result", own)
        with when(subgroup.lane == subgroup.size - 1):
            totals[self.number] = inclusive
        sync()
        with when(self.number > 0):
            before = self.fold(totals, self.number, op)
            # In an exclusive scan, lane 0 has only the identity, so it takes the earlier subgroups' total as it is.
            result.store(either(identity is not None and subgroup.lane == 0, before, op(before, own)))
        sync()
        return result.load()


def reduce(value: Any, block_dim: Any, op: Combine, dtype: Any) -> Any:
    """Combines the values of the block's threads, in order, with an associative `op(a, b)`.

    Only thread 0 gets the result. All threads of the block must make the call. `block_dim` is that of the loop, and
    `value` is converted to `dtype`.
    """
    return _BlockCollective("reduce", block_dim, dtype).reduce(value, op, for_all=False)


def reduce_all(value: Any, block_dim: Any, op: Combine, dtype: Any) -> Any:
    """Combines the block's values as `reduce` does, and returns the result in every thread."""
    return _BlockCollective("reduce_all", block_dim, dtype).reduce(value, op, for_all=True)


def inclusive_scan(value: Any, block_dim: Any, op: Combine, dtype: Any) -> Any:
    """Returns the values of the threads up to and including this one, combined with an associative `op(a, b)`."""
    return _BlockCollective("inclusive_scan", block_dim, dtype).scan(value, op)


def exclusive_scan(value: Any, block_dim: Any, op: Combine, identity: Any, dtype: Any) -> Any:
    """Returns the values of the earlier threads, combined with an associative `op(a, b)`. Thread 0 gets `identity`."""
    return _BlockCollective("exclusive_scan", block_dim, dtype).scan(value, op, identity)


_Typed = Callable[..., Any]


def _family(suffix: str, noun: str, monoid: Monoid) -> list[_Typed]:
    """Returns the public `reduce_`, `reduce_all_`, `inclusive_` and `exclusive_` functions for one operation."""

    def define(prefix: str, doc: str, run: Callable[[_BlockCollective, Any], Any]) -> _Typed:
        def function(value: Any, block_dim: Any, dtype: Any) -> Any:
            return run(_BlockCollective(function.__name__, block_dim, dtype), value)

        function.__name__ = function.__qualname__ = f"{prefix}_{suffix}"
        function.__doc__ = (
            f"Returns the {noun} of {doc}.\n\nAll threads of the block must make the call. `block_dim` is that of the "
            "loop, and `value` is converted to `dtype`."
        )
        return function

    op = monoid.combine
    return [
        define("reduce", "the block's values, in thread 0", lambda s, x: s.reduce(x, op, for_all=False)),
        define("reduce_all", "the block's values, in every thread", lambda s, x: s.reduce(x, op, for_all=True)),
        define("inclusive", "the values up to and including this thread's", lambda s, x: s.scan(x, op)),
        define(
            "exclusive",
            "the values before this thread's",
            lambda s, x: s.scan(x, op, monoid.identity(s.type._convert(x))),
        ),
    ]


reduce_add, reduce_all_add, inclusive_add, exclusive_add = _family("add", "sum", ADD)
reduce_min, reduce_all_min, inclusive_min, exclusive_min = _family("min", "minimum", MIN)
reduce_max, reduce_all_max, inclusive_max, exclusive_max = _family("max", "maximum", MAX)


def radix_rank_match_atomic_or(
    key: Any, block_dim: Any, radix_bits: Any, bit_start: Any, num_bits: Any, bins: Any, excl_prefix: Any
) -> Any:
    """Returns the position that this thread's key would have after a stable sort of the block's keys by one digit.

    The digit is the `num_bits` bits of `key` from `bit_start` up. The call fills two shared arrays: `bins[d]` is the
    number of keys whose digit is `d`, and `excl_prefix[d]` the number with a smaller digit.

    `block_dim` must be `1 << radix_bits`, and all the block's threads must take part.
    """
    user = "qd.simt.block.radix_rank_match_atomic_or"
    thread, radix_bits = thread_number(user), static_int(user, "radix_bits", radix_bits, 1)
    digits, actual = 1 << radix_bits, tracing().blocks().block_dim
    if not static_int(user, "block_dim", block_dim, 1) == actual == digits:
        raise QuadrantsTypeError(
            f"{user}: block_dim must equal 1 << radix_bits, which is {digits}, but it is given as {block_dim} and the "
            f"loop's is {actual}."
        )
    for name, array in ("bins", bins), ("excl_prefix", excl_prefix):
        if not isinstance(array, SharedArray) or array.ndim != 1 or array.shape[0] < digits:
            raise QuadrantsTypeError(f"{user}: {name} must be a SharedArray of {digits} integers.")
    digit = i32(key >> bit_start) & (1 << static_int(user, "num_bits", num_bits, 0, radix_bits)) - 1

    # For each digit, `holders` has a bit for each thread, which is set if the thread's key has that digit. Counting the
    # bits below its own gives a thread its rank among equal digits, whatever the size of the subgroups.
    words = range(-(-digits // 32))
    holders = workspace("holders", (len(words), digits), u32)
    word, bit = thread >> 5, u32(1) << (thread & 31)
    for number in words:
        holders[number, thread] = 0
    sync()
    atomics.atomic_or(holders[word, digit], bit)
    sync()
    # For each word, the mask of the threads that come before this one.
    earlier = (functions.select(n < word, ~u32(0), functions.select(n == word, bit - 1, 0)) for n in words)
    rank = sum(functions.popcnt(holders[number, digit] & mask) for number, mask in zip(words, earlier))
    bins[thread] = count = sum(functions.popcnt(holders[number, thread]) for number in words)
    excl_prefix[thread] = exclusive_add(count, max(digits, tracing().target.subgroup_size), i32)
    sync()
    rank += i32(excl_prefix[digit])
    sync()
    return i32(rank)
