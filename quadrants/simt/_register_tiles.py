"""Register tiles: square matrices that are spread over a team of threads, with one row in each lane's variables.

A tile is only a vector in each thread. Its operations are unrolled, and read other rows through shuffles.
"""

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


class _RegisterTile(Storable):
    """A register tile as a value of the language: this lane's row, and the variable that it was loaded from, if any."""

    SIZE: ClassVar[int]
    _advice = "This lane's row is the vector t.r, and the only arithmetic on a whole tile is t -= qd.outer(u, v)."

    def __init__(self, dtype: Any = None) -> None:
        self._team()
        self._dtype = PUBLIC[tracing().config.default_fp if dtype is None else scalar_type(dtype)]
        self._row: Matrix = Vector([self._dtype(0)] * self.SIZE)
        self._place: _RegisterTileVariable | None = None

    @classmethod
    def zeros(cls, dtype: Any = None) -> Any:
        """Returns a tile of zeros. Without a `dtype`, it has the default float type."""
        return cls(dtype)

    @classmethod
    def eye(cls, dtype: Any = None) -> Any:
        """Returns an identity matrix. Without a `dtype`, it has the default float type."""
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
        """Replaces the lower triangle by its Cholesky factor, and leaves the upper triangle as it is.

        The pivot `d` of row `k` gives the diagonal entry `sqrt(max(d, eps))`, with the `eps` that lane `k` passes.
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
        """Solves `X @ L.T == B`, where `L` is the lower triangle of this tile, and replaces the tile `B` by `X`."""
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
        return _RegisterTileVariable(self, name)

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
        """Returns the team of threads that holds a tile, after checking that the loop's blocks divide into teams."""
        user = f"qd.simt.{cls.__name__}"
        loop = tracing(user).parallel
        if loop is None or loop.block_dim % cls.SIZE:
            found = f"this loop's is {loop.block_dim}" if loop else "this code is serial"
            raise QuadrantsSyntaxError(
                f"{user} needs a parallel loop whose block_dim is a multiple of {cls.SIZE}, but {found}. Put "
                f"qd.loop_config(block_dim={cls.SIZE}) before the outermost loop."
            )
        return team(user, cls.SIZE.bit_length() - 1)

    def _with_row(self, row: Matrix, place: "_RegisterTileVariable | None" = None) -> "_RegisterTile":
        tile = object.__new__(type(self))
        tile._dtype, tile._row, tile._place = self._dtype, row, place
        return tile

    def _variable(self, user: str) -> "_RegisterTileVariable":
        """Returns the variable that holds this tile, so that the method `user` can change it in place."""
        if self._place is None:
            raise QuadrantsSyntaxError(f"{user} changes a tile in place, so that tile must be in a variable.")
        return self._place

    def _require_floats(self, user: str) -> None:
        if not scalar_type(self._dtype).is_float:
            raise QuadrantsTypeError(f"{user} needs a tile of floats, not {describe(self)}.")

    def _require_like(self, other: Any, demand: str) -> None:
        """Raises unless `other` has this tile's size and dtype. `demand` begins the message."""
        if type(other) is not type(self) or other._dtype is not self._dtype:
            raise QuadrantsTypeError(f"{demand} {describe(self)}, not {describe(other)}.")

    def _elements(self, part: Any) -> Iterator[Place]:
        """Checks that `part` is a slice of two axes, and yields the elements of this lane's row of it."""
        if not isinstance(part, Slice) or part.is_column:
            found = "the slice of one column" if isinstance(part, Slice) else describe(part)
            raise QuadrantsTypeError(f"A tile is loaded from and stored to a[r0:r1, c0:c1], not {found}.")
        return _elements_of_row(part, self._team().lane, self.SIZE)


class Tile16x16(_RegisterTile):
    """A 16x16 matrix that 16 consecutive threads hold, one row each."""

    SIZE = 16


class Tile32x32(_RegisterTile):
    """A 32x32 matrix that 32 consecutive threads hold, one row each."""

    SIZE = 32


class _RegisterTileVariable(Place):
    """A variable that holds a register tile. Its `first` value fixes the size and the dtype."""

    def __init__(self, first: _RegisterTile, name: str) -> None:
        self.first, self.row = first, declare(name, first._row)

    def load(self) -> _RegisterTile:
        return self.first._with_row(self.row.load(), self)

    def store(self, value: Any) -> None:
        self.first._require_like(value, "This variable holds")
        self.row.store(value._row)

    def member(self, name: str) -> Any:
        return self.row if name == "r" else super().member(name)

    def subscript(self, key: Any) -> Place:
        if not isinstance(key, slice) or any(part is not None for part in (key.start, key.stop, key.step)):
            raise QuadrantsSyntaxError("A tile is indexed only to load it, as t[:] = a[...]. An entry is t.r[j].")
        return _RegisterTileSlice(self)

    def update(self, change: Callable[..., Any], *operands: Any) -> None:
        """Emits the rank-1 update `t -= qd.outer(u, v)`, and refuses any other."""
        if change != AtomicUpdate(ops.ATOMIC_SUB, is_assignment=True) or not isinstance(operands[0], OuterProduct):
            raise QuadrantsTypeError("The only arithmetic on a whole tile is t -= qd.outer(u, v).")
        tile = self.load()
        lanes = tile._team()
        u, v = (_factor_of_lane(factor, lanes.lane, tile._dtype) for factor in operands[0].parts)
        self.row.store(tile._row - u * Vector(lanes.gather(v, range(tile.SIZE))))


class _RegisterTileSlice(Place):
    """The place `t[:]`. Assigning a slice of an array to it loads the tile."""

    def __init__(self, variable: _RegisterTileVariable) -> None:
        self.variable = variable

    def load(self) -> _RegisterTile:
        return self.variable.load()

    def store(self, value: Any) -> None:
        tile = self.variable.first
        for column, element in enumerate(tile._elements(value)):
            self.variable.row.subscript(column).store(tile._dtype(element.load()))


def _factor_of_lane(factor: Any, lane: Any, dtype: Any) -> Any:
    """Returns this lane's entry of one factor of an outer product. Past the end of a column's slice, the entry is 0."""
    if not isinstance(factor, Slice):
        return dtype(factor)
    share = declare("share", dtype(0))
    for element in _elements_of_row(factor, lane, 1):
        share.store(dtype(element.load()))
    return share.load()


def _elements_of_row(part: Slice, lane: Any, count: int) -> Iterator[Place]:
    """Yields the places of the first `count` elements in this lane's row of a slice.

    Each is yielded inside a bounds check, so the code that the caller emits for an element runs only if that element
    lies in both the slice and the array.
    """
    array, (leading, rows, columns) = part.array, part.parts
    # The slice of one column has no right bound.
    top, bottom, left, *right = map(_signed, (*rows, *columns))
    *_, height, width = array.shape
    *_, first_row, first_column = array._offset or (0, 0)
    row = top + lane
    with when((first_row <= row) & (row < minimum(bottom, first_row + height))):
        if part.is_column:
            yield array._subscript([*leading, row, left])
            return
        begin, end = first_column - left, minimum(right[0], first_column + width) - left
        for column in range(count):
            with when((begin <= column) & (column < end)):
                yield array._subscript([*leading, row, left + column])


def _signed(index: Scalar) -> Any:
    return i64(index) if index.node.type.bits == 64 else i32(index)
