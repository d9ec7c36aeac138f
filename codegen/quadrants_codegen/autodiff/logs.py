"""Logs: the arrays in which a primal launch records values for its adjoint.

Each parallel loop has a log for each type, with a column for each iteration, so that neighbouring threads use
neighbouring cells. Serial code has logs of one column. Each trip of a serial loop takes the next few rows:

    parallel i:                parallel i:
        for k in 0..n:    ->       for k in 0..n:
            v = x[i, k]                v = x[i, k]; log[rows, i] = v; rows += 1
"""

from collections.abc import Mapping
from dataclasses import dataclass

from quadrants_codegen.analysis.uniformity import is_known_at_launch
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.autodiff.workspaces import InitialContents, Workspace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.extents import count_iterations, extents_of
from quadrants_codegen.ir.nodes import Node, Region, const
from quadrants_codegen.ir.types import Type, i64


@dataclass
class Log:
    """The log for the recorded values of one type in one parallel loop, or in all the serial code."""

    workspace: Workspace
    loop: Node | None  # The parallel loop that writes it.
    rows: Buffer  # A slot, which holds the number of rows that this iteration has taken so far.


def add_logs(structure: Structure, sites: Mapping[Node, Type]) -> tuple[list[Log], dict[Node, Node]]:
    """Gives each *site*, a node whose value must be recorded, a cell in a log.

    Returns the logs, and for each site a load from its cell. This changes the IR in place: it inserts each load before
    its site, and adds the code that counts the rows.
    """
    # The sites of each log, by their innermost serial loop. None stands for the sites outside all serial loops.
    groups: dict[tuple[Node | None, Type], dict[Node | None, list[Node]]] = {}
    for site, type in sites.items():
        loops = structure.loops(site)
        innermost = loops[-1] if loops else None
        groups.setdefault((structure.parallel(site), type), {None: []}).setdefault(innermost, []).append(site)
    logs = []
    loads = {}
    before: dict[Node, Region] = {}
    for (parallel, type), by_loop in groups.items():
        log = Workspace(
            Buffer("log", type, Space.GLOBAL, (None, None)),
            _shape(structure, parallel, by_loop),
            InitialContents.ANYTHING,
        )
        outermost = parallel.regions[0] if parallel else structure.body
        b = Builder(outermost[0].position)
        with b.into(before.setdefault(outermost[0], [])):
            column = b.emit(ops.ITERATION, i64) if parallel else const(i64, 0)
            # The sites outside all serial loops have the first rows, and the trips take theirs after those.
            rows = b.variable("rows", const(i64, len(by_loop[None])))
        for loop, members in by_loop.items():
            first = const(i64, 0)
            if loop:
                with b.into(before.setdefault(loop.regions[0][0], [])):
                    first = b.load(rows)
                    b.store(rows, b(ops.ADD, first, len(members)))
            for number, site in enumerate(members):
                with b.into(before.setdefault(site, [])):
                    loads[site] = b.load(log.buffer, [b(ops.ADD, first, number), column])
        logs.append(Log(log, parallel, rows))
    insert_before(structure, before)
    return logs, loads


def insert_before(structure: Structure, before: Mapping[Node, Region]) -> None:
    """Inserts each list of nodes before the node that is its key. This changes the IR in place."""
    for path in dict.fromkeys(structure.paths[node] for node in before):
        region = structure.region(path)
        region[:] = [each for node in region for each in (*before.get(node, ()), node)]


def _shape(
    structure: Structure, parallel: Node | None, by_loop: Mapping[Node | None, list[Node]]
) -> tuple[Node, ...] | None:
    """Returns a log's rows and columns as values that are known at launch, or None if only running the kernel tells."""
    b, rows = Builder(), const(i64, 0)
    for members in filter(None, by_loop.values()):
        count = const(i64, len(members))
        for loop in structure.loops(members[0]):
            if loop.op is ops.LOOP or loop in structure.breaks or not all(map(is_known_at_launch, loop.args)):
                return None
            count = b(ops.MUL, count, extents_of(b, loop.args)[0])
        rows = b(ops.ADD, rows, count)
    bounds = parallel.args if parallel else ()
    return (rows, count_iterations(b, bounds, extents_of(b, bounds))) if all(map(is_known_at_launch, bounds)) else None
