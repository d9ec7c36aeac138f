"""Detects data races between the iterations of a parallel loop, on global arrays and on the variables that they share.

A race is a plain store that changes a cell, and a plain access to that cell by another iteration, with no barrier or
fence between them. An atomic is never part of a race, and a store of the value that the cell already has does not count
as a change.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Position, Space
from quadrants_codegen.ir.interpreter.shared_races import CellIndex, SharedRaceDetector, Timestamp
from quadrants_codegen.ir.interpreter.threads import GLOBAL_DETECTOR, ITERATION, SHARED_DETECTOR, THREAD, Registers
from quadrants_codegen.ir.nodes import Node, accesses, axes, walk, writes

_SYNCHRONISING = (ops.VOLATILE_LOAD, ops.ATOMIC_CAS, ops.ATOMIC_EXCHANGE)  # These mark a buffer as a flag or a lock.


class Race(NamedTuple):
    """A race that has been found, which the runtime shows as a warning."""

    text: str
    position: Position | None  # The position of the later access.
    other_position: Position | None


@dataclass(eq=False, slots=True)
class Iteration:
    """One iteration of a watched loop. Its text names it in the report of a race."""

    number: int
    note: Message | None = None  # The loop's variables, as the program names them. `fields` holds their values.
    fields: Sequence[Any] = ()

    def __str__(self) -> str:
        return f"the iteration with {self.note.render_values(self.fields)}" if self.note else f"iteration {self.number}"


# An access is its node, whether it changed the cell and, if the loop's threads cooperate, its block's detector and its
# logical time in that block. It is a plain tuple, since one is made for every access that is watched.
_Access = tuple[Node, bool, SharedRaceDetector | None, Timestamp | None]
Observer = Callable[[Registers, CellIndex], None]


def watched_buffers(
    loop: Node, common: Container[Buffer], aliased: Container[Buffer], polling: Container[Node]
) -> set[Buffer]:
    """Returns the buffers on which the iterations of a loop may race.

    `common` holds the locals that the iterations share, `aliased` the buffers that may overlap, and `polling` the loads
    that are meant to race. Buffers that serve as flags or locks are left out, since a plain store is the usual way to
    release one.
    """
    inside = accesses([loop])
    found = {
        buffer: nodes
        for buffer, nodes in inside.items()
        if (buffer.space is Space.GLOBAL or buffer in common)
        and not any(node.op in _SYNCHRONISING or node in polling for node in nodes)
    }
    stored = {buffer for buffer, nodes in found.items() if any(node.op is ops.STORE for node in nodes)}
    stores_alias = any(buffer in aliased for buffer in stored)
    axis_of = _axes_of_values(loop, {buffer: nodes for buffer, nodes in inside.items() if buffer not in common})

    def is_owned(buffer: Buffer) -> bool:
        """Returns whether every access is like `x[i, j]`. Most are, and watching them would double the run time."""
        # A column holds all accesses' indices along one axis of the buffer. Each index of the loop must fill a column.
        columns = [{axis_of.get(index) for index in column} for column in zip(*(n.indices for n in found[buffer]))]
        return all({axis} in columns for axis in range(len(axes(loop))))

    watched = {buffer for buffer in stored if not is_owned(buffer)}
    if stores_alias:
        watched.update(buffer for buffer in found if buffer in aliased)
    return watched


def _axes_of_values(loop: Node, own: dict[Buffer, list[Node]]) -> dict[Node, int]:
    """Returns the values that equal an index of the loop, each with its axis.

    Such a value is an `index` node, or a load from a variable that is assigned nothing else. `own` holds the accesses
    to the buffers that are not shared with code outside the loop.
    """

    def cell(node: Node) -> Hashable:
        return node.attr, *(index.attr for index in node.indices)

    def is_assigned_once(nodes: list[Node]) -> bool:
        cells = [cell(node) for node in nodes if writes(node)]
        return len(set(cells)) == len(cells) and all(arg.op is ops.CONST for n in nodes for arg in n.indices)

    fixed = {buffer for buffer, nodes in own.items() if buffer.space is Space.LOCAL and is_assigned_once(nodes)}
    axis_of: dict[Any, int] = {}  # The keys are values, and cells of variables.
    for node in walk([loop]):
        if node.op is ops.INDEX:
            axis_of[node] = node.attr
        elif node.op is ops.STORE and node.attr in fixed and node.args[-1] in axis_of:
            axis_of[cell(node)] = axis_of[node.args[-1]]
        elif node.op is ops.LOAD and node.attr in fixed and cell(node) in axis_of:
            axis_of[node] = axis_of[cell(node)]
    return axis_of


class GlobalRaceDetector:
    """The race detector for one run of a parallel loop. It reports at most one race for each buffer."""

    def __init__(self, cooperates: bool, found: list[Race]) -> None:
        self.cooperates, self.found = cooperates, found
        # For each cell, the last store that changed it, followed by each other iteration's latest access since then.
        self.histories: dict[Hashable, dict[Iteration, _Access]] = {}
        self.reported: set[Buffer] = set()

    def check(self, first: Iteration, earlier: _Access, second: Iteration, later: _Access, cell: CellIndex) -> None:
        """Reports two conflicting accesses as a race, unless a barrier or a fence orders them.

        The iteration `first` made the access `earlier`, and the iteration `second` is making the access `later`.
        """
        other, _, block, timestamp = earlier
        node, _, own_block, now = later
        if first is second or node.attr in self.reported:
            return
        if block and timestamp and now:
            if block is own_block:
                is_ordered = block.orders(timestamp, now.thread)
            else:
                # Another block's access is ordered only if that block has passed a grid fence since.
                is_ordered = block.grid_fences > timestamp.grid_fences
            if is_ordered:
                return
        self.reported.add(node.attr)
        if cell:
            name = f"`{node.attr.name}{list(cell)}`"
        else:
            name = f"`{node.attr.name}[None]`" if node.attr.space is Space.GLOBAL else f"`{node.attr.name}`"
        alias = "" if other.attr is node.attr else f", which is the memory of `{other.attr.name}` too"
        text = (
            f"A race on {name}{alias}: {_describe(first, other)}, and {_describe(second, node)}. The iterations of a "
            "parallel loop run in any order, so other backends may give other results. "
            + (_WAYS_OUT if node.attr.space is Space.GLOBAL else _WAYS_OUT_FOR_VARIABLES)
        )
        self.found.append(Race(text, node.position, other.position))


_SERIALISE = "use += or another atomic, or put qd.loop_config(serialize=True) before the loop."
_WAYS_OUT = f"Write to a second array, {_SERIALISE}"
_WAYS_OUT_FOR_VARIABLES = f"Declare the variable inside the loop, {_SERIALISE}"


def _describe(iteration: Iteration, node: Node) -> str:
    place = f" at {node.position.file}:{node.position.line}" if node.position else ""
    return f"{iteration} {'writes' if node.op is ops.STORE else 'reads'} it{place}"


def observer(node: Node, array: int, value: int | None, is_aliased: bool) -> Observer:
    """Returns the callback that runs before a plain load or store, and compares it with the cell's history.

    `array` and `value` are the numbers of registers. For a load, `value` is None.
    """
    buffer = node.attr

    def observe(r: Registers, cell: CellIndex) -> None:
        detector, iteration = r[GLOBAL_DETECTOR], r[ITERATION]
        changes = value is not None and _differ(r[array][cell], r[value])
        access: _Access = (node, changes, None, None)
        if detector.cooperates:
            access = (node, changes, r[SHARED_DETECTOR], r[SHARED_DETECTOR].timestamp(r[THREAD]))
        # Buffers that overlap have different names for one cell, so they go by its address.
        key = _address(r[array], cell) if is_aliased else (buffer, cell)
        history = detector.histories.get(key)
        if history is None or changes:  # A change conflicts with every access since the previous change.
            for other in history or ():
                if other is not iteration:
                    detector.check(other, history[other], iteration, access, cell)
            detector.histories[key] = {iteration: access}
        elif iteration not in history:  # A load conflicts only with the last change, which is the first entry.
            first = next(iter(history))
            if value is None and history[first][1]:  # The first entry is no change if the loop has made none yet.
                detector.check(first, history[first], iteration, access, cell)
            history[iteration] = access
        elif not history[iteration][1]:  # An iteration's own change stays on record.
            history[iteration] = access

    return observe


def _differ(old: Any, new: Any) -> bool:
    """Returns whether storing `new` changes a cell that holds `old`. All NaNs count as equal."""
    return bool(old != new and (old == old or new == new))


def _address(array: Any, cell: CellIndex) -> int:
    return int(array.ctypes.data + sum(index * stride for index, stride in zip(cell, array.strides)))
