"""The data structure of a sparse tree, which is like a multi-level page table.

Each node on the way from the root splits an index into one more *digit* for each of its axes. A node whose sparse
blocks are allocated on demand has a *pool* of them, and a *table* that gives the *pool slot* of each of its cells.
Whatever lies below that node, down to the next pool, is an array with the indices `[slot, *digits]`. So is all that
lies above the first pool, with 0 as its only slot. For example:

    qd.root.pointer(qd.i, 16).dense(qd.i, 8).place(x)
    x[i]   is   contents[table[0, i // 8], i % 8]

The table names slot 0 for an inactive cell. That slot holds zeros, so a read needs no branch.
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
    """The kind of a tree node. The value is the name of the method that makes such a node."""

    DENSE = "dense"
    POINTER = "pointer"
    BITMASKED = "bitmasked"
    LIST = "dynamic"


class Digit(NamedTuple):
    """One digit of the index along an axis, which has `extent` values."""

    axis: int
    extent: int


@dataclass(frozen=True)
class TreePath:
    """The path from the root to a node: the digits of the node's indices, and the sparse levels on the way."""

    digits: tuple[Digit, ...] = ()
    levels: tuple["SparseLevel", ...] = ()

    def then(self, digits: Sequence[Digit]) -> "TreePath":
        """Returns this path, extended by further digits but by no sparse level."""
        return TreePath((*self.digits, *digits), self.levels)

    @functools.cached_property
    def axes(self) -> list[int]:
        """The numbers of the axes that have digits, in the order of a cell's indices."""
        return sorted({digit.axis for digit in self.digits})

    @functools.cached_property
    def pooled(self) -> "SparseLevel | None":
        """The deepest level that has a pool. The cells at the end of the path lie in that pool's sparse blocks."""
        return next((level for level in reversed(self.levels) if level.pool), None)

    @functools.cached_property
    def slot_rank(self) -> int:
        """The number of leading digits that choose the pool slot. The others choose a cell of its sparse block."""
        return len(self.pooled.cell.digits) if self.pooled else 0

    @property
    def block_shape(self) -> Shape:
        """The extents of the digits that choose a cell within a sparse block."""
        return tuple(digit.extent for digit in self.digits[self.slot_rank :])

    def extents(self, axis: int) -> list[int]:
        """Returns the extents of the digits of one axis, from the most significant."""
        return [digit.extent for digit in self.digits if digit.axis == axis]

    @property
    def spans(self) -> Shape:
        """How many indices the digits can express along each axis. A list's last chunk may go past its shape."""
        return tuple(math.prod(self.extents(axis)) for axis in self.axes)

    def is_leading(self, position: int) -> bool:
        """Returns whether a digit is the most significant of its axis, and so is out of range if the index is."""
        return all(digit.axis != self.digits[position].axis for digit in self.digits[:position])

    def split(self, indices: Iterable[Any], divide: Any = divmod) -> list[Any]:
        """Returns the digits of a cell, given its index along each axis. `divide` is `divmod` for the indices' type."""
        remaining, digits = dict(zip(self.axes, indices)), []
        for position, (axis, extent) in reversed(list(enumerate(self.digits))):
            digit = remaining[axis]
            if not self.is_leading(position):
                remaining[axis], digit = divide(digit, extent)
            digits.append(digit)
        return digits[::-1]

    def join(self, digits: Sequence[Any]) -> list[Any]:
        """Returns a cell's index along each axis, given its digits. This is the inverse of `split`."""
        indices: dict[int, Any] = {}
        for (axis, extent), digit in zip(self.digits, digits):
            indices[axis] = indices[axis] * extent + digit if axis in indices else digit
        return [indices[axis] for axis in self.axes]


class TreeArray:
    """An array with an element for each cell at the end of a path: a field's contents, or a part of the bookkeeping.

    Its shape is `(slots, *block_shape)`. `field()` gives the field whose contents it holds, or None.
    """

    array: Array
    is_of_chunks = False  # Whether it is the table of a dynamic node, whose entries name the chunks of lists.

    def __init__(
        self, tree: "SparseTree", name: str, type: Type, path: TreePath, element: Shape = (), is_table: bool = False
    ) -> None:
        self.tree, self.name, self.type, self.path, self.element_shape = tree, name, type, path, element
        self.pool = path.pooled and path.pooled.pool
        self.is_table = is_table
        self.field: weakref.ref[Any] = lambda: None  # type: ignore[assignment]
        # A table has one more entry along each leading digit, which stays 0, and stands for any index out of range.
        padding = (1 if is_table and path.is_leading(n) else 0 for n in range(path.slot_rank, len(path.digits)))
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
        """Switches this tree array, and its field, to new memory."""
        self.array = array
        if (field := self.field()) is not None:
            field._move(array)

    def contents(self) -> NDArray[Any]:
        """Returns, on the host, the part of the array for the pool slots that have ever been in use."""
        rows = self.pool.peak() if self.pool else 1
        return memory.read(memory.window(self.array, [(0, rows), *((0, extent) for extent in self.block_shape)]))


