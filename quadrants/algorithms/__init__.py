"""Reductions, scans, selection and sorting of whole arrays.

Each function has two forms under one name. A call from Python passes only the arrays. A call in a kernel also passes a
scratch array and a count, so that the algorithm's loops become part of that kernel and nothing returns to the host.
"""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any

from quadrants._errors import QuadrantsRuntimeError, QuadrantsSyntaxError
from quadrants._lang import functions
from quadrants._lang.trace import state
from quadrants._storage.foreign import array_and_form
from quadrants.algorithms import _in_kernel, _on_host
from quadrants_codegen.ir.types import i32

__all__ = [
    "PrefixSumExecutor",
    "exclusive_scan_add",
    "exclusive_scan_max",
    "exclusive_scan_min",
    "exclusive_scan_scratch_slots",
    "parallel_sort",
    "reduce_add",
    "reduce_by_key_add",
    "reduce_by_key_scratch_slots",
    "reduce_max",
    "reduce_min",
    "reduce_scratch_slots",
    "select",
    "select_scratch_slots",
    "sort",
    "sort_scratch_slots",
]

_Function = Callable[..., Any]


def _algorithm(name: str, summary: str, in_kernel: _Function, on_host: _Function) -> _Function:
    """Returns the public function `name`, which calls `in_kernel` during tracing and `on_host` from Python."""
    signatures = {form: inspect.signature(form) for form in (in_kernel, on_host)}
    kernel_usage, host_usage = (f"{name}({', '.join(signature.parameters)})" for signature in signatures.values())
    usage = f"From Python, it is called as {host_usage}; in a kernel, as {kernel_usage}."

    def algorithm(*args: Any, **kwargs: Any) -> Any:
        form = in_kernel if state.trace else on_host
        try:
            signatures[form].bind(*args, **kwargs)
        except TypeError as error:
            kind = QuadrantsSyntaxError if state.trace else TypeError
            raise kind(f"qd.algorithms.{name}: {error}. {usage}") from None
        return form(*args, **kwargs)

    algorithm.__name__ = algorithm.__qualname__ = name
    algorithm.__doc__ = f"{summary}\n\n{usage}"
    algorithm.__signature__ = signatures[in_kernel]  # type: ignore[attr-defined]
    return algorithm


def _reduction_or_scan(family: str, suffix: str, summary: str, in_kernel: _Function, on_host: _Function) -> _Function:
    """Returns the public function `<family>_<suffix>`, such as `reduce_add`. The suffix names the operation."""
    name = f"{family}_{suffix}"

    def typed(arr: Any, out: Any, scratch: Any, n: Any, dtype: Any, log256_max_n: Any) -> None:
        in_kernel(_in_kernel.ArgumentChecker(name, log256_max_n), _on_host.MONOIDS[suffix], arr, out, scratch, n, dtype)

    return _algorithm(name, summary, typed, functools.partial(on_host, suffix))


_NOUNS = {"add": "sum", "min": "minimum", "max": "maximum"}
_REDUCE = "Computes the {} of the elements of `arr`. From Python it returns the result; a kernel finds it in `out[0]`."
_SCAN = "Sets each `out[i]` to the {} of `arr[:i]`. From Python, a call without `out` scans `arr` in place."
reduce_add, reduce_min, reduce_max = (
    _reduction_or_scan("reduce", suffix, _REDUCE.format(noun), _in_kernel.reduce, _on_host.reduce)
    for suffix, noun in _NOUNS.items()
)
exclusive_scan_add, exclusive_scan_min, exclusive_scan_max = (
    _reduction_or_scan("exclusive_scan", suffix, _SCAN.format(noun), _in_kernel.scan, _on_host.exclusive_scan)
    for suffix, noun in _NOUNS.items()
)
select = _algorithm(
    "select",
    "Copies the elements of `arr` whose flags are not zero to the start of `out`, in order. From Python it returns "
    "their number; a kernel finds that in `num_out[0]`.",
    _in_kernel.select,
    _on_host.select,
)
sort = _algorithm(
    "sort",
    "Sorts `keys` in place, in ascending order, and moves any `values` with them. Equal keys keep their order. With "
    "`end_bit`, only that many low bits of each key are compared.",
    _in_kernel.sort,
    _on_host.sort,
)
reduce_by_key_add = _algorithm(
    "reduce_by_key_add",
    "For each run of equal neighbouring keys, writes the key to `keys_out` and the sum of the run's values to "
    "`values_out`. From Python it returns the number of runs; a kernel finds that in `num_runs[0]`.",
    _in_kernel.reduce_by_key_add,
    _on_host.reduce_by_key_add,
)


