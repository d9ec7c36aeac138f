"""Loop unrolling: replaces a loop that has constant bounds by one copy of its body for each index.

    for k in range(2):          a[0] = 0
        a[k] = k          =>    a[1] = 1

This module has only the mechanism. Each user chooses the loops for which unrolling pays, and simplifies the result.
"""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.rewriter import Rewriter


def constant_range(bounds: Sequence[Node]) -> range:
    """Returns the indices between a (begin, end) pair of nodes, or an empty range unless both are constants."""
    if any(bound.op is not ops.CONST for bound in bounds):
        return range(0)
    return range(*(int(bound.attr) for bound in bounds))


class Unroller(Rewriter):
    """A rewriter that unrolls the `chosen` loops, whose bounds must be constants.

    An unrolled loop's `break` becomes a `leave` of a labelled region around all copies of the body, and its `continue`
    a `leave` of a region around one copy.
    """

    def __init__(self, chosen: Container[Node]) -> None:
        super().__init__()
        self.chosen = chosen
        self._labels: dict[ops.Op, Label] = {}  # What `break` and `continue` leave, if the innermost loop is unrolled.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op in self._labels:
            return self.b.emit(ops.LEAVE, attr=self._labels[node.op])
        if node.op not in (ops.FOR, ops.LOOP, ops.PARALLEL):
            return self.copy(node, args)
        outer = self._labels
        if node in self.chosen:
            self._labels = {op: Label() for op in exits_of(node.regions[0])}
            self.unroll(node, args)
        else:
            self._labels = {}
            self.copy(node, args)
        self._labels = outer
        return None

    def unroll(self, loop: Node, args: tuple[Node, ...]) -> None:
        """Emits a copy of the loop's body for each index of its last axis. `args` are its rewritten bounds."""
        with self._region_left_by(ops.BREAK):
            for index in constant_range(loop.args[-2:]):
                self.values[loop] = const(loop.args[-1].type, index)
                with self._region_left_by(ops.CONTINUE):
                    self.inline(loop.regions[0])

    def _region_left_by(self, exit: ops.Op) -> AbstractContextManager[object]:
        """Opens the labelled region that `exit` leaves, unless the loop has no such exit or the code is unreachable."""
        if exit in self._labels and not self.b.has_exited:
            return self.b.labelled(self._labels[exit])
        return nullcontext()
