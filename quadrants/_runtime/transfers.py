"""The kernels that fill and copy large arrays.

On a GPU they keep the contents from crossing to the host. On the host they are faster than NumPy.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray as HostArray

from quadrants import _hooks
from quadrants._devices.base import Array, DeviceArray
from quadrants._errors import QuadrantsUnsupportedError
from quadrants._lang.annotations import NDArray, Template
from quadrants._lang.dtypes import i32
from quadrants._lang.functions import cast
from quadrants._lang.iteration import grouped, ndrange, static
from quadrants._runtime import observers
from quadrants._runtime.kernel import Kernel
from quadrants._storage.copying import CopyAxis
from quadrants._storage.layout_mapping import storage_over

_MOST_UNROLLED = 16  # Cells that one iteration copies.
_GROUP = 4


def copy_elements(target: NDArray, source: NDArray) -> None:
    arrays: Any = target, source
    for index in grouped(target):
        arrays[0][index] = cast(arrays[1][index], target.dtype)


class _CopyLoop(NamedTuple):
    """A copy as a loop. Strides and offsets count cells, and each pair has the target's first."""

    extents: tuple[int, ...]
    target_strides: tuple[int, ...]
    source_strides: tuple[int, ...]
    offsets: tuple[tuple[int, int], ...]  # Of the cells that one iteration copies.

    @property
    def suits_lanes(self) -> bool:
        """Whether neighbouring iterations write without gaps, and read cells that lie close together."""
        written = {to for to, _ in self.offsets}
        return written.issuperset(range(self.target_strides[-1])) and self.source_strides[-1] <= _MOST_UNROLLED


def copy_cells(target: NDArray, source: NDArray, loop: Template, target_step: i32, source_step: i32) -> None:  # type: ignore[valid-type]
    """Constant strides let the vectoriser move the entries of several elements at once.

    Where it cannot, LLVM would turn them into scatters and gathers, which take several times as long as scalar moves.
    There the last strides come with the launch.
    """
    arrays: Any = target, source
    plan: Any = loop
    for index in grouped(ndrange(*plan.extents)):
        to = index.dot(plan.target_strides if static(plan.suits_lanes) else (*plan.target_strides[:-1], target_step))
        of = index.dot(plan.source_strides if static(plan.suits_lanes) else (*plan.source_strides[:-1], source_step))
        cells = [arrays[1][of + offsets[1]] for offsets in static(plan.offsets)]
        for k in static(range(len(plan.offsets))):
            arrays[0][to + plan.offsets[k][0]] = cast(cells[k], target.dtype)


@functools.cache
def _kernel(function: Callable[..., None]) -> Kernel:
    return Kernel(function)


def launch_unobserved(function: Callable[..., None], *args: Any) -> None:
    """Dumps leave it out, and so have the same launches on every backend."""
    watching = observers.is_watching.set(False)
    try:
        _kernel(function)(*args)
    finally:
        observers.is_watching.reset(watching)


def _launch_unrecorded(function: Callable[..., None], *args: Any) -> None:
    """A tape leaves it out too."""
    intercepting = _hooks.interceptor.set(None)
    try:
        launch_unobserved(function, *args)
    finally:
        _hooks.interceptor.reset(intercepting)


def copy_on_device(target: DeviceArray, source: Array) -> bool:
    try:
        _launch_unrecorded(copy_elements, storage_over(target), storage_over(source))
    except QuadrantsUnsupportedError:  # The device can hold this dtype, but not compute with it.
        return False
    return True


def copy_on_host(target: HostArray[Any], source: HostArray[Any], axes: tuple[CopyAxis, ...]) -> None:
    """Both arrays are flat, and the strides of `axes` count their cells."""
    loop, (extent, to, of) = _copy_loop(axes), axes[-1]
    if len(loop.offsets) == 1 and not loop.suits_lanes and extent > _MOST_UNROLLED:
        # LLVM scatters single cells whatever their stride, so an iteration takes a group of them.
        groups, rest = divmod(extent, _GROUP)
        _launch(
            target,
            source,
            _copy_loop((*axes[:-1], CopyAxis(groups, to * _GROUP, of * _GROUP), CopyAxis(_GROUP, to, of))),
        )
        if rest:
            done = extent - rest
            _launch(target[done * to :], source[done * of :], _copy_loop((*axes[:-1], CopyAxis(rest, to, of))))
    else:
        _launch(target, source, loop)


def _launch(target: Array, source: Array, loop: _CopyLoop) -> None:
    _launch_unrecorded(copy_cells, target, source, loop, loop.target_strides[-1], loop.source_strides[-1])


@functools.lru_cache(maxsize=256)
def _copy_loop(axes: tuple[CopyAxis, ...]) -> _CopyLoop:
    """The shortest axes are unrolled, so that lanes run along a long one."""
    looped, unrolled = list(axes), list[CopyAxis]()
    for axis in sorted(axes)[:-1]:
        if math.prod(each.extent for each in [axis, *unrolled]) <= _MOST_UNROLLED:
            looped.remove(axis)
            unrolled.append(axis)
    steps = itertools.product(*([(k * to, k * of) for k in range(extent)] for extent, to, of in unrolled))
    offsets = sorted((sum(to for to, _ in step), sum(of for _, of in step)) for step in steps)
    extents, target_strides, source_strides = zip(*looped)
    return _CopyLoop(extents, target_strides, source_strides, tuple(offsets))
