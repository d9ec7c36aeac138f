"""Finds races on shared memory: two threads, one cell, a plain write, and no barrier or fence between them."""

from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.interpreter.lanes import SUBGROUP_SIZE, Fault
from quadrants_codegen.ir.nodes import Node

Cell = tuple[int, ...]


class Moment(NamedTuple):
    """A thread, and how many times it or its block had synchronised by then."""

    thread: int
    fences: int
    subgroup_barriers: int
    barriers: int
    grid_fences: int


class _Access(NamedTuple):
    node: Node
    moment: Moment


class Races:
    """Watches one block. An access is safely past once its own thread has gone through a fence or a barrier."""

    def __init__(self, threads: int) -> None:
        self.fences = [0] * threads
        self.subgroup_barriers = [0] * threads
        self.barriers = self.grid_fences = 0  # The latter counts those of all the block's threads.
        self.writes: dict[tuple[Buffer, Cell], _Access] = {}
        self.others: dict[tuple[Buffer, Cell], dict[int, _Access]] = {}  # Each thread's latest since that write.

    def pass_barrier(self) -> None:
        self.barriers += 1
        self.writes.clear()
        self.others.clear()

    def moment(self, thread: int) -> Moment:
        return Moment(thread, self.fences[thread], self.subgroup_barriers[thread], self.barriers, self.grid_fences)

    def orders(self, earlier: Moment, other: int) -> bool:
        """Whether what a thread did at that moment comes before what the thread `other` does now."""
        thread = earlier.thread
        if thread == other or self.fences[thread] > earlier.fences or self.barriers > earlier.barriers:
            return True
        same_subgroup = thread // SUBGROUP_SIZE == other // SUBGROUP_SIZE
        return same_subgroup and self.subgroup_barriers[thread] > earlier.subgroup_barriers

    def note(self, node: Node, cell: Cell, thread: int) -> None:
        key = node.attr, cell
        access = _Access(node, self.moment(thread))
        if key in self.writes:
            self.check(self.writes[key], access, cell)
        if node.op is ops.STORE:
            for earlier in self.others.pop(key, {}).values():
                self.check(earlier, access, cell)
            self.writes[key] = access
        else:
            self.others.setdefault(key, {})[thread] = access

    def check(self, earlier: _Access, later: _Access, cell: Cell) -> None:
        if self.orders(earlier.moment, later.moment.thread):
            return
        cause = (
            f"a race on shared memory at `{later.node.attr.name}{list(cell)}`: {_describe(earlier)} and "
            f"{_describe(later)}, with no barrier or fence between. Put qd.simt.block.sync() between them."
        )
        raise Fault(cause, later.node.position)


def _describe(access: _Access) -> str:
    verb = {ops.STORE: "writes", ops.LOAD: "reads"}.get(access.node.op, "updates")
    position = access.node.position
    return f"thread {access.moment.thread} {verb} it" + (f" at {position.file}:{position.line}" if position else "")
