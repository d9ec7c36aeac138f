"""Register tiles: square matrices that a team of threads holds, with one row in the variables of each lane."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang.arithmetic import maximum, minimum, select
from quadrants._lang.atomics import AtomicUpdate
from quadrants._lang.choice import merge
from quadrants._lang.dtypes import PUBLIC, i32, i64, scalar_type
from quadrants._lang.functions import sqrt
from quadrants._lang.matrix import Matrix, Vector
from quadrants._lang.places import declare
from quadrants._lang.tile_operands import OuterProduct, Slice, Storable
from quadrants._lang.trace import tracing
from quadrants._lang.values import SCALARS, Place, Scalar, constant, describe
from quadrants.simt._support import when
from quadrants.simt._teams import Team, team
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Region


class _Tile(Storable):
    SIZE: ClassVar[int]
    _advice = "This lane's row is the vector t.r, and the only arithmetic on a whole tile is t -= qd.outer(u, v)."

    def __init__(self, dtype: Any = None) -> None:
        self._team()
        self._dtype = PUBLIC[tracing().config.default_fp if dtype is None else scalar_type(dtype)]
        self._row: Matrix = Vector([self._dtype(0)] * self.SIZE)
        self._place: _Variable | None = None

    @classmethod
    def zeros(cls, dtype: Any = None) -> Any:
        """A tile of zeros. Without a `dtype`, it has the default float type."""
        return cls(dtype)

    @classmethod
    def eye(cls, dtype: Any = None) -> Any:
        """An identity matrix. Without a `dtype`, it has the default float type."""
        tile, lane = cls(dtype), cls._team().lane
        return tile._with_row(Vector([tile._dtype(lane == column) for column in range(cls.SIZE)]))

    @property
    def r(self) -> Any:
        """This lane's row, as a vector. Assigning to `t.r[j]` changes the tile."""
        return self._row

    def eye_(self) -> None:
        """Makes this tile an identity matrix."""
        self._variable("eye_").store(self.eye(self._dtype))

    def cholesky_(self, eps: Any) -> None:
        """Replaces the lower triangle by its Cholesky factor, and leaves the rest.

        A pivot `d` gives the diagonal entry `sqrt(max(d, eps))`, where `eps` is that of the pivot's lane.
        """
        lanes, row = self._team(), self._variable("cholesky_").row
        self._require_floats("cholesky_")
        if not isinstance(eps, SCALARS):
            raise QuadrantsTypeError(f"cholesky_ needs one number as eps, not {describe(eps)}.")
        # Above the diagonal, `rest` fills with numbers that nothing reads. That is cheaper than masking each update.
        rest = list(self._row)
        for k in range(self.SIZE):
            [root] = lanes.gather(sqrt(maximum(rest[k], self._dtype(eps))), [k])
            factor = rest[k] / root
            row.subscript(k).store(select(lanes.lane > k, factor, select(lanes.lane == k, root, self._row[k])))
            later = range(k + 1, self.SIZE)
            for j, theirs in zip(later, lanes.gather(factor, later)):
                rest[j] -= factor * theirs

    def solve_triangular_(self, B: Any, lower: bool = True) -> None:
        """Replaces the tile `B` by `X`, where `X @ L.T == B`, and `L` is the lower triangle of this tile."""
        if constant(lower) not in (True, 1):
            raise QuadrantsTypeError("solve_triangular_ reads only a lower triangle, so `lower` must be True.")
        self._require_floats("solve_triangular_")
        self._require_like(B, "solve_triangular_ needs")
        lanes, x = self._team(), list(B._row)
        for k in range(self.SIZE):
            diagonal, *below = lanes.gather(self._row[k], range(k, self.SIZE))
            x[k] /= diagonal
            for j, entry in enumerate(below, k + 1):
                x[j] -= x[k] * entry
        B._variable("solve_triangular_").row.store(Vector(x))

    # ------------------------------------------------------------ as a value of the language

    def _describe(self) -> str:
        return f"a {type(self).__name__} of {self._dtype}"

    def _declare(self, name: str) -> Place:
        return _Variable(self, name)

    def _merge(self, outcomes: Sequence[tuple[Region, Any]]) -> Callable[[], Any] | None:
        if any(tile._dtype is not self._dtype for _, tile in outcomes):
            return None
        row = merge([(region, tile._row) for region, tile in outcomes])
        return lambda: self._with_row(row())

    def _store_in(self, target: Slice) -> None:
        for column, element in enumerate(self._elements(target)):
            element.store(self._row[column])

    # ------------------------------------------------------------ helpers

    @classmethod
    def _team(cls) -> Team:
        user = f"qd.simt.{cls.__name__}"
        loop = tracing(user).parallel
        if loop is None or loop.block_dim % cls.SIZE:
            found = f"this loop's is {loop.block_dim}" if loop else "this code is serial"
            raise QuadrantsSyntaxError(
                f"{user} needs a parallel loop whose block_dim is a multiple of {cls.SIZE}, but {found}. Put "
                f"qd.loop_config(block_dim={cls.SIZE}) before the outermost loop."
            )
        return team(user, cls.SIZE.bit_length() - 1)

    def _with_row(self, row: Matrix, place: "_Variable | None" = None) -> "_Tile":
        tile = object.__new__(type(self))
        tile._dtype, tile._row, tile._place = self._dtype, row, place
        return tile

    def _variable(self, user: str) -> "_Variable":
        if self._place is None:
            raise QuadrantsSyntaxError(f"{user} changes a tile in place, so that tile must be in a variable.")
        return self._place

    def _require_floats(self, user: str) -> None:
        if not scalar_type(self._dtype).is_float:
            raise QuadrantsTypeError(f"{user} needs a tile of floats, not {describe(self)}.")

    def _require_like(self, other: Any, demand: str) -> None:
        if type(other) is not type(self) or other._dtype is not self._dtype:
            raise QuadrantsTypeError(f"{demand} {describe(self)}, not {describe(other)}.")

    def _elements(self, block: Any) -> Iterator[Place]:
        if not isinstance(block, Slice) or block.is_column:
            found = "the slice of one column" if isinstance(block, Slice) else describe(block)
            raise QuadrantsTypeError(f"A tile is loaded from and stored to a[r0:r1, c0:c1], not {found}.")
        return _elements_of_row(block, self._team().lane, self.SIZE)


