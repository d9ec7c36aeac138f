"""To-be-recorded analysis: finds the values that the adjoint needs and cannot load or compute again.

    v = x[i]; y[i] = sin(v); x[i] = 0

The adjoint needs `v` for `cos(v)`, but `x[i]` no longer holds it, so the primal launch must record `v` in a log. The
same holds for the results of atomics and of the clock, and for loads from memory that ends with the launch.

That works under a tape. A bare `kernel.grad` has no primal launch of its own, and `dry_run.py` deals with it.
"""

import graphlib
from collections.abc import Container, Sequence

from quadrants_codegen.autodiff.activity import ValueOrBuffer, reached
from quadrants_codegen.autodiff.liveness import BARRIERS, AdjointLiveness
from quadrants_codegen.autodiff.prepare import EXTREMA
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.target import Unsupported

_USE_A_TAPE = "Launch the kernel under a qd.ad.Tape"
MAY_BE_LOST = f"\nThe gradient checks this again, but the kernel overwrites what it depends on. {_USE_A_TAPE}."


def lost_value(buffer: Buffer) -> str:
    """Returns the error's text for a write that destroys a value which a bare `.grad` needs."""
    return (
        f"This overwrites a value of `{buffer.name}` that the kernel has read, and that its gradient needs. "
        f"{_USE_A_TAPE}, which keeps such values, or write to another array."
    )


def is_unrepeatable(node: Node) -> bool:
    """Returns whether a node's value depends on when it runs."""
    return node.op.effect is Effect.UPDATE or node.op in (ops.VOLATILE_LOAD, ops.CLOCK)


class ToBeRecorded:
    """The result of the analysis, for a launch under a tape.

    `needed` lists the primal nodes whose values the adjoint uses, and `logged` those among them that must be recorded.
    `extrema` lists each `atomic_min` and `atomic_max` that passes a gradient on, for which the winner must be recorded.
    """

    def __init__(self, liveness: AdjointLiveness) -> None:
        self.structure = structure = liveness.structure
        self._overwriters: dict[Node, list[Node]] = {}
        needed = liveness.slice(lambda node: () if self.is_logged(node) else node.args)
        self.needed = [node for node in structure.paths if node in needed]
        self.logged = list(filter(self.is_logged, self.needed))
        self.extrema = [node for node in structure.paths if node.op in EXTREMA and node in liveness.swept]
        for atomic in self.extrema:
            self.check_extremum(atomic)

    def overwriters(self, load: Node) -> list[Node]:
        """Returns the writes that may change a cell after this load has read it."""
        if load not in self._overwriters:
            structure = self.structure
            self._overwriters[load] = [node for node in structure.writes[load.attr] if structure.may_follow(load, node)]
        return self._overwriters[load]

    def is_private_load(self, node: Node) -> bool:
        """Returns whether a node loads from memory that ends with the launch, and that the adjoint does not
        recompute.
        """
        return node.op is ops.LOAD and node.attr.space is not Space.GLOBAL and node.attr not in self.structure.variables

    def is_logged(self, node: Node) -> bool:
        """Returns whether a node's value must be recorded if the adjoint needs it."""
        if node.op is ops.LOAD and node.attr.space is Space.GLOBAL:
            return bool(self.overwriters(node))
        return is_unrepeatable(node) or self.is_private_load(node)

    def check_extremum(self, atomic: Node) -> None:
        """Raises `Unsupported` if the winner of an `atomic_min` or `atomic_max` cannot be found.

        One winner is found for a whole top-level loop, so nothing else may use the cell between two of its candidates.
        """
        structure, cause = self.structure, f"The winner of this {atomic.op} cannot be found"
        if atomic.attr.space is Space.SHARED:
            raise Unsupported(f"{cause} in shared memory. Use qd.simt.block's reductions.", atomic.position)
        if structure.is_interrupted(atomic):
            raise Unsupported(
                f"{cause}, since the same loop also uses `{atomic.attr.name}` in another way. "
                "Keep the running value in a variable.",
                atomic.position,
            )


