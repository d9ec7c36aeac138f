"""The warp functions under CUDA's names. A warp is 32 consecutive threads on every backend, whatever its subgroups.

The parameter `mask` has a bit set for each lane that takes part. Only votes and matches read it: `sync` and the
shuffles work on the whole warp.
"""

from typing import Any

from quadrants._lang.dtypes import f32, i32, u32
from quadrants._lang.functions import cast, select
from quadrants._lang.places import declare
from quadrants.simt._support import counting, is_nonzero
from quadrants.simt._teams import Team, lane_number, team

__all__ = [
    "active_mask",
    "all_nonzero",
    "any_nonzero",
    "ballot",
    "match_all",
    "match_any",
    "shfl_down_f32",
    "shfl_down_i32",
    "shfl_sync_f32",
    "shfl_sync_i32",
    "shfl_up_f32",
    "shfl_up_i32",
    "shfl_xor_i32",
    "sync",
    "unique",
]


def _warp(name: str) -> Team:
    # A warp has 2**5 lanes.
    return team(f"qd.simt.warp.{name}", 5)


def _votes(name: str, mask: Any, predicate: Any) -> Any:
    return u32(_warp(name).ballot(predicate)) & cast(mask, u32)


def ballot(predicate: Any) -> Any:
    """Returns a u32 in which bit `i` is set if the predicate of lane `i` is not zero."""
    return u32(_warp("ballot").ballot(predicate))


def active_mask() -> Any:
    """Returns a u32 with a bit set for each lane that is executing this call."""
    return u32(_warp("active_mask").ballot(True))


def sync(mask: Any) -> None:
    """Waits for the other lanes of the warp. What any lane wrote before this barrier, all can read after it."""
    _warp("sync").sync()


def all_nonzero(mask: Any, predicate: Any) -> Any:
    """Returns 1 if the predicate is non-zero in every lane of `mask`, and otherwise 0."""
    return i32(_votes("all_nonzero", mask, ~is_nonzero(predicate)) == 0)


def any_nonzero(mask: Any, predicate: Any) -> Any:
    """Returns 1 if the predicate is non-zero in some lane of `mask`, and otherwise 0."""
    return i32(_votes("any_nonzero", mask, predicate) != 0)


def unique(mask: Any, predicate: Any) -> Any:
    """Returns 1 if the predicates of the lanes in `mask` are all zero or all non-zero, and otherwise 0."""
    return all_nonzero(mask, predicate) | i32(any_nonzero(mask, predicate) == 0)


def match_any(mask: Any, value: Any) -> Any:
    """Returns a u32 with a bit set for each lane of `mask` whose value equals this lane's."""
    warp, matches = _warp("match_any"), declare("matches", u32(0))
    with counting(0, warp.size) as lane:
        matches.store(matches.load() | u32(warp.shuffle(value, lane) == value) << lane)
    return matches.load() & _votes("match_any", mask, True)


def match_all(mask: Any, val: Any) -> Any:
    """Returns `mask` if the values of all its lanes are equal, and otherwise 0."""
    return select(match_any(mask, val) == _votes("match_all", mask, True), cast(mask, u32), u32(0))


def shfl_sync_i32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of lane `offset`, as an i32."""
    return _warp("shfl_sync_i32").shuffle(cast(val, i32), offset)


def shfl_sync_f32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of lane `offset`, as an f32."""
    return _warp("shfl_sync_f32").shuffle(cast(val, f32), offset)


def shfl_up_i32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of the lane that is `offset` lower, as an i32, or this lane's own if there is no such lane."""
    return _warp("shfl_up_i32").shift(cast(val, i32), -lane_number(offset))


def shfl_up_f32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of the lane that is `offset` lower, as an f32, or this lane's own if there is no such lane."""
    return _warp("shfl_up_f32").shift(cast(val, f32), -lane_number(offset))


def shfl_down_i32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of the lane that is `offset` higher, as an i32, or this lane's own if there is no such lane."""
    return _warp("shfl_down_i32").shift(cast(val, i32), lane_number(offset))


def shfl_down_f32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of the lane that is `offset` higher, as an f32, or this lane's own if there is no such lane."""
    return _warp("shfl_down_f32").shift(cast(val, f32), lane_number(offset))


def shfl_xor_i32(mask: Any, val: Any, offset: Any) -> Any:
    """Returns the `val` of the lane whose number is this lane's XOR `offset`, as an i32."""
    warp = _warp("shfl_xor_i32")
    return warp.shuffle(cast(val, i32), warp.lane ^ lane_number(offset))
