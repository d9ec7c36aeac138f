"""Finds whether the arrays of one call share memory. It compares addresses, so it sees through views and wrappers."""

import itertools
from typing import Any

import numpy as np

from quadrants._devices.aliasing import are_same_view, share_memory
from quadrants._devices.base import Array, may_overlap_itself
from quadrants._lang.arrays import ArrayView
from quadrants._lang.promotion import to_node
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar
from quadrants._storage.foreign import array_and_form
from quadrants._storage.struct_storage import StructStorage
from quadrants_codegen.gpu.target import GpuTarget
from quadrants_codegen.ir.nodes import word_of


def overlap(first: Any, second: Any) -> bool:
    """Returns whether two arrays share any memory."""
    return any(itertools.starmap(share_memory, itertools.product(_memory_of(first), _memory_of(second))))


def overlaps_itself(array: Any) -> bool:
    """Returns whether two indices may name one element, as in a PyTorch tensor that was expanded."""
    return any(map(may_overlap_itself, _memory_of(array)))


def are_same(first: Any, second: Any) -> bool:
    """Returns whether each index names the same element in both arrays."""
    ours, theirs = (None if holds_structs(array) else array_and_form(array, 0) for array in (first, second))
    if ours is None or theirs is None:
        return first is second
    return are_same_view(ours[0], theirs[0]) and ours[1].mapping == theirs[1].mapping


def holds_structs(array: Any) -> bool:
    return isinstance(array, StructStorage) or (isinstance(array, np.ndarray) and bool(array.dtype.names))


def leaves_of(array: Any) -> list[Any]:
    """Returns an array for each member of an array of structs, with nested structs flattened, or else `[array]`."""
    if isinstance(array, StructStorage):
        return array._member_fields()
    return [leaf for name in array.dtype.names for leaf in leaves_of(array[name])] if holds_structs(array) else [array]


def _memory_of(array: Any) -> list[Array]:
    return [found[0] for leaf in leaves_of(array) if (found := array_and_form(leaf, 0))]


def check_distinct_at_launch(first: Any, second: Any, n: Any, message: str) -> None:
    """Emits a check that two arrays start at different addresses, unless `n` is at most 1.

    Two parameters of a kernel may turn out to be one array, which is known only at the launch. A kernel that can fail
    makes the host wait for a GPU, so on a GPU the check is emitted only under `debug=True`.
    """
    trace = tracing()
    if isinstance(trace.target, GpuTarget) and not trace.config.debug:
        return
    if isinstance(first, ArrayView) and isinstance(second, ArrayView):
        ours, theirs = (Scalar(word_of("address", array._buffer)) for array in (first, second))
        trace.check(to_node((ours != theirs) | (n <= 1)), message)