class DryRunPlan(ToBeRecorded):
    """Which of the primal's nodes the dry run executes, and which of its accesses it checks.

    The kernel's stores to a *repeated* array go to a copy of that array, from which the dry run also reads. In `t[i] =
    2 * x[i]` followed by `y[i] = sin(t[j])`, where `t` has no gradient, a later launch may have used `t` again. So `t`
    is repeated, and its store is *executed*.

    In `y[i] = sin(x[i])` followed by `x[k] = 0`, the load is *watched* and the store is *checked*: the dry run fails if
    the store names a cell that the load has read.
    """

    def __init__(self, liveness: AdjointLiveness, arrays: Container[Buffer]) -> None:
        # The arrays that have gradients.
        self.arrays = arrays
        super().__init__(liveness)
        structure = self.structure
        self.repeated: dict[Buffer, None] = {}
        self.executed: set[Node] = set()  # The writes to memory whose values matter.
        self.watched: set[Node] = set()  # The loads of values that may be lost.
        self.checked: set[Node] = set()  # The writes that may destroy those values.
        roots = [*filter(self.is_at_risk, filter(self.is_memory_load, self.needed)), *self.extrema]
        self.kept: set[Node] = set()  # All the nodes that the dry run runs.
        self.keep(roots)
        self.keep([*roots, *(node for node in structure.paths if node.op is ops.FAIL and self.can_check_again(node))])
        self.must_be_stored: set[Node] = set()  # These loads fail unless they find a value that the dry run has stored.
        self.check_kept()
        # A loss shows only at the write, so until then these nodes may run with values that the real launch never had.
        self.doubtful = reached(self.watched, influences := self.influences())
        self.check_for_endless_loops(influences)

    def keep(self, roots: list[Node]) -> None:
        """Sets `kept` to the roots and all that they need, and repeats that until no more writes are added."""
        structure, size = self.structure, None
        while size != (size := (len(self.executed), len(self.checked), len(self.kept))):
            barriers = [node for node in structure.paths if node.op in BARRIERS and self.executed]
            self.kept = structure.slice([*roots, *self.executed, *self.checked, *barriers], self.sources)
            for node in [node for node in structure.paths if node in self.kept]:
                self.examine(node)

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
            for other in self.overwriters(atomic) if atomic.attr.space is Space.GLOBAL else ():
                if other.op is not atomic.op:
                    raise Unsupported(lost_value(atomic.attr), other.position)
        self.check_for_hidden_writes()

    def check_for_hidden_writes(self) -> None:
        """Deals with the writes that might escape their check in the dry run.

        That can happen to a write whose condition or cell depends on a value that it destroys. It can also happen to a
        cycle of writes, each of which destroys what the next depends on. A stale load breaks such a cycle, by joining
        `must_be_stored`. Without one, the kernel is refused.
        """
        structure, graph = self.structure, dict[Node, list[Node]]()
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
                raise Unsupported(lost_value(destroyer.attr), destroyer.position)
            self.must_be_stored.add(stale)
            del graph[stale]

    def influences(self) -> dict[ValueOrBuffer, list[ValueOrBuffer]]:
        """Maps each node and buffer to those in the dry run that have a data or control dependence on it."""
        structure, edges = self.structure, dict[ValueOrBuffer, list[ValueOrBuffer]]()
        for node in self.kept:
            causes: list[ValueOrBuffer] = [*self.sources(node), *structure.breaks.get(node, ())]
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
        for load in (node for node in self.structure.paths if exits and node in self.watched):
            if not exits.isdisjoint(reached([load], influences)):
                if not self.is_stale(load):
                    raise Unsupported(lost_value(load.attr), self.overwriters(load)[0].position)
                self.must_be_stored.add(load)


def _find_cycle(graph: dict[Node, list[Node]]) -> list[Node]:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []
