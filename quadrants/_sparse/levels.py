"""How a sparse tree is stored.

Each node on the way from the root splits an index into one more *digit* for each of its axes. A node whose blocks are
allocated on demand has a *pool*, and a *table* with the pool's *slot* for each of its cells. Whatever lies below that
node, down to the next pool, is an array with the indices `[slot, *digits]`. So is all that lies above the first pool,
with a single slot.
"""

import enum
import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quadrants import _session
from quadrants._config import HOST
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeError
from quadrants._sparse.pools import SparsePool, allocate
from quadrants._storage import memory
from quadrants._storage.memory import Shape
from quadrants_codegen.ir.types import Type, i32, u8


class NodeKind(enum.Enum):
    """The value is the name of the method that makes such a node."""

    DENSE = "dense"
    POINTER = "pointer"
    BITMASKED = "bitmasked"
    LIST = "dynamic"


class Digit(NamedTuple):
    axis: int
    extent: int


@dataclass(frozen=True)
class TreePath:
    """The digits of a node's indices, from the outermost, and the sparse levels from the root down to that node."""

    digits: tuple[Digit, ...] = ()
    levels: tuple["SparseLevel", ...] = ()

    def then(self, digits: Sequence[Digit]) -> "TreePath":
        return TreePath((*self.digits, *digits), self.levels)

    @functools.cached_property
    def axes(self) -> list[int]:
        return sorted({digit.axis for digit in self.digits})

    @functools.cached_property
    def pooled(self) -> "SparseLevel | None":
        """The last level that has a pool."""
        return next((level for level in reversed(self.levels) if level.pool), None)

    @functools.cached_property
    def slot_rank(self) -> int:
        """How many digits choose the slot. The others choose a cell of the slot's block."""
        return len(self.pooled.cell.digits) if self.pooled else 0

    @property
    def block_shape(self) -> Shape:
        return tuple(digit.extent for digit in self.digits[self.slot_rank :])

    def extents(self, axis: int) -> list[int]:
        return [digit.extent for digit in self.digits if digit.axis == axis]

    @property
    def spans(self) -> Shape:
        """How many indices the digits can express along each axis. A list's last chunk may go past its shape."""
        return tuple(math.prod(self.extents(axis)) for axis in self.axes)

    def is_leading(self, position: int) -> bool:
        """Whether a digit is the first of its axis, and so is out of range if the index is."""
        return all(digit.axis != self.digits[position].axis for digit in self.digits[:position])

    def split(self, indices: Iterable[Any], divide: Any = divmod) -> list[Any]:
        """The digits of an index for each axis."""
        remaining, digits = dict(zip(self.axes, indices)), []
        for position, (axis, extent) in reversed(list(enumerate(self.digits))):
            digit = remaining[axis]
            if not self.is_leading(position):
                remaining[axis], digit = divide(digit, extent)
            digits.append(digit)
        return digits[::-1]

    def join(self, digits: Sequence[Any]) -> list[Any]:
        """The inverse of `split`."""
        indices: dict[int, Any] = {}
        for (axis, extent), digit in zip(self.digits, digits):
            indices[axis] = indices[axis] * extent + digit if axis in indices else digit
        return [indices[axis] for axis in self.axes]


class TreeArray:
    """An array with an element for each cell of a lineage: a field's contents, or a part of the tree's bookkeeping."""

    array: Array
    is_of_chunks = False  # Whether it is the table of a dynamic node.

    def __init__(
        self, tree: "SparseTree", name: str, type: Type, path: TreePath, element: Shape = (), is_table: bool = False
    ) -> None:
        self.tree, self.name, self.type, self.path, self.element_shape = tree, name, type, path, element
        self.pool = path.pooled and path.pooled.pool
        self.is_table = is_table
        self.field: weakref.ref[Any] = lambda: None  # type: ignore[assignment]
        # A table has one more entry along each leading digit, which stays 0, and stands for any index out of range.
        padding = (is_table and path.is_leading(n) for n in range(path.slot_rank, len(path.digits)))
        self.block_shape = (*(extent + more for extent, more in zip(path.block_shape, padding)), *element)

    @property
    def block_bytes(self) -> int:
        return self.type.size * math.prod(self.block_shape)

    @property
    def is_gradient(self) -> bool:
        """Whether it holds a `.grad`, or the `.dual` of one."""
        field = self.field()
        while field is not None and (primal := field._primal and field._primal()) is not None:
            if vars(primal).get("grad") is field:
                return True
            field = primal
        return False

    def move(self, array: Array) -> None:
        self.array = array
        if (field := self.field()) is not None:
            field._move(array)

    def contents(self) -> NDArray[Any]:
        """The slots that have been in use, on the host."""
        rows = self.pool.peak() if self.pool else 1
        return memory.read(memory.window(self.array, [(0, rows), *((0, extent) for extent in self.block_shape)]))


