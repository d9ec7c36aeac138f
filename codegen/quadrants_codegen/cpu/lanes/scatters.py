"""Scatters whose cells lie side by side within each lane, as those of `grid[base + offset] += momentum` do.

The lanes must add one after another, since two may name the same cell. Each can still add a short vector at once, if
the operands are transposed first. This is the counterpart of the runs that a gather loads (`spans.py`).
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
    """Groups additions, which may be done in any order, into runs of consecutive cells."""
    groups: dict[object, list[tuple[int, Node]]] = {}
    for atomic in atomics:
        terms: dict[Node, int] = {}
        constant = expand_offset(atomic.args[0], terms)
        groups.setdefault((atomic.attr, frozenset(terms.items())), []).append((constant, atomic))
    for members in groups.values():
        run, last = list[Node](), 0
        for constant, atomic in sorted(members, key=lambda member: member[0]):
            if run and (constant != last + 1 or len(run) == RUN):
                yield run
                run = []
            run, last = [*run, atomic], constant
        yield run


class _OperandLocation(NamedTuple):
    memory: Buffer
    first: int  # Among a lane's RUN cells.


class TransposedOperands:
    """The operands of some `add_run` nodes, in memory, with those of each lane side by side."""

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
            for number, column in enumerate(v.transposed([*rows, *rows[-1:] * (RUN - len(rows))])):
                b.emit(WIDE_STORE, args=(const(i64, number * v.width), column), attr=memory)

    def add(self, b: Builder, run: Node, offset: Node, lane: Node) -> None:
        """Emits the addition of one lane."""
        (memory, first), type = self.locations[run], vector(run.attr.type, len(run.args) - 1)
        start = b(ops.ADD, b(ops.MUL, b(ops.AND, lane, RUN - 1), self.width), b(ops.AND, lane, -RUN))
        operand = b.emit(WIDE_LOAD, type, (b(ops.ADD, start, first),), memory)
        total = b(ops.ADD, b.emit(WIDE_LOAD, type, (offset,), run.attr), operand)
        b.emit(WIDE_STORE, args=(offset, total), attr=run.attr)
