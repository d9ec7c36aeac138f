"""The threads of one block: `block_dim` consecutive iterations of a parallel loop."""

from collections.abc import Callable
from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import atomics, functions
from quadrants._lang.dtypes import ValueType, i32, u32, value_type
from quadrants._lang.places import declare
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar, describe
from quadrants.simt._shared import Cells, SharedArray, thread_number, workspace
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
    """This thread's number in its block, as an i32."""
    return thread_number("qd.simt.block.thread_idx")


def global_thread_idx() -> Any:
    """The number of this iteration of the parallel loop, from 0."""
    return functions.global_thread_idx()


# ---------------------------------------------------------------- barriers and fences


def sync() -> None:
    """Waits for every thread of the block. What they wrote before it can be read after it."""
    tracing("qd.simt.block.sync").barrier()


def mem_fence() -> None:
    """The block's threads see this thread's earlier accesses to memory happen before its later ones. Nobody waits."""
    fence("qd.simt.block.mem_fence", ops.BLOCK_FENCE)


def mem_sync() -> None:
    """Deprecated: use `mem_fence`."""
    deprecated("block.mem_sync", "block.mem_fence")
    mem_fence()


def sync_count_nonzero(predicate: Any) -> Any:
    """A barrier that returns the number of threads whose predicate is not zero."""
    tracing("qd.simt.block.sync_count_nonzero").blocks()
    count = workspace("count", 1, i32)
    atomics.atomic_and(count[0], 0)  # By every thread, since any one of them may have ended.
    sync()
    with when(is_nonzero(predicate)):
        atomics.atomic_add(count[0], 1)
    sync()
    result = Scalar(count[0].node)  # The value, and no longer the cell.
    sync()
    return result


def sync_any_nonzero(predicate: Any) -> Any:
    """A barrier that returns 1 if some thread's predicate is not zero, and else 0."""
    return i32(sync_count_nonzero(predicate) != 0)


def sync_all_nonzero(predicate: Any) -> Any:
    """A barrier that returns 1 if no thread's predicate is zero, and else 0."""
    return i32(sync_count_nonzero(~is_nonzero(predicate)) == 0)


# ---------------------------------------------------------------- reductions and scans


class _Stages:
    """Each subgroup works alone, and then they pool their totals through shared memory."""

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

    def fold(self, totals: Cells, end: Any, op: Combine) -> Any:
        folded = declare("folded", totals[0])
        with counting(1, end) as number:
            folded.store(op(folded.load(), totals[number]))
        return folded.load()

    def reduce(self, value: Any, op: Combine, for_all: bool) -> Any:
        value = self.subgroup.reduce(self.type._convert(value), op)
        if self.count == 1:
            return self.subgroup.shuffle(value, 0) if for_all else value
        totals, present, result = (
            Cells("totals", self.count, self.type),
            workspace("present", 1, i32),
            declare("result", value),
        )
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
                Cells("result", 1, self.type)[0] = result.load()
        if not for_all:
            return result.load()
        sync()
        return Cells("result", 1, self.type)[0]

    def scan(self, value: Any, op: Combine, identity: Any = None) -> Any:
        """Exclusive if it is given an identity."""
        subgroup = self.subgroup
        inclusive = own = subgroup.scan(self.type._convert(value), op)
        if identity is not None:
            own = either(subgroup.lane == 0, self.type._convert(identity), subgroup.neighbour(inclusive, -1))
        if self.count == 1:
            return own
        totals, result = Cells("running totals", self.count, self.type), declare("result", own)
        with when(subgroup.lane == subgroup.size - 1):
            totals[self.number] = inclusive
        sync()
        with when(self.number > 0):
            before = self.fold(totals, self.number, op)
            result.store(either(identity is not None and subgroup.lane == 0, before, op(before, own)))
        sync()
        return result.load()


def reduce(value: Any, block_dim: Any, op: Combine, dtype: Any) -> Any:
    """Combines the block's values in order with an associative `op`. The result is in thread 0."""
    return _Stages("reduce", block_dim, dtype).reduce(value, op, for_all=False)


def reduce_all(value: Any, block_dim: Any, op: Combine, dtype: Any) -> Any:
    """As `reduce`, with the result in every thread."""
    return _Stages("reduce_all", block_dim, dtype).reduce(value, op, for_all=True)


def inclusive_scan(value: Any, block_dim: Any, op: Combine, dtype: Any) -> Any:
    """Combines the values of the threads up to and including this one, with an associative `op`."""
    return _Stages("inclusive_scan", block_dim, dtype).scan(value, op)


def exclusive_scan(value: Any, block_dim: Any, op: Combine, identity: Any, dtype: Any) -> Any:
    """Combines the values of the threads before this one, with an associative `op`. Thread 0 gets `identity`."""
    return _Stages("exclusive_scan", block_dim, dtype).scan(value, op, identity)


_Typed = Callable[..., Any]


def _family(suffix: str, noun: str, monoid: Monoid) -> list[_Typed]:
    def define(prefix: str, doc: str, run: Callable[[_Stages, Any], Any]) -> _Typed:
        def function(value: Any, block_dim: Any, dtype: Any) -> Any:
            return run(_Stages(function.__name__, block_dim, dtype), value)

        function.__name__ = function.__qualname__ = f"{prefix}_{suffix}"
        function.__doc__ = f"The {noun} of {doc}."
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
reduce_min, reduce_all_min, inclusive_min, exclusive_min = _family("min", "least", MIN)
reduce_max, reduce_all_max, inclusive_max, exclusive_max = _family("max", "greatest", MAX)


def radix_rank_match_atomic_or(
    key: Any, block_dim: Any, radix_bits: Any, bit_start: Any, num_bits: Any, bins: Any, excl_prefix: Any
) -> Any:
    """Where a stable sort of the block by the digit `key >> bit_start & (1 << num_bits) - 1` would put this key.

    It fills the shared arrays `bins` and `excl_prefix` with each digit's count, and the count of all smaller digits.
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

    # A bit for each digit and thread, which needs no subgroup of any particular size.
    words = range(-(-digits // 32))
    holders, word, bit = workspace("holders", (len(words), digits), u32), thread >> 5, u32(1) << (thread & 31)
    for number in words:
        holders[number, thread] = 0
    sync()
    atomics.atomic_or(holders[word, digit], bit)
    sync()
    earlier = (functions.select(n < word, ~u32(0), functions.select(n == word, bit - 1, 0)) for n in words)
    rank = sum(functions.popcnt(holders[number, digit] & mask) for number, mask in zip(words, earlier))
    bins[thread] = count = sum(functions.popcnt(holders[number, thread]) for number in words)
    excl_prefix[thread] = exclusive_add(count, max(digits, tracing().target.subgroup_size), i32)
    sync()
    rank += i32(excl_prefix[digit])
    sync()
    return i32(rank)
