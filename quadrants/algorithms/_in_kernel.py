"""The forms of the algorithms that a kernel calls. Their parameters are the same as upstream's.

Each algorithm fits its number of sections to the scratch array that it is given, so `log256_max_n` is checked but has
no further effect.
"""

import itertools
from dataclasses import replace
from typing import Any

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.arrays import ArrayView
from quadrants._lang.dtypes import PUBLIC, i32, scalar_type
from quadrants._lang.functions import cast, max, min
from quadrants._lang.promotion import to_index
from quadrants._lang.struct_arrays import StructArrayView
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar, describe, is_array
from quadrants._storage.base import Storage
from quadrants._storage.struct_field import StructField
from quadrants._storage.struct_ndarray import StructNdarray
from quadrants._storage.tensor import unwrap
from quadrants.algorithms import _overlaps, _radix, _reduce_scan
from quadrants.algorithms._reduce_scan import AssociativeOp, ScanSink, SectionTotals
from quadrants.algorithms._sections import ArraySections
from quadrants.simt._support import ADD, Monoid, static_int, when
from quadrants_codegen.ir.types import u1

# 256**4 is more elements than an i32 can count.
MAX_LOG256 = 4


def check_depth(log256_max_n: int) -> None:
    if log256_max_n > MAX_LOG256:
        raise ValueError(f"log256_max_n={log256_max_n} exceeds the maximum of {MAX_LOG256}, which suits any array.")


def _from_zero(array: Any) -> Any:
    """Returns the kernel's view of an array without its offset. Anything that is no array is returned as it is."""
    if isinstance(array, StructField):
        return StructArrayView(array._name, array._struct_type, lambda member: _from_zero(array._members[member]))
    view = tracing().view_of(array) if isinstance(array, (Storage, StructNdarray)) else array
    return replace(view, _offset=None) if isinstance(view, ArrayView) else view


class ArgumentChecker:
    """Checks the arguments of one call of an algorithm in a kernel, and that the call is at the kernel's top level.

    Each check returns the argument in the form that the algorithm uses. `name` is the parameter's, for error messages.
    """

    def __init__(self, name: str, log256_max_n: Any = 1) -> None:
        self.user = f"qd.algorithms.{name}"
        if tracing(self.user).depth:
            raise QuadrantsSyntaxError(
                f"{self.user} has parallel loops of its own, so it must be called at the top level of a kernel, "
                "outside every runtime loop and branch."
            )
        check_depth(static_int(self.user, "log256_max_n", log256_max_n, 1))

    def error(self, cause: str) -> QuadrantsTypeError:
        return QuadrantsTypeError(f"{self.user}: {cause}.")

    def elements(self, name: str, array: Any) -> Any:
        """Returns an array of one axis and any element type.

        The result is indexed from 0, whatever the array's offset.
        """
        array = _from_zero(unwrap(array))
        if not isinstance(array, (ArrayView, StructArrayView)):
            raise self.error(f"`{name}` must be an array, not {describe(array)}")
        if len(array.shape) != 1:
            raise self.error(f"`{name}` must have one axis, not {len(array.shape)}")
        return array

    def scalars(self, name: str, array: Any, dtype: Any = None) -> Any:
        """Does the same as `elements`, and also requires scalar elements, of type `dtype` if that is given."""
        array = self.elements(name, array)
        if not isinstance(array, ArrayView) or array.element_shape:
            raise self.error(f"`{name}` must hold scalars")
        if dtype is not None and array.dtype is not PUBLIC[scalar_type(dtype)]:
            raise self.error(f"`{name}` must hold {PUBLIC[scalar_type(dtype)]}, not {array.dtype}")
        return array

    def numbers(self, name: str, array: Any, dtype: Any = None) -> Any:
        """Does the same as `scalars`, and also refuses bools."""
        array = self.scalars(name, array, dtype)
        if array.dtype._type is u1:
            raise self.error(f"`{name}` must hold integers or floats, not bools")
        return array

    def scratch(self, array: Any, bits: int = 32) -> Any:
        """Returns the scratch array, which must hold integers of at least `bits` bits."""
        array = self.numbers("scratch", array)
        if array.dtype._type.is_float or array.dtype._type.bits < bits:
            raise self.error(f"`scratch` must hold u{bits}, not {array.dtype}")
        return array

    def count(self, n: Any) -> Any:
        """Returns the number of elements as an i32. `n` is an integer, or an array of no axes that holds one."""
        return i32(Scalar(to_index(n[None] if is_array(n) else n)))


