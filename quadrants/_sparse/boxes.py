"""Finds the accesses that fill a box of cells, as a particle's do, so that they can share their look-ups."""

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
    shifts: tuple[range, ...]  # Along each axis, from the cell of the first access to the cells of all.


def find_boxes(region: Region, meanings: Mapping[Buffer, BufferMeaning]) -> dict[Node, AccessBox]:
    """By its first access. A box has only reads or only writes, which are all sure to follow that one."""
    linear, found = LinearForms(), dict[Node, AccessBox]()

    def interrupts(statement: Node) -> bool:
        return any(
            node.op.effect is Effect.EXIT
            or node.op is ops.FAIL
            or (node.op.effect in ops.ACCESSES and node.attr in meanings and not meanings[node.attr].tree_array)
            for node in walk([statement])
        )

    for _, statements in itertools.groupby(region, interrupts):
        groups: dict[object, dict[tuple[int, ...], Node]] = {}
        for node in (node for node in statements if node.op.effect in ops.ACCESSES):
            if (meaning := meanings.get(node.attr)) and meaning.role is Role.CONTENTS:
                forms = [linear[index] for index in node.indices[: len(meaning.path.axes)]]
                cells = groups.setdefault((meaning.path, writes(node), *(form.terms for form in forms)), {})
                cells.setdefault(tuple(form.constant for form in forms), node)
        for cells in groups.values():
            (first, node), columns = next(iter(cells.items())), zip(*cells)
            shifts = tuple(range(min(each) - start, max(each) - start + 1) for each, start in zip(columns, first))
            if 1 < len(cells) == math.prod(map(len, shifts)):
                found[node] = AccessBox(shifts)
    return found
