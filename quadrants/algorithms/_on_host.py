"""The algorithms as Python calls them: on whole arrays, with scratch memory that lasts for the call."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants import _hooks
from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError
from quadrants._lang.annotations import Template
from quadrants._lang.dtypes import PUBLIC, i32, u32, u64
from quadrants._lang.iteration import static
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.values import describe
from quadrants._runtime.kernel import kernel
from quadrants._storage.base import Storage
from quadrants._storage.factories import ndarray
from quadrants._storage.foreign import array_and_form
from quadrants._storage.tensor import Tensor, unwrap
from quadrants.algorithms import _in_kernel, _overlaps, _radix
from quadrants.algorithms._crews import MOST_CHUNKS, MOST_ELEMENTS
from quadrants.algorithms._in_kernel import Call
from quadrants.simt._support import ADD, MAX, MIN

MONOIDS = {"add": ADD, "min": MIN, "max": MAX}
_KEYS_FOR_A_CHUNK = 1 << 15  # A sort's chunks are long, since each has a count for every digit.

# Annotations of kernels, which a type checker would misread.
_Static: Any = Template
_Int: Any = i32


class _BadArgument(QuadrantsRuntimeError, ValueError):
    pass


def length_of(user: str, name: str, array: Any) -> int:
    if not _overlaps.holds_structs(array) and array_and_form(array, 0) is None:
        raise QuadrantsRuntimeTypeError(f"qd.algorithms.{user}: `{name}` must be an array, not {describe(array)}.")
    shape = tuple(array.shape if hasattr(array, "shape") else np.shape(array))
    if len(shape) != 1 or shape[0] > MOST_ELEMENTS:
        cause = f"`{name}` must have one axis, of at most {MOST_ELEMENTS:,} elements, not shape {shape}"
        raise _BadArgument(f"qd.algorithms.{user}: {cause}.")
    return int(shape[0])


def _common_length(user: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> int:
    """Outputs may be longer."""
    lengths = {name: length_of(user, name, array) for name, array in (inputs | outputs).items()}
    (first, n), *others = lengths.items()
    for name, length in others:
        if length < n or (length > n and name in inputs):
            raise _BadArgument(f"qd.algorithms.{user}: `{first}` has {n} elements, but `{name}` has {length}.")
    return n


def _refuse_overlaps(user: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    for name, output in outputs.items():
        if _overlaps.overlaps_itself(output):
            raise _BadArgument(f"qd.algorithms.{user}: the elements of `{name}` must not share memory with each other.")
        for other_name, other in (inputs | outputs).items():
            if other_name != name and _overlaps.overlap(output, other):
                raise _BadArgument(f"qd.algorithms.{user}: `{name}` must not share memory with `{other_name}`.")


def _totals() -> Any:
    return ndarray(u64, 2 * MOST_CHUNKS)


def _like(user: str, name: str, array: Any, length: int, companions: Sequence[bool] = ()) -> Any:
    found = None if _overlaps.holds_structs(array) else array_and_form(array, 0)
    if found is None:
        raise QuadrantsRuntimeTypeError(f"qd.algorithms.{user}: `{name}` must hold scalars, not structs.")
    type, element = PUBLIC[found[1].type], found[1].element_shape
    return ndarray(MatrixType(element, type) if element else type, length, *companions)


def _spare(name: str, array: Any, length: int) -> Any:
    """A sort moves the elements through it, so under a tape or in forward mode it needs their derivatives too."""
    is_ours = isinstance(storage := unwrap(array), Storage)
    has = (storage.has_grad(), storage.has_dual()) if is_ours else (getattr(array, "requires_grad", False),)
    return _like("sort", name, array, length, has if _hooks.intercepting else ())


@kernel
def _reduce(suffix: _Static, arr: Tensor, out: Tensor, scratch: Tensor, n: _Int) -> None:
    _in_kernel.reduce(Call(static("reduce_" + suffix)), MONOIDS[suffix], arr, out, scratch, n, None)


def reduce(suffix: str, arr: Any) -> Any:
    n = length_of(f"reduce_{suffix}", "arr", arr)
    out = _like(f"reduce_{suffix}", "arr", arr, 1)
    _reduce(suffix, arr, out, _totals(), n)
    return out[0]


@kernel
def _scan(suffix: _Static, is_inclusive: _Static, arr: Tensor, out: Tensor, scratch: Tensor, n: _Int) -> None:
    call = Call(static("exclusive_scan_" + suffix))
    _in_kernel.scan(call, MONOIDS[suffix], arr, out, scratch, n, None, is_inclusive)


def exclusive_scan(suffix: str, arr: Any, out: Any = None) -> None:
    user = f"exclusive_scan_{suffix}"
    out = arr if out is None else out
    if _overlaps.are_same(arr, out):
        _refuse_overlaps(user, {}, {"arr": arr})
    else:
        _refuse_overlaps(user, {"arr": arr}, {"out": out})
    _scan(suffix, False, arr, out, _totals(), _common_length(user, {"arr": arr}, {"out": out}))


def inclusive_sum(arr: Any, n: int) -> None:
    _refuse_overlaps("PrefixSumExecutor", {}, {"input_arr": arr})
    _scan("add", True, arr, arr, _totals(), n)


@kernel
def _select(arr: Tensor, flags: Tensor, out: Tensor, count: Tensor, scratch: Tensor, n: _Int) -> None:
    _in_kernel.select(arr, flags, out, count, scratch, n, 4)


def select(arr: Any, flags: Any, out: Any) -> int:
    arrays = {"arr": arr, "flags": flags}, {"out": out}
    n, count = _common_length("select", *arrays), ndarray(i32, 1)
    _refuse_overlaps("select", *arrays)
    _select(arr, flags, out, count, _totals(), n)
    return int(count[0])


@kernel
def _reduce_by_key(
    keys_in: Tensor, values_in: Tensor, keys_out: Tensor, values_out: Tensor, count: Tensor, scratch: Tensor, n: _Int
) -> None:
    _in_kernel.reduce_by_key_add(keys_in, values_in, keys_out, values_out, count, scratch, n, None, 4)


def reduce_by_key_add(keys_in: Any, values_in: Any, keys_out: Any, values_out: Any) -> int:
    arrays = {"keys_in": keys_in, "values_in": values_in}, {"keys_out": keys_out, "values_out": values_out}
    n, count = _common_length("reduce_by_key_add", *arrays), ndarray(i32, 1)
    _refuse_overlaps("reduce_by_key_add", *arrays)
    _reduce_by_key(keys_in, values_in, keys_out, values_out, count, _totals(), n)
    return int(count[0])


def _route(keys: Any, tmp_keys: Any, values: Any, tmp_values: Any) -> _radix.Route:
    return _in_kernel.route_of(Call("sort"), keys, tmp_keys, values, tmp_values, None)


@kernel
def _sort_by_digit(
    keys: Tensor,
    tmp_keys: Tensor,
    values: Tensor,
    tmp_values: Tensor,
    has_values: _Static,
    counts: Tensor,
    n: _Int,
    shift: _Int,
    mask: _Int,
) -> None:
    route = _route(keys, tmp_keys, values if static(has_values) else None, tmp_values)
    _radix.sort_by_digit(route, n, counts, shift, mask)


@kernel
def _rearrange(array: Tensor, spare: Tensor, order: Tensor) -> None:
    elements = static(Call("sort").elements("values", array))
    for k in range(order.shape[0]):
        spare[k] = elements[order[k]]
    for k in range(order.shape[0]):
        elements[k] = spare[k]


def _sort_structs(keys: Any, values: Any, n: int, end_bit: int | None) -> None:
    """The keys may be a member of the structs."""
    members = [member for member in _overlaps.leaves_of(values) if not _overlaps.are_same(member, keys)]
    for member in members:
        _refuse_overlaps("sort", {"keys": keys}, {"values": member})
    order = ndarray(i32, n)
    order.from_numpy(np.arange(n, dtype=np.int32))
    sort(keys, order, end_bit)
    for member in members:
        # A vector or matrix in a record array has axes of its own, and each of its entries is moved by itself.
        for entry in np.ndindex(member.shape[1:]):
            column = member[(slice(None), *entry)] if entry else member
            _rearrange(column, _spare("values", column, n), order)


def sort(keys: Any, values: Any = None, end_bit: int | None = None) -> None:
    arrays = {"keys": keys}, {} if values is None else {"values": values}
    n = _common_length("sort", *arrays)
    if _overlaps.holds_structs(values):
        return _sort_structs(keys, values, n, end_bit)
    _refuse_overlaps("sort", *arrays)
    tmp_keys = _spare("keys", keys, max(n, 1))
    width = tmp_keys.dtype._type.bits
    if not 0 < (bits := width if end_bit is None else operator.index(end_bit)) <= width:
        raise _BadArgument(f"qd.algorithms.sort: end_bit must be from 1 to {width}, not {end_bit}.")
    here, there = (
        (keys, keys if values is None else values),
        (tmp_keys, tmp_keys if values is None else _spare("values", values, max(n, 1))),
    )
    counts = ndarray(u32, _radix.DIGITS * min(MOST_CHUNKS, n // _KEYS_FOR_A_CHUNK + 2))
    digits = _radix.digits(bits)
    for shift, mask in digits + [(0, 0)] * (len(digits) % 2):  # A pass on no bits brings the result home.
        _sort_by_digit(here[0], there[0], here[1], there[1], values is not None, counts, n, shift, mask)
        here, there = there, here
