"""The test that a stretch of a row is far from every edge, as a `Variation` with `assumes` has taken it to be.

Each assumed op is monotonic between its edges, so it is enough to compute it for the first index and for the last.
"""

from typing import NamedTuple

from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, const, walk
from quadrants_codegen.ir.types import u1


class AssumptionTest(NamedTuple):
    code: Region
    holds: Node
    first: dict[Node, Node]  # The value of each assumed op for the first index.


def check_assumptions(divergence: Divergence, length: Node) -> AssumptionTest:
    """The row itself stands for the stretch's first index."""
    b, row, needed, chain = Builder(), divergence.row, set(divergence.assumed), []
    for node in reversed(list(walk(row.regions[0]))):
        if node in needed:
            chain.append(node)
            needed.update(node.args)
    reach = b(ops.SUB, length, 1)
    ends = first, last = {row: row}, {row: b(ops.ADD, row, reach)}
    holds = const(u1, True)
    for node in reversed(chain):
        operands = [tuple(values.get(arg, arg) for arg in node.args) for values in ends]
        for values, args in zip(ends, operands):
            values[node] = b.emit(node.op, node.type, args, node.attr, node.hints)
        if node not in divergence.assumed:
            continue
        if node.op in (ops.EQ, ops.NE):  # The two sides must not even meet in between.
            tests = [b(ops.EQ, *(b(order, *args) for args in operands)) for order in (ops.LT, ops.LE)]
        elif slope := divergence.assumed[node]:
            tests = [b(ops.EQ, b(ops.SUB, last[node], first[node]), b(ops.MUL, b.cast(reach, node.type), slope))]
        else:
            tests = [b(ops.EQ, first[node], last[node])]
        for arg in node.args if node.op is not ops.SELECT else ():  # Nor may an operand wrap around.
            if stride := divergence.stride(arg):
                tests.append(b(ops.LT, *(first[arg], last[arg])[:: 1 if stride > 0 else -1]))
        for test in tests:
            holds = b(ops.AND, holds, test)
    return AssumptionTest(b.region, holds, first)


def cannot_wrap(assumed: Node) -> bool:
    """Whether a value that has passed the test cannot have wrapped around on its way, as a product or a select may."""
    return assumed.type.is_signed and assumed.op in (ops.MIN, ops.MAX)
