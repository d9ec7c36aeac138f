"""Works out which entries of a vector or matrix an index, a slice or a swizzle names, for both values and places."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from quadrants._errors import QuadrantsIndexError, QuadrantsSyntaxError, QuadrantsTypeError, also, with_article
from quadrants._lang import arithmetic
from quadrants._lang.promotion import to_index
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import Container, Scalar, constant, describe
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.types import i32, unsigned

Shape = tuple[int, ...]
Index = tuple[Any, ...]  # Each item is an int, or a runtime i32 that is known to be in range.

_SWIZZLES = ("xyzw", "rgba", "stpq")


class Part(NamedTuple):
    """A selection of the entries of a vector or matrix, such as `m[0, :]` or `v.xy`."""

    shape: Shape  # () for one entry.
    locate: Callable[[Index], Index]  # From an index of the part to one of the whole.

    @property
    def indices(self) -> tuple[Index, ...]:
        """The indices that the part's entries have in the whole."""
        return tuple(map(self.locate, indices_of(self.shape)))


_EntryOutOfRange = also(QuadrantsIndexError, QuadrantsSyntaxError)  # Upstream raises the second.


def indices_of(shape: Shape) -> Iterator[Index]:
    return itertools.product(*map(range, shape))


def describe_shape(shape: Shape) -> str:
    return f"a vector of {shape[0]}" if len(shape) == 1 else with_article(f"{shape[0]}x{shape[1]} matrix")


def subscript(shape: Shape, key: Any, clamps: bool = False) -> Part:
    """Returns the part that `key` selects. If `clamps`, an index that is out of range names the nearest entry."""
    keys = tuple(key) if isinstance(key, (tuple, list, Container)) else (key,)  # type: ignore[arg-type]
    # In Python, but not in a kernel, `m[i]` is a row.
    if len(keys) == 1 and len(shape) == 2 and not state.trace:
        keys += (slice(None),)
    if len(keys) != len(shape):
        hint = " For a row, write m[i, :]." if len(keys) < len(shape) else ""
        raise QuadrantsIndexError(f"Expected {len(shape)} indices for {describe_shape(shape)}, got {len(keys)}.{hint}")
    axes = [_range(key, n) if isinstance(key, slice) else _index(key, n, clamps) for key, n in zip(keys, shape)]

    def locate(index: Index) -> Index:
        given = iter(index)
        return tuple(axis.start + axis.step * next(given) if isinstance(axis, range) else axis for axis in axes)

    return Part(tuple(len(axis) for axis in axes if isinstance(axis, range)), locate)


def _range(key: slice, extent: int) -> range:
    bounds = [constant(bound) for bound in (key.start, key.stop, key.step)]
    if any(isinstance(bound, Scalar) for bound in bounds):
        raise QuadrantsSyntaxError("The bounds of a slice must be known at compile time.")
    chosen = range(extent)[slice(*bounds)]
    if not chosen:
        raise QuadrantsIndexError(f"This slice of an axis of {extent} is empty.")
    return chosen


def _index(key: Any, extent: int, clamps: bool) -> Any:
    """Checks one index, and returns it as an int or as a runtime i32 that is in range."""
    if clamps:
        key = arithmetic.maximum(arithmetic.minimum(Scalar(to_index(key)), extent - 1), 0)
    key = constant(key)
    if isinstance(key, Scalar):
        trace, node = tracing(), to_index(key)
        b = trace.b
        # As an unsigned number, a negative index is too large, so one comparison checks both ends.
        wide = b.cast(node, unsigned(max(node.type.bits, 32)))
        if trace.config.checks_bounds or trace.target.name == "python":
            trace.check(b(ops.LT, wide, extent), "Index ", node, f" is out of bounds for an axis of {extent} entries.")
        return Scalar(clamped(node, extent))
    if not isinstance(key, (int, np.integer)):
        raise QuadrantsTypeError(f"An index must be an integer, not {describe(key)}.")
    if not (0 if state.trace else -extent) <= key < extent:
        hint = " In a kernel, indices do not count from the end." if key < 0 and state.trace else ""
        raise _EntryOutOfRange(f"Index {key} is out of bounds for an axis of {extent} entries.{hint}")
    return int(key) % extent


def clamped(index: Node, extent: int) -> Node:
    """Returns an index as an i32 below `extent`. This is cheap, and keeps a bad index from overwriting the stack."""
    b = tracing().b
    return b.cast(b(ops.MIN, b.cast(index, unsigned(max(index.type.bits, 32))), extent - 1), i32)


def swizzle(shape: Shape, name: str) -> Part | None:
    """Returns the part that a swizzle such as `.xy` selects, or None if `name` is not a swizzle."""
    letters = next((letters for letters in _SWIZZLES if set(name) <= set(letters)), None)
    if letters is None or len(name) > 4:
        return None
    chosen = [letters.index(letter) for letter in name]
    if max(chosen) >= shape[0] or shape[1:] not in ((), (1,)):
        raise QuadrantsSyntaxError(f"There is no `.{name}` in {describe_shape(shape)}.")

    def locate(index: Index) -> Index:
        (k,) = index or (0,)
        # For a runtime `k`, the sum computes `chosen[k]`, since only one comparison is true.
        row = chosen[k] if type(k) is int else sum((k == n) * entry for n, entry in enumerate(chosen))
        return (row,) if len(shape) == 1 else (row, 0)

    return Part((len(chosen),) if len(chosen) > 1 else (), locate)