class SparseLevel:
    """The bookkeeping of a sparse node. `above` is its parent's lineage, and `lineage` its own."""

    table: TreeArray | None = None  # The slot of each cell's block. An entry that is not positive names none.
    flags: TreeArray | None = None  # For a bitmasked node without a pool: whether each cell is active.
    lengths: TreeArray | None = None  # For a list.
    pool: SparsePool | None = None

    def __init__(
        self, node: Any, above: TreePath, digits: Sequence[Digit], is_pooled: bool, max_length: int = 0
    ) -> None:
        """A list has two digits, for its chunk and for the place in that, and holds at most `longest` elements."""
        self.node, self.name, self.above, self.max_length = weakref.ref(node), str(node), above, max_length
        self.tree: SparseTree = above.levels[0].tree if above.levels else SparseTree()
        self.path = TreePath((*above.digits, *digits), (*above.levels, self))
        self.cell = above.then(digits[:1] if max_length else digits)  # What has one entry in the table or in the flags.
        if max_length:
            self.lengths = TreeArray(self.tree, "lengths", i32, above)
        if not is_pooled:
            # A store to a byte or to a word needs no atomic, as one to a bit would. Some GPUs cannot store bytes.
            self.flags = TreeArray(self.tree, "flags", u8 if _session.config().arch is HOST else i32, self.cell)
            self.tree.add([self.flags])
            return
        self.table = TreeArray(self.tree, "table", i32, self.cell, is_table=True)
        self.table.is_of_chunks = bool(max_length)
        parent = above.pooled and above.pooled.pool
        self.pool = SparsePool(self.name, math.prod(self.cell.block_shape) * (parent.most_blocks if parent else 1))
        self.slot = TreePath(self.cell.digits, self.path.levels)  # What has one entry for each slot.
        self.counters = TreeArray(self.tree, "counters", i32, TreePath(), (len(SparsePool.COUNTERS),))
        self.origins = TreeArray(self.tree, "origins", i32, self.slot, (len(self.cell.axes),))  # The cell of each slot.
        self.free, self.states, self.listed, self.releases = (
            TreeArray(self.tree, name, i32, self.slot) for name in ("free", "states", "listed", "releases")
        )
        self.records = self.origins, self.free, self.states, self.listed, self.releases
        self.pool.counters = self.counters
        self.tree.add([self.counters, *self.bookkeeping, *self.records])
        self.tree.pooled_levels.append(self)

    @property
    def bookkeeping(self) -> list[TreeArray]:
        """What tells which cells are active."""
        return [tree_array for tree_array in (self.table, self.flags, self.lengths) if tree_array]

    def below(self) -> list[TreeArray]:
        """What must be zero in a cell that is not active, as far as it lies in the same slot as that cell."""
        pooled = self.path.pooled
        found = (each for each in self.tree.tree_arrays if self in each.path.levels and each.path.pooled is pooled)
        return [tree_array for tree_array in found if not (pooled and tree_array in pooled.records)]

    def pooled_levels_below(self) -> list["SparseLevel"]:
        return [level for level in self.tree.pooled_levels if self in level.above.levels]


class _VersionToken:
    """Kernels watch this, and are translated again when it dies."""


class SparseTree:
    """All that lies below one sparse node which has only dense ones above it."""

    def __init__(self) -> None:
        self.tree_arrays: list[TreeArray] = []
        self.pooled_levels: list[SparseLevel] = []  # The levels that have a pool, each after those above it.
        self.tapes = 0  # How many tapes refer to the arrays, which must not move meanwhile.
        self.versions = [_VersionToken()]
        self._why_empty = ""
        _session.current().own(self)

    def add(self, tree_arrays: Sequence[TreeArray]) -> None:
        """Kernels that clear cells must clear these arrays too, so all are translated again."""
        self.check()
        for tree_array in tree_arrays:
            if not tree_array.pool:
                tree_array.array = allocate(tree_array, 1)
        for pool in dict.fromkeys(tree_array.pool for tree_array in tree_arrays if tree_array.pool):
            pool.add([tree_array for tree_array in tree_arrays if tree_array.pool is pool], may_move=not self.tapes)
        self.tree_arrays += tree_arrays
        self.versions[:] = [_VersionToken()]

    @property
    def may_grow(self) -> bool:
        return any(level.pool and level.pool.may_grow for level in self.pooled_levels)

    def grow(self, pool: SparsePool | None = None, more: int = 0) -> None:
        """Runs between launches. The next launch may need `more` blocks of `pool`."""
        for level in self.pooled_levels if not self.tapes else ():
            if level.pool and level.pool.grow(more if level.pool is pool else 0):
                self.versions[:] = [_VersionToken()]

    def check(self) -> None:
        if self._why_empty:
            raise QuadrantsRuntimeError(f"This sparse node {self._why_empty}.")

    @property
    def is_live(self) -> bool:
        return not self._why_empty

    def _release(self, why: str = "was freed by qd.reset() or a later qd.init(): make it again") -> None:
        self._why_empty = why
        self.versions.clear()
        for tree_array in self.tree_arrays:
            vars(tree_array).pop("array", None)
