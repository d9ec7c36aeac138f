"""Shuffles, votes, reductions, scans and sorting for a subgroup, whose threads exchange values without memory.

The threads of a subgroup are its lanes, and all of them should make each call together. A function whose name ends in
`_tiled` works separately on each run of `2 ** log2_size` consecutive lanes.
"""

import inspect
from collections.abc import Callable
from typing import Any

from quadrants import _session
from quadrants._errors import QuadrantsTypeError
from quadrants._lang.dtypes import i32, u32, u64
from quadrants._lang.trace import state
from quadrants._unsupported import stand_ins as _stand_ins
from quadrants.simt._support import ADD, AND, MAX, MIN, MUL, OR, XOR, Monoid, deprecated, fence, is_nonzero, static_int
from quadrants.simt._teams import Team, lane_number, team
from quadrants_codegen.ir import ops

__all__ = [
    "all_equal",
    "all_equal_tiled",
    "all_true",
    "all_true_tiled",
    "any_true",
    "any_true_tiled",
    "ballot",
    "ballot_first_n",
    "ballot_full_subgroup",
    "barrier",
    "bitonic_sort_kv",
    "bitonic_sort_kv_tiled",
    "broadcast",
    "broadcast_first",
    "elect",
    "exclusive_add",
    "exclusive_add_tiled",
    "exclusive_and",
    "exclusive_and_tiled",
    "exclusive_max",
    "exclusive_max_tiled",
    "exclusive_min",
    "exclusive_min_tiled",
    "exclusive_mul",
    "exclusive_mul_tiled",
    "exclusive_or",
    "exclusive_or_tiled",
    "exclusive_xor",
    "exclusive_xor_tiled",
    "group_size",
    "inclusive_add",
    "inclusive_add_tiled",
    "inclusive_and",
    "inclusive_and_tiled",
    "inclusive_max",
    "inclusive_max_tiled",
    "inclusive_min",
    "inclusive_min_tiled",
    "inclusive_mul",
    "inclusive_mul_tiled",
    "inclusive_or",
    "inclusive_or_tiled",
    "inclusive_xor",
    "inclusive_xor_tiled",
    "invocation_id",
    "lanemask_eq",
    "lanemask_ge",
    "lanemask_gt",
    "lanemask_le",
    "lanemask_lt",
    "log2_group_size",
    "mem_fence",
    "memory_barrier",
    "reduce_add",
    "reduce_add_tiled",
    "reduce_all_add",
    "reduce_all_add_tiled",
    "reduce_all_max",
    "reduce_all_max_tiled",
    "reduce_all_min",
    "reduce_all_min_tiled",
    "reduce_max",
    "reduce_max_tiled",
    "reduce_min",
    "reduce_min_tiled",
    "segmented_reduce_add",
    "segmented_reduce_add_tiled",
    "segmented_reduce_max",
    "segmented_reduce_max_tiled",
    "segmented_reduce_min",
    "segmented_reduce_min_tiled",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "sync",
]
globals().update(_stand_ins("simt.subgroup"))

_Function = Callable[..., Any]


def _whole_subgroup(name: str) -> Team:
    return team(f"qd.simt.subgroup.{name}")


def group_size() -> int:
    """Returns the number of lanes in a subgroup of the current backend, as a Python int, inside kernels and outside."""
    return (state.trace.target if state.trace else _session.current().device.target).subgroup_size


def log2_group_size() -> int:
    """Returns the base-2 logarithm of `group_size()`."""
    return group_size().bit_length() - 1


def invocation_id() -> Any:
    """Returns this thread's lane, which is its number in its subgroup, as an i32."""
    return _whole_subgroup("invocation_id").position


def elect() -> Any:
    """Returns 1 in lane 0, and 0 in the other lanes."""
    return i32(_whole_subgroup("elect").position == 0)


def sync() -> None:
    """Waits for the other lanes of the subgroup. What any lane wrote before this barrier, all can read after it."""
    _whole_subgroup("sync").sync()


def mem_fence() -> None:
    """Orders this thread's memory accesses, so that the subgroup sees the earlier ones happen before the later ones.

    Unlike `sync`, it does not wait for other lanes.
    """
    fence("qd.simt.subgroup.mem_fence", ops.BLOCK_FENCE)


def barrier() -> None:
    """Deprecated: use `sync`, which does the same."""
    deprecated("subgroup.barrier", "subgroup.sync")
    sync()


