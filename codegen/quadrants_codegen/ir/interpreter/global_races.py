"""Finds races between the iterations of a parallel loop, on arrays and on the variables that they have in common.

A race is a plain store that changes a cell, and a plain access to that cell by another iteration, with no barrier or
fence between them. Atomics never take part, and neither do stores of the value that the cell already has.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Position, Space
from quadrants_codegen.ir.interpreter.lanes import ITERATION, RACES, THREAD, WATCH, Registers
from quadrants_codegen.ir.interpreter.races import Cell, Moment, Races
from quadrants_codegen.ir.nodes import Node, accesses, axes, walk, writes

_SYNCHRONISING = (ops.VOLATILE_LOAD, ops.ATOMIC_CAS, ops.ATOMIC_EXCHANGE)


class Race(NamedTuple):
    text: str
    position: Position | None  # Of the later access.
    other_position: Position | None


@dataclass(eq=False, slots=True)
class Iteration:
    number: int
    note: Message | None = None  # The loop's variables, as the program names them, and their values.
    fields: Sequence[Any] = ()

    def __str__(self) -> str:
        return f"the iteration with {self.note.render_values(self.fields)}" if self.note else f"iteration {self.number}"


# The node, whether it changed the cell, and the block and the moment in it if the loop's lanes cooperate.
_Access = tuple[Node, bool, Races | None, Moment | None]
Observer = Callable[[Registers, Cell], None]


def watched_buffers(
    loop: Node, common: Container[Buffer], aliased: Container[Buffer], polling: Container[Node]
) -> set[Buffer]:
    """Those on which the loop may race. Flags and locks are left out, since a plain store is how they are released."""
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
        """Whether every access is like `x[i, j]`. Most are, and to watch them would double the interpreter's time."""
        columns = [{axis_of.get(index) for index in column} for column in zip(*(n.indices for n in found[buffer]))]
        return all({axis} in columns for axis in range(len(axes(loop))))

    return {each for each in stored if not is_owned(each)} | {
        each for each in found if stores_alias and each in aliased
    }


def _axes_of_values(loop: Node, own: dict[Buffer, list[Node]]) -> dict[Node, int]:
    """The values that are an index of the loop: itself, or a load of a variable that is assigned nothing else."""

    def cell(node: Node) -> Hashable:
        return node.attr, *(index.attr for index in node.indices)

    def is_assigned_once(nodes: list[Node]) -> bool:
        cells = [cell(node) for node in nodes if writes(node)]
        return len(set(cells)) == len(cells) and all(arg.op is ops.CONST for n in nodes for arg in n.indices)

    fixed = {buffer for buffer, nodes in own.items() if buffer.space is Space.LOCAL and is_assigned_once(nodes)}
    axis_of: dict[Any, int] = {}  # By node, and by cell.
    for node in walk([loop]):
        if node.op is ops.INDEX:
            axis_of[node] = node.attr
        elif node.op is ops.STORE and node.attr in fixed and node.args[-1] in axis_of:
            axis_of[cell(node)] = axis_of[node.args[-1]]
        elif node.op is ops.LOAD and node.attr in fixed and cell(node) in axis_of:
            axis_of[node] = axis_of[cell(node)]
    return axis_of


class Watch:
    """Watches one run of a parallel loop. It reports one race for each buffer, and then lets that buffer be."""

    def __init__(self, cooperates: bool, found: list[Race]) -> None:
        self.cooperates, self.found = cooperates, found
        # For each cell, the last store that changed it, and then each other iteration's latest access since.
        self.histories: dict[Hashable, dict[Iteration, _Access]] = {}
        self.reported: set[Buffer] = set()

    def check(self, first: Iteration, earlier: _Access, second: Iteration, later: _Access, cell: Cell) -> None:
        (other, _, block, moment), (node, _, own_block, now) = earlier, later
        if first is second or node.attr in self.reported:
            return
        if block and moment and now:
            if block.orders(moment, now.thread) if block is own_block else block.grid_fences > moment.grid_fences:
                return
        self.reported.add(node.attr)
        name = f"`{node.attr.name}{list(cell) if cell else '[None]' * (node.attr.space is Space.GLOBAL)}`"
        alias = f", which is the memory of `{other.attr.name}` too" * (other.attr is not node.attr)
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
    """What runs before a plain access. `array` and `value` are registers, and a load has no value."""
    buffer = node.attr

    def observe(r: Registers, cell: Cell) -> None:
        watch, iteration = r[WATCH], r[ITERATION]
        changes = value is not None and _differ(r[array][cell], r[value])
        access: _Access = (node, changes, None, None)
        if watch.cooperates:
            access = (node, changes, r[RACES], r[RACES].moment(r[THREAD]))
        key = _address(r[array], cell) if is_aliased else (buffer, cell)
        history = watch.histories.get(key)
        if history is None or changes:
            for other in history or ():
                if other is not iteration:
                    watch.check(other, history[other], iteration, access, cell)
            watch.histories[key] = {iteration: access}
        elif iteration not in history:
            first = next(iter(history))
            if value is None and history[first][1]:
                watch.check(first, history[first], iteration, access, cell)
            history[iteration] = access
        elif not history[iteration][1]:
            history[iteration] = access

    return observe


def _differ(old: Any, new: Any) -> bool:
    return bool(old != new and (old == old or new == new))


def _address(array: Any, cell: Cell) -> int:
    return int(array.ctypes.data + sum(index * stride for index, stride in zip(cell, array.strides)))
