"""`qd.tile.gather`, which indexes a tile by a tile of indices."""

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.trace import tracing
from quadrants._lang.values import describe
from quadrants.tile._formulas import (
    allocate,
    checked_axis,
    each,
    flat,
    put,
    term,
)
from quadrants.tile._value import Tile, checked_tile, stored
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, unsigned


def gather(tile: Tile, indices: Tile, axis: int = -1) -> Tile:
    """Returns the elements that `indices` picks along an axis: by default, `out[i, k]` is `tile[i, indices[i, k]]`.

    The other axes are broadcast. An index that is out of range is an error in debug mode, and otherwise picks some
    element of its row.
    """
    checked_tile(tile, "qd.tile.gather")
    checked_tile(indices, "qd.tile.gather")
    if not indices._type.is_integer:
        raise QuadrantsTypeError(f"qd.tile.gather needs integer indices, not {describe(indices)}.")
    trace = tracing()
    along = checked_axis(axis, tile.shape) - tile.ndim  # Counted from the end, so it survives added leading axes.
    rank = max(tile.ndim, indices.ndim)
    tile, indices = (x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (tile, indices))
    extents = list(zip(tile.shape, indices.shape))
    extent, count = extents[along]
    extents[along] = count, count
    if any(a != b and 1 not in (a, b) for a, b in extents):
        raise QuadrantsTypeError(f"qd.tile.gather: the shapes {tile.shape} and {indices.shape} differ on another axis.")
    shape = tuple(map(max, extents))
    source, chosen = tile._read(is_reused=True), indices._broadcast(shape)
    result = allocate(tile._type, shape, "gathered")
    with each(*shape) as index:
        given = Term(trace.b, chosen.at(index))
        wide = given.cast(unsigned(max(32, given.type.bits)))
        if trace.config.checks_bounds:
            trace.check(
                (wide < extent).node, "gather: index ", given.node, f" is out of bounds for an axis of {extent}."
            )
        position = [k if n > 1 else term(0) for k, n in zip(index, tile.shape)]
        position[along] = wide.apply(ops.MIN, wide, extent - 1).cast(i32)
        put(result, flat(index, shape), source.at(tuple(position)))
    return stored(result, shape)