def _checked_arrays(checker: ArgumentChecker, arr: Any, out: Any, scratch: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """Returns the checked input, output and scratch array of a reduction or a scan."""
    arr = checker.numbers("arr", arr, dtype)
    out = checker.numbers("out", out, arr.dtype)
    return arr, out, checker.scratch(scratch, max(arr.dtype._type.bits, 32))


def _operation(monoid: Monoid, array: Any) -> AssociativeOp:
    return AssociativeOp(monoid.combine, monoid.identity(array.dtype(0)))


def reduce(checker: ArgumentChecker, monoid: Monoid, arr: Any, out: Any, scratch: Any, n: Any, dtype: Any) -> None:
    arr, out, scratch = _checked_arrays(checker, arr, out, scratch, dtype)
    n, operation = checker.count(n), _operation(monoid, arr)
    _reduce_scan.reduce(arr.__getitem__, n, operation, scratch, lambda total: out.__setitem__(0, total))


class _PrefixSink(ScanSink):
    """Stores the result of a plain scan: each element's exclusive or inclusive prefix."""

    def __init__(self, out: Any, monoid: Monoid, is_inclusive: bool) -> None:
        self.out, self.monoid, self.is_inclusive = out, monoid, is_inclusive

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        self.out[k] = self.monoid.combine(before, value) if self.is_inclusive else before


def scan(
    checker: ArgumentChecker,
    monoid: Monoid,
    arr: Any,
    out: Any,
    scratch: Any,
    n: Any,
    dtype: Any,
    is_inclusive: bool = False,
) -> None:
    arr, out, scratch = _checked_arrays(checker, arr, out, scratch, dtype)
    n, operation = checker.count(n), _operation(monoid, arr)
    _reduce_scan.scan(arr.__getitem__, n, operation, scratch, _PrefixSink(out, monoid, is_inclusive))


class _SelectionSink(ScanSink):
    """Stream compaction: the scan counts the flags, so each prefix is the output index of a selected element."""

    def __init__(self, arr: Any, out: Any, num_out: Any) -> None:
        self.arr, self.out, self.num_out = arr, out, num_out

    def prepare(self, sections: ArraySections, carry: Any, totals: SectionTotals, section: Any) -> Any:
        """Returns the index at which this section's output ends, or None if the block has several threads."""
        return carry + totals.load(section) if sections.is_one_thread else None

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        # A CPU cannot predict a branch on the flags. So a single thread copies every element that fits in its section's
        # output, and the next element overwrites a rejected one.
        with when(value if prepared is None else before < prepared):
            self.out[before] = self.arr[k]

    def finish(self, total: Any) -> None:
        self.num_out[0] = total


def select(arr: Any, flags: Any, out: Any, num_out: Any, scratch: Any, n: Any, log256_max_n: Any) -> None:
    checker = ArgumentChecker("select", log256_max_n)
    flags = checker.scalars("flags", flags)
    arr, out = checker.elements("arr", arr), checker.elements("out", out)
    sink = _SelectionSink(arr, out, checker.numbers("num_out", num_out))
    n, operation = checker.count(n), AssociativeOp(ADD.combine, i32(0))
    _reduce_scan.scan(lambda k: i32(flags[k] != 0), n, operation, checker.scratch(scratch), sink)


def _join_runs(earlier: Any, later: Any) -> Any:
    """Combines the summaries of two adjacent ranges of elements. This is the operator of a segmented sum.

    A summary is a pair: the number of runs that begin in the range, and the sum of the values from the last of those
    beginnings on.
    """
    return earlier[0] + later[0], arithmetic.select(later[0] > 0, later[1], earlier[1] + later[1])


class _RunSumSink(ScanSink):
    """The input and the output of the scan in `reduce_by_key_add`.

    The first element of each run writes the run's key, and the last element writes its sum.
    """

    def __init__(self, keys: Any, values: Any, keys_out: Any, values_out: Any, num_runs: Any, n: Any) -> None:
        self.keys, self.values, self.keys_out, self.values_out = keys, values, keys_out, values_out
        self.num_runs, self.n = num_runs, n

    def element(self, k: Any) -> Any:
        """Returns the summary of element `k` alone: 1 if it begins a run and otherwise 0, and its value."""
        return i32((k == 0) | (self.keys[max(k - 1, 0)] != self.keys[k])), self.values[k]

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        runs, total = _join_runs(before, value)
        with when(value[0]):
            self.keys_out[runs - 1] = self.keys[k]
        with when((k == self.n - 1) | (self.keys[min(k + 1, self.n - 1)] != self.keys[k])):
            self.values_out[runs - 1] = total

    def finish(self, total: Any) -> None:
        self.num_runs[0] = total[0]


def reduce_by_key_add(
    keys_in: Any,
    values_in: Any,
    keys_out: Any,
    values_out: Any,
    num_runs: Any,
    scratch: Any,
    n: Any,
    value_dtype: Any,
    log256_max_n: Any,
) -> None:
    checker = ArgumentChecker("reduce_by_key_add", log256_max_n)
    keys, values = checker.scalars("keys_in", keys_in), checker.numbers("values_in", values_in, value_dtype)
    n = checker.count(n)
    outputs = checker.scalars("keys_out", keys_out, keys.dtype), checker.numbers("values_out", values_out, values.dtype)
    runs = _RunSumSink(keys, values, *outputs, checker.numbers("num_runs", num_runs), n)
    operation = AssociativeOp(_join_runs, (i32(0), cast(0, values.dtype)), commutes=False)
    _reduce_scan.scan(runs.element, n, operation, checker.scratch(scratch), runs)


def sort_arrays(
    checker: ArgumentChecker, keys: Any, tmp_keys: Any, values: Any, tmp_values: Any, key_dtype: Any
) -> _radix.SortArrays:
    """Checks the keys, the values and their temporary arrays, and pairs them up. `values` may be None."""
    keys = checker.numbers("keys", keys, key_dtype)
    pairs = [(keys, checker.numbers("tmp_keys", tmp_keys, keys.dtype))]
    if values is not None:
        values = checker.elements("values", values)
        pairs.append((values, checker.elements("tmp_values", tmp_values)))
        if isinstance(values, ArrayView) and getattr(pairs[1][1], "dtype", None) is not values.dtype:
            raise checker.error(f"`tmp_values` must hold {values.dtype}, as `values` does")
    return _radix.SortArrays(*pairs)


def sort(
    keys: Any,
    tmp_keys: Any,
    values: Any,
    tmp_values: Any,
    scratch: Any,
    n: Any,
    key_dtype: Any,
    has_values: Any,
    end_bit: Any,
    log256_max_n: Any,
) -> None:
    """Emits a radix sort, whose passes move the elements back and forth between the arrays and their temporaries."""
    checker = ArgumentChecker("sort", log256_max_n)
    if unwrap(keys) is unwrap(tmp_keys) or (has_values and unwrap(values) is unwrap(tmp_values)):
        raise checker.error("`tmp_keys` and `tmp_values` must be other arrays than `keys` and `values`")
    arrays = sort_arrays(checker, keys, tmp_keys, values if has_values else None, tmp_values, key_dtype)
    n, scratch = checker.count(n), checker.scratch(scratch)
    results, spares = {"keys": keys}, {"tmp_keys": tmp_keys}
    if has_values:
        results["values"], spares["tmp_values"] = values, tmp_values
    for result, spare in itertools.product(results, spares):  # Each pass reads one side and writes the other.
        pair = checker.elements(result, results[result]), checker.elements(spare, spares[spare])
        message = f"{checker.user}: `{spare}` must be another array than `{result}`."
        _overlaps.check_distinct_at_launch(*pair, n, message)
    digits = _radix.digits(static_int(checker.user, "end_bit", end_bit, 1, arrays.keys.dtype._type.bits))
    for shift, mask in digits:
        _radix.sort_by_digit(arrays, n, scratch, shift, mask)
        arrays = arrays.reversed()
    # After an odd number of passes, the result lies in the temporary arrays.
    if len(digits) % 2:
        _radix.copy(arrays, n)
