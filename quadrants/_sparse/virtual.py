"""Sparse trees as a kernel sees them while it is traced: as dense buffers that have no memory.

Everything that works on an array's element therefore works on a sparse field's. What has no such form, as `activate`
and `append`, is an access to a further buffer, whose role gives that access its meaning.
"""

import enum
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from quadrants._lang.arrays import ArrayView, ElementShape
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.ranges import axis
from quadrants._lang.trace import Trace, tracing
from quadrants._lang.values import Scalar
from quadrants._sparse.levels import Level, Lineage, Store
from quadrants._storage.memory import Shape
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.types import i32, u1, u64


class Role(enum.Enum):
    CONTENTS = "a field's elements"
    ACTIVITY = "a load asks whether a node's cell is active, and a store of True or False makes it so"
    LENGTH = "a load gives a list's length, an `atomic_add` reserves an element, and a store empties the list"
    ADDRESSES = "a load gives the address of a field's element"
    VISITS = "a load asks whether the loop over a node visits a cell. It is the first statement of that loop"


class Meaning(NamedTuple):
    role: Role
    lineage: Lineage  # Of a list's parent, for LENGTH.
    level: Level  # The last sparse one.
    store: Store | None = None  # For CONTENTS and ADDRESSES.


_TYPES = {Role.ACTIVITY: u1, Role.LENGTH: i32, Role.ADDRESSES: u64, Role.VISITS: u1}


class Virtual:
    """The virtual buffers of one kernel."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.meanings: dict[Buffer, Meaning] = {}
        self.unactivated: set[Level] = set()  # Those that `qd.no_activate` has named.
        self._buffers: dict[Meaning, Buffer] = {}

    @staticmethod
    def current() -> "Virtual":
        trace = tracing()
        trace.virtual = virtual = trace.virtual or Virtual(trace)
        return virtual

    def buffer(self, meaning: Meaning, name: str, shape: Shape) -> Buffer:
        if meaning not in self._buffers:
            meaning.level.tree.check()
            type = meaning.store.type if meaning.store and meaning.role is Role.CONTENTS else _TYPES[meaning.role]
            self._buffers[meaning] = Buffer(name, type, Space.GLOBAL, shape)
            self.meanings[self._buffers[meaning]] = meaning
        return self._buffers[meaning]

    def addresses_of(self, contents: Buffer) -> Buffer:
        meaning = self.meanings[contents]._replace(role=Role.ADDRESSES)
        return self.buffer(meaning, contents.name, tuple(extent or 0 for extent in contents.shape))


def view_of(field: Any) -> ArrayView:
    virtual, store = Virtual.current(), field._store
    name = virtual.trace.storage_names.get(id(field)) or field._name or "field"
    meaning = Meaning(Role.CONTENTS, store.lineage, store.lineage.levels[-1], store)
    buffer = virtual.buffer(meaning, name, field.shape + field._element_shape)
    return ArrayView(buffer, ElementShape(field._element_shape), None, field._offset)


def active_cells(lineage: Lineage, shape: Shape, offset: Shape | None) -> IndexSpace:
    """A loop over all cells that skips the inactive ones. If it is parallel, it later becomes one over blocks."""

    def indices(counters: list[Scalar]) -> Sequence[Any]:
        virtual = Virtual.current()
        b, visits = virtual.trace.b, virtual.buffer(Meaning(Role.VISITS, lineage, lineage.levels[-1]), "visits", shape)
        b.exit_if(b(ops.NOT, b.load(visits, [counter.node for counter in counters])), ops.CONTINUE)
        return list(map(operator.add, counters, offset)) if offset else counters

    return IndexSpace([axis(0, extent) for extent in shape], indices)
