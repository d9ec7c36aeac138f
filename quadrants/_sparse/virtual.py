"""Virtual buffers: while a kernel is traced, a sparse field is a dense buffer that has no memory.

All of the frontend's code for an array's element therefore works on a sparse field too. An operation that dense arrays
lack, such as `activate` or `append`, is traced as an access to a further virtual buffer, whose `Role` says what the
access means. `lowering.py` later replaces all of these accesses.
"""

import enum
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from quadrants._lang.arrays import ArrayView, ElementShape
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.loops import open_loop
from quadrants._lang.ranges import axis
from quadrants._lang.trace import Trace, tracing
from quadrants._lang.values import Scalar
from quadrants._sparse.levels import SparseLevel, TreeArray, TreePath
from quadrants._storage.memory import Shape
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import i32, u1, u64


class Role(enum.Enum):
    """What the accesses to a virtual buffer mean."""

    CONTENTS = "a field's elements"
    ACTIVITY = "a load asks whether a node's cell is active, and a store of True or False makes it so"
    LENGTH = "a load gives a list's length, an `atomic_add` reserves an element, and a store empties the list"
    ADDRESSES = "a load gives the address of a field's element"
    LISTING = "a store lists the cells that are active before a serial loop, and a load asks whether it listed a cell"
    VISITS = "a load asks whether a parallel loop over a node visits a cell. It is the first statement of that loop"


class BufferMeaning(NamedTuple):
    """What one virtual buffer stands for: its role, and the part of a sparse tree to which that applies."""

    role: Role
    path: TreePath  # The path to the cells that the buffer's indices name. For LENGTH, those are the list's parents.
    level: SparseLevel  # The deepest sparse level.
    tree_array: TreeArray | None = None  # The field's contents, for CONTENTS and ADDRESSES.


_TYPES = {Role.ACTIVITY: u1, Role.LENGTH: i32, Role.ADDRESSES: u64, Role.LISTING: u1, Role.VISITS: u1}


class VirtualBuffers:
    """The virtual buffers of the kernel that is being traced, each with its meaning."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.meanings: dict[Buffer, BufferMeaning] = {}
        self.no_activate: set[SparseLevel] = set()  # The levels that `qd.no_activate` has named.
        self._buffers: dict[BufferMeaning, Buffer] = {}

    @staticmethod
    def current() -> "VirtualBuffers":
        trace = tracing()
        trace.virtual = virtual = trace.virtual or VirtualBuffers(trace)
        return virtual

    def buffer(self, meaning: BufferMeaning, name: str, shape: Shape) -> Buffer:
        """Returns the virtual buffer that has this meaning, which is made when it is first asked for."""
        if meaning not in self._buffers:
            meaning.level.tree.check()
            type = (
                meaning.tree_array.type
                if meaning.tree_array and meaning.role is Role.CONTENTS
                else _TYPES[meaning.role]
            )
            self._buffers[meaning] = Buffer(name, type, Space.GLOBAL, shape)
            self.meanings[self._buffers[meaning]] = meaning
        return self._buffers[meaning]

    def addresses_of(self, contents: Buffer) -> Buffer:
        """Returns the virtual buffer from which `qd.get_addr` loads the address of an element of `contents`."""
        meaning = self.meanings[contents]._replace(role=Role.ADDRESSES)
        return self.buffer(meaning, contents.name, tuple(extent or 0 for extent in contents.shape))


def view_of(field: Any) -> ArrayView:
    """Returns the view through which the kernel that is being traced accesses a sparse field."""
    virtual, tree_array = VirtualBuffers.current(), field._tree_array
    name = virtual.trace.storage_names.get(id(field)) or field._name or "field"
    meaning = BufferMeaning(Role.CONTENTS, tree_array.path, tree_array.path.levels[-1], tree_array)
    buffer = virtual.buffer(meaning, name, field.shape + field._element_shape)
    return ArrayView(buffer, ElementShape(field._element_shape), None, field._offset)


def active_cells(path: TreePath, shape: Shape, offset: Shape | None) -> IndexSpace:
    """Returns the index space of a loop over the active cells at the end of a path."""
    box = IndexSpace([axis(0, extent) for extent in shape])

    @contextmanager
    def open_cells() -> Iterator[Sequence[Any]]:
        """Opens the loop. A parallel loop is traced over the whole shape, and is later lowered to the active cells."""
        trace = tracing()
        is_serial = trace.depth or trace.loop_options.serial
        with _serial_nest(path) if is_serial else open_loop(box) as indices:
            _skip_inactive(Role.ACTIVITY if is_serial else Role.VISITS, path, indices, shape)
            yield list(map(operator.add, indices, offset)) if offset else indices

    return IndexSpace(box.bounds, opener=open_cells)


@contextmanager
def _serial_nest(path: TreePath) -> Iterator[Sequence[Any]]:
    """Opens a serial loop for each digit, and yields the indices. An inactive sparse block is skipped as a whole.

    An outermost loop sees only the sparse blocks that were active when it began, as it would if it were parallel.
    """
    virtual, zero = VirtualBuffers.current(), const(i32, 0)
    listed = None if virtual.trace.depth else path.pooled
    if listed:
        listing = virtual.buffer(BufferMeaning(Role.LISTING, listed.path, listed), "cells", listed.path.spans)
        virtual.trace.b.store(listing, const(u1, True), [zero] * len(listing.shape))
    with ExitStack() as loops:
        digits: list[Any] = []
        for digit in path.digits:
            digits += loops.enter_context(open_loop(IndexSpace([axis(0, digit.extent)])))
            for level in path.levels:
                # The two lengths differ for a list, which is tested at each chunk and at each element.
                if len(digits) in (len(level.cell.digits), len(level.path.digits)):
                    first = level.path.join([*digits, Scalar(zero)])
                    role = Role.LISTING if level is listed else Role.ACTIVITY
                    _skip_inactive(role, level.path, first, level.path.spans)
        yield path.join(digits)


def _skip_inactive(role: Role, path: TreePath, indices: Sequence[Scalar], shape: Shape) -> None:
    """Emits a load from the virtual buffer that has this role, and a `continue` if the cell is not active."""
    virtual = VirtualBuffers.current()
    b, cells = virtual.trace.b, virtual.buffer(BufferMeaning(role, path, path.levels[-1]), "cells", shape)
    b.exit_if(b(ops.NOT, b.load(cells, [index.node for index in indices])), ops.CONTINUE)
