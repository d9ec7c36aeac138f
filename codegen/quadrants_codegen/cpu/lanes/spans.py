"""Finds the groups of accesses that one wide load or store can serve.

A *span* is a group of accesses that together cover consecutive memory across the lanes. LLVM calls it an interleave
group. `x[i]` is a span by itself. In an array of vectors, `x[i].x`, `x[i].y` and `x[i].z` form one span with stride 3.
A span is loaded at its first member, or stored at its last.

A *run* is a group of loads that are consecutive within each lane but scattered between lanes, as in `x[index[i]]`.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.ops import RUN
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, walk, writes

# In cells. Accesses that are further apart between lanes form no span.
_LONGEST_STRIDE = 16


@dataclass(eq=False)
class AccessSpan:
    """A span, or a run, which has no key and a stride of 0."""

    key: object  # It is equal for accesses whose offsets differ by a constant and fall within the same stride.
    stride: int
    members: dict[Node, int] = field(default_factory=dict)  # Each access, with the constant part of its offset.
    # The constants of the cells that were stored after this span of loads began.
    overwritten: set[int] = field(default_factory=set)

    @property
    def lowest(self) -> int:
        """The lowest constant of any member's offset."""
        return min(self.members.values())

    @property
    def length(self) -> int:
        """The number of cells from one lane's lowest member to its highest."""
        return max(self.members.values()) - self.lowest + 1


def find_spans(row: Node, divergence: Divergence) -> dict[Node, AccessSpan]:
    """Returns the span of each access in a row that belongs to one."""
    spans: dict[Node, AccessSpan] = {}
    _search(row.regions[0], divergence, spans)
    # A span of stores must have no gaps, since a wide store would overwrite them.
    return {n: span for n, span in spans.items() if n.op is ops.LOAD or len(span.members) == abs(span.stride)}


def _search(region: Region, divergence: Divergence, spans: dict[Node, AccessSpan]) -> None:
    """Adds the spans of a region to `spans`. A span ends at a construct, or at an access that conflicts with it."""
    # These are the spans that may still gain members. An array may have many spans of loads, but only one of stores.
    loading: dict[Buffer, dict[object, AccessSpan]] = {}
    storing: dict[Buffer, AccessSpan] = {}
    for node in region:
        for inner in node.regions:  # No span continues past a construct, since the mask may differ afterwards.
            _search(inner, divergence, spans)
            loading.clear()
            storing.clear()
        if node.op.effect not in ops.ACCESSES or node.attr.space is Space.LOCAL:
            continue
        buffer = node.attr
        stride = divergence.usual.get(node.args[0]) if node.indices else None
        if not stride or abs(stride) > _LONGEST_STRIDE or node.op not in (ops.LOAD, ops.STORE):
            loading.pop(buffer, None)
            storing.pop(buffer, None)
            continue
        constant, terms = expand_offset(node.args[0])
        key = frozenset(terms.items()), constant // abs(stride)
        # A span's stores are delayed until its last member. They must not pass an access that may reach the same cells,
        # which is one with another key or with a member's own constant.
        if buffer in storing and (storing[buffer].key != key or constant in storing[buffer].members.values()):
            del storing[buffer]
        loads = loading.setdefault(buffer, {})
        if node.op is ops.LOAD:
            # A span is loaded at its first member, so it cannot supply a cell that has been stored since then.
            if key not in loads or constant in loads[key].overwritten:
                loads[key] = AccessSpan(key, stride)
                if buffer in storing:
                    loads[key].overwritten.update(storing[buffer].members.values())
            span = loads[key]
        else:
            span = storing.setdefault(buffer, AccessSpan(key, stride))
            # The store may hit any cell of a span with another key, so those spans end.
            loading[buffer] = {key: loads[key]} if key in loads else {}
            if key in loads:
                loads[key].overwritten.add(constant)
        span.members[node] = constant
        spans[node] = span


def find_runs(row: Node, divergence: Divergence, spans: Container[Node]) -> dict[Node, AccessSpan]:
    """Returns the run of each load of 4-byte cells that belongs to a run and to no span."""
    runs: dict[Node, AccessSpan] = {}
    for region in (inner for node in walk([row]) for inner in node.regions):
        groups: dict[object, dict[Node, int]] = {}
        clobbers = Counter[object]()  # Loads that a write or a construct separates get different keys.
        for node in region:
            if node.regions or writes(node):
                # The count under None applies to all arrays.
                clobbers[None if node.regions else node.attr] += 1
            elif node.op is ops.LOAD and node.attr.space is Space.GLOBAL and node.type.size == 4 and node not in spans:
                if node.indices and divergence.stride(node.args[0]) != 0:
                    constant, terms = expand_offset(node.args[0])
                    key = node.attr, frozenset(terms.items()), clobbers[None], clobbers[node.attr]
                    groups.setdefault(key, {})[node] = constant
        for members in groups.values():
            while members:
                lowest = min(members.values())
                run = AccessSpan(None, 0, {node: cell for node, cell in members.items() if cell < lowest + RUN})
                if run.length > 1:
                    runs |= dict.fromkeys(run.members, run)
                members = {node: cell for node, cell in members.items() if node not in run.members}
    return runs


def is_evenly_spaced(term: Node, divergence: Divergence) -> bool:
    """Returns whether a term of an offset is uniform or linear, or is a linear value times a uniform one."""
    if divergence.stride(term) is not None:
        return True
    strides = [divergence.stride(arg) for arg in term.args]
    return term.op is ops.MUL and None not in strides and 0 in strides


def expand_offset(offset: Node) -> tuple[int, dict[Node, int]]:
    """Returns an offset as a linear combination: a constant, and the coefficient of each term."""
    terms: dict[Node, int] = {}
    return _add_terms(offset, terms, 1, 0), terms


def _add_terms(offset: Node, terms: dict[Node, int], factor: int, depth: int) -> int:
    """Adds the terms of `factor * offset` to `terms`, and returns the constant that is left over.

    The depth is limited, since sums that share their operands would take exponential time.
    """
    if offset.op is ops.CONST:
        return factor * int(offset.attr)
    if offset.op is ops.ADD and depth < 12:
        return sum(_add_terms(arg, terms, factor, depth + 1) for arg in offset.args)
    if offset.op is ops.MUL and offset.args[1].op is ops.CONST and depth < 12:
        return _add_terms(offset.args[0], terms, factor * int(offset.args[1].attr), depth + 1)
    terms[offset] = terms.get(offset, 0) + factor
    return 0
