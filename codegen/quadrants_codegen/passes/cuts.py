"""Carries live values across a *cut*: a point, such as a barrier or the end of a task, at which a pass splits a region.

A value is visible only within its own region, so a later part cannot simply use a value of an earlier part. As in a
register allocator, the value is either *spilled* (stored to a buffer, and loaded again) or *rematerialised* (computed
again).

    a = n + 1                   spill = x[0]
    b = x[0]                    ---- cut ----
    ---- cut ----       =>      a = n + 1
    y[a] = b                    y[a] = spill
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence

from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.rewriter import Rewriter

_RECOMPUTED_DEPTH = 24  # A value at the end of a longer chain of ops is cheaper to spill than to rematerialise.


class Carrier:
    """Spills and rematerialises the values of a region that a pass emits in parts.

    The pass first calls `recompute` on the values that it prefers to rematerialise. For each part in turn, it then
    calls `restore` and `emit`. `new_home` makes the buffer to which a value is spilled: its *home*.
    """

    def __init__(self, rewriter: Rewriter, whole: Region, new_home: Callable[[Node], Buffer]) -> None:
        self.rewriter, self.new_home = rewriter, new_home
        self.uses = Counter(arg for node in walk(whole) for arg in node.args)
        self.homes: dict[Node, Buffer] = {}  # The buffer of each value that has been spilled.
        self.depths: dict[Node, int] = {}  # For each rematerialised value, the length of its chain of ops.

    def recompute(self, value: Node, hidden: Container[Node | Buffer]) -> bool:
        """Chooses to rematerialise a pure value if that is possible and cheap, and returns whether it did.

        `hidden` holds the values that a cut makes invisible. Each operand among them must be rematerialised too.
        """
        # An operand that is not rematerialised counts as too deep, which rules this value out.
        depths = [self.depths.get(arg, _RECOMPUTED_DEPTH) for arg in value.args if arg in hidden]
        if max(depths, default=0) < _RECOMPUTED_DEPTH:
            self.depths[value] = max(depths, default=0) + 1
        return value in self.depths

    def restore(self, part: Region, index: Sequence[Node] = ()) -> None:
        """Emits the loads and the computations that give a part the values which it needs from earlier parts.

        `index` selects the cell in each home, for homes that have a cell for each thread.
        """
        rewriter = self.rewriter
        inside = list(walk(part))
        done: set[Node] = set(inside)

        def restore(value: Node) -> None:
            if value in self.homes and value not in done:
                rewriter.values[value] = rewriter.b.load(self.homes[value], index)
            elif value in self.depths and value not in done:
                for arg in value.args:
                    restore(arg)
                rewriter.inline([value])
            done.add(value)

        for node in inside:
            for arg in node.args:
                restore(arg)

    def emit(self, part: Region, index: Sequence[Node] = ()) -> list[Buffer]:
        """Rewrites a part, and spills the values that later parts need. Returns the homes of those values."""
        used_here = Counter(arg for node in walk(part) for arg in node.args)
        made = []
        for node in part:
            self.rewriter.inline([node])
            is_used_elsewhere = self.uses[node] > used_here[node]
            if is_used_elsewhere and node not in self.depths:
                made.append(self.homes.setdefault(node, self.new_home(node)))
                self.rewriter.b.store(made[-1], self.rewriter.values[node], index)
        return made
