"""The dry run: a primal launch without effects, which runs just before the adjoint of a bare `kernel.grad`.

Without a tape, nothing has recorded the values that the primal overwrote, and the adjoint finds memory as the user's
launch has left it. The dry run computes again what the kernel had stored, in copies of the arrays. If the adjoint would
need a value that is lost for good, the dry run fails at the write that destroyed the value:

    t[i] = 2 * x[i]; y[i] = sin(t[j])   ->   t.copy[i] = 2 * x[i]      (the adjoint reads t.copy[j])
    y[i] = sin(x[i]); x[k] = 0          ->   x.state[i] = READ; if x.state[k] == READ: fail
"""

import graphlib
from collections.abc import Container, Sequence
from dataclasses import replace

from quadrants_codegen.autodiff.activity import ValueOrBuffer, reached
from quadrants_codegen.autodiff.liveness import BARRIERS, AdjointLiveness
from quadrants_codegen.autodiff.recording import PrimalRecorder, copy_array
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.autodiff.to_be_recorded import ToBeRecorded, is_unrepeatable
from quadrants_codegen.autodiff.workspaces import InitialContents
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Space
from quadrants_codegen.ir.nodes import Node, Region, const, extent, writes
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1
from quadrants_codegen.target import Unsupported

# The states of a cell in a dry run: read before any store, or stored. An untouched cell has the state 0.
_READ, _STORED = 1, 2
_USE_A_TAPE = "Launch the kernel under a qd.ad.Tape"
_MAY_BE_LOST = f"\nThe gradient checks this again, but the kernel overwrites what it depends on. {_USE_A_TAPE}."


def _lost_value(buffer: Buffer) -> str:
    """Returns the error's text for a write that destroys a value which a bare `.grad` needs."""
    return (
        f"This overwrites a value of `{buffer.name}` that the kernel has read, and that its gradient needs. "
        f"{_USE_A_TAPE}, which keeps such values, or write to another array."
    )


