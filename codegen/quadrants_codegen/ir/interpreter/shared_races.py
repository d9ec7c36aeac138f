"""Detects data races on shared memory.

A race is two accesses to one cell by different threads, of which at least one is a plain store, with no barrier or
fence that orders them. The order comes from counting each thread's synchronisations, much as a vector clock does.
"""

from typing import NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.interpreter.threads import SUBGROUP_SIZE, Fault
from quadrants_codegen.ir.nodes import Node

# The indices of one cell of an array.
CellIndex = tuple[int, ...]


class Timestamp(NamedTuple):
    """The logical time of an access: its thread, and how often that thread and its block had synchronised before it."""

    thread: int
    fences: int
    subgroup_barriers: int
    barriers: int
    grid_fences: int


class _SharedAccess(NamedTuple):
    node: Node
    timestamp: Timestamp


class SharedRaceDetector:
    """The race detector for one block.

    An access is ordered before other threads' later accesses once its own thread has passed a fence or a barrier.
    """

    def __init__(self, threads: int) -> None:
        # The numbers of fences and of subgroup barriers that each thread has passed.
        self.fences = [0] * threads
        self.subgroup_barriers = [0] * threads
        self.barriers = self.grid_fences = 0  # These two are counts for the whole block.
        # The last plain store to each cell since the last barrier.
        self.writes: dict[tuple[Buffer, CellIndex], _SharedAccess] = {}
        # For each cell, each thread's latest load or atomic since that store.
        self.others: dict[tuple[Buffer, CellIndex], dict[int, _SharedAccess]] = {}

    def pass_barrier(self) -> None:
        self.barriers += 1
        self.writes.clear()
        self.others.clear()

    def timestamp(self, thread: int) -> Timestamp:
        return Timestamp(thread, self.fences[thread], self.subgroup_barriers[thread], self.barriers, self.grid_fences)

    def orders(self, earlier: Timestamp, other: int) -> bool:
        """Returns whether an access at the time `earlier` happens before whatever the thread `other` does now."""
        thread = earlier.thread
        if thread == other or self.fences[thread] > earlier.fences or self.barriers > earlier.barriers:
            return True
        same_subgroup = thread // SUBGROUP_SIZE == other // SUBGROUP_SIZE
        return same_subgroup and self.subgroup_barriers[thread] > earlier.subgroup_barriers

    def note(self, node: Node, cell: CellIndex, thread: int) -> None:
        """Records an access, and raises `Fault` if it races with an earlier one."""
        key = node.attr, cell
        access = _SharedAccess(node, self.timestamp(thread))
        if key in self.writes:
            self.check(self.writes[key], access, cell)
        if node.op is ops.STORE:
            for earlier in self.others.pop(key, {}).values():
                self.check(earlier, access, cell)
            self.writes[key] = access
        else:
            self.others.setdefault(key, {})[thread] = access

    def check(self, earlier: _SharedAccess, later: _SharedAccess, cell: CellIndex) -> None:
        if self.orders(earlier.timestamp, later.timestamp.thread):
            return
        cause = (
            f"a race on shared memory at `{later.node.attr.name}{list(cell)}`: {_describe(earlier)} and "
            f"{_describe(later)}, with no barrier or fence between. Put qd.simt.block.sync() between them."
        )
        raise Fault(cause, later.node.position)


def _describe(access: _SharedAccess) -> str:
    verb = {ops.STORE: "writes", ops.LOAD: "reads"}.get(access.node.op, "updates")
    position = access.node.position
    return f"thread {access.timestamp.thread} {verb} it" + (f" at {position.file}:{position.line}" if position else "")