def memory_barrier() -> None:
    """Deprecated: use `mem_fence`, which does the same."""
    deprecated("subgroup.memory_barrier", "subgroup.mem_fence")
    mem_fence()


# ---------------------------------------------------------------- moving values


def shuffle(value: Any, index: Any) -> Any:
    """Returns the `value` of lane `index`. Each lane may ask for a different one."""
    return _whole_subgroup("shuffle").shuffle(value, index)


def shuffle_down(value: Any, offset: Any) -> Any:
    """Returns the `value` of the lane that is `offset` higher, or this lane's own if there is no such lane."""
    return _whole_subgroup("shuffle_down").shift(value, lane_number(offset))


def shuffle_up(value: Any, offset: Any) -> Any:
    """Returns the `value` of the lane that is `offset` lower, or this lane's own if there is no such lane."""
    return _whole_subgroup("shuffle_up").shift(value, -lane_number(offset))


def shuffle_xor(value: Any, mask: Any) -> Any:
    """Returns the `value` of lane `invocation_id() ^ mask`."""
    lanes = _whole_subgroup("shuffle_xor")
    return lanes.shuffle(value, lanes.lane ^ lane_number(mask))


def broadcast(value: Any, index: Any) -> Any:
    """Returns the `value` of lane `index` in every lane. All lanes should pass the same `index`."""
    return _whole_subgroup("broadcast").shuffle(value, index)


def broadcast_first(value: Any) -> Any:
    """Returns the `value` of lane 0 in every lane."""
    return _whole_subgroup("broadcast_first").shuffle(value, 0)


# ---------------------------------------------------------------- masks


def ballot(predicate: Any) -> Any:
    """Returns a u64 in which bit `i` is set if the predicate of lane `i` is not zero."""
    return _whole_subgroup("ballot").ballot(predicate)


def ballot_first_n(predicate: Any, n: Any) -> Any:
    """Returns the lowest `n` bits of `ballot(predicate)`, as a u32. `n` is a constant up to 32."""
    votes = _whole_subgroup("ballot_first_n").ballot(predicate)
    return u32(votes & u64((1 << min(static_int("qd.simt.subgroup.ballot_first_n", "n", n, 0), 32)) - 1))


def ballot_full_subgroup(predicate: Any) -> Any:
    """Deprecated: use `ballot`, which does the same."""
    deprecated("subgroup.ballot_full_subgroup", "subgroup.ballot")
    return ballot(predicate)


def lanemask_eq(lane_id: Any) -> Any:
    """Returns a u32 in which only bit `lane_id` is set."""
    return u32(1) << lane_number(lane_id)


def lanemask_lt(lane_id: Any) -> Any:
    """Returns a u32 in which the bits below `lane_id` are set."""
    return lanemask_eq(lane_id) - u32(1)


def lanemask_le(lane_id: Any) -> Any:
    """Returns a u32 in which bit `lane_id` and the bits below it are set."""
    return lanemask_lt(lane_id) | lanemask_eq(lane_id)


def lanemask_gt(lane_id: Any) -> Any:
    """Returns a u32 in which the bits above `lane_id` are set."""
    return ~lanemask_le(lane_id)


def lanemask_ge(lane_id: Any) -> Any:
    """Returns a u32 in which bit `lane_id` and the bits above it are set."""
    return ~lanemask_lt(lane_id)


# ---------------------------------------------------------------- votes, reductions, scans and sorting


def _both_forms(name: str, doc: str, run: _Function) -> tuple[_Function, _Function]:
    """Returns two public functions: `name`, for a whole subgroup, and its `_tiled` form.

    Both call `run` with a team and then their own arguments, and take their parameters' names from `run`.
    """

    def define(name: str, doc: str, *extra: str) -> _Function:
        names = [*list(inspect.signature(run).parameters)[1:], *extra]
        signature = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])

        def function(*args: Any, **kwargs: Any) -> Any:
            user = f"qd.simt.subgroup.{name}"
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise QuadrantsTypeError(f"{user}: {error}. Its parameters are {signature}.") from None
            return run(team(user, *[given.pop(parameter) for parameter in extra]), **given)

        function.__name__ = function.__qualname__ = name
        function.__doc__, function.__signature__ = doc, signature  # type: ignore[attr-defined]
        return function

    tiled_doc = f"Does what `{name}` does, separately for each run of `2 ** log2_size` consecutive lanes."
    return define(name, doc), define(f"{name}_tiled", tiled_doc, "log2_size")


