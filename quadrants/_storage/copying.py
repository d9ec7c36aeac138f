"""Copies between arrays on the host, whatever their strides.

NumPy calls its inner loop once for each run along the innermost axis, which takes ten times as long as the copy itself
if that axis is a vector's. So a large copy is first put in a form with long runs. A kernel is faster still, and has
the pool's threads, but it is compiled only for a copy that has already taken NumPy about as long as compiling will.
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

LEAST_REARRANGED = 1 << 13  # Scalars. NumPy copies fewer in the time that rearranging them takes.
LEAST_FOR_KERNEL = 1 << 18  # Scalars in one copy,
KERNEL_AFTER = 1 << 26  # and in all copies of that form so far.

_THREADS_TO_BEAT_MEMCPY = 4  # One thread of a kernel moves contiguous bytes at a half or a third of its speed.
_LONGEST_PEELED = 4  # An innermost axis of this length is looped over in Python.
_TILE_BYTES = 16 << 10  # A repeated element is copied from a tile that stays in the first cache.


class CopyAxis(NamedTuple):
    """An axis of a copy, with the stride of each array along it."""

    extent: int
    target: int
    source: int


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """As `np.copyto` without a check of the dtypes. The source is broadcast, and may overlap the target."""
    if target.size < LEAST_REARRANGED:
        np.copyto(target, source, "unsafe")
        return
    if source.shape != target.shape:  # It is converted once, and not at each repetition.
        source = np.broadcast_to(source.astype(target.dtype), target.shape)
    elif share_memory(target, source):
        source = source.copy()
    axes = _merged_axes(target, source)
    shape, target_strides, source_strides = zip(*axes)
    target, source = as_strided(target, shape, target_strides), as_strided(source, shape, source_strides)
    if target.dtype == source.dtype:  # Types of one size then share a kernel.
        target, source = target.view(f"u{target.itemsize}"), source.view(f"u{source.itemsize}")
    is_repeated = axes[0].source == 0 and target.flags.c_contiguous
    is_memcpy = is_repeated or (
        target.dtype == source.dtype and target.flags.c_contiguous and source.flags.c_contiguous
    )
    if _suits_kernel(target, source) and _has_earned_kernel(target, source, axes, is_memcpy):
        scaled = tuple(CopyAxis(n, t // target.itemsize, s // source.itemsize) for n, t, s in axes)
        Services.copy_on_host(_span(target), _span(source), scaled)
    elif is_repeated:
        _repeat(target, source[0])
    else:
        _copy_runs(target, source)


def _merged_axes(target: NDArray[Any], source: NDArray[Any]) -> tuple[CopyAxis, ...]:
    """As few as describe the copy, in the order of the target's memory."""
    given = (axis for axis in map(CopyAxis, target.shape, target.strides, source.strides) if axis.extent > 1)
    axes: list[CopyAxis] = []
    for extent, to, of in sorted(given, key=lambda axis: -abs(axis.target)):
        continues = bool(axes) and axes[-1][1:] == (extent * to, extent * of)
        axes.append(CopyAxis(extent * axes.pop().extent if continues else extent, to, of))
    return tuple(axes)


def _repeat(target: NDArray[Any], element: NDArray[Any]) -> None:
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
    """Whether a kernel can reach both arrays by 32-bit offsets, and would convert exactly as NumPy does."""
    kinds = {target.dtype.kind, source.dtype.kind}
    converts_alike = kinds <= {"i", "u"} or {target.dtype.char, source.dtype.char} == {"f", "d"}
    if target.size < LEAST_FOR_KERNEL or not converts_alike or not target.flags.writeable:
        return False
    return all(
        array.flags.aligned and array.dtype.isnative and min(array.strides) >= 0 and _length(array) < 2**31
        for array in (target, source)
    )


def _has_earned_kernel(target: NDArray[Any], source: NDArray[Any], axes: tuple[CopyAxis, ...], is_memcpy: bool) -> bool:
    session = _session.active
    if not session or session.config.arch is not HOST or state.trace:
        return False
    history = _history(weakref.ref(session), target.dtype, source.dtype, axes)
    history.scalars += target.size
    return history.scalars > KERNEL_AFTER and (history.threads >= _THREADS_TO_BEAT_MEMCPY or not is_memcpy)


@dataclass
class _CopyHistory:
    threads: int
    scalars: int = 0


@functools.lru_cache(maxsize=1024)
def _history(*form: object) -> _CopyHistory:
    """That of one form of copy, in one session."""
    limit = _session.config().cpu_max_num_threads
    return _CopyHistory(limit if limit > 0 else usable_cores())


def _length(array: NDArray[Any]) -> int:
    return byte_span(array)[1] // array.itemsize


def _span(array: NDArray[Any]) -> NDArray[Any]:
    """Every cell from its first to its last, with those that lie between its own."""
    return as_strided(array, (_length(array),), (array.itemsize,))
