"""Builds the run-time test that an interval of a row is far from every edge, as the divergence analysis has assumed.

Each assumed op is monotonic between its edges. It is therefore enough to compute the op for the first index of the
interval and for the last. For example, `min(i + 1, n)` has stride 1 throughout if its two values differ by as much as
the two indices do.
"""

from typing import NamedTuple

from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, const, walk
from quadrants_codegen.ir.types import u1


class AssumptionTest(NamedTuple):
    """Code that tests the assumptions for one interval, and the node `holds`, which gives the outcome."""

    code: Region
    holds: Node
    first: dict[Node, Node]  # The value of each assumed op at the interval's first index.


def check_assumptions(divergence: Divergence, length: Node) -> AssumptionTest:
    """Returns the test for an interval of `length` iterations.

    In its code, the row's node stands for the first index.
    """
    b = Builder()
    row = divergence.row
    needed = set(divergence.assumed)
    chain = []  # The assumed ops and all in the row that they depend on, in reverse order.
    for node in reversed(list(walk(row.regions[0]))):
        if node in needed:
            chain.append(node)
            needed.update(node.args)
    reach = b(ops.SUB, length, 1)
    # The chain is emitted twice. These map each of its nodes to the copy for the first index, and for the last.
    first = {row: row}
    last = {row: b(ops.ADD, row, reach)}
    ends = first, last
    holds = const(u1, True)
    for node in reversed(chain):
        operands = [tuple(values.get(arg, arg) for arg in node.args) for values in ends]
        for values, args in zip(ends, operands):
            values[node] = b.emit(node.op, node.type, args, node.attr, node.hints)
        if node not in divergence.assumed:
            continue
        # An equality could hold in the middle alone, so the operands must be in the same order at both ends.
        if node.op in (ops.EQ, ops.NE):
            tests = [b(ops.EQ, *(b(order, *args) for args in operands)) for order in (ops.LT, ops.LE)]
        elif slope := divergence.assumed[node]:
            tests = [b(ops.EQ, b(ops.SUB, last[node], first[node]), b(ops.MUL, b.cast(reach, node.type), slope))]
        else:
            tests = [b(ops.EQ, first[node], last[node])]
        if node.op is not ops.SELECT:  # No operand may wrap around within the interval either.
            for arg in node.args:
                if stride := divergence.stride(arg):
                    low, high = (first[arg], last[arg]) if stride > 0 else (last[arg], first[arg])
                    tests.append(b(ops.LT, low, high))
        for test in tests:
            holds = b(ops.AND, holds, test)
    return AssumptionTest(b.region, holds, first)


def cannot_wrap(assumed: Node) -> bool:
    """Returns whether an assumed value that has passed the test cannot wrap around within the interval.

    A product or a select may pass the test even though it wraps.
    """
    return assumed.type.is_signed and assumed.op in (ops.MIN, ops.MAX)
