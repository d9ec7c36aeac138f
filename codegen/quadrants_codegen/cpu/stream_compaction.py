"""The analysis for stream compaction: finds an inner loop that does its real work in only some of its trips.

A neighbour search is the usual case. It walks the particles of 27 grid cells, and computes a force for the few that are
close. If it were simply vectorised, most steps would compute the force for one or two lanes. It is faster to split the
loop into a *filter*, which fills a queue, and the *work*, which then runs on full vectors:

    for cell in nearby:                 =>      for cell in nearby:
        for j in particles(cell):                   for j in particles(cell):
            if is_close(j):                             if is_close(j): queue.push(j)
                total += force(j)               for j in queue:
                                                    total += force(j)

`vectorise_inner.py` does the rewriting.
"""

from collections.abc import Container
from typing import NamedTuple

from quadrants_codegen.analysis.control import local_scopes
from quadrants_codegen.cpu.costs import weight
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, accesses, walk, writes
from quadrants_codegen.ir.ops import Effect

# The most values that an entry of the queue may have.
_MOST_COLUMNS = 8
_COST_OF_A_COLUMN = 4  # The cost of compressing a value, storing it and loading it again.
_LEAST_WORK = 12  # The work must cost this much more than its columns do.
_HARMLESS = (Effect.PURE, Effect.READ, Effect.REGION, Effect.EXIT)


class Compaction(NamedTuple):
    """How to split a loop into a filter and its work."""

    work: Region  # The statements that end one region of the loop, and that hold every use of the loop's reductions.
    columns: list[Node]  # The values that the queue carries to the work.
    recomputed: Region  # The values that the work recomputes from the columns.


def find_compaction(loop: Node, outermost: Node, totals: Container[Buffer]) -> Compaction | None:
    """Returns how to split `loop`, or None if that is not legal or would not pay.

    `totals` has the loop's reduction variables. The work is deferred to the end of `outermost`, an enclosing loop.
    """
    nodes = dict.fromkeys(walk([outermost]))
    # Only a loop that runs several times within `outermost` can collect enough entries to fill vectors.
    is_repeated = any(node.op in ops.LOOPS and node is not loop and loop in set(walk([node])) for node in nodes)
    only_reads = all(node.op.effect in _HARMLESS or (node.op is ops.STORE and node.attr.is_slot) for node in nodes)
    work = _guarded_work(loop.regions[0], totals)
    if not (is_repeated and only_reads and work and work is not loop.regions[0]):
        return None
    own, everywhere = accesses(work), accesses([outermost])
    changed = {each for each, found in everywhere.items() if any(map(writes, found))}
    private = {each for each, path in local_scopes([outermost]).items() if each in own and (loop, 0) in path}
    # The work runs later, so a variable that changes must be the work's alone: a total, or private to one trip.
    for variable in changed & own.keys():
        if len(own[variable]) < len(everywhere[variable]) or not (variable in totals or variable in private):
            return None
    found = _inputs(work, nodes, changed)
    is_worth_it = sum(map(weight, walk(work))) >= _LEAST_WORK + _COST_OF_A_COLUMN * len(found.columns)
    return found if is_worth_it and 0 < len(found.columns) <= _MOST_COLUMNS else None


def _guarded_work(region: Region, totals: Container[Buffer]) -> Region:
    """Returns what is left of a loop's body after its tests, which are `if c: continue` or a final `if c: ...`."""
    for number, node in enumerate(region):
        is_guard = node.op is ops.IF and not node.regions[1]
        if is_guard and [inner.op for inner in node.regions[0]] == [ops.CONTINUE]:
            return _guarded_work(region[number + 1 :], totals)
        if is_guard and node is region[-1]:
            return _guarded_work(node.regions[0], totals)
        if any(inner.op.effect in ops.ACCESSES and inner.attr in totals for inner in walk([node])):
            break
    return region


def _inputs(work: Region, outermost: Container[Node], changed: Container[Buffer]) -> Compaction:
    """Decides, for each value that the work needs, whether the queue carries it or the work recomputes it.

    Offsets are recomputed, since a vector of them is large. So are square roots, which the tests may not need.
    """
    found = Compaction(work, [], [])
    seen = set(walk(work))

    def need(value: Node) -> None:
        if value in seen or value not in outermost:
            return
        seen.add(value)
        is_invariant = value.op is ops.LOAD and value.attr.is_slot and value.attr not in changed
        is_offset = value.op.effect is Effect.PURE and all(arg.type.is_integer for arg in value.args)
        if is_invariant or is_offset or value.op is ops.SQRT:
            for arg in value.args:
                need(arg)
            found.recomputed.append(value)
        else:
            found.columns.append(value)

    for node in walk(work):
        for arg in node.args:
            need(arg)
    return found
