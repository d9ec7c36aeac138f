"""To-be-recorded analysis: finds the values that the adjoint needs and cannot load or compute again.

    v = x[i]; y[i] = sin(v); x[i] = 0

The adjoint needs `v` for `cos(v)`, but `x[i]` no longer holds it, so the primal launch must record `v` in a log. The
same holds for the results of atomics and of the clock, and for loads from memory that ends with the launch.

Only this kernel's own writes count. If a later launch overwrites `x`, the tape's history (`quadrants/_ad/history.py`)
saves those cells, and puts them back before this adjoint runs.

All of this is for a launch under a tape. A bare `kernel.grad` has no primal launch that could record anything, and
`dry_run.py` deals with that case.
"""

from quadrants_codegen.autodiff.atomics import EXTREMA
from quadrants_codegen.autodiff.liveness import AdjointLiveness
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.target import Unsupported


def is_unrepeatable(node: Node) -> bool:
    """Returns whether a node's value depends on when it runs."""
    return node.op.effect is Effect.UPDATE or node.op in (ops.VOLATILE_LOAD, ops.CLOCK)


class ToBeRecorded:
    """The result of the analysis, for a launch under a tape. Each of its lists is in program order.

    `needed` lists the primal nodes whose values the adjoint uses, and `logged` those among them that must be recorded.

    `extrema` lists each `atomic_min` and `atomic_max` that passes a gradient on. Each value that is offered to such an
    atomic is a *candidate*. Only the *winner*, the candidate that ends up in the cell, gets the cell's gradient, so the
    primal launch must also record which candidate has won.
    """

    def __init__(self, liveness: AdjointLiveness) -> None:
        self.structure = structure = liveness.structure
        # A cache for `overwriters`.
        self._overwriters: dict[Node, list[Node]] = {}
        # Walk back from the values that the reverse sweep reads, through their operands. The walk stops at a node that
        # will be logged, since the adjoint loads its value from the log and so needs none of its operands.
        needed = liveness.slice(lambda node: () if self.is_logged(node) else node.args)
        # The keys of `paths` are all the nodes, in program order.
        self.needed = [node for node in structure.paths if node in needed]
        self.logged = list(filter(self.is_logged, self.needed))
        # `swept` holds the nodes that the reverse sweep visits.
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
        """Returns whether a node loads from *private* memory, which ends with the launch and is not recomputed.

        That is any buffer that is neither global nor one of `Structure.variables`: a block's shared memory, a large
        local array, or a local buffer that several threads write.
        """
        return node.op is ops.LOAD and node.attr.space is not Space.GLOBAL and node.attr not in self.structure.variables

    def is_logged(self, node: Node) -> bool:
        """Returns whether a node's value would be logged if the adjoint needed it. `logged` has those that are."""
        if node.op is ops.LOAD and node.attr.space is Space.GLOBAL:
            return bool(self.overwriters(node))
        return is_unrepeatable(node) or self.is_private_load(node)

    def check_extremum(self, atomic: Node) -> None:
        """Raises `Unsupported` if the winner of an `atomic_min` or `atomic_max` cannot be found.

        One winner is found for each cell over a whole top-level loop. If that loop also reads or resets the cell
        between two candidates, which is what `is_interrupted` tests, an earlier candidate could be due a gradient too.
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
