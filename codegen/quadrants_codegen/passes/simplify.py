"""The general clean-up pass, which combines five standard optimisations.

- Scalar replacement of aggregates: a local array that is only indexed by constants becomes a slot for each cell.
- Store-to-load forwarding: a load from a slot whose value is known becomes that value.
- Common subexpression elimination: a pure op that has been computed already is reused.
- Constant folding: the builder folds ops, and an `if` with a known condition becomes one of its arms.
- Dead code elimination: values that nothing uses, and stores to locals that nothing reads, are removed.

    j = i + 1
    unused = 2 * j          =>      t = i + 1
    y[j] = x[i + 1]                 y[t] = x[t]

The frontend makes a slot for every variable, so the analyses rely on this pass to see which value an index has. The IR
has no phi nodes, so a slot stays if its value depends on a branch or on the trip of a loop.

Requires: no call has references.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, LoopPlan, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, const, is_check, is_local_access, slot
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass()
def simplify(kernel: Kernel, lowering: Lowering) -> Kernel:
    return replace(kernel, body=simplified(kernel.body, is_task=Property.TASK in kernel.properties))


def simplified(region: Region, is_task: bool = False) -> Region:
    """Returns a simplified copy of a region, which must hold every access to its locals and no call with references."""
    forwarder = _Forwarder(region)
    region = forwarder.region(region)
    # If forwarding has made all indices of some array constant, a second round can split it into slots.
    if forwarder.arrays - forwarder.indexed_at_run_time:
        region = _Forwarder(region).region(region)
    _remove_dead_code(region, is_task)
    return region


def _has_constant_indices(access: Node, args: tuple[Node, ...]) -> bool:
    return all(index.op is ops.CONST for index in args[: len(args) - (access.op.arity or 0)])


def _difference(first: Node, second: Node) -> Node | None:
    """Returns `first - second` as a constant, if they are integers such as `i + 1` and `i`. Otherwise returns None."""
    first_base, first_shift = _base_and_shift(first)
    second_base, second_shift = _base_and_shift(second)
    if first_base is second_base and first.type.is_integer:
        return const(first.type, int(first_shift) - int(second_shift))
    return None


def _base_and_shift(value: Node) -> tuple[Node, Any]:
    """Splits `x + constant` into its two operands. Any other value has the shift 0."""
    if value.op is ops.ADD and value.args[1].op is ops.CONST:
        return value.args[0], value.args[1].attr
    return value, 0


class _Forwarder(Rewriter):
    """Does all of the simplifications except dead code elimination, in one walk over the IR.

    It is value numbering with a scoped table. `known` maps each cell of a local to its current value, and each
    expression to the node that has computed it. Under the key `(IF, condition)`, it holds a condition's known value.
    What is learned inside a region is undone at the end of that region, where its values stop being visible.

    A cell is named by its buffer if that is a slot, and otherwise by a tuple of the buffer and the indices.
    """

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.known: dict[Any, Node | None] = {}
        # The earlier entries of `known`, for undoing changes.
        self.undo: list[tuple[Any, Node | None]] = []
        self.arrays: set[Buffer] = set()  # The local arrays that have an index which is not constant in the input.
        self.indexed_at_run_time: set[Buffer] = set()  # Those arrays that still have such an index in the output.
        self.cells: dict[Node, Hashable] = {}  # The cell of each access to a local whose indices are constants.
        # The slot that replaces each cell of an array.
        self.slots: dict[Hashable, Buffer] = {}
        self.written: dict[Node, set[Hashable]] = {}  # The cells that each branch or loop writes.
        self.find_cells(region)

    def find_cells(self, region: Region) -> set[Hashable]:
        """Fills in `arrays`, `cells` and `written` for a region, and returns the cells that the region writes."""
        written: set[Hashable] = set()
        for node in region:
            if node.regions:
                self.written[node] = set().union(*map(self.find_cells, node.regions))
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
        """Sets an entry of `known` until the end of the current region."""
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
                if op is ops.SUB:
                    value = _difference(*args)
                if value is None:
                    value = self.b.emit(op, node.type, args, node.attr, node.hints)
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
        """Rewrites an access to a known cell of a local. A load whose value is known emits nothing."""
        if node.op is ops.LOAD and (known := self.known.get(cell)):
            return known
        if cell is not node.attr and cell not in self.slots:
            self.slots[cell] = slot("_".join([node.attr.name, *map(str, cell[1:])]), node.attr.type)
        made = self.b.emit(node.op, node.type, values, self.slots.get(cell, cell))
        if node.op is ops.LOAD:
            self.learn(cell, made)
        else:  # After an atomic or a volatile load, the cell's value counts as unknown.
            self.learn(cell, values[0] if node.op is ops.STORE else None)
        return made

    def construct(self, node: Node, args: tuple[Node, ...]) -> None:
        """Rewrites a node that holds regions, and forgets the values of the cells that it writes.

        Except for an `if`, it forgets them before the body too, since a loop's earlier trip may have written them.
        """
        if node.op is ops.IF:
            condition = self.known.get((ops.IF, args[0])) or args[0]
            if condition.op is ops.CONST:
                return self.inline(node.regions[0 if condition.attr else 1])
        else:
            self.forget(self.written[node])
        self.copy(node, args)
        self.forget(self.written[node])
        # A thread that gets past a check has passed it, so a later `if` on the same condition is not taken.
        if is_check(node):
            self.learn((ops.IF, args[0]), const(u1, False))


def _remove_dead_code(code: Region, is_task: bool) -> None:
    """Removes dead nodes in place, by mark and sweep.

    A node is live if it has an effect, or if a live node uses it or lies inside it. A store to a local is live once a
    read of that local is. A task keeps its parallel loop and the loops that a target has planned, even if they are
    empty, since later passes need them.
    """
    parents: dict[Node, Node] = {}
    stores: dict[Buffer, list[Node]] = {}  # The writes to each local that no live node reads yet.
    regions = [code]
    pending = []  # The nodes that are live, but whose operands may not be marked yet.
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
            if node.op is not ops.STORE and is_local_access(node):
                pending += stores.pop(node.attr, ())
    for region in regions:
        region[:] = filter(live.__contains__, region)


_REMOVABLE = frozenset({Effect.PURE, Effect.POSITION, Effect.READ, Effect.REGION})
_WRITING = frozenset({Effect.WRITE, Effect.UPDATE})
