"""The functions that create tiles of constants and of integer sequences, and `where`."""

import dataclasses
import math
from typing import Any

import numpy as np

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import arithmetic, functions
from quadrants._lang.annotations import NDArray, Template
from quadrants._lang.dtypes import i32, scalar_type, u64
from quadrants._lang.promotion import to_node, type_of
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import Scalar, describe
from quadrants._runtime.kernel import Kernel
from quadrants._storage.ndarray import ScalarNdarray, make_ndarray
from quadrants._storage.tensor import Tensor, wrap
from quadrants.tile._arrays import store
from quadrants.tile._formulas import BadValue, Formula, Index, Shape, checked_shape, flat
from quadrants.tile._value import Tile, as_operand
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import Type

# These annotate the parameters of `_count_into`. They are typed as Any, since a type checker would misread them.
_Row: Any = NDArray()
_Word: Any = u64
_Flag: Any = Template()
_TILE_LENGTH = 16  # When `ci` makes a tensor, each iteration fills this many elements.


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    """Returns a tile in which every element is `value`. A vector or a tile is broadcast to the shape.

    Without a `dtype`, the tile has the type of `value`.
    """
    tracing("qd.tile.full")
    shape, value = checked_shape(shape, "qd.tile.full"), as_operand(value)
    if isinstance(value, Tile):
        value = value if dtype is None else value.cast(dtype)
        return Tile(shape, value._type, value._broadcast(shape))
    node = to_node(value, type_of(value) if dtype is None else scalar_type(dtype))
    return Tile(shape, node.type, Formula(lambda index: node))


def zeros(shape: Any, dtype: Any = float) -> Tile:
    """Returns a tile of zeros."""
    tracing("qd.tile.zeros")
    return full(checked_shape(shape, "qd.tile.zeros"), 0, dtype)


def where(condition: Any, x: Any, y: Any) -> Any:
    """Returns `x` where `condition` holds and `y` elsewhere, element by element. Each may be a tile or a number."""
    return arithmetic.select(condition, x, y)


def ci(start: Any, shape: Any, dtype: Any = i32, descending: bool = False) -> Any:
    """Returns consecutive integers: element k, in row-major order, is `start + k`, or `start - k` if `descending`.

    The integers wrap around at the end of their type. In a kernel the result is a tile, and in Python a `qd.Tensor`.
    """
    if isinstance(shape, (int, np.integer, Scalar)):
        raise BadValue(
            "qd.arange(start, shape) takes a shape, not a stop as NumPy's does, so its second argument must be a "
            "tuple. For the integers from 0 to 31, write qd.arange(0, (32,))."
        )
    shape, type = checked_shape(shape, "qd.tile.ci"), scalar_type(dtype)
    if not type.is_integer:
        raise BadValue(f"qd.tile.ci needs an integer dtype, not {type}. Make integers, and then cast them.")
    if isinstance(descending, Scalar) and descending.node.op is not ops.CONST:
        raise BadValue("qd.tile.ci: `descending` must be a compile-time constant.")
    first = _checked_start(start, type)
    step = ops.SUB if descending else ops.ADD
    if not state.trace:
        return _tensor(int(first.attr), shape, type, bool(descending))
    b = tracing().b

    def at(index: Index) -> Node:
        return b(step, first, flat(index, shape).cast(type).node)

    return Tile(shape, type, Formula(at))


def _checked_start(start: Any, type: Type) -> Node:
    if isinstance(start, Scalar) and start.node.type is type:
        return start.node
    if not isinstance(start, (int, np.integer)) or isinstance(start, bool):
        hint = f" Convert it with qd.cast(start, qd.{type})." if isinstance(start, Scalar) else ""
        raise QuadrantsTypeError(
            f"qd.tile.ci: `start` must be an integer of the dtype, {type}, not {describe(start)}.{hint}"
        )
    if not type.holds(int(start)):
        raise BadValue(
            f"qd.tile.ci: `start` is {start}, which is out of range for {type} ({type.lowest} to {type.highest})."
        )
    return const(type, start)


@Kernel
def _count_into(out: _Row, start: _Word, descending: _Flag) -> None:
    for number in range((out.shape[0] - 1) // _TILE_LENGTH + 1):
        offset = number * _TILE_LENGTH
        first = start - offset if descending else start + offset
        store(out, offset, ci(functions.cast(first, out.dtype), (_TILE_LENGTH,), out.dtype, descending))


def _tensor(start: int, shape: Shape, type: Type, descending: bool) -> Tensor:
    """Implements `ci` for a call from Python: allocates a tensor, and fills it through a flat view with a kernel."""
    made, row = make_ndarray(type, (), shape), ScalarNdarray(type, ())
    array = made._live()
    if isinstance(array, np.ndarray):
        row._attach(array.reshape(-1))
    else:
        row._attach(dataclasses.replace(array, shape=(math.prod(shape),), strides=(type.size,)))
    _count_into(row, start, descending)
    return wrap(made)
