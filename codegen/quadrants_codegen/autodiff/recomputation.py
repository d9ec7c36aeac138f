"""Recomputation, the forward sweep of an adjoint: runs a region again, for the primal values that its reverse reads.

    v = x[i]; w = exp(v); y[i] = w   ->   v = x[i]; w = exp(v)

Only the nodes that adjoint liveness asks for are emitted, and no write to memory is, so memory counts as constant. A
value that memory no longer holds has a *substitute*, which loads it from a log or from a copy of the array.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from quadrants_codegen.autodiff.checkpoints import Checkpoints, copy_cells
from quadrants_codegen.autodiff.liveness import AdjointLiveness
from quadrants_codegen.autodiff.structure import Path
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.extents import extents_of
from quadrants_codegen.ir.nodes import Node, Region, const, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64

# The bytes for the checkpoints of all loops in one iteration. With more, the CPU would not vectorise the parallel loop.
_ROOM = 3 << 10
# The same for all the loops of the serial code.
_SERIAL_ROOM = 16 << 10


@dataclass
class LoopRecord:
    """What the forward sweep of a loop leaves for its reverse sweep."""

    trips: Buffer | None = None  # A slot that counts the trips, if the loop can end early.
    checkpoints: Checkpoints | None = None
    # Copies of the variables that the loop only reads, and that later code changes.
    arrays: dict[Buffer, Buffer] = field(default_factory=dict)


class Recomputer(Rewriter):
    """Emits the forward sweeps of an adjoint. `Reverser` emits the reverse sweeps, with the same builder."""

    def __init__(self, liveness: AdjointLiveness, substitutes: Mapping[Node, Node], keys: Mapping[Node, Node]) -> None:
        """`keys` maps each `atomic_min` and `atomic_max` to the load of its key, which its reverse reads too."""
        super().__init__()
        self.liveness, self.structure, self.substitutes = liveness, liveness.structure, substitutes
        structure = self.structure
        # The nodes to recompute for one trip of each loop, and under None for the kernel.
        self.slices: dict[Node | None, set[Node]] = {}
        for loop in (None, *(node for node in liveness.swept if node.regions and node.op is not ops.IF)):
            extra = [key for node, key in keys.items() if loop is None or structure.contains(loop, node)]
            self.slices[loop] = liveness.slice(self.sources, loop) | structure.slice(extra, self.sources, loop)
        # The local buffers whose scope is each region.
        self.declared: dict[Path, list[Buffer]] = {}
        for local, home in structure.scopes.items():
            self.declared.setdefault(home, []).append(local)
        self.kept: set[Node] = set()  # The slice that is being emitted.
        self.is_for_reverse = False  # Whether the reverse of the same region follows.
        # Each copy of a region gets local buffers of its own, which therefore end with that copy.
        self.variables: dict[Buffer, Buffer] = {}
        self.runs: dict[Node, LoopRecord] = {}
        self.results: dict[Node, list[Node]] = {}  # The results of each call.
        self.saved: dict[Node, list[Buffer]] = {}  # The slots that carry values from an arm of a branch to its reverse.

    def sources(self, node: Node) -> Sequence[Node]:
        """Returns the nodes from which the adjoint computes a node: its substitute, or else its operands."""
        return [self.substitutes[node]] if node in self.substitutes else node.args

    def value(self, node: Node) -> Node:
        """Returns the latest recomputed copy of a primal value."""
        return self.values.get(node, node)

    def run(self, loop: Node | None, is_for_reverse: bool) -> None:
        """Emits one trip of a loop or, for None, the kernel without its parallel loops.

        With `is_for_reverse`, the code also saves what the reverse sweep needs from inner branches and loops.
        """
        outer = self.kept, self.is_for_reverse
        self.kept, self.is_for_reverse = self.slices[loop], is_for_reverse
        self.enter((*self.structure.paths[loop], (loop, 0)) if loop else ())
        self.kept, self.is_for_reverse = outer

    def enter(self, path: Path) -> None:
        """Emits the kept nodes of the region at `path`, with new copies of its local buffers."""
        self.variables |= {local: replace(local) for local in self.declared.get(path, ())}
        self.inline([node for node in self.structure.region(path) if node in self.kept])

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Emits one kept node: its substitute if it has one, and otherwise a copy on the current local buffers."""
        b = self.b
        is_reversed = self.is_for_reverse and node in self.liveness.swept
        if node in self.substitutes:
            return self.value(self.substitutes[node])
        if node.op.effect in ops.ACCESSES:
            return b.emit(node.op, node.type, args, self.variables.get(node.attr, node.attr), node.hints)
        if node.op is ops.CALL:
            self.results[node] = b.call(node.attr, args)
            return None
        if node.op is ops.RESULT:
            return self.results[node.args[0]][node.attr]  # type: ignore[no-any-return]
        if not node.regions:
            return self.copy(node, args)
        # Only a loop that will be reversed needs a record. An empty one makes `begin_trip` emit nothing.
        run = self.prepare(node, args) if is_reversed and node.op is not ops.IF else LoopRecord()
        # The reverse of a parallel loop recomputes each iteration itself.
        if node.op is ops.PARALLEL:
            return None
        # The arms of a branch save their values for its reverse. The trips of a loop do not, since each is recomputed.
        outer, self.is_for_reverse = self.is_for_reverse, is_reversed and node.op is ops.IF
        with b.nested(node.op, args, node.attr, node.hints) as made:
            self.values[node] = made
            self.begin_trip(made, run)
        for arm, region in enumerate(made.regions):
            with b.into(region):
                self.enter((*self.structure.paths[node], (node, arm)))
                if self.is_for_reverse:
                    self.save_values(node.regions[arm])
        self.is_for_reverse = outer
        return None

    # ------------------------------------------------------------ branches

    def save_values(self, arm: Region) -> None:
        """Stores the values of an arm in slots, since the reverse of the arm is another region and cannot see them."""
        for node in filter(self.kept.__contains__, arm):
            # A node whose type has no bits gives no value.
            if node.op is ops.CALL or (node.type.bits and not node.regions and not _is_index_arithmetic(node)):
                values = self.results[node] if node.op is ops.CALL else [self.value(node)]
                self.saved[node] = [self.b.variable("saved", value) for value in values]

    def restore_values(self, arm: Region, loop: Node | None) -> None:
        """Makes the values of an arm available in its reverse. `loop` is the innermost loop around it, or None.

        Indices are computed again and not loaded, so that later passes can still tell which cells they name.
        """
        for node in arm:
            if node in self.saved:
                self.results[node] = list(map(self.b.load, self.saved.pop(node)))
                self.values[node] = self.results[node][0]
            elif node in self.slices[loop] and _is_index_arithmetic(node):
                self.values[node] = self.copy(node, tuple(map(self.value, node.args)))

    # ------------------------------------------------------------ loops

    def state(self, loop: Node) -> tuple[list[Buffer], list[Buffer]]:
        """Returns the outer variables that the reverse of a trip reads: those that the loop changes, and the others."""
        structure, kept = self.structure, self.slices[loop]
        loads = (node for node in walk([loop]) if node.op is ops.LOAD and node in kept and node not in self.substitutes)
        read = [local for local in dict.fromkeys(load.attr for load in loads) if local in structure.variables]
        outer = [local for local in read if (loop, 0) not in structure.scopes[local]]
        changed = [
            local for local in outer if any(structure.contains(loop, store) for store in structure.writes[local])
        ]
        return changed, [local for local in outer if local not in changed]

    def prepare(self, loop: Node, bounds: tuple[Node, ...]) -> LoopRecord:
        """Emits what must come before the forward sweep of a loop that will be reversed, and returns its record."""
        b, structure = self.b, self.structure
        changed, constant = self.state(loop)
        run = self.runs[loop] = LoopRecord()
        for local in constant:
            if any(structure.spans[store].start > structure.spans[loop].start for store in structure.writes[local]):
                run.arrays[local] = replace(local)
                copy_cells(b, self.variables[local], run.arrays[local])
        if loop in structure.breaks:
            run.trips = b.variable("trips", const(i64, 0))
        if changed:
            parallel = structure.parallel(loop)
            # The loops that need checkpoints in one iteration, or in the serial code, get equal shares of the room.
            rivals = [other for other in self.slices if other and other.op in ops.LOOPS]
            count = sum(structure.parallel(other) is parallel and bool(self.state(other)[0]) for other in rivals)
            most = extents_of(b, bounds)[0] if bounds else None
            most_trips = int(most.attr) if most and most.op is ops.CONST else None
            room = (_ROOM if parallel else _SERIAL_ROOM) // count
            run.checkpoints = Checkpoints(b, [self.variables[local] for local in changed], room, most_trips)
        return run

    def begin_trip(self, loop: Node, run: LoopRecord) -> None:
        """Emits the start of a trip, which saves a checkpoint and counts the trip if the record asks for that."""
        b = self.b
        if run.checkpoints:
            trip = b.load(run.trips) if run.trips else b(ops.SUB, b.cast(loop, i64), b.cast(loop.args[0], i64))
            run.checkpoints.begin_trip(trip)
        if run.trips:
            b.store(run.trips, b(ops.ADD, b.load(run.trips), 1))


def _is_index_arithmetic(node: Node) -> bool:
    """Returns whether a node is a position, such as a loop's index, or is a pure op that involves no float."""
    if node.op.effect is Effect.POSITION:
        return node.op is not ops.RESULT
    return node.op.effect is Effect.PURE and not any(value.type.is_float for value in (node, *node.args))
