"""`Tile`, a tile as a value of the language, and `TilePlace`, a variable that holds one.

Tiles are evaluated lazily. A tile holds a formula for its elements, so a chain of element-wise operations is fused into
the one loop that uses the result. A formula may read tile variables, and one of those may be assigned to before the
tile is used. The tile is then materialised, that is, stored in an array, back at the point where it was created.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from quadrants._errors import QuadrantsIndexError, QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.dtypes import PUBLIC, DataType, scalar_type
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.matrix import Matrix, to_matrix
from quadrants._lang.matrix_parts import subscript
from quadrants._lang.places import Cell
from quadrants._lang.promotion import promote, to_assigned, to_node
from quadrants._lang.ranges import axis
from quadrants._lang.trace import ParallelLoopState, tracing
from quadrants._lang.values import NUMBERS, Container, Place, Scalar, describe, is_array, noun
from quadrants.tile._formulas import (
    BadValue,
    Formula,
    Index,
    Shape,
    allocate,
    checked_axis,
    checked_shape,
    each,
    fill,
    flat,
    get,
    held_in,
    put,
    storage,
    term,
)
from quadrants.tile._reductions import multiply, reduce_axes, widened
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, walk, writes
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import Type, i32, u1

_MOST_PRINTED = 256


def _reduction(name: str, op: Op, result: Callable[[Type], Type], doc: str) -> Callable[..., Any]:
    """Returns a reduction method for `Tile`, which is also the function of that name in `qd.tile`.

    `result` gives the type of the result from that of the elements.
    """

    def reduce(tile: "Tile", axis: Any = None, keepdims: bool = False) -> Any:
        shape, type = checked_tile(tile, f"qd.tile.{name}").shape, result(tile._type)
        if axis is None:
            axis = list(range(len(shape)))
        given = axis if isinstance(axis, (tuple, list)) else [axis]
        axes = {checked_axis(number, shape) for number in given}
        totals = reduce_axes(name, op, type, tile.cast(type)._read(), shape, axes)
        left = tuple(1 if k in axes else extent for k, extent in enumerate(shape) if keepdims or k not in axes)
        return stored(totals, left) if left else Scalar(get(totals, term(0)).node)

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"{doc}\n\n`axis` names one axis or several. By default all are reduced, which gives a scalar."
    return reduce


class Tile(Container, Loopable):
    """A small array of fixed shape inside a kernel. Like a number, it is copied by assignments and by calls.

    Operators and maths functions work on it element by element, and broadcast as in NumPy. Create one with a function
    such as `qd.tile.load` or `qd.tile.zeros`.
    """

    def __init__(self, shape: Shape, type: Type, formula: Formula, place: "TilePlace | None" = None) -> None:
        if math.prod(shape) > i32.highest:
            raise BadValue(f"A tile of shape {shape} has too many elements. Loop over smaller tiles.")
        self._shape, self._type, self._formula, self._place = shape, type, formula, place
        # If a variable that the formula reads is written before the tile is used, `_read` materialises the tile here.
        self._creation_point = storage().mark() if formula.reads else None

    @property
    def shape(self) -> Shape:
        """The extent of each axis, as a tuple of Python ints."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def dtype(self) -> DataType:
        """The type of the elements."""
        return PUBLIC[self._type]

    def _describe(self) -> str:
        return f"a tile of {noun(self._type)} with shape {self._shape}"

    def __repr__(self) -> str:
        return f"<{self._describe()}>"

    def __len__(self) -> int:
        return self._shape[0]

    def __bool__(self) -> NoReturn:
        raise QuadrantsTypeError("A tile is neither true nor false. Use its any() or all().")

    def __iter__(self) -> Any:
        raise QuadrantsTypeError(
            "A tile cannot be unpacked or unrolled. Loop over its indices, or use its sum(), min(), max(), any() or "
            "all()."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuadrantsTypeError("NumPy cannot run inside a kernel. Use qd.tile and qd's own functions.")

    def _index_space(self) -> IndexSpace:
        return IndexSpace([axis(0, extent) for extent in self._shape])

    # ------------------------------------------------------------ evaluation

    def _is_current(self) -> bool:
        """Returns whether no variable that the formula reads has been written since the tile was created.

        If the tile was created in another region, the answer is no, since the rest of an enclosing loop has not been
        traced yet.
        """
        for node in reversed(tracing().b.region):
            if node is self._creation_point:
                return True
            if any(writes(inner) and inner.attr in self._formula.reads for inner in walk([node])):
                break
        return False

    def _read(self, is_reused: bool = False) -> Formula:
        """Returns a formula for the elements, which is valid until a tile variable is next written.

        This may emit code, so call it before opening the loops that use the formula. With `is_reused`, the caller reads
        each element several times, so an expensive formula is materialised first.
        """
        if self._creation_point and not self._is_current():
            with tracing().b.into(self._creation_point.regions[0]):
                self._formula, self._creation_point = self._materialised(), None
        return self._materialised() if is_reused and not self._formula.is_cheap else self._formula

    def _materialised(self) -> Formula:
        """Evaluates the tile into a new array, and returns the formula that loads from that array."""
        return held_in(fill(allocate(self._type, self._shape), self._shape, self._formula), self._shape)

    def _broadcast(self, shape: Shape) -> Formula:
        """Returns a formula for this tile, broadcast to `shape` by NumPy's rules."""
        if shape == self._shape:
            return self._read()
        if common_shape([self._shape, shape])[-len(shape) :] != shape or self.size > math.prod(shape):
            raise QuadrantsTypeError(f"Shapes do not match: {self._describe()} does not fit the shape {shape}.")

        def locate(index: Index) -> Index:
            return tuple(index[k] if self._shape[k] > 1 else term(0) for k in range(-self.ndim, 0))

        return self._read(is_reused=self.size < math.prod(shape)).reindexed(locate)

    def _map(self, function: Callable[..., Any], operands: Sequence[Any]) -> "Tile":
        """Returns the lazy tile that applies a scalar `function` to the broadcast operands, element by element."""
        b, operands = tracing().b, [as_operand(operand) for operand in operands]
        shape = common_shape([operand._shape for operand in operands if isinstance(operand, Tile)])
        formulas = {n: operand._broadcast(shape) for n, operand in enumerate(operands) if isinstance(operand, Tile)}

        def apply(elements: dict[int, Node]) -> Node:
            return to_node(function(*(Scalar(elements[n]) if n in elements else x for n, x in enumerate(operands))))

        with b.into([]) as trial:  # A trial run, which is discarded, gives the result's type and raises any error now.
            type = apply({n: Node(ops.LOAD, operands[n]._type) for n in formulas}).type
        position = b.position
        latest: list[tuple[Index, Node]] = []  # Empty, or the last index that was asked for, with its element.

        def at(index: Index) -> Node:
            if not latest or latest[0][0] is not index:  # One expression may use this tile many times.
                elements = {n: formula.at(index) for n, formula in formulas.items()}
                position_of_use = b.position
                b.position = position  # The operation keeps its own source line, wherever it is emitted.
                latest[:] = [(index, apply(elements))]
                b.position = position_of_use
            return latest[0][1]

        _, reads, permuted, cheap, _ = zip(*formulas.values())
        is_cheap = all(cheap) and all(node.op in ops.CONVERSIONS for node in trial)
        return Tile(shape, type, Formula(at, frozenset().union(*reads), frozenset().union(*permuted), is_cheap))

    def _declare(self, name: str) -> "TilePlace":
        formula = self._read()
        array = fill(allocate(self._type, self._shape, name), self._shape, formula)
        return TilePlace(self._shape, array, tracing().parallel)

    def _merge(self, outcomes: Sequence[tuple[Region, "Tile"]]) -> Callable[[], "Tile"]:
        """Joins the tiles that the branches of a runtime choice give, by having each branch fill one array."""
        tiles = [tile for _, tile in outcomes]
        if any(tile._shape != self._shape for tile in tiles):
            shapes = " and ".join(dict.fromkeys(str(tile._shape) for tile in tiles))
            raise QuadrantsTypeError(f"Tiles that are chosen at run time must have one shape, not {shapes}.")
        array = allocate(common_type(*tiles), self._shape)
        for region, tile in outcomes:
            with tracing().b.into(region):
                fill(array, self._shape, tile.cast(array.type)._read())
        return lambda: stored(array, self._shape)

    # ------------------------------------------------------------ parts and arrangements

    def __getitem__(self, key: Any) -> Any:
        formula, (shape, locate) = self._read(), _part(self._shape, key)
        return Tile(shape, self._type, formula.reindexed(locate)) if shape else Scalar(formula.at(locate(())))

    def __setitem__(self, key: Any, value: Any) -> None:
        """Assigns to a part of the tile, for plain Python helpers. A kernel's assignments go through `TilePlace`."""
        place = self._place or self._declare("tile")
        place.subscript(key).store(value)
        # This object becomes the variable's new value, so that the helper sees its own assignment.
        vars(self).update(vars(place.load()))

    def cast(self, dtype: Any) -> "Tile":
        """Returns the elements converted to another type.

        A conversion to an integer type truncates floats, and wraps integers.
        """
        type = scalar_type(dtype)
        return self if type is self._type else arithmetic.convert(self, type)

    def reshape(self, *shape: Any) -> "Tile":
        """Returns a tile of another shape that has the same elements in row-major order."""
        shape = checked_shape(shape[0] if shape and isinstance(shape[0], (tuple, list)) else shape, "reshape")
        if math.prod(shape) != self.size:
            raise BadValue(f"Cannot reshape {self._describe()} to {shape}.")
        formula = self._read()
        formula = formula if formula.array else self._materialised()
        assert formula.array
        return Tile(
            shape, self._type, held_in(formula.array, shape)._replace(reads=formula.reads, permuted=formula.reads)
        )

    def transpose(self, *axes: int) -> "Tile":
        """Returns the tile with its axes in the given order, or by default reversed."""
        order = [checked_axis(number, self._shape) for number in axes] or [*reversed(range(self.ndim))]
        if sorted(order) != list(range(self.ndim)):
            raise BadValue(f"transpose needs each of the {self.ndim} axes once, not {axes}.")
        formula = self._read().reindexed(lambda index: tuple(index[order.index(k)] for k in range(self.ndim)))
        return Tile(tuple(self._shape[k] for k in order), self._type, formula)

    @property
    def T(self) -> "Tile":
        """The tile with its axes reversed."""
        return self.transpose()

    def to_list(self) -> list[Any]:
        """Returns the elements as nested lists of scalars. Each takes code of its own, so at most 256 are allowed."""
        if self.size > _MOST_PRINTED:
            raise QuadrantsTypeError(f"Only a tile of up to {_MOST_PRINTED} elements can be listed. Take a slice.")
        return [self[k] if self.ndim == 1 else self[k].to_list() for k in range(len(self))]

    # ------------------------------------------------------------ reductions and products

    sum = _reduction("sum", ops.ADD, widened, "Returns the sum of the elements, in a type of at least 32 bits.")
    prod = _reduction("prod", ops.MUL, widened, "Returns the product of the elements, in a type of at least 32 bits.")
    min = _reduction("min", ops.MIN, lambda type: type, "Returns the least element. A number wins over NaN.")
    max = _reduction("max", ops.MAX, lambda type: type, "Returns the greatest element. A number wins over NaN.")
    any = _reduction("any", ops.OR, lambda type: u1, "Returns whether some element is non-zero.")
    all = _reduction("all", ops.AND, lambda type: u1, "Returns whether every element is non-zero.")

    def __matmul__(self, other: "Tile") -> "Tile":
        return matmul(self, other)


def matmul(a: Tile, b: Tile, dtype: Any = None) -> Tile:
    """Returns the matrix product of an (m, k) tile and a (k, n) tile.

    It is computed in `dtype`, which by default is the tiles' common type, widened to at least 32 bits.
    """
    checked_tile(a, "qd.tile.matmul")
    checked_tile(b, "qd.tile.matmul")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise QuadrantsTypeError(
            f"qd.tile.matmul needs shapes (m, k) and (k, n), but got {describe(a)} and {describe(b)}."
        )
    type = widened(common_type(a, b)) if dtype is None else scalar_type(dtype)
    (rows, depth), columns = a.shape, b.shape[1]
    left, right = a.cast(type)._read(), b._read(is_reused=rows > 1)
    return stored(multiply(type, left, right, rows, depth, columns), (rows, columns))


class TilePlace(Place):
    """A variable that holds a tile, or a part of such a variable.

    For a part, `locate` maps each of its indices to an offset in `array`. `loop` is the parallel loop in which the
    variable was declared.
    """

    def __init__(
        self, shape: Shape, array: Buffer, loop: ParallelLoopState | None, locate: Callable[[Index], Node] | None = None
    ) -> None:
        self.shape, self.array, self.loop, self.is_whole = shape, array, loop, locate is None
        self.locate = locate or (lambda index: flat(index, shape).node)

    def cell(self, index: Index) -> Cell:
        return Cell(self.array, (self.locate(index),), self.loop)

    def load(self) -> Tile:
        b, array, reads = tracing().b, self.array, frozenset([self.array])
        formula = Formula(lambda index: b.load(array, [self.locate(index)]), reads, reads)
        if self.is_whole:
            formula = formula._replace(permuted=frozenset(), array=array)
        return Tile(self.shape, array.type, formula, self)

    def element_source(self, value: Any) -> Callable[[Index], Any]:
        """Returns a function from each index of this place to the element of `value` that is assigned there.

        If the assignment could overwrite an element before reading it, as in `t = t.T`, the value is materialised
        first.
        """
        value = as_operand(value)
        if not isinstance(value, Tile):
            return lambda index: value
        formula = value._broadcast(self.shape)
        # In a store to the whole variable, an element that reads only its own index is safe.
        if self.array in (formula.permuted if self.is_whole else formula.reads):
            formula = Tile(value._shape, value._type, value._materialised())._broadcast(self.shape)
        return lambda index: Scalar(formula.at(index))

    def store(self, value: Any) -> None:
        if self.is_whole and isinstance(value, Tile) and value._shape != self.shape:
            raise QuadrantsTypeError(
                f"`{self.array.name}` holds a tile with shape {self.shape}, and cannot be given {describe(value)}. "
                "A variable keeps the shape of its first value."
            )
        element_source = self.element_source(value)
        with each(*self.shape) as index:
            tracing().b.store(self.array, to_assigned(element_source(index), self.array.type), [self.locate(index)])

    def update(self, change: Callable[..., Any], *operands: Any) -> Tile | None:
        sources = [self.element_source(operand) for operand in operands]
        results = None
        with each(*self.shape) as index:
            result = self.cell(index).update(change, *(element_source(index) for element_source in sources))
            if result is not None:
                results = allocate(result.node.type, self.shape)
                put(results, flat(index, self.shape), result.node)
        return stored(results, self.shape) if results else None

    def subscript(self, key: Any) -> Place:
        shape, locate = _part(self.shape, key)
        if not shape:
            return self.cell(locate(()))
        return TilePlace(shape, self.array, self.loop, lambda index: self.locate(locate(index)))


def _part(shape: Shape, key: Any) -> tuple[Shape, Callable[[Index], Index]]:
    """Returns the shape of `tile[key]`, and a function that maps each index of that part to an index of the tile."""
    keys = list(key) if isinstance(key, (tuple, Matrix)) else [key]
    if any(isinstance(item, Tile) for item in keys):
        raise QuadrantsTypeError("A tile cannot be an index. Use qd.tile.gather or qd.tile.where.")
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in keys)
    if missing < 0:
        raise QuadrantsIndexError(f"A tile of shape {shape} has {len(shape)} axes, but got more indices.")
    # The missing axes take the place of an ellipsis, or else come last.
    gap = next((n for n, item in enumerate(keys) if item is Ellipsis), len(keys))
    keys[gap : gap + 1] = [slice(None)] * missing
    part = subscript(shape, [item for item in keys if item is not None])
    # For each axis of the part: whether a `None` in the key has added it.
    is_new = [item is None for item in keys if item is None or isinstance(item, slice)]
    extents = iter(part.shape)

    def locate(index: Index) -> Index:
        return tuple(map(term, part.locate(tuple(position for position, new in zip(index, is_new) if not new))))

    return tuple(1 if new else next(extents) for new in is_new), locate


