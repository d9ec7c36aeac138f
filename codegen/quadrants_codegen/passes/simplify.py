"""Forward slots, merge equal values, and drop dead code.

Afterwards, a local array that is only indexed by constants has become slots; a load from a slot whose
value is known has become that value, so analyses see through `j = i + 1`; no unused value or unread local remains.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, LoopPlan, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, const, is_check, slot
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass()
def simplify(kernel: Kernel, lowering: Lowering) -> Kernel:
    return replace(kernel, body=simplified(kernel.body, is_task=Property.TASK in kernel.properties))


def simplified(region: Region, is_task: bool = False) -> Region:
    """`region` must hold every access to its locals, and no call that has references."""
    forwarder = _Forwarder(region)
    region = forwarder.region(region)
    if forwarder.arrays - forwarder.indexed_at_run_time:  # Forwarding has made the indices of these constant.
        region = _Forwarder(region).region(region)
    _remove_dead_code(region, is_task)
    return region


def _is_local_access(node: Node) -> bool:
    return node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL


def _has_constant_indices(access: Node, args: tuple[Node, ...]) -> bool:
    return all(index.op is ops.CONST for index in args[: len(args) - (access.op.arity or 0)])


def _difference(first: Node, second: Node) -> Node | None:
    """Of two integers such as `i + 1` and `i`, if it is a constant."""
    (a, shift), (b, other) = (
        (x.args[0], x.args[1].attr) if x.op is ops.ADD and x.args[1].op is ops.CONST else (x, 0)
        for x in (first, second)
    )
    return const(first.type, int(shift) - int(other)) if a is b and first.type.is_integer else None


class _Forwarder(Rewriter):
    """`known` maps a slot to its value and an expression to its node. What a region learns is undone at its end."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.known: dict[Any, Node | None] = {}
        self.undo: list[tuple[Any, Node | None]] = []
        self.arrays: set[Buffer] = set()  # The local arrays that remain arrays.
        self.indexed_at_run_time: set[Buffer] = set()  # Those of them that still have to, afterwards.
        self.cells: dict[Node, Hashable] = {}  # What each access to a local names, if its indices are constants.
        self.slots: dict[Hashable, Buffer] = {}
        self.written: dict[Node, set[Hashable]] = {}  # The cells that each construct writes.
        self.survey(region)

    def survey(self, region: Region) -> set[Hashable]:
        written: set[Hashable] = set()
        for node in region:
            if node.regions:
                self.written[node] = set().union(*map(self.survey, node.regions))
                written |= self.written[node]
            elif type(buffer := node.attr) is Buffer and buffer.space is Space.LOCAL:
                if buffer.shape and not _has_constant_indices(node, node.args):
                    self.arrays.add(buffer)
                    continue
                cell = (buffer, *[int(index.attr) for index in node.indices]) if buffer.shape else buffer
                self.cells[node] = cell
                if node.op.effect is not Effect.READ:
                    written.add(cell)
        return written

    def learn(self, key: Any, value: Node | None) -> None:
        self.undo.append((key, self.known.get(key)))
        self.known[key] = value

    def forget(self, cells: set[Hashable]) -> None:
        for written in cells:
            if self.known.get(written):
                self.learn(written, None)

    def region(self, region: Region) -> Region:
        mark = len(self.undo)
        rewritten = super().region(region)
        while len(self.undo) > mark:
            key, value = self.undo.pop()
            self.known[key] = value
        return rewritten

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        op = node.op
        if op.effect is Effect.PURE or op.effect is Effect.POSITION:
            key = (op, node.type, node.attr, node.hints, args)
            value = self.known.get(key)
            if value is None:
                value = (op is ops.SUB and _difference(*args)) or self.b.emit(
                    op, node.type, args, node.attr, node.hints
                )
                self.learn(key, value)
            return value
        if node.regions:
            self.construct(node, args)
            return None
        if type(node.attr) is Buffer and node.attr in self.arrays:
            if not _has_constant_indices(node, args):
                self.indexed_at_run_time.add(node.attr)
        elif node in self.cells:
            return self.access(node, self.cells[node], args[len(args) - (op.arity or 0) :])
        return self.copy(node, args)

    def access(self, node: Node, cell: Any, values: tuple[Node, ...]) -> Node:
        if node.op is ops.LOAD and (known := self.known.get(cell)):
            return known
        if cell is not node.attr and cell not in self.slots:
            self.slots[cell] = slot("_".join([node.attr.name, *map(str, cell[1:])]), node.attr.type)
        made = self.b.emit(node.op, node.type, values, self.slots.get(cell, cell))
        self.learn(cell, made if node.op is ops.LOAD else values[0] if node.op is ops.STORE else None)
        return made

    def construct(self, node: Node, args: tuple[Node, ...]) -> None:
        if node.op is ops.IF and (condition := self.known.get((ops.IF, args[0])) or args[0]).op is ops.CONST:
            return self.inline(node.regions[0 if condition.attr else 1])
        if node.op is not ops.IF:
            self.forget(self.written[node])
        self.copy(node, args)
        self.forget(self.written[node])
        if is_check(node):  # A lane that goes on has passed it, so the same check need not be made again.
            self.learn((ops.IF, args[0]), const(u1, False))


def _remove_dead_code(code: Region, is_task: bool) -> None:
    """Marks what has an effect and all that it needs. A store to a local is needed once a read of that local is.

    A task keeps its parallel loop and the loops that a target has planned, even if empty, since later passes need them.
    """
    parents: dict[Node, Node] = {}
    stores: dict[Buffer, list[Node]] = {}
    regions, pending = [code], []
    for region in regions:  # The list grows.
        for node in region:
            effect = node.op.effect
            for inner in node.regions:
                regions.append(inner)
                parents.update(dict.fromkeys(inner, node))
            is_kept = is_task and (node.op is ops.PARALLEL or isinstance(node.attr, LoopPlan))
            if effect in _WRITING and node.attr.space is Space.LOCAL:
                stores.setdefault(node.attr, []).append(node)
            elif effect not in _REMOVABLE or node.op is ops.VOLATILE_LOAD or is_kept:
                pending.append(node)
    live: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            if node in parents:
                pending.append(parents[node])
            if node.op is not ops.STORE and _is_local_access(node):
                pending += stores.pop(node.attr, ())
    for region in regions:
        region[:] = filter(live.__contains__, region)


_REMOVABLE = frozenset({Effect.PURE, Effect.POSITION, Effect.READ, Effect.REGION})
_WRITING = frozenset({Effect.WRITE, Effect.UPDATE})