class DryRunPlan(ToBeRecorded):
    """Which of the primal's nodes the dry run executes, and which of its accesses it checks.

    The kernel's stores to a *repeated* array go to a copy of that array, from which the dry run also reads. Suppose
    that `t` has no gradient, and that `t[i] = 2 * x[i]` is followed by `y[i] = sin(t[j])`. A later launch may have used
    `t` again, so `t` is repeated, and its store is *executed*.

    In `y[i] = sin(x[i])` followed by `x[k] = 0`, the load is *watched* and the store is *checked*: the dry run fails if
    the store names a cell that the load has read.
    """

    def __init__(self, liveness: AdjointLiveness, arrays: Container[Buffer]) -> None:
        # The arrays that have gradients. The base class's constructor calls `is_logged`, which needs them.
        self.arrays = arrays
        super().__init__(liveness)
        structure = self.structure
        self.repeated: dict[Buffer, None] = {}
        self.executed: set[Node] = set()  # The writes to memory whose values matter.
        self.watched: set[Node] = set()  # The loads of values that may be lost.
        self.checked: set[Node] = set()  # The writes that may destroy those values.
        # The dry run exists for the needed loads that the adjoint cannot trust, and for the winners of extrema.
        roots = [*filter(self.is_at_risk, filter(self.is_memory_load, self.needed)), *self.extrema]
        self.kept: set[Node] = set()  # All the nodes that the dry run runs.
        # The first call finds what the gradient alone needs. `can_check_again` judges each assertion against that.
        self.keep(roots)
        self.keep([*roots, *(node for node in structure.paths if node.op is ops.FAIL and self.can_check_again(node))])
        self.must_be_stored: set[Node] = set()  # These loads fail unless they find a value that the dry run has stored.
        self.check_kept()
        # A loss shows only at the write, so until then these nodes may run with values that the real launch never had.
        self.doubtful = reached(self.watched, influences := self.influences())
        self.check_for_endless_loops(influences)

    def keep(self, roots: list[Node]) -> None:
        """Sets `kept` to the roots and all that they need, and repeats that until no more writes are added."""
        structure = self.structure
        while True:
            sizes = len(self.executed), len(self.checked), len(self.kept)
            # Barriers matter only if the dry run has writes for them to order.
            barriers = [node for node in structure.paths if node.op in BARRIERS and self.executed]
            self.kept = structure.slice([*roots, *self.executed, *self.checked, *barriers], self.sources)
            for node in [node for node in structure.paths if node in self.kept]:
                self.examine(node)
            if sizes == (len(self.executed), len(self.checked), len(self.kept)):
                return

    def can_check_again(self, failure: Node) -> bool:
        """Returns whether the dry run should repeat an assertion.

        An assertion is left out if it needs a value that may be lost, and that the gradient can do without.
        """

        def sources(node: Node) -> Sequence[Node]:
            is_computed = self.is_memory_load(node) and (node.attr in self.repeated or self.is_at_risk(node))
            return [*node.args, *(self.earlier_writes(node) if is_computed else ())]

        added = self.structure.slice([failure], sources) - self.kept
        loads = (node for node in added if node.op is ops.LOAD and node.attr.space is Space.GLOBAL)
        values = {arg for node in added for arg in node.args}
        return not any(map(self.overwriters, loads)) and not any(map(is_unrepeatable, values))

    def is_memory_load(self, node: Node) -> bool:
        """Returns whether a node loads from memory, and not from a variable, in the sense of `Structure`."""
        return node.op is ops.LOAD and node.attr not in self.structure.variables

    def earlier_writes(self, load: Node) -> list[Node]:
        """Returns the writes whose values this load may read."""
        return [node for node in self.structure.writes[load.attr] if self.structure.may_follow(node, load)]

    def is_stale(self, load: Node) -> bool:
        """Returns whether a load reads what the kernel has stored, from memory that may since have changed.

        Any array without a gradient counts as changed, since it is often a temporary that every launch uses again.
        """
        may_change = load.attr not in self.arrays or self.overwriters(load)
        return bool(may_change) and any(node.op is ops.STORE for node in self.earlier_writes(load))

    def is_at_risk(self, load: Node) -> bool:
        """Returns whether memory may no longer hold the value that this load read in the real launch."""
        return self.is_private_load(load) or bool(self.overwriters(load)) or self.is_stale(load)

    def is_logged(self, node: Node) -> bool:
        """Returns whether a node's value would be logged if the adjoint needed it.

        An overwritten global load is logged only if it is stale. Otherwise the dry run could read only the memory that
        the adjoint reads too, so the load is just watched.
        """
        is_global_load = node.op is ops.LOAD and node.attr.space is Space.GLOBAL
        return super().is_logged(node) and (not is_global_load or self.is_stale(node))

    def sources(self, node: Node) -> Sequence[Node]:
        """Returns the operands that the dry run needs for a node. A write that is only checked needs no value."""
        is_only_checked = node in self.checked and node not in self.executed and node not in self.extrema
        return node.indices if is_only_checked else node.args

    def examine(self, node: Node) -> None:
        """Adds the writes that must be executed or checked because the dry run runs this node."""
        if self.is_private_load(node) or (node in self.extrema and node.attr.space is Space.LOCAL):
            self.executed.update(self.structure.writes[node.attr])
        elif node.op is ops.LOAD and node.attr.space is Space.GLOBAL:
            if self.is_stale(node):
                self.repeated[node.attr] = None
            if node.attr in self.repeated:
                self.executed.update(self.earlier_writes(node))
            if self.overwriters(node):
                self.watched.add(node)
                self.checked.update(self.overwriters(node))

    def check_kept(self) -> None:
        """Raises `Unsupported` if it is clear before any launch that the dry run cannot recover a value."""
        structure = self.structure
        used = {arg for node in self.kept for arg in self.sources(node)}.union(self.logged)
        for node in filter(is_unrepeatable, structure.paths):
            if node in used:
                raise Unsupported(
                    f"The gradient needs the value of this {node.op}, which varies between launches. {_USE_A_TAPE}.",
                    node.position,
                )
        for atomic in self.extrema:
            if atomic.attr.space is not Space.GLOBAL:
                continue
            for other in self.overwriters(atomic):
                if other.op is not atomic.op:
                    # A write of another kind may have destroyed the extremum, against which the candidates are
                    # compared.
                    raise Unsupported(_lost_value(atomic.attr), other.position)
        self.check_for_hidden_writes()

    def check_for_hidden_writes(self) -> None:
        """Deals with the writes that might escape their check in the dry run.

        That can happen to a write whose condition or cell depends on a value that it destroys. It can also happen to a
        cycle of writes, each of which destroys what the next depends on. A stale load breaks such a cycle, by joining
        `must_be_stored`. Without one, the kernel is refused.
        """
        structure = self.structure
        graph: dict[Node, list[Node]] = {}  # From a load to its overwriters, and from a write to the loads it needs.
        watched = [node for node in structure.paths if node in self.watched]

        def sources(node: Node) -> Sequence[Node]:
            earlier = self.earlier_writes(node) if self.is_memory_load(node) else ()
            return [*node.args, *filter(self.executed.__contains__, earlier)]

        for load in watched:
            graph[load] = self.overwriters(load)
            for write in (write for write in graph[load] if write not in graph):
                reasons = structure.slice([*write.indices, *(owner for owner, _ in structure.paths[write])], sources)
                graph[write] = [other for other in watched if other in reasons]
        while cycle := _find_cycle(graph):
            if not (stale := next((node for node in cycle if not writes(node) and self.is_stale(node)), None)):
                destroyer = next(filter(writes, cycle))
                raise Unsupported(_lost_value(destroyer.attr), destroyer.position)
            self.must_be_stored.add(stale)
            del graph[stale]

    def influences(self) -> dict[ValueOrBuffer, list[ValueOrBuffer]]:
        """Maps each node and buffer to those in the dry run that have a data or control dependence on it."""
        structure = self.structure
        edges: dict[ValueOrBuffer, list[ValueOrBuffer]] = {}
        for node in self.kept:
            causes: list[ValueOrBuffer] = [*self.sources(node), *structure.breaks.get(node, ())]
            # A node's control dependence is on the innermost construct around it.
            causes += (owner for owner, _ in structure.paths[node][-1:])
            if node.op.effect in ops.ACCESSES and node.op is not ops.STORE:
                causes.append(node.attr)
            if writes(node) and (node in self.executed or node.attr in structure.variables):
                edges.setdefault(node, []).append(node.attr)
            for cause in causes:
                edges.setdefault(cause, []).append(node)
        return edges

    def check_for_endless_loops(self, influences: dict[ValueOrBuffer, list[ValueOrBuffer]]) -> None:
        """Deals with each `while` whose exit depends on a value that may be lost.

        Such a loop might never reach the write that reveals the loss. The load must be stale, and joins
        `must_be_stored`, or else the kernel is refused.
        """
        loops = (node for node in self.kept if node.op is ops.LOOP)
        exits = {exit for loop in loops for exit in self.structure.breaks.get(loop, ())} & self.doubtful
        if not exits:
            return
        for load in (node for node in self.structure.paths if node in self.watched):
            if not exits.isdisjoint(reached([load], influences)):
                if not self.is_stale(load):
                    raise Unsupported(_lost_value(load.attr), self.overwriters(load)[0].position)
                self.must_be_stored.add(load)