class SparseLevel:
    """The bookkeeping of one pointer, bitmasked or dynamic node.

    A level has either `flags`, or a `table` and a `pool`. A dynamic node has `lengths` too.
    """

    table: TreeArray | None = None  # The pool slot of each cell's sparse block. An entry of 0 or less names none.
    flags: TreeArray | None = None  # For a bitmasked node without a pool: whether each cell is active.
    lengths: TreeArray | None = None  # For a dynamic node, the length of each list.
    pool: SparsePool | None = None

    def __init__(
        self, node: Any, above: TreePath, digits: Sequence[Digit], is_pooled: bool, max_length: int = 0
    ) -> None:
        """Allocates the level's arrays. `digits` are those that the node adds to the path `above`.

        Only a dynamic node has a `max_length`. It has two digits: for the chunk, and for the place in the chunk.
        """
        self.node, self.name = weakref.ref(node), str(node)
        self.above = above  # The path to the node's parent.
        self.max_length = max_length
        self.tree: SparseTree = above.levels[0].tree if above.levels else SparseTree()
        self.path = TreePath((*above.digits, *digits), (*above.levels, self))
        # The path to the things that each have one entry in the table or the flags: cells, or a list's chunks.
        self.cell = above.then(digits[:1] if max_length else digits)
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
        # The node needs the most sparse blocks when each of its cells is active, in each sparse block above it.
        self.pool = SparsePool(self.name, math.prod(self.cell.block_shape) * (parent.most_blocks if parent else 1))
        # The path of the arrays that have one entry for each pool slot.
        self.slot = TreePath(self.cell.digits, self.path.levels)
        self.counters = TreeArray(self.tree, "counters", i32, TreePath(), (len(SparsePool.COUNTERS),))
        # The indices of the cell for which each pool slot was last taken.
        self.origins = TreeArray(self.tree, "origins", i32, self.slot, (len(self.cell.axes),))
        self.free = TreeArray(self.tree, "free", i32, self.slot)  # The free list: the numbers of unused slots.
        self.states = TreeArray(self.tree, "states", i32, self.slot)  # Whether each slot is free, taken or garbage.
        self.listed = TreeArray(self.tree, "listed", i32, self.slot)  # `live_cells` of each, before the latest loop.
        self.releases = TreeArray(self.tree, "releases", i32, self.slot)  # How often each has been freed, for tapes.
        # These arrays describe the pool slots themselves, so a deactivation does not zero them.
        self.records = self.origins, self.free, self.states, self.listed, self.releases
        self.pool.counters = self.counters
        self.tree.add([self.counters, *self.bookkeeping, *self.records])
        self.tree.pooled_levels.append(self)

    @property
    def bookkeeping(self) -> list[TreeArray]:
        """The arrays that tell which of the level's cells are active."""
        return [tree_array for tree_array in (self.table, self.flags, self.lengths) if tree_array]

    def below(self) -> list[TreeArray]:
        """Returns the arrays that must be zero below an inactive cell, down to the tables of the next pools."""
        pooled = self.path.pooled
        found = (each for each in self.tree.tree_arrays if self in each.path.levels and each.path.pooled is pooled)
        return [tree_array for tree_array in found if not (pooled and tree_array in pooled.records)]

    def pooled_levels_below(self) -> list["SparseLevel"]:
        """Returns the levels below this one that have pools."""
        return [level for level in self.tree.pooled_levels if self in level.above.levels]


class _VersionToken:
    """An object that dies when the tree's arrays change. The kernels that use the tree are then translated again."""


class SparseTree:
    """The arrays and pools at and below one sparse node that has only dense nodes above it."""

    def __init__(self) -> None:
        self.tree_arrays: list[TreeArray] = []
        self.pooled_levels: list[SparseLevel] = []  # The levels that have a pool, each after those above it.
        self.tapes = 0  # How many tapes refer to the arrays, which must not move meanwhile.
        self.versions = [_VersionToken()]  # The kernels that use the tree keep this list, and watch its item.
        # Once the tree is freed, this completes the message of the error that any use raises.
        self._why_empty = ""
        _session.current().own(self)

    def add(self, tree_arrays: Sequence[TreeArray]) -> None:
        """Allocates more arrays in this tree.

        A kernel that deactivates cells must zero these arrays too, so all kernels that use the tree are translated
        again.
        """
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
        """Grows the pools that are half full, between launches. The next launch may need `more` slots of `pool`."""
        if self.tapes:
            return
        for level in self.pooled_levels:
            if level.pool and level.pool.grow(more if level.pool is pool else 0):
                self.versions[:] = [_VersionToken()]

    def check(self) -> None:
        """Raises if the tree has been freed."""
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
