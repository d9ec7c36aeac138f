"""Redundant load elimination: replaces a load by the value that was already loaded from that cell or stored to it.

    x[i] = a                    =>      x[i] = a
    y[i] = x[i]                         y[i] = a

The pass also promotes a cell that every trip of an inner loop uses to a slot, for the duration of that loop:

    for j in range(n):          =>      if 0 < n:
        x[i] += y[j]                        total = x[i]
                                            for j in range(n): total += y[j]
                                            x[i] = total

LLVM's full pipeline does both too, but it takes long, and it cannot see through masks and gathers.

Requires: legality is checked, and indices are logical.
Ensures: both rewrites are done in a serial task and in a legal row.
"""

from quadrants_codegen.analysis.control import exits_of, nodes_containing
from quadrants_codegen.cpu.ops import WAIT, is_row
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, accesses, parallel_loop, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.atomics import may_alias
from quadrants_codegen.target import Lowering, compiler_pass

_CellKey = tuple[Buffer, tuple[Node, ...]]
_MOST_KNOWN = 64  # The most cells of one array whose values are remembered.


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def eliminate_redundant_loads(kernel: Kernel, lowering: Lowering) -> Kernel:
    eliminator = _LoadEliminator()
    if not parallel_loop(kernel.body):  # A legal row has none of the hazards below.
        eliminator.is_active = True
        eliminator.aliased = lowering.variant.aliased(kernel)
        eliminator.opaque = nodes_containing(kernel.body, _lets_others_access)
        eliminator.escaping = nodes_containing(kernel.body, lambda node: node.op in (ops.LEAVE, ops.QUIT))
    return eliminator.kernel(kernel)


def _lets_others_access(node: Node) -> bool:
    """Returns whether a callee, or another thread that synchronises with this one, may use memory at this node."""
    return node.op in (ops.CALL, WAIT, ops.VOLATILE_LOAD) or node.op.effect in (Effect.SYNC, Effect.UPDATE)


class _LoadEliminator(Rewriter):
    """Copies a task while it tracks the values that cells are known to hold."""

    def __init__(self) -> None:
        super().__init__()
        self.is_active = False  # Whether the current node is in a serial task or in a legal row.
        self.aliased: set[Buffer] = set()
        self.opaque: set[Node] = set()  # While one of these nodes runs, other code may read or write any cell.
        self.escaping: set[Node] = set()  # These nodes may jump past the end of the loops around them.
        # For each array, the known values by their indices.
        self.known: dict[Buffer, dict[tuple[Node, ...], Node]] = {}
        self.promoted: dict[_CellKey, Buffer] = {}  # The slots of the promoted cells, by their indices in the input.

    def is_in_array(self, node: Node) -> bool:
        """Returns whether a node accesses a global or scratch buffer that overlaps no other."""
        is_access = node.op.effect in ops.ACCESSES
        return is_access and node.attr.space in (Space.GLOBAL, Space.SCRATCH) and node.attr not in self.aliased

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if is_row(node):
            self.is_active = node.attr.why_scalar is None
            self.known = {}
            self.copy(node, args)
            self.is_active = False
        elif node in self.opaque:
            if node.op is not ops.IF:
                self.known = {}
            made = self.copy(node, args)
            self.known = {}
            return made
        elif self.is_active and self.is_in_array(node):
            return self.access(node, args)
        elif self.is_active and node.regions:
            self.construct(node, args)
        else:
            return self.copy(node, args)
        return None

    def region(self, region: Region) -> Region:
        known = self.known
        self.known = {buffer: dict(cells) for buffer, cells in known.items()}
        rewritten = super().region(region)
        self.known = known
        return rewritten

    def forget(self, buffer: Buffer, indices: tuple[Node, ...]) -> None:
        """Forgets the value of every cell that a write at these indices may change."""
        cells = self.known.get(buffer, {})
        self.known[buffer] = {other: value for other, value in cells.items() if not may_alias(indices, other)}

    def access(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Rewrites an access to an array, and records what the cell is then known to hold."""
        if variable := self.promoted.get((node.attr, node.indices)):
            return self.b.emit(node.op, node.type, args[len(node.indices) :], variable)
        indices = args[: len(node.indices)]
        if node.op is ops.LOAD and indices in self.known.get(node.attr, ()):
            return self.known[node.attr][indices]
        if writes(node):
            self.forget(node.attr, indices)
        made = self.copy(node, args)
        cells = self.known.setdefault(node.attr, {})
        if node.op in (ops.LOAD, ops.STORE) and len(cells) < _MOST_KNOWN:
            cells[indices] = made if node.op is ops.LOAD else args[-1]
        return made

    def construct(self, node: Node, args: tuple[Node, ...]) -> None:
        """Rewrites a branch or a loop, and forgets the cells that it may write. A loop forgets them beforehand too."""
        written = [inner for inner in walk([node]) if self.is_in_array(inner) and writes(inner)]
        if node.op is not ops.IF:
            for store in written:
                self.forget(store.attr, store.indices)
        if node.op is ops.FOR and (cells := self.invariant_cells(node)):
            # A loop without trips must not touch the cells, whose indices may then be out of bounds.
            with self.b.when(self.b(ops.LT, *args)):
                self.loop_with_slots(node, args, cells)
        else:
            self.copy(node, args)
        for store in written:
            self.forget(store.attr, store.indices)

    def invariant_cells(self, loop: Node) -> dict[_CellKey, bool]:
        """Returns the cells to promote during a loop, each with whether the loop stores to it.

        Every trip must load such a cell. Either the loop never writes the cell, or every trip stores to it and no other
        access may alias it.
        """
        inside = set(walk([loop]))
        # These are the accesses to invariant cells that every trip makes, since no exit comes before them.
        certain = []
        for node in loop.regions[0]:
            if node in self.escaping or exits_of([node]):
                break
            is_invariant = self.is_in_array(node) and inside.isdisjoint(node.indices)
            if is_invariant and (node.attr, node.indices) not in self.promoted:
                certain.append(node)
        stored = {(node.attr, node.indices) for node in certain if node.op is ops.STORE}
        everywhere = accesses([loop])
        cells = {}
        for cell in dict.fromkeys((node.attr, node.indices) for node in certain if node.op is ops.LOAD):
            array, indices = cell
            conflicting = [node for node in everywhere[array] if may_alias(indices, node.indices)]
            if not any(map(writes, conflicting)):
                # A cell whose value is already known needs no slot.
                if tuple(self.values.get(index, index) for index in indices) not in self.known.get(array, ()):
                    cells[cell] = False
            elif cell in stored and loop not in self.escaping:
                if all(other.indices == indices and other.op in (ops.LOAD, ops.STORE) for other in conflicting):
                    cells[cell] = True
        return cells

    def loop_with_slots(self, loop: Node, args: tuple[Node, ...], cells: dict[_CellKey, bool]) -> None:
        """Emits a loop with `cells` in slots, which are loaded before it and, if it changes them, stored after it."""
        b = self.b
        places = {cell: [self.values.get(index, index) for index in cell[1]] for cell in cells}
        for cell, indices in places.items():
            self.promoted[cell] = b.variable(cell[0].name, b.load(cell[0], indices))
        self.copy(loop, args)
        values = {cell: b.load(self.promoted.pop(cell)) for cell in cells}
        for cell, is_stored in cells.items():
            if is_stored:
                b.store(cell[0], values[cell], places[cell])
