"""The runtime's own kernels, which fill and copy large arrays.

On a GPU, they spare the contents a trip through the host. On the host, they are faster than NumPy.
"""

import functools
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

_MOST_UNROLLED = 16  # The most cells that one iteration copies.
# The cells that one iteration copies if a copy would otherwise be a scatter of single cells.
_GROUP = 4


def copy_elements(target: NDArray, source: NDArray) -> None:
    """Copies each element of `source` to the same index of `target`, and converts it. This is a kernel."""
    # The tuple hides the arrays' annotations from mypy, and leaves no trace in the IR.
    arrays: Any = target, source
    for index in grouped(target):
        arrays[0][index] = cast(arrays[1][index], target.dtype)


class _CopyLoop(NamedTuple):
    """The loop nest of a copy. Strides and offsets count cells."""

    extents: tuple[int, ...]
    target_strides: tuple[int, ...]
    source_strides: tuple[int, ...]
    # The offsets in the target and in the source of each cell that one iteration copies.
    offsets: tuple[tuple[int, int], ...]

    @property
    def vectorises(self) -> bool:
        """Whether neighbouring iterations write without gaps, and read cells that lie close together."""
        written = {to for to, _ in self.offsets}
        return written.issuperset(range(self.target_strides[-1])) and self.source_strides[-1] <= _MOST_UNROLLED


def copy_cells(target: NDArray, source: NDArray, loop: Template, target_step: i32, source_step: i32) -> None:  # type: ignore[valid-type]
    """Copies between two flat arrays, along the loop nest `loop`.

    Constant strides let the vectoriser move the entries of several elements at once. Where it cannot, LLVM would turn
    constant strides into scatters and gathers, which take several times as long as scalar moves. In that case the last
    strides are the runtime values `target_step` and `source_step`.
    """
    arrays: Any = target, source
    copy: Any = loop
    for index in grouped(ndrange(*copy.extents)):
        to = index.dot(copy.target_strides if static(copy.vectorises) else (*copy.target_strides[:-1], target_step))
        at = index.dot(copy.source_strides if static(copy.vectorises) else (*copy.source_strides[:-1], source_step))
        cells = [arrays[1][at + offsets[1]] for offsets in static(copy.offsets)]
        for k in static(range(len(copy.offsets))):
            arrays[0][to + copy.offsets[k][0]] = cast(cells[k], target.dtype)


@functools.cache
def _kernel(function: Callable[..., None]) -> Kernel:
    return Kernel(function)


def launch_unobserved(function: Callable[..., None], *args: Any) -> None:
    """Launches `function` as a kernel that observers do not see, so that every backend dumps the same launches."""
    watching = observers.is_watching.set(False)
    try:
        _kernel(function)(*args)
    finally:
        observers.is_watching.reset(watching)


def _launch_unrecorded(function: Callable[..., None], *args: Any) -> None:
    """Launches `function` as a kernel that neither observers nor tapes see."""
    intercepting = _hooks.interceptor.set(None)
    try:
        launch_unobserved(function, *args)
    finally:
        _hooks.interceptor.reset(intercepting)


def copy_on_device(target: DeviceArray, source: Array) -> bool:
    """Copies `source` into `target` with a kernel, and returns whether the device could run that kernel."""
    try:
        _launch_unrecorded(copy_elements, storage_over(target), storage_over(source))
    except QuadrantsUnsupportedError:  # The device can hold this dtype, but not compute with it.
        return False
    return True


def copy_on_host(target: HostArray[Any], source: HostArray[Any], axes: tuple[CopyAxis, ...]) -> None:
    """Copies the flat array `source` into the flat array `target` with a kernel. The strides of `axes` count cells."""
    loop = _copy_loop(axes)
    extent, target_stride, source_stride = axes[-1]
    if len(loop.offsets) == 1 and not loop.vectorises and extent > _MOST_UNROLLED:
        # LLVM scatters single cells whatever their stride, so an iteration takes a group of them.
        groups, rest = divmod(extent, _GROUP)
        over_groups = CopyAxis(groups, target_stride * _GROUP, source_stride * _GROUP)
        within_group = CopyAxis(_GROUP, target_stride, source_stride)
        _launch(target, source, _copy_loop((*axes[:-1], over_groups, within_group)))
        if rest:
            done = extent - rest
            remainder = _copy_loop((*axes[:-1], CopyAxis(rest, target_stride, source_stride)))
            _launch(target[done * target_stride :], source[done * source_stride :], remainder)
    else:
        _launch(target, source, loop)


def _launch(target: Array, source: Array, loop: _CopyLoop) -> None:
    _launch_unrecorded(copy_cells, target, source, loop, loop.target_strides[-1], loop.source_strides[-1])


@functools.lru_cache(maxsize=256)
def _copy_loop(axes: tuple[CopyAxis, ...]) -> _CopyLoop:
    """Returns the loop nest for a copy along `axes`, with the shortest axes unrolled so that vectors are long."""
    looped, unrolled = list(axes), list[CopyAxis]()
    # The axes sort by their extents. The longest always remains a loop.
    for axis in sorted(axes)[:-1]:
        if math.prod(each.extent for each in [axis, *unrolled]) <= _MOST_UNROLLED:
            looped.remove(axis)
            unrolled.append(axis)
    offsets = [(0, 0)]
    for extent, target_stride, source_stride in unrolled:
        offsets = [
            (in_target + k * target_stride, in_source + k * source_stride)
            for in_target, in_source in offsets
            for k in range(extent)
        ]
    extents, target_strides, source_strides = zip(*looped)
    return _CopyLoop(extents, target_strides, source_strides, tuple(sorted(offsets)))
