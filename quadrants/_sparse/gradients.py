"""The two variations of the sparse lowering whose results reverse mode differentiates.

A `.grad` has the same pool slots as its field, so the adjoint of an access uses the same look-up. An inactive cell is
the constant 0, and gets no gradient.
"""

from collections.abc import Callable

from quadrants._sparse.arrays import Digits
from quadrants._sparse.levels import SparseLevel, TreeArray
from quadrants._sparse.lowering import LoweringContext, SparseLowerer
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Position
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.term import Term
from quadrants_codegen.target import Unsupported

_USE_A_TAPE = "Launch the kernel under a qd.ad.Tape"


class TapedLowerer(SparseLowerer):
    """The lowering for a launch under a tape, which logs each look-up whose table the kernel goes on to change.

    Deactivation leaves gradients alone here, since a launch may be repeated in the middle of the backward pass.
    """

    def __init__(self, context: LoweringContext) -> None:
        super().__init__(context._replace(cpu_threads=0))  # A tape relies on each index lying within its extent.
        self.cells.clears_gradients, self.cells.loads_again = False, True

    def loaded(self, value: Node, tree_array: TreeArray, digits: Digits) -> Node:
        """Selects the constant 0 for an inactive cell, so that no adjoint is added to that cell."""
        if not value.type.is_float:
            return value
        return self.cells.is_active(tree_array.path.levels, digits).select(Term(self.b, value), 0).node


class BareLowerer(TapedLowerer):
    """The lowering for `kernel.grad` without a tape.

    The forward launch has already activated its cells, so this code activates none. It refuses a kernel that
    deactivates cells, or whose gradient depends on which cells were active before that launch.
    """

    def __init__(self, context: LoweringContext) -> None:
        super().__init__(context)
        # The number of the current statement. A whole loop counts as one, since any part of it may run after any other.
        self.statement = 0
        self.loop_depth = 0
        # For each level, the first statement that depends on which cells are active, and the last that may change that.
        self.observed: dict[SparseLevel, int] = {}
        self.activated: dict[SparseLevel, tuple[int, Position | None]] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        depth = self.loop_depth
        if depth == 0:
            self.statement += 1
        if node.op in (*ops.LOOPS, ops.PARALLEL):
            self.loop_depth += 1
        made = super().visit(node, args)
        self.loop_depth = depth
        return made

    def observe(self, level: SparseLevel) -> None:
        self.observed.setdefault(level, self.statement)
        self._check(level)

    def activates(self, level: SparseLevel) -> bool:
        self.activated[level] = self.statement, self.b.position
        self._check(level)
        return False

    def _check(self, level: SparseLevel) -> None:
        """Refuses the kernel if it may activate a cell of the level in or after a statement that observes it."""
        if level in self.observed and level in self.activated and self.observed[level] <= self.activated[level][0]:
            raise Unsupported(
                f"This may activate a cell of the {level.name}, and the gradient needs to know which of its cells "
                f"were active before. {_USE_A_TAPE}.",
                self.activated[level][1],
            )

    def deactivate(self, level: SparseLevel, digits: Digits) -> None:
        raise Unsupported(f"This destroys cells that the gradient may need. {_USE_A_TAPE}.", self.b.position)

    def listed(self, level: SparseLevel, end: Term) -> Callable[[Term], Term]:
        return lambda slot: self.cells.live_cells(level, slot)
