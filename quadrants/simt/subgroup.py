"""The threads of one subgroup, which exchange values without memory. Each `_tiled` form works on 2**log2_size lanes."""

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


def _whole(name: str) -> Team:
    return team(f"qd.simt.subgroup.{name}")


def group_size() -> int:
    """The number of lanes in a subgroup of the backend in use. It is a Python int, inside kernels and outside."""
    return (state.trace.target if state.trace else _session.current().device.target).subgroup_size


def log2_group_size() -> int:
    """The base-2 logarithm of `group_size()`."""
    return group_size().bit_length() - 1


def invocation_id() -> Any:
    """This thread's lane: its number in its subgroup, as an i32."""
    return _whole("invocation_id").place


def elect() -> Any:
    """1 in lane 0, and 0 in the others."""
    return i32(_whole("elect").place == 0)


def sync() -> None:
    """Waits for the other lanes of the subgroup. What they wrote before it can be read after it."""
    _whole("sync").sync()


def mem_fence() -> None:
    """The subgroup sees this thread's earlier accesses to memory happen before its later ones. Nobody waits."""
    fence("qd.simt.subgroup.mem_fence", ops.BLOCK_FENCE)


def barrier() -> None:
    """Deprecated: use `sync`."""
    deprecated("subgroup.barrier", "subgroup.sync")
    sync()


def memory_barrier() -> None:
    """Deprecated: use `mem_fence`."""
    deprecated("subgroup.memory_barrier", "subgroup.mem_fence")
    mem_fence()


# ---------------------------------------------------------------- moving values


def shuffle(value: Any, index: Any) -> Any:
    """The `value` of lane `index`."""
    return _whole("shuffle").shuffle(value, index)


def shuffle_down(value: Any, offset: Any) -> Any:
    """The `value` of the lane that is `offset` higher, or this lane's own if there is none."""
    return _whole("shuffle_down").shift(value, lane_number(offset))


def shuffle_up(value: Any, offset: Any) -> Any:
    """The `value` of the lane that is `offset` lower, or this lane's own if there is none."""
    return _whole("shuffle_up").shift(value, -lane_number(offset))


def shuffle_xor(value: Any, mask: Any) -> Any:
    """The `value` of lane `invocation_id() ^ mask`."""
    lanes = _whole("shuffle_xor")
    return lanes.shuffle(value, lanes.lane ^ lane_number(mask))


def broadcast(value: Any, index: Any) -> Any:
    """The `value` of lane `index`, which is the same in all lanes."""
    return _whole("broadcast").shuffle(value, index)


def broadcast_first(value: Any) -> Any:
    """The `value` of lane 0."""
    return _whole("broadcast_first").shuffle(value, 0)


# ---------------------------------------------------------------- masks


def ballot(predicate: Any) -> Any:
    """A u64 in which bit `i` is set if the predicate of lane `i` is not zero."""
    return _whole("ballot").ballot(predicate)


def ballot_first_n(predicate: Any, n: Any) -> Any:
    """As `ballot`, for the first `n` lanes, as a u32."""
    votes = _whole("ballot_first_n").ballot(predicate)
    return u32(votes & u64((1 << min(static_int("qd.simt.subgroup.ballot_first_n", "n", n, 0), 32)) - 1))


def ballot_full_subgroup(predicate: Any) -> Any:
    """Deprecated: use `ballot`."""
    deprecated("subgroup.ballot_full_subgroup", "subgroup.ballot")
    return ballot(predicate)


def lanemask_eq(lane_id: Any) -> Any:
    """A u32 with the bit of that lane."""
    return u32(1) << lane_number(lane_id)


def lanemask_lt(lane_id: Any) -> Any:
    """A u32 with the bits of the lanes below that one."""
    return lanemask_eq(lane_id) - u32(1)


def lanemask_le(lane_id: Any) -> Any:
    """A u32 with the bits of that lane and those below it."""
    return lanemask_lt(lane_id) | lanemask_eq(lane_id)


def lanemask_gt(lane_id: Any) -> Any:
    """A u32 with the bits of the lanes above that one."""
    return ~lanemask_le(lane_id)


def lanemask_ge(lane_id: Any) -> Any:
    """A u32 with the bits of that lane and those above it."""
    return ~lanemask_lt(lane_id)


# ---------------------------------------------------------------- votes, reductions, scans and sorting


def _both_forms(name: str, doc: str, run: _Function) -> tuple[_Function, _Function]:
    """The function for a whole subgroup and its `_tiled` form. They have the parameters that follow `run`'s team."""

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

    return define(name, doc), define(f"{name}_tiled", f"As `{name}`, in each tile of 2**log2_size lanes.", "log2_size")


def _reduce(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    doc = f"The lanes' values combined by {suffix}, in lane 0."
    return _both_forms(f"reduce_{suffix}", doc, lambda lanes, value: lanes.reduce(value, monoid.combine))


def _reduce_all(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    def run(lanes: Team, value: Any) -> Any:
        return lanes.shuffle(lanes.reduce(value, monoid.combine), 0)

    return _both_forms(f"reduce_all_{suffix}", f"The lanes' values combined by {suffix}, in every lane.", run)


def _segmented(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    def run(lanes: Team, value: Any, head_flag: Any) -> Any:
        return lanes.segmented_scan(value, monoid.combine, head_flag)

    doc = f"As `inclusive_{suffix}`, starting afresh in each lane whose `head_flag` is not zero."
    return _both_forms(f"segmented_reduce_{suffix}", doc, run)


def _inclusive(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    doc = f"The values up to and including this lane's, combined by {suffix}."
    return _both_forms(f"inclusive_{suffix}", doc, lambda lanes, value: lanes.scan(value, monoid.combine))


def _exclusive(suffix: str, monoid: Monoid) -> tuple[_Function, _Function]:
    def run(lanes: Team, value: Any) -> Any:
        return lanes.exclusive_scan(value, monoid.combine, monoid.identity(value))

    doc = f"The values before this lane's, combined by {suffix}. Lane 0 gets the identity."
    return _both_forms(f"exclusive_{suffix}", doc, run)


all_true, all_true_tiled = _both_forms(
    "all_true",
    "1 if no lane's predicate is zero, and else 0.",
    lambda lanes, predicate: i32(lanes.ballot(~is_nonzero(predicate)) == 0),
)
any_true, any_true_tiled = _both_forms(
    "any_true",
    "1 if some lane's predicate is not zero, and else 0.",
    lambda lanes, predicate: i32(lanes.ballot(predicate) != 0),
)
all_equal, all_equal_tiled = _both_forms(
    "all_equal",
    "1 if all lanes' values are equal by `==`, and else 0.",
    lambda lanes, value: i32(lanes.all_equal(value)),
)
bitonic_sort_kv, bitonic_sort_kv_tiled = _both_forms(
    "bitonic_sort_kv",
    "This lane's (key, value) once the lanes' pairs are in ascending order. Values break ties between keys.",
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
