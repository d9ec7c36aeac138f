"""Unrolls the short loops over a cell's neighbours, as `qd.static` would have, so that they share their look-ups."""

from collections.abc import Container

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, const, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplified

_MOST_TRIPS = 4
_MOST_NODES = 2000  # In a loop, once it and those within it are unrolled.


def unroll_neighbours(body: Region, virtual: Container[Buffer]) -> Region:
    chosen: set[Node] = set()

    def size_of(node: Node) -> int:
        size = 1 + sum(size_of(inner) for region in node.regions for inner in region)
        if node.op is not ops.FOR or not 0 < len(trips := _trips(node)) <= _MOST_TRIPS:
            return size
        inside = list(walk(node.regions[0]))
        is_plain = not exits_of(node.regions[0]) and all(each.op is not ops.LABELLED for each in inside)
        if not is_plain or len(trips) * size > _MOST_NODES or not any(_is_in(each, virtual) for each in inside):
            return size
        chosen.add(node)
        return len(trips) * size

    for loop in walk(body):
        if loop.op is ops.PARALLEL:
            size_of(loop)
    return simplified(_Unroller(chosen).region(body)) if chosen else body


def _trips(loop: Node) -> range:
    is_known = all(bound.op is ops.CONST for bound in loop.args)
    return range(*(int(bound.attr) for bound in loop.args)) if is_known else range(0)


def _is_in(node: Node, buffers: Container[Buffer]) -> bool:
    return node.op.effect in ops.ACCESSES and node.attr in buffers


class _Unroller(Rewriter):
    def __init__(self, chosen: set[Node]) -> None:
        super().__init__()
        self.chosen = chosen

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.chosen:
            return self.copy(node, args)
        for index in _trips(node):
            self.values[node] = const(node.type, index)
            self.inline(node.regions[0])
        return None