def _find_cycle(graph: dict[Node, list[Node]]) -> list[Node]:
    """Returns the nodes of any one cycle in the graph, or an empty list if it has none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


class DryRunRecorder(PrimalRecorder):
    """Makes the dry run that a `DryRunPlan` describes. It writes only to workspaces.

    Each repeated array has a copy, and each repeated or watched array has an array of states, which are `_READ` or
    `_STORED`.
    """

    analysis: DryRunPlan

    def add_substitutes(self) -> None:
        """Adds the copies and the states, and lets the adjoint read a copy wherever that keeps the value to the end."""
        plan = self.analysis
        self.copies = {array: self.like(array, "copy", array.type, InitialContents.ANYTHING) for array in plan.repeated}
        watched = (node.attr for node in plan.structure.paths if node in plan.watched)
        self.states = {array: self.like(array, "state", i32) for array in dict.fromkeys((*plan.repeated, *watched))}
        for load in plan.needed:
            if load.op is ops.LOAD and load.attr in self.copies and not plan.overwriters(load) and plan.is_stale(load):
                self.substitutes[load] = Node(ops.LOAD, load.type, load.args, self.copies[load.attr], (), load.position)

    def is_needed(self) -> bool:
        return bool(self.analysis.kept)

    def body(self) -> Region:
        """Returns the dry run: copies of the repeated arrays, and then the nodes that the plan keeps."""
        for array, copy in self.copies.items():
            copy_array(self.b, array, copy)
        plan, structure = self.analysis, Structure(self.source)
        # The code that counts the logs' rows was inserted after the plan was made, so `plan.kept` lacks it.
        bookkeeping = [node for log in self.logs for node in structure.accesses[log.rows]]
        bookkeeping += [index for cell in self.cells.values() for index in cell.args]
        self.skipped |= structure.paths.keys() - plan.kept - structure.slice(bookkeeping, lambda node: node.args)
        return super().body()

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node in self.analysis.doubtful and node not in self.skipped:
            if node.op.effect in ops.ACCESSES:
                return self.access_if_in_bounds(node, args)
            if node.op is ops.FAIL:
                return self.b.emit(ops.FAIL, args=args, attr=replace(node.attr, parts=(*node.attr.parts, _MAY_BE_LOST)))
        return super().visit(node, args)

    def access_if_in_bounds(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Emits an access whose indices may come from lost values. Out of bounds, it does nothing and gives zero."""
        b, exists = self.b, const(u1, True)
        for axis, index in enumerate(args[: len(node.indices)]):
            wide = Term(b, index).cast(i64)
            exists = b(ops.AND, exists, ((wide >= 0) & (wide < Term(b, extent(node.attr, axis)))).node)
        found = b.variable("found", const(node.attr.type, 0))
        with b.when(exists):
            if (value := super().visit(node, args)) and node.op is not ops.STORE:
                b.store(found, value)
        return b.load(found)

    def execute(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Emits a node of the primal. An access to a global array uses the copy, and checks and updates the state."""
        b, plan = self.b, self.analysis
        if node.op.effect not in ops.ACCESSES or node.attr.space is not Space.GLOBAL:
            return self.copy(node, args)
        array, indices = node.attr, args[: len(node.indices)]
        state = Term(b, b.load(self.states[array], indices) if array in self.states else const(i32, 0))
        if not writes(node):
            if node in plan.must_be_stored:
                with b.when(state.ne(_STORED).node):
                    b.emit(ops.FAIL, attr=Message((_lost_value(array),), plan.overwriters(node)[0].position))
            if node in plan.watched:
                with b.when(state.eq(0).node):
                    b.store(self.states[array], _READ, indices)
            return b.load(self.copies.get(array, array), indices)
        if node in plan.checked:
            with b.when(state.eq(_READ).node):
                b.emit(ops.FAIL, attr=Message((_lost_value(array),), node.position))
        if node in plan.executed:
            # Memory already holds the result of an atomic, unless the dry run has started that cell afresh with a
            # store.
            with b.when(state.eq(_STORED).node if node.op is not ops.STORE else const(u1, True)):
                b.emit(node.op, node.type, args, self.copies[array])
                b.store(self.states[array], _STORED, indices)
        # This stands in for an atomic's old value. It is the cell's final value, as `candidate_key` expects.
        return b.load(array, indices)
