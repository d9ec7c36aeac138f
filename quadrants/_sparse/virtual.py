"""Sparse trees as a kernel sees them while it is traced: as dense buffers that have no memory.

Everything that works on an array's element therefore works on a sparse field's. What has no such form, as `activate`
and `append`, is an access to a further buffer, whose role gives that access its meaning.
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
    CONTENTS = "a field's elements"
    ACTIVITY = "a load asks whether a node's cell is active, and a store of True or False makes it so"
    LENGTH = "a load gives a list's length, an `atomic_add` reserves an element, and a store empties the list"
    ADDRESSES = "a load gives the address of a field's element"
    LISTING = "a store lists the cells that are active before a serial loop, and a load asks whether it listed a cell"
    VISITS = "a load asks whether a parallel loop over a node visits a cell. It is the first statement of that loop"


class BufferMeaning(NamedTuple):
    role: Role
    path: TreePath  # Of a list's parent, for LENGTH.
    level: SparseLevel  # The last sparse one.
    tree_array: TreeArray | None = None  # For CONTENTS and ADDRESSES.


_TYPES = {Role.ACTIVITY: u1, Role.LENGTH: i32, Role.ADDRESSES: u64, Role.LISTING: u1, Role.VISITS: u1}


class VirtualBuffers:
    """The virtual buffers of one kernel."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.meanings: dict[Buffer, BufferMeaning] = {}
        self.no_activate: set[SparseLevel] = set()  # Those that `qd.no_activate` has named.
        self._buffers: dict[BufferMeaning, Buffer] = {}

    @staticmethod
    def current() -> "VirtualBuffers":
        trace = tracing()
        trace.virtual = virtual = trace.virtual or VirtualBuffers(trace)
        return virtual

    def buffer(self, meaning: BufferMeaning, name: str, shape: Shape) -> Buffer:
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
        meaning = self.meanings[contents]._replace(role=Role.ADDRESSES)
        return self.buffer(meaning, contents.name, tuple(extent or 0 for extent in contents.shape))


def view_of(field: Any) -> ArrayView:
    virtual, tree_array = VirtualBuffers.current(), field._tree_array
    name = virtual.trace.storage_names.get(id(field)) or field._name or "field"
    meaning = BufferMeaning(Role.CONTENTS, tree_array.path, tree_array.path.levels[-1], tree_array)
    buffer = virtual.buffer(meaning, name, field.shape + field._element_shape)
    return ArrayView(buffer, ElementShape(field._element_shape), None, field._offset)


def active_cells(path: TreePath, shape: Shape, offset: Shape | None) -> IndexSpace:
    box = IndexSpace([axis(0, extent) for extent in shape])

    @contextmanager
    def open_cells() -> Iterator[Sequence[Any]]:
        """A parallel loop is traced as one over all cells. It later becomes one over the active blocks."""
        trace = tracing()
        is_serial = trace.depth or trace.loop_options.serial
        with _serial_nest(path) if is_serial else open_loop(box) as indices:
            _skip_inactive(Role.ACTIVITY if is_serial else Role.VISITS, path, indices, shape)
            yield list(map(operator.add, indices, offset)) if offset else indices

    return IndexSpace(box.bounds, opener=open_cells)


@contextmanager
def _serial_nest(path: TreePath) -> Iterator[Sequence[Any]]:
    """A serial loop for each digit, which skips the cells of an inactive block as a whole.

    An outermost loop sees only the blocks that were active when it began, as it would if it were parallel.
    """
    virtual, zero = VirtualBuffers.current(), const(i32, 0)
    if listed := None if virtual.trace.depth else path.pooled:
        listing = virtual.buffer(BufferMeaning(Role.LISTING, listed.path, listed), "cells", listed.path.spans)
        virtual.trace.b.store(listing, const(u1, True), [zero] * len(listing.shape))
    with ExitStack() as loops:
        digits: list[Any] = []
        for digit in path.digits:
            digits += loops.enter_context(open_loop(IndexSpace([axis(0, digit.extent)])))
            for level in path.levels:
                if len(digits) in (len(level.cell.digits), len(level.path.digits)):  # These differ for a list.
                    first = level.path.join([*digits, Scalar(zero)])
                    role = Role.LISTING if level is listed else Role.ACTIVITY
                    _skip_inactive(role, level.path, first, level.path.spans)
        yield path.join(digits)


def _skip_inactive(role: Role, path: TreePath, indices: Sequence[Scalar], shape: Shape) -> None:
    virtual = VirtualBuffers.current()
    b, cells = virtual.trace.b, virtual.buffer(BufferMeaning(role, path, path.levels[-1]), "cells", shape)
    b.exit_if(b(ops.NOT, b.load(cells, [index.node for index in indices])), ops.CONTINUE)