# ---------------------------------------------------------------- sizes of scratch arrays, which match upstream's


def _tree_cells(n: Any, log256_max_n: int | None) -> Any:
    """Returns the number of inner nodes, apart from the root, of a tree with `n` leaves and 256 children to a node.

    The tree has `log256_max_n` levels, or as many as `n` needs if that is None. `n` may be a runtime value.
    """
    if log256_max_n is not None:
        _in_kernel.check_depth(log256_max_n)
    elif isinstance(n, int) and n > 256**_in_kernel.MAX_LOG256:
        raise ValueError(f"{n:,} elements need a log256_max_n that exceeds the maximum of {_in_kernel.MAX_LOG256}.")
    total: Any = 0
    for _ in range((_in_kernel.MAX_LOG256 if log256_max_n is None else log256_max_n) - 1):
        is_needed = n > 256 if log256_max_n is None else True
        n = -(-n // 256)
        total += functions.select(is_needed, n, 0)
    return total


def reduce_scratch_slots(n: Any, log256_max_n: int | None = None) -> Any:
    """Returns the length that `scratch` should have for a reduction of up to `n` elements."""
    return functions.max(_tree_cells(n, log256_max_n), 1)


def exclusive_scan_scratch_slots(n: Any, log256_max_n: int | None = None) -> Any:
    """Returns the length that `scratch` should have for a scan of up to `n` elements."""
    return reduce_scratch_slots(n, log256_max_n)


def select_scratch_slots(n: Any) -> Any:
    """Returns the length that `scratch` should have for `select` on up to `n` elements."""
    return functions.max(n, 0) + reduce_scratch_slots(n)


def reduce_by_key_scratch_slots(n: Any) -> Any:
    """Returns the length that `scratch` should have for `reduce_by_key_add` on up to `n` elements."""
    return functions.max(n + _tree_cells(n, None), 1)


def sort_scratch_slots(n: Any, log256_max_n: int | None = None) -> Any:
    """Returns the length that `scratch` should have for `sort` on up to `n` elements."""
    # Upstream has 256 counts, one for each digit, for every 256 keys.
    counts = -(-n // 256) * 256
    return functions.max(counts + _tree_cells(counts, log256_max_n), 1)


# ---------------------------------------------------------------- deprecated


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"qd.algorithms.{old} is deprecated. Use qd.algorithms.{new} instead.", DeprecationWarning, 3)


def parallel_sort(keys: Any, values: Any = None) -> None:
    """Sorts `keys` in place, and moves `values` with them. Deprecated: use `sort`."""
    _deprecated("parallel_sort", "sort")
    _on_host.sort(keys, values)


class PrefixSumExecutor:
    """An inclusive prefix sum over `length` elements of type i32. Deprecated: use `exclusive_scan_add`."""

    def __init__(self, length: int) -> None:
        _deprecated("PrefixSumExecutor", "exclusive_scan_add")
        self._length = operator.index(length)

    def run(self, input_arr: Any) -> None:
        """Replaces each of the first `length` elements by the sum of the elements up to and including that one."""
        length = _on_host.length_of("PrefixSumExecutor", "input_arr", input_arr)
        found = array_and_form(input_arr, 0)
        if found is None or found[1].type is not i32:
            raise QuadrantsRuntimeError("Only qd.i32 type is supported for prefix sum.")
        if length < self._length:
            raise QuadrantsRuntimeError(f"This executor sums {self._length} elements, but `input_arr` has {length}.")
        _on_host.inclusive_sum(input_arr, self._length)
