"""The algorithms as a kernel calls them, with upstream's parameters.

Each fits its chunks to the scratch array that it is given, so `log256_max_n` is checked but has no further effect.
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
from quadrants.algorithms import _overlaps, _radix, _sweeps
from quadrants.algorithms._crews import Crews
from quadrants.algorithms._sweeps import Operation, Sink, Totals
from quadrants.simt._support import ADD, Monoid, static_int, when
from quadrants_codegen.ir.types import u1

DEEPEST = 4


def check_depth(log256_max_n: int) -> None:
    if log256_max_n > DEEPEST:
        raise ValueError(f"log256_max_n={log256_max_n} exceeds the maximum of {DEEPEST}, which suits any array.")


class Call:
    """Checks the arguments of one call."""

    def __init__(self, name: str, log256_max_n: Any = 1) -> None:
        self.user = f"qd.algorithms.{name}"
        if tracing(self.user).depth:
            raise QuadrantsSyntaxError(
                f"{self.user} has parallel loops of its own, so it must be called at the top level of a kernel, "
                "outside every runtime loop and branch."
            )
        check_depth(static_int(self.user, "log256_max_n", log256_max_n, 1))

    def refuse(self, cause: str) -> QuadrantsTypeError:
        return QuadrantsTypeError(f"{self.user}: {cause}.")

    def elements(self, name: str, array: Any) -> Any:
        """An array of one axis, indexed from 0 whatever its offset."""
        if isinstance(array := unwrap(array), (Storage, StructNdarray)):
            array = tracing().view_of(array)
        if not isinstance(array, (ArrayView, StructArrayView, StructField)):
            raise self.refuse(f"`{name}` must be an array, not {describe(array)}")
        if len(array.shape) != 1:
            raise self.refuse(f"`{name}` must have one axis, not {len(array.shape)}")
        return replace(array, _offset=None) if isinstance(array, ArrayView) else array

    def scalars(self, name: str, array: Any, dtype: Any = None) -> Any:
        array = self.elements(name, array)
        if not isinstance(array, ArrayView) or array.element_shape:
            raise self.refuse(f"`{name}` must hold scalars")
        if dtype is not None and array.dtype is not PUBLIC[scalar_type(dtype)]:
            raise self.refuse(f"`{name}` must hold {PUBLIC[scalar_type(dtype)]}, not {array.dtype}")
        return array

    def numbers(self, name: str, array: Any, dtype: Any = None) -> Any:
        array = self.scalars(name, array, dtype)
        if array.dtype._type is u1:
            raise self.refuse(f"`{name}` must hold integers or floats, not bools")
        return array

    def scratch(self, array: Any, bits: int = 32) -> Any:
        array = self.numbers("scratch", array)
        if array.dtype._type.is_float or array.dtype._type.bits < bits:
            raise self.refuse(f"`scratch` must hold u{bits}, not {array.dtype}")
        return array

    def count(self, n: Any) -> Any:
        """A number, or an array of no axes that holds one."""
        return i32(Scalar(to_index(n[None] if is_array(n) else n)))


def _operation(monoid: Monoid, array: Any) -> Operation:
    return Operation(monoid.combine, monoid.identity(array.dtype(0)))


def reduce(call: Call, monoid: Monoid, arr: Any, out: Any, scratch: Any, n: Any, dtype: Any) -> None:
    arr = call.numbers("arr", arr, dtype)
    out, scratch = call.numbers("out", out, arr.dtype), call.scratch(scratch, max(arr.dtype._type.bits, 32))
    _sweeps.reduce(arr.__getitem__, call.count(n), _operation(monoid, arr), scratch, lambda x: out.__setitem__(0, x))


class _Prefixes(Sink):
    def __init__(self, out: Any, monoid: Monoid, is_inclusive: bool) -> None:
        self.out, self.monoid, self.is_inclusive = out, monoid, is_inclusive

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        self.out[k] = self.monoid.combine(before, value) if self.is_inclusive else before


def scan(
    call: Call, monoid: Monoid, arr: Any, out: Any, scratch: Any, n: Any, dtype: Any, is_inclusive: bool = False
) -> None:
    arr = call.numbers("arr", arr, dtype)
    out, scratch = call.numbers("out", out, arr.dtype), call.scratch(scratch, max(arr.dtype._type.bits, 32))
    _sweeps.scan(arr.__getitem__, call.count(n), _operation(monoid, arr), scratch, _Prefixes(out, monoid, is_inclusive))


class _Selection(Sink):
    def __init__(self, arr: Any, out: Any, num_out: Any) -> None:
        self.arr, self.out, self.num_out = arr, out, num_out

    def prepare(self, crews: Crews, carry: Any, totals: Totals, chunk: Any) -> Any:
        """Where the chunk's part of the output ends, if one thread writes it all."""
        return carry + totals.load(chunk) if crews.is_solo else None

    def put(self, k: Any, before: Any, value: Any, prepared: Any) -> None:
        # A processor cannot predict the flags. So it copies every element, and the next one overwrites a rejected one.
        with when(value if prepared is None else before < prepared):
            self.out[before] = self.arr[k]

    def finish(self, total: Any) -> None:
        self.num_out[0] = total


