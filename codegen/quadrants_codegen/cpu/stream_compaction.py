"""Analysis: a loop over short lists that does its real work for only some of their entries.

A neighbour search is the usual case: it walks the lists of 27 cells, and computes a force for the few particles that
are close. In lanes, most steps would run the force for one or two of them. It is faster to split the loop in two, by
stream compaction: the lists are *filtered* into a queue, and the *work* then runs on full vectors from that queue.
"""

from collections.abc import Container
from typing import NamedTuple

from quadrants_codegen.analysis.control import local_scopes
from quadrants_codegen.cpu.costs import weight
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, accesses, walk, writes
from quadrants_codegen.ir.ops import Effect

_MOST_COLUMNS = 8
_COST_OF_A_COLUMN = 4  # To compress it, store it and load it.
_LEAST_WORK = 12
_HARMLESS = (Effect.PURE, Effect.READ, Effect.REGION, Effect.EXIT)


class Compaction(NamedTuple):
    work: Region  # The statements that end one region of the loop, and that hold every use of the loop's sums.
    columns: list[Node]  # The values that the queue carries to the work.
    recomputed: Region  # The values that the work computes again from those.


def find_compaction(loop: Node, outermost: Node, totals: Container[Buffer]) -> Compaction | None:
    """The work is put off until the end of `outermost`, which is the construct that holds all the lists."""
    nodes = dict.fromkeys(walk([outermost]))
    is_repeated = any(node.op in ops.LOOPS and node is not loop and loop in set(walk([node])) for node in nodes)
    only_reads = all(node.op.effect in _HARMLESS or (node.op is ops.STORE and node.attr.is_slot) for node in nodes)
    work = _guarded_work(loop.regions[0], totals)
    if not (is_repeated and only_reads and work and work is not loop.regions[0]):
        return None
    own, everywhere = accesses(work), accesses([outermost])
    changed = {each for each, found in everywhere.items() if any(map(writes, found))}
    private = {each for each, path in local_scopes([outermost]).items() if each in own and (loop, 0) in path}
    for variable in changed & own.keys():
        if len(own[variable]) < len(everywhere[variable]) or not (variable in totals or variable in private):
            return None
    found = _inputs(work, nodes, changed)
    is_worth_it = sum(map(weight, walk(work))) >= _LEAST_WORK + _COST_OF_A_COLUMN * len(found.columns)
    return found if is_worth_it and 0 < len(found.columns) <= _MOST_COLUMNS else None


def _guarded_work(region: Region, totals: Container[Buffer]) -> Region:
    """What is left of a loop's body after its tests, which are `if c: ...` at its end, or `if c: continue`."""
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
    """Offsets are computed again, since a vector of them is large, and so are roots, which the tests may not need."""
    found, seen = Compaction(work, [], []), set(walk(work))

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
