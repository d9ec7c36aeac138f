"""The forms of the algorithms that Python calls.

Each checks its arrays, allocates scratch memory for the call, and launches a kernel that uses the in-kernel form.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants import _hooks
from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError, also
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
from quadrants.algorithms._in_kernel import ArgumentChecker
from quadrants.algorithms._sections import MAX_ELEMENTS, MAX_SECTIONS
from quadrants.simt._support import ADD, MAX, MIN

MONOIDS = {"add": ADD, "min": MIN, "max": MAX}
_KEYS_PER_SECTION = 1 << 15  # A sort's sections are long, since each needs a count for every digit.

# These annotate kernels' parameters. They are typed as Any, since a type checker would misread them.
_Static: Any = Template
_Int: Any = i32

_BadArgument = also(QuadrantsRuntimeError, ValueError, pickles_whole=True)


def length_of(user: str, name: str, array: Any) -> int:
    """Returns the length of an array of one axis. `user` and `name` are the function and the parameter, for errors."""
    if not _overlaps.holds_structs(array) and array_and_form(array, 0) is None:
        raise QuadrantsRuntimeTypeError(f"qd.algorithms.{user}: `{name}` must be an array, not {describe(array)}.")
    shape = tuple(array.shape if hasattr(array, "shape") else np.shape(array))
    if len(shape) != 1 or shape[0] > MAX_ELEMENTS:
        cause = f"`{name}` must have one axis, of at most {MAX_ELEMENTS:,} elements, not shape {shape}"
        raise _BadArgument(f"qd.algorithms.{user}: {cause}.")
    return int(shape[0])


def _common_length(user: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> int:
    """Returns the length that all the inputs must have. The outputs must be at least as long."""
    lengths = {name: length_of(user, name, array) for name, array in (inputs | outputs).items()}
    (first, n), *others = lengths.items()
    for name, length in others:
        if length < n or (length > n and name in inputs):
            raise _BadArgument(f"qd.algorithms.{user}: `{first}` has {n} elements, but `{name}` has {length}.")
    return n


def _refuse_overlaps(user: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    """Raises if an output shares memory with itself, with an input or with another output."""
    for name, output in outputs.items():
        if _overlaps.overlaps_itself(output):
            raise _BadArgument(f"qd.algorithms.{user}: the elements of `{name}` must not share memory with each other.")
        for other_name, other in (inputs | outputs).items():
            if other_name != name and _overlaps.overlap(output, other):
                raise _BadArgument(f"qd.algorithms.{user}: `{name}` must not share memory with `{other_name}`.")


def _allocate_totals() -> Any:
    """Returns a scratch array with room for the totals of the largest number of sections."""
    # The largest total is the pair that `reduce_by_key_add` sums.
    return ndarray(u64, 2 * MAX_SECTIONS)


def _allocate_like(user: str, name: str, array: Any, length: int, companions: Sequence[bool] = ()) -> Any:
    """Returns a new ndarray with the element type of `array`. `companions` says whether it has a grad and a dual."""
    found = None if _overlaps.holds_structs(array) else array_and_form(array, 0)
    if found is None:
        raise QuadrantsRuntimeTypeError(f"qd.algorithms.{user}: `{name}` must hold scalars, not structs.")
    type, element = PUBLIC[found[1].type], found[1].element_shape
    return ndarray(MatrixType(element, type) if element else type, length, *companions)


def _sort_temporary(name: str, array: Any, length: int) -> Any:
    """Returns the temporary array through which a sort moves `array`.

    Under a tape or in forward mode, the derivatives move too, so the result has a grad or a dual if `array` has one.
    """
    storage = unwrap(array)
    if not _hooks.intercepting:
        companions = []
    elif isinstance(storage, Storage):
        companions = [storage.has_grad(), storage.has_dual()]
    else:
        companions = [getattr(array, "requires_grad", False)]
    return _allocate_like("sort", name, array, length, companions)


@kernel
def _reduce(suffix: _Static, arr: Tensor, out: Tensor, scratch: Tensor, n: _Int) -> None:
    _in_kernel.reduce(ArgumentChecker(static("reduce_" + suffix)), MONOIDS[suffix], arr, out, scratch, n, None)


def reduce(suffix: str, arr: Any) -> Any:
    n = length_of(f"reduce_{suffix}", "arr", arr)
    out = _allocate_like(f"reduce_{suffix}", "arr", arr, 1)
    _reduce(suffix, arr, out, _allocate_totals(), n)
    return out[0]


@kernel
def _scan(suffix: _Static, is_inclusive: _Static, arr: Tensor, out: Tensor, scratch: Tensor, n: _Int) -> None:
    checker = ArgumentChecker(static("exclusive_scan_" + suffix))
    _in_kernel.scan(checker, MONOIDS[suffix], arr, out, scratch, n, None, is_inclusive)


def exclusive_scan(suffix: str, arr: Any, out: Any = None) -> None:
    user = f"exclusive_scan_{suffix}"
    out = arr if out is None else out
    if _overlaps.are_same(arr, out):
        _refuse_overlaps(user, {}, {"arr": arr})
    else:
        _refuse_overlaps(user, {"arr": arr}, {"out": out})
    _scan(suffix, False, arr, out, _allocate_totals(), _common_length(user, {"arr": arr}, {"out": out}))


def inclusive_sum(arr: Any, n: int) -> None:
    _refuse_overlaps("PrefixSumExecutor", {}, {"input_arr": arr})
    _scan("add", True, arr, arr, _allocate_totals(), n)


@kernel
def _select(arr: Tensor, flags: Tensor, out: Tensor, count: Tensor, scratch: Tensor, n: _Int) -> None:
    _in_kernel.select(arr, flags, out, count, scratch, n, 4)


def select(arr: Any, flags: Any, out: Any) -> int:
    arrays = {"arr": arr, "flags": flags}, {"out": out}
    n, count = _common_length("select", *arrays), ndarray(i32, 1)
    _refuse_overlaps("select", *arrays)
    _select(arr, flags, out, count, _allocate_totals(), n)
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
    _reduce_by_key(keys_in, values_in, keys_out, values_out, count, _allocate_totals(), n)
    return int(count[0])


def _sort_arrays(keys: Any, tmp_keys: Any, values: Any, tmp_values: Any) -> _radix.SortArrays:
    return _in_kernel.sort_arrays(ArgumentChecker("sort"), keys, tmp_keys, values, tmp_values, None)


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
    arrays = _sort_arrays(keys, tmp_keys, values if static(has_values) else None, tmp_values)
    _radix.sort_by_digit(arrays, n, counts, shift, mask)


@kernel
def _rearrange(array: Tensor, spare: Tensor, order: Tensor) -> None:
    """Permutes `array` in place, so that element `k` becomes the old `array[order[k]]`. `spare` is overwritten."""
    elements = static(ArgumentChecker("sort").elements("values", array))
    for k in range(order.shape[0]):
        spare[k] = elements[order[k]]
    for k in range(order.shape[0]):
        elements[k] = spare[k]


def _sort_structs(keys: Any, values: Any, n: int, end_bit: int | None) -> None:
    """Sorts values that are structs, by sorting their indices with the keys and then permuting each member.

    The keys may themselves be a member of the structs, which the first step has then already moved.
    """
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
            _rearrange(column, _sort_temporary("values", column, n), order)


def sort(keys: Any, values: Any = None, end_bit: int | None = None) -> None:
    """Runs a radix sort with one launch for each digit, so that one compiled kernel serves every `end_bit`."""
    arrays = {"keys": keys}, {} if values is None else {"values": values}
    n = _common_length("sort", *arrays)
    if _overlaps.holds_structs(values):
        return _sort_structs(keys, values, n, end_bit)
    _refuse_overlaps("sort", *arrays)
    tmp_keys = _sort_temporary("keys", keys, max(n, 1))
    width = tmp_keys.dtype._type.bits
    if not 0 < (bits := width if end_bit is None else operator.index(end_bit)) <= width:
        raise _BadArgument(f"qd.algorithms.sort: end_bit must be from 1 to {width}, not {end_bit}.")
    if values is None:  # The kernel ignores its two arrays of values then.
        here, there = (keys, keys), (tmp_keys, tmp_keys)
    else:
        here, there = (keys, values), (tmp_keys, _sort_temporary("values", values, max(n, 1)))
    counts = ndarray(u32, _radix.DIGITS * min(MAX_SECTIONS, n // _KEYS_PER_SECTION + 2))
    digits = _radix.digits(bits)
    if len(digits) % 2:
        digits.append((0, 0))  # A pass on no bits only copies, which brings the result back to the caller's arrays.
    for shift, mask in digits:
        _sort_by_digit(here[0], there[0], here[1], there[1], values is not None, counts, n, shift, mask)
        here, there = there, here