def select(arr: Any, flags: Any, out: Any, num_out: Any, scratch: Any, n: Any, log256_max_n: Any) -> None:
    call = Call("select", log256_max_n)
    flags = call.scalars("flags", flags)
    sink = _Selection(call.elements("arr", arr), call.elements("out", out), call.numbers("num_out", num_out))
    _sweeps.scan(
        lambda k: i32(flags[k] != 0), call.count(n), Operation(ADD.combine, i32(0)), call.scratch(scratch), sink
    )


def _join_runs(earlier: Any, later: Any) -> Any:
    """Of pairs: how many runs begin in a range, and the sum since the last of those beginnings."""
    return earlier[0] + later[0], arithmetic.select(later[0] > 0, later[1], earlier[1] + later[1])


class _Runs(Sink):
    def __init__(self, keys: Any, values: Any, keys_out: Any, values_out: Any, num_runs: Any, n: Any) -> None:
        self.keys, self.values, self.keys_out, self.values_out = keys, values, keys_out, values_out
        self.num_runs, self.n = num_runs, n

    def element(self, k: Any) -> Any:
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
    call = Call("reduce_by_key_add", log256_max_n)
    keys, values, n = call.scalars("keys_in", keys_in), call.numbers("values_in", values_in, value_dtype), call.count(n)
    outputs = call.scalars("keys_out", keys_out, keys.dtype), call.numbers("values_out", values_out, values.dtype)
    runs = _Runs(keys, values, *outputs, call.numbers("num_runs", num_runs), n)
    operation = Operation(_join_runs, (i32(0), cast(0, values.dtype)), commutes=False)
    _sweeps.scan(runs.element, n, operation, call.scratch(scratch), runs)


def route_of(call: Call, keys: Any, tmp_keys: Any, values: Any, tmp_values: Any, key_dtype: Any) -> _radix.Route:
    keys = call.numbers("keys", keys, key_dtype)
    pairs = [(keys, call.numbers("tmp_keys", tmp_keys, keys.dtype))]
    if values is not None:
        values = call.elements("values", values)
        pairs.append((values, call.elements("tmp_values", tmp_values)))
        if isinstance(values, ArrayView) and getattr(pairs[1][1], "dtype", None) is not values.dtype:
            raise call.refuse(f"`tmp_values` must hold {values.dtype}, as `values` does")
    return _radix.Route(*pairs)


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
    call = Call("sort", log256_max_n)
    if unwrap(keys) is unwrap(tmp_keys) or (has_values and unwrap(values) is unwrap(tmp_values)):
        raise call.refuse("`tmp_keys` and `tmp_values` must be other arrays than `keys` and `values`")
    route = route_of(call, keys, tmp_keys, values if has_values else None, tmp_values, key_dtype)
    n, scratch = call.count(n), call.scratch(scratch)
    results, spares = {"keys": keys}, {"tmp_keys": tmp_keys}
    if has_values:
        results["values"], spares["tmp_values"] = values, tmp_values
    for result, spare in itertools.product(results, spares):  # Each pass reads one side and writes the other.
        pair = call.elements(result, results[result]), call.elements(spare, spares[spare])
        _overlaps.check_distinct_at_launch(*pair, n, f"{call.user}: `{spare}` must be another array than `{result}`.")
    digits = _radix.digits(static_int(call.user, "end_bit", end_bit, 1, route.keys.dtype._type.bits))
    for shift, mask in digits:
        _radix.sort_by_digit(route, n, scratch, shift, mask)
        route = route.reversed()
    if len(digits) % 2:
        _radix.copy(route, n)
