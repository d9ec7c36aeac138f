"""Finds *boxes*: groups of accesses whose indices differ by constants, and fill a rectangular range of cells.

A particle that scatters to `grid[i + a, j + b]` for `a` and `b` in `range(3)` makes a box of 3 x 3. Those nine accesses
meet only the sparse blocks of the four corners, so `elements.py` looks up only the corners.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from quadrants._sparse.virtual import BufferMeaning, Role
from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, walk, writes
from quadrants_codegen.ir.ops import Effect


class AccessBox(NamedTuple):
    """The cells that a group of accesses reaches, relative to the cell of its first access."""

    shifts: tuple[range, ...]  # For each axis, the distances from the first access's index.


def find_boxes(region: Region, meanings: Mapping[Buffer, BufferMeaning]) -> dict[Node, AccessBox]:
    """Returns the boxes of a region, each under its first access.

    A box has only reads or only writes, and they are all sure to run once the first has run.
    """
    linear = LinearForms()
    found: dict[Node, AccessBox] = {}

    def interrupts(statement: Node) -> bool:
        """Returns whether a statement may leave the region, or has to do with which cells are active."""
        return any(
            node.op.effect is Effect.EXIT
            or node.op is ops.FAIL
            or (node.op.effect in ops.ACCESSES and node.attr in meanings and not meanings[node.attr].tree_array)
            for node in walk([statement])
        )

    for _, statements in itertools.groupby(region, interrupts):
        # The indices of one group differ only in their constants, under which the group holds its accesses.
        groups: dict[object, dict[tuple[int, ...], Node]] = {}
        for node in statements:
            meaning = meanings.get(node.attr) if node.op.effect in ops.ACCESSES else None
            if meaning and meaning.role is Role.CONTENTS:
                forms = [linear[index] for index in node.indices[: len(meaning.path.axes)]]
                cells = groups.setdefault((meaning.path, writes(node), *(form.terms for form in forms)), {})
                cells.setdefault(tuple(form.constant for form in forms), node)
        for cells in groups.values():
            first = next(iter(cells))
            shifts = tuple(range(min(each) - start, max(each) - start + 1) for each, start in zip(zip(*cells), first))
            # The group is a box only if it leaves out no cell of its ranges.
            if 1 < len(cells) == math.prod(map(len, shifts)):
                found[cells[first]] = AccessBox(shifts)
    return found
