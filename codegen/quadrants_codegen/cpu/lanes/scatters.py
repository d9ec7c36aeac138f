"""Vectorises scatters whose cells are consecutive within each lane, as those of `grid[node] += momentum` are.

The lanes must add one after another, since two of them may name the same cell. Each lane can still add a short vector
at once, if the operands are transposed first. This is the counterpart of the runs that a gather loads (see `spans.py`).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quadrants_codegen.cpu.lanes.ops import RUN, WIDE_LOAD, WIDE_STORE
from quadrants_codegen.cpu.lanes.spans import expand_offset
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import i64, vector


def runs_of(atomics: Sequence[Node]) -> Iterator[list[Node]]:
    """Groups additions, which may be done in any order, into runs of at most RUN consecutive cells."""
    groups: dict[object, list[tuple[int, Node]]] = {}
    for atomic in atomics:
        constant, terms = expand_offset(atomic.args[0])
        groups.setdefault((atomic.attr, frozenset(terms.items())), []).append((constant, atomic))
    for members in groups.values():
        run: list[Node] = []
        last = 0
        for constant, atomic in sorted(members, key=lambda member: member[0]):
            if run and (constant != last + 1 or len(run) == RUN):
                yield run
                run = []
            run.append(atomic)
            last = constant
        yield run


class _OperandLocation(NamedTuple):
    """Where the transposed operands of one `add_run` are stored."""

    memory: Buffer
    first: int  # The position of the first operand among each lane's RUN cells.


class TransposedOperands:
    """The operands of some `add_run` nodes, stored so that those of each lane are consecutive.

    Creating an instance emits the transpositions and the stores.
    """

    def __init__(self, values: StepValues, runs: Sequence[Node]) -> None:
        b, v, self.width = values.b, values.v, values.v.width
        self.locations: dict[Node, _OperandLocation] = {}
        groups: dict[Buffer, list[Node]] = {}  # Short runs share one transposition.
        for run in runs:
            type, operands = run.attr.type, run.args[1:]
            roomy = (each for each, held in groups.items() if each.type is type and len(held) + len(operands) <= RUN)
            memory = next(roomy, None) or Buffer("transposed", type, Space.LOCAL, (RUN * v.width,))
            self.locations[run] = _OperandLocation(memory, len(groups.setdefault(memory, [])))
            groups[memory] += operands
        for memory, held in groups.items():
            rows = list(map(values.vector, held))
            padding = [rows[-1]] * (RUN - len(rows))
            for number, column in enumerate(v.transposed(rows + padding)):
                b.emit(WIDE_STORE, args=(const(i64, number * v.width), column), attr=memory)

    def add(self, b: Builder, run: Node, offset: Node, lane: Node) -> None:
        """Emits one lane's addition, as a short vector load, add and store."""
        memory, first = self.locations[run]
        type = vector(run.attr.type, len(run.args) - 1)
        # The transposition has put a lane's operands in vector `lane % RUN`, from position `lane // RUN * RUN` on.
        start = b(ops.ADD, b(ops.MUL, b(ops.AND, lane, RUN - 1), self.width), b(ops.AND, lane, -RUN))
        operand = b.emit(WIDE_LOAD, type, (b(ops.ADD, start, first),), memory)
        total = b(ops.ADD, b.emit(WIDE_LOAD, type, (offset,), run.attr), operand)
        b.emit(WIDE_STORE, args=(offset, total), attr=run.attr)
