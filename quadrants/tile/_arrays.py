"""`qd.tile.load` and `qd.tile.store`, which copy between a tile and a window of an array.

The copy is emitted twice. A window that lies wholly inside its array takes a fast path without bounds checks, and any
other window checks each element.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from quadrants._errors import QuadrantsIndexError, QuadrantsTypeError
from quadrants._lang.arrays import ArrayView, index_list
from quadrants._lang.promotion import to_assigned, to_index, to_node
from quadrants._lang.trace import tracing
from quadrants._lang.values import Place, Scalar, describe
from quadrants._storage.base import Storage
from quadrants._storage.tensor import unwrap
from quadrants.tile._formulas import Index, Shape, allocate, checked_shape, each, flat, put
from quadrants.tile._value import Tile, checked_tile, stored
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1


class _ArrayWindow:
    """The part of an array that a tile is loaded from or stored to. It may reach past the array's edges.

    Its first element has the indices `corner`, and the tile's axes lie along the array's last ones.
    """

    def __init__(self, user: str, array: Any, offset: Any, shape: Shape) -> None:
        trace, array = tracing(user), unwrap(array)
        view = trace.view_of(array) if isinstance(array, Storage) else array
        if not isinstance(view, ArrayView):
            raise QuadrantsTypeError(f"{user} needs a field, a tensor or an array argument, not {describe(array)}.")
        name = view._buffer.name
        corner = [to_index(index) for index in index_list(offset)]
        if view.element_shape:
            raise QuadrantsTypeError(f"{user} needs an array of scalars, but `{name}` holds vectors or matrices.")
        if len(corner) != view.ndim:
            raise QuadrantsIndexError(f"`{name}` has {view.ndim} dimensions, but the offset has {len(corner)}.")
        if any(extent > 1 for extent in shape[: max(0, len(shape) - view.ndim)]):
            raise QuadrantsIndexError(f"`{name}` has {view.ndim} dimensions, too few for a tile of shape {shape}.")
        is_narrow = not view._is_wide and all(i32.holds(index.type.highest) for index in corner)
        self.b, self.view, self.shape = trace.b, view, shape
        self.type = i32 if is_narrow else i64
        self.corner = [Term(self.b, index).cast(self.type) for index in corner]
        self.extents = [Term(self.b, to_index(extent)).cast(self.type) for extent in view.shape]

    def holds(self, corner: list[Term], shape: Shape) -> Term:
        """Returns whether the box of this shape at `corner` lies wholly inside the array.

        Nothing is added to `corner`, so a huge offset cannot overflow and appear to be in range.
        """
        sides, firsts = self.aligned(shape, 1), self.view._offset or (0,) * len(corner)
        tests = [
            (begin >= first) & (begin <= extent + (first - side))
            for begin, side, first, extent in zip(corner, sides, firsts, self.extents)
        ]
        return functools.reduce(operator.and_, tests, Term(self.b, const(u1, True)))

    def aligned(self, values: tuple[Any, ...], padding: Any) -> tuple[Any, ...]:
        """Pads or trims one value for each axis of the tile, at the front, to one for each axis of the array."""
        return ((padding,) * self.view.ndim + values)[len(values) :]

    def position(self, index: Index) -> list[Term]:
        """Returns the array's indices for the tile's element at `index`."""
        steps = self.aligned(tuple(step.cast(self.type) for step in index), 0)
        return [begin + step for begin, step in zip(self.corner, steps)]

    def place(self, position: list[Term]) -> Place:
        return self.view._subscript([Scalar(index.node) for index in position])

    def visit(self, inside: Callable[[Index, Place], None], outside: Callable[[Index], None]) -> None:
        """Emits loops over the window, which run `inside` for each element in the array and `outside` for the rest."""
        b = self.b
        with b.when(self.holds(self.corner, self.shape).node) as whole, each(*self.shape) as index:
            inside(index, self.place(self.position(index)))
        with b.otherwise(whole), each(*self.shape) as index:
            position = self.position(index)
            with b.when(self.holds(position, ()).node) as element:
                inside(index, self.place(position))
            with b.otherwise(element):
                outside(index)


def load(array: Any, offset: Any, shape: Any, fill: Any = 0) -> Tile:
    """Returns the tile of the given shape whose first element is `array[offset]`.

    The tile lies along the array's last axes. Elements that are outside the array read as `fill`.
    """
    tracing("qd.tile.load")
    shape = checked_shape(shape, "qd.tile.load")
    window = _ArrayWindow("qd.tile.load", array, offset, shape)
    destination = allocate(window.view._buffer.type, shape)
    padding = to_assigned(fill, destination.type)
    window.visit(
        lambda index, place: put(destination, flat(index, shape), to_node(place.load())),
        lambda index: put(destination, flat(index, shape), padding),
    )
    return stored(destination, shape)


def store(array: Any, offset: Any, tile: Tile) -> None:
    """Writes a tile so that its first element goes to `array[offset]`. Elements outside the array are skipped."""
    window = _ArrayWindow("qd.tile.store", array, offset, checked_tile(tile, "qd.tile.store").shape)
    formula = tile._read()
    window.visit(lambda index, place: place.store(Scalar(formula.at(index))), lambda index: None)