def stored(array: Buffer, shape: Shape) -> Tile:
    """Returns the tile whose elements an operation has written to `array`. The array must not be written again."""
    return Tile(shape, array.type, held_in(array, shape))


def as_operand(value: Any) -> Any:
    """Returns a tile or a number unchanged, and converts a vector, a matrix, a list or a NumPy array to a tile."""
    if isinstance(value, (Tile, Scalar, *NUMBERS)):
        return value
    if not isinstance(value, (Matrix, list, tuple, np.ndarray)):
        raise QuadrantsTypeError(f"A tile or a number is needed here, not {describe(value)}.")
    matrix = to_matrix(value)
    array = allocate(matrix._element_type(), matrix.shape)
    for offset, entry in enumerate(matrix._entries):
        put(array, term(offset), to_node(entry, array.type))
    return stored(array, matrix.shape)


def checked_tile(value: Any, user: str) -> Tile:
    tracing(user)
    if not isinstance(value, Tile):
        hint = " Read one from the array with qd.tile.load." if is_array(value) else ""
        raise QuadrantsTypeError(f"{user} needs a tile, not {describe(value)}.{hint}")
    return value


def common_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise QuadrantsTypeError(f"Shapes do not match: tiles of shapes {listed} cannot be broadcast.") from None


def common_type(*tiles: Tile) -> Type:
    """Returns the type to which the tiles' elements are promoted together."""
    return promote(*(Scalar(Node(ops.LOAD, tile._type)) for tile in tiles))
