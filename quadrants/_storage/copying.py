"""Fast copies between arrays on the host, whatever their strides.

NumPy calls its inner loop once for each run along the innermost axis. If that axis is a short vector's, the calls take
ten times as long as the copy itself, so a large copy is first rearranged into long runs. A kernel is faster still, and
uses all workers. It is compiled only for a kind of copy that has already taken NumPy about as long as compiling will.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from quadrants import _session
from quadrants._config import HOST
from quadrants._devices.aliasing import share_memory
from quadrants._devices.base import byte_span
from quadrants._devices.cores import usable_cores
from quadrants._lang.trace import state
from quadrants._services import Services

LEAST_REARRANGED = 1 << 13  # NumPy copies fewer scalars in the time that rearranging the copy takes.
LEAST_FOR_KERNEL = 1 << 18  # A copy of fewer scalars never uses a kernel.
KERNEL_AFTER = 1 << 26  # A kernel is compiled once copies with the same dtypes and axes have moved this many scalars.

_WORKERS_TO_BEAT_MEMCPY = 4  # One worker moves contiguous bytes at a half or a third of the speed of `memcpy`.
_LONGEST_PEELED = 4  # An innermost axis of at most this length is looped over in Python.
_TILE_BYTES = 16 << 10  # A repeated element is copied from a tile that stays in the L1 cache.


class CopyAxis(NamedTuple):
    """An axis of a copy, with the stride of each array along it."""

    extent: int
    target: int
    source: int


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies like `np.copyto`, without a check of the dtypes. The source is broadcast, and may overlap the target."""
    if target.size < LEAST_REARRANGED:
        np.copyto(target, source, "unsafe")
        return
    if source.shape != target.shape:  # The source is converted once here, and not at each repetition.
        source = np.broadcast_to(source.astype(target.dtype), target.shape)
    elif share_memory(target, source):
        source = source.copy()
    axes = _merged_axes(target, source)
    shape, target_strides, source_strides = zip(*axes)
    target, source = as_strided(target, shape, target_strides), as_strided(source, shape, source_strides)
    if target.dtype == source.dtype:  # As unsigned integers, all types of one size share a kernel.
        target, source = target.view(f"u{target.itemsize}"), source.view(f"u{source.itemsize}")
    # A stride of 0 means that the source was broadcast along the outermost axis, as in a fill.
    is_repeated = axes[0].source == 0 and target.flags.c_contiguous
    is_memcpy = is_repeated or (
        target.dtype == source.dtype and target.flags.c_contiguous and source.flags.c_contiguous
    )
    if _suits_kernel(target, source) and _kernel_pays(target, source, axes, is_memcpy):
        scaled = tuple(CopyAxis(n, t // target.itemsize, s // source.itemsize) for n, t, s in axes)
        Services.copy_on_host(_span(target), _span(source), scaled)
    elif is_repeated:
        _repeat(target, source[0])
    else:
        _copy_runs(target, source)


def _merged_axes(target: NDArray[Any], source: NDArray[Any]) -> tuple[CopyAxis, ...]:
    """Returns the fewest axes that describe the copy, in the order of the target's memory.

    Two axes merge if, in both arrays, the outer one's stride is the whole length of the inner one.
    """
    given = (axis for axis in map(CopyAxis, target.shape, target.strides, source.strides) if axis.extent > 1)
    axes: list[CopyAxis] = []
    for extent, target_stride, source_stride in sorted(given, key=lambda axis: -abs(axis.target)):
        if axes and (axes[-1].target, axes[-1].source) == (extent * target_stride, extent * source_stride):
            extent *= axes.pop().extent
        axes.append(CopyAxis(extent, target_stride, source_stride))
    return tuple(axes)


def _repeat(target: NDArray[Any], element: NDArray[Any]) -> None:
    """Fills a contiguous array with copies of `element` along its first axis, a whole tile of them at a time."""
    count = min(len(target), _TILE_BYTES // element.nbytes)
    if count < 2:
        _copy_runs(target, np.broadcast_to(element, target.shape))
        return
    cells, pattern = target.reshape(-1), element.astype(target.dtype).tobytes()
    if not any(pattern):
        cells.view(np.uint8).fill(0)  # This is `memset`.
        return
    tile = np.frombuffer(pattern * count, target.dtype)
    whole = target.size - target.size % tile.size
    cells[:whole].reshape(-1, tile.size)[...] = tile
    cells[whole:] = tile[: target.size - whole]


def _copy_runs(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies with NumPy, after removing a short innermost axis.

    Either each run along that axis becomes one item, or Python loops over the axis.
    """
    extent, size = target.shape[-1], target.itemsize
    is_run = target.dtype == source.dtype and target.strides[-1] == source.strides[-1] == size
    if target.ndim > 1 and is_run and (extent > _LONGEST_PEELED or extent * size in (2, 4, 8, 16)):
        item = f"V{extent * size}"  # NumPy moves each run as one item, and has special loops for those sizes.
        _copy_runs(target.view(item)[..., 0], source.view(item)[..., 0])
    elif target.ndim > 1 and extent <= _LONGEST_PEELED:
        for entry in range(extent):
            _copy_runs(target[..., entry], source[..., entry])
    else:
        np.copyto(target, source, "unsafe")


def _suits_kernel(target: NDArray[Any], source: NDArray[Any]) -> bool:
    """Returns whether the copy is large, and a kernel can do it with 32-bit offsets and exactly NumPy's conversion."""
    kinds = {target.dtype.kind, source.dtype.kind}
    converts_alike = kinds <= {"i", "u"} or {target.dtype.char, source.dtype.char} == {"f", "d"}
    if target.size < LEAST_FOR_KERNEL or not converts_alike or not target.flags.writeable:
        return False
    return all(
        array.flags.aligned and array.dtype.isnative and min(array.strides) >= 0 and _length(array) < 2**31
        for array in (target, source)
    )


def _kernel_pays(target: NDArray[Any], source: NDArray[Any], axes: tuple[CopyAxis, ...], is_memcpy: bool) -> bool:
    """Counts this copy, and returns whether copies of its kind have by now moved enough to repay a kernel."""
    session = _session.active
    if not session or session.config.arch is not HOST or state.trace:
        return False
    history = _history(weakref.ref(session), target.dtype, source.dtype, axes)
    history.scalars += target.size
    return history.scalars > KERNEL_AFTER and (history.workers >= _WORKERS_TO_BEAT_MEMCPY or not is_memcpy)


@dataclass
class _CopyHistory:
    """The number of scalars that one kind of copy has moved, and the workers that a kernel would have."""

    workers: int
    scalars: int = 0


@functools.lru_cache(maxsize=1024)
def _history(*key: object) -> _CopyHistory:
    """Returns the history for a key, which consists of the session, the two dtypes and the axes."""
    limit = _session.config().cpu_max_num_threads
    return _CopyHistory(limit if limit > 0 else usable_cores())


def _length(array: NDArray[Any]) -> int:
    """Returns the length of the array's `_span`."""
    return byte_span(array)[1] // array.itemsize


def _span(array: NDArray[Any]) -> NDArray[Any]:
    """Returns a flat view of the memory from the array's first cell to its last, including any gaps."""
    return as_strided(array, (_length(array),), (array.itemsize,))