class Tile16x16(_Tile):
    """A 16x16 matrix that 16 consecutive threads hold, one row each."""

    SIZE = 16


class Tile32x32(_Tile):
    """A 32x32 matrix that 32 consecutive threads hold, one row each."""

    SIZE = 32


class _Variable(Place):
    def __init__(self, first: _Tile, name: str) -> None:
        self.first, self.row = first, declare(name, first._row)

    def load(self) -> _Tile:
        return self.first._with_row(self.row.load(), self)

    def store(self, value: Any) -> None:
        self.first._require_like(value, "This variable holds")
        self.row.store(value._row)

    def member(self, name: str) -> Any:
        return self.row if name == "r" else super().member(name)

    def subscript(self, key: Any) -> Place:
        if not isinstance(key, slice) or any(part is not None for part in (key.start, key.stop, key.step)):
            raise QuadrantsSyntaxError("A tile is indexed only to load it, as t[:] = a[...]. An entry is t.r[j].")
        return _Contents(self)

    def update(self, change: Callable[..., Any], *operands: Any) -> None:
        if change != AtomicUpdate(ops.ATOMIC_SUB, is_assignment=True) or not isinstance(operands[0], OuterProduct):
            raise QuadrantsTypeError("The only arithmetic on a whole tile is t -= qd.outer(u, v).")
        tile = self.load()
        lanes = tile._team()
        u, v = (_share_of_lane(factor, lanes.lane, tile._dtype) for factor in operands[0].parts)
        self.row.store(tile._row - u * Vector(lanes.gather(v, range(tile.SIZE))))


class _Contents(Place):
    """`t[:]`, to which a slice of an array is assigned."""

    def __init__(self, variable: _Variable) -> None:
        self.variable = variable

    def load(self) -> _Tile:
        return self.variable.load()

    def store(self, value: Any) -> None:
        tile = self.variable.first
        for column, element in enumerate(tile._elements(value)):
            self.variable.row.subscript(column).store(tile._dtype(element.load()))


def _share_of_lane(factor: Any, lane: Any, dtype: Any) -> Any:
    """The scalar that this lane brings to an outer product. Past the end of a column's slice, it is 0."""
    if not isinstance(factor, Slice):
        return dtype(factor)
    share = declare("share", dtype(0))
    for element in _elements_of_row(factor, lane, 1):
        share.store(dtype(element.load()))
    return share.load()


def _elements_of_row(block: Slice, lane: Any, count: int) -> Iterator[Place]:
    """The first `count` elements of this lane's row of a slice.

    The code that the caller emits for an element runs only if that element lies in both the slice and the array.
    """
    array, (leading, rows, columns) = block.array, block.parts
    top, bottom, left, *right = map(_signed, (*rows, *columns))
    *_, height, width = array.shape
    *_, first_row, first_column = array._offset or (0, 0)
    row = top + lane
    with when((first_row <= row) & (row < minimum(bottom, first_row + height))):
        if block.is_column:
            yield array._subscript([*leading, row, left])
            return
        begin, end = first_column - left, minimum(right[0], first_column + width) - left
        for column in range(count):
            with when((begin <= column) & (column < end)):
                yield array._subscript([*leading, row, left + column])


def _signed(index: Scalar) -> Any:
    return i64(index) if index.node.type.bits == 64 else i32(index)
