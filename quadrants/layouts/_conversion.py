"""`qd.convert_layout`, and the kernel that copies from any layout to any other."""

import dataclasses
import math
from typing import Any, cast

from quadrants import _session
from quadrants._api.arrays import Tensor, wrap
from quadrants._errors import QuadrantsSyntaxError
from quadrants._frontend.func_definition import func
from quadrants._lang.annotations import Static
from quadrants._lang.arrays import ArrayView
from quadrants._lang.functions import min as smaller
from quadrants._lang.iteration import grouped, ndrange, static
from quadrants._lang.trace import state, tracing
from quadrants._runtime.kernel import kernel
from quadrants._storage.layout_mapping import allocate, layout_of, require_layout
from quadrants._storage.layouts import StorageLayout, StridedLayout, ceil_div, replaced
from quadrants._storage.wrapping import as_tensor
from quadrants.layouts._blocked import BlockedLayout
from quadrants_codegen.ir.attributes import Buffer, Space

_TILE_BYTES = 16 << 10  # Half of an L1 cache.


def convert_layout(tensor: Any, layout: StorageLayout, *, copy: bool = False) -> Tensor:
    """Returns a tensor with the same shape, dtype and values, in `layout`.

    The result is `tensor` itself if `tensor.storage.layout.can_preserve_storage_as(layout, rank)`, unless `copy` is
    set. Otherwise it is new storage of the same backend, whose padding is zero. `tensor` may also be any array that
    `qd.wrap` takes.
    """
    if state.trace:
        raise QuadrantsSyntaxError("qd.convert_layout allocates, so it cannot be called inside a kernel.")
    require_layout(layout)
    given = as_tensor(tensor)
    source, shape = given._impl, given.shape
    current = layout_of(source)
    if not copy and current.can_preserve_storage_as(layout, len(shape)):
        return cast(Tensor, given)
    result = wrap(allocate(source._type, source._element_shape, shape, layout, source._is_fixed, source._offset))
    # The two tiled copies are for the CPU's caches, and count indices from 0, so they cannot serve an offset.
    has_caches = _session.current().device.uses_host_memory and not source._offset
    crossed = _crossed_axes(current, layout, len(shape)) if has_caches else ()
    _convert(given, result, crossed, layout.block_shape if has_caches and type(layout) is BlockedLayout else ())
    return result


def _crossed_axes(source: StorageLayout, target: StorageLayout, rank: int) -> tuple[int, ...]:
    """Returns the contiguous axes of the source and of the target if the conversion is a transposition, or else ()."""
    if rank < 2 or not (isinstance(source, StridedLayout) and isinstance(target, StridedLayout)):
        return ()
    read, written = source.dim % rank, target.dim % rank
    return (read, written) if read != written else ()


@kernel
def _convert(source: Tensor, target: Tensor, crossed: Static, block_shape: Static) -> None:
    """Copies `source` to `target`: by a transposition, block by block, or element by element.

    `crossed` comes from `_crossed_axes`, and `block_shape` is the target's, or (). One kernel has all three ways, so
    that all backends' dumps agree on its name.
    """
    if static(crossed):
        _transpose(source, target, crossed[0], crossed[1])
    elif static(block_shape):
        _copy_into_blocks(source, target, block_shape)
    else:
        for index in grouped(target):
            target[index] = source[index]


def _local_tile(like: Any) -> ArrayView:
    """Returns the largest square local array of such elements in `_TILE_BYTES`. Its side is a power of two."""
    type, element_shape = like._buffer.type, like.element_shape
    side = 1 << math.isqrt(max(_TILE_BYTES // (type.size * math.prod(element_shape)), 1)).bit_length() - 1
    return ArrayView(Buffer("tile", type, Space.LOCAL, (side, side, *element_shape)), element_shape)


@func
def _transpose(source: Static, target: Static, read: Static, written: Static) -> None:
    """Transposes tile by tile through a local array, so that each cache line is visited once.

    `read` and `written` are the contiguous axes of the source and the target. Without the local array, rows that are a
    power of two apart would evict each other from the cache.
    """
    tile = static(_local_tile(source))
    side, shape = static(tile.shape[0], target.shape)
    for block in grouped(ndrange(*replaced(shape, {axis: ceil_div(shape[axis], side) for axis in (read, written)}))):
        left, top = block[read] * side, block[written] * side
        width, height = smaller(side, shape[read] - left), smaller(side, shape[written] - top)
        for i, j in ndrange(height, width):
            tile[i, j] = source[replaced(block, {written: top + i, read: left + j})]
        for j, i in ndrange(width, height):
            target[replaced(block, {written: top + i, read: left + j})] = tile[i, j]


def _physical(array: Any) -> ArrayView:
    """Returns a view of a tensor in a kernel that takes physical indices."""
    return dataclasses.replace(array if isinstance(array, ArrayView) else tracing().view_of(array), _mapping=None)


@func
def _copy_into_blocks(source: Static, target: Static, block_shape: Static) -> None:
    """Copies into a `BlockedLayout` block by block, so that the target is written in order, and no index is divided."""
    data, rank = static(_physical(target), len(source.shape))
    axes = static(range(rank - len(block_shape), rank))
    for block in grouped(ndrange(*data.shape[:rank])):
        corner = [block[axis] * size for axis, size in static(zip(axes, block_shape))]
        extents = [smaller(block_shape[k], source.shape[axis] - corner[k]) for k, axis in static(enumerate(axes))]
        for inner in grouped(ndrange(*extents)):
            data[block, inner] = source[replaced(block, dict(zip(axes, corner + inner)))]