def _reduce(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    doc = f"Combines the values of all lanes by `{suffix}`. Only lane 0 gets the result."
    return _both_forms(f"reduce_{suffix}", doc, lambda lanes, value: lanes.reduce(value, monoid.combine))


def _reduce_all(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    def run(lanes: Team, value: Any) -> Any:
        return lanes.shuffle(lanes.reduce(value, monoid.combine), 0)

    doc = f"Combines the values of all lanes by `{suffix}`, and returns the result in every lane."
    return _both_forms(f"reduce_all_{suffix}", doc, run)


def _segmented(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    def run(lanes: Team, value: Any, head_flag: Any) -> Any:
        return lanes.segmented_scan(value, monoid.combine, head_flag)

    doc = f"Scans as `inclusive_{suffix}` does, but starts again in each lane whose `head_flag` is not zero."
    return _both_forms(f"segmented_reduce_{suffix}", doc, run)


def _inclusive(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    doc = f"Returns the values of the lanes up to and including this one, combined by `{suffix}`."
    return _both_forms(f"inclusive_{suffix}", doc, lambda lanes, value: lanes.scan(value, monoid.combine))


def _exclusive(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    def run(lanes: Team, value: Any) -> Any:
        return lanes.exclusive_scan(value, monoid.combine, monoid.identity(value))

    doc = f"Returns the values of the lanes before this one, combined by `{suffix}`. Lane 0 gets the identity."
    return _both_forms(f"exclusive_{suffix}", doc, run)


all_true, all_true_tiled = _both_forms(
    "all_true",
    "Returns 1 if the predicate is non-zero in every lane, and otherwise 0.",
    lambda lanes, predicate: i32(lanes.ballot(~is_nonzero(predicate)) == 0),
)
any_true, any_true_tiled = _both_forms(
    "any_true",
    "Returns 1 if the predicate is non-zero in some lane, and otherwise 0.",
    lambda lanes, predicate: i32(lanes.ballot(predicate) != 0),
)
all_equal, all_equal_tiled = _both_forms(
    "all_equal",
    "Returns 1 if the values of all lanes are equal by `==`, and otherwise 0.",
    lambda lanes, value: i32(lanes.all_equal(value)),
)
bitonic_sort_kv, bitonic_sort_kv_tiled = _both_forms(
    "bitonic_sort_kv",
    "Sorts the lanes' `(key, value)` pairs in ascending order, and returns this lane's new pair. Values break ties.",
    lambda lanes, key, value: lanes.sort(key, value),
)

reduce_add, reduce_add_tiled = _reduce("add", ADD)
reduce_min, reduce_min_tiled = _reduce("min", MIN)
reduce_max, reduce_max_tiled = _reduce("max", MAX)
reduce_all_add, reduce_all_add_tiled = _reduce_all("add", ADD)
reduce_all_min, reduce_all_min_tiled = _reduce_all("min", MIN)
reduce_all_max, reduce_all_max_tiled = _reduce_all("max", MAX)
segmented_reduce_add, segmented_reduce_add_tiled = _segmented("add", ADD)
segmented_reduce_min, segmented_reduce_min_tiled = _segmented("min", MIN)
segmented_reduce_max, segmented_reduce_max_tiled = _segmented("max", MAX)
inclusive_add, inclusive_add_tiled = _inclusive("add", ADD)
inclusive_mul, inclusive_mul_tiled = _inclusive("mul", MUL)
inclusive_min, inclusive_min_tiled = _inclusive("min", MIN)
inclusive_max, inclusive_max_tiled = _inclusive("max", MAX)
inclusive_and, inclusive_and_tiled = _inclusive("and", AND)
inclusive_or, inclusive_or_tiled = _inclusive("or", OR)
inclusive_xor, inclusive_xor_tiled = _inclusive("xor", XOR)
exclusive_add, exclusive_add_tiled = _exclusive("add", ADD)
exclusive_mul, exclusive_mul_tiled = _exclusive("mul", MUL)
exclusive_min, exclusive_min_tiled = _exclusive("min", MIN)
exclusive_max, exclusive_max_tiled = _exclusive("max", MAX)
exclusive_and, exclusive_and_tiled = _exclusive("and", AND)
exclusive_or, exclusive_or_tiled = _exclusive("or", OR)
exclusive_xor, exclusive_xor_tiled = _exclusive("xor", XOR)
