"""The structural analysis that the other steps share: nesting, the order of accesses, and backward slices."""

from collections.abc import Callable, Iterable, Sequence

from quadrants_codegen.analysis.control import Arm
from quadrants_codegen.analysis.linear import Linear, LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, writes

_LARGEST_VARIABLE = 256  # In cells. A larger local array would take too long to save in each trip of a loop.

# The regions around a node, from the outermost. Each is a construct and the number of one of its regions.
Path = tuple[Arm, ...]


def _common(first: Path, second: Path) -> Path:
    """Returns the longest prefix that two paths share, which leads to the innermost region around both."""
    while second[: len(first)] != first:
        first = first[:-1]
    return first


class Structure:
    """An index of a kernel's body, which answers questions about where its nodes stand.

    It divides the buffers in two. A *variable* is a small local buffer that only one thread writes, and whose contents
    the adjoint recomputes. All other buffers are *memory*.
    """

    def __init__(self, body: Region) -> None:
        self.body, self.linear = body, LinearForms()
        # For each node of the body, the regions around it. The keys are in program order, so iterating over `paths` is
        # also the way to visit every node.
        self.paths: dict[Node, Path] = {}
        # For each node, its number in program order, followed by the numbers of the nodes in its regions.
        self.spans: dict[Node, range] = {}
        self.accesses: dict[Buffer, list[Node]] = {}
        self.scopes: dict[Buffer, Path] = {}  # For each local buffer, the innermost region that holds all its accesses.
        # The `break` nodes of each loop.
        self.breaks: dict[Node, list[Node]] = {}
        self.communicating: set[Node | None] = set()  # The parallel loops that have a barrier or a fence.
        self._survey(body, ())
        self.writes = {buffer: list(filter(writes, nodes)) for buffer, nodes in self.accesses.items()}
        self.variables = {
            buffer
            for buffer in self.scopes
            if buffer.cells <= _LARGEST_VARIABLE and not any(map(self.is_contended, self.writes[buffer]))
        }

    def _survey(self, region: Region, path: Path) -> None:
        """Enters the nodes of the region at `path`, and those of its inner regions, in the tables."""
        for node in region:
            number = len(self.paths)
            self.paths[node] = path
            for arm, inner in enumerate(node.regions):
                self._survey(inner, (*path, (node, arm)))
            self.spans[node] = range(number, len(self.paths))
            if node.op.effect in ops.ACCESSES:
                self.accesses.setdefault(node.attr, []).append(node)
                if node.attr.space is Space.LOCAL:
                    self.scopes[node.attr] = _common(self.scopes.get(node.attr, path), path)
            elif node.op is ops.BREAK:
                self.breaks.setdefault(self.loops(node)[-1], []).append(node)
            elif node.op.effect is ops.Effect.SYNC:
                self.communicating.add(self.parallel(node))

    def region(self, path: Path) -> Region:
        """Returns the innermost region of a path."""
        if not path:
            return self.body
        construct, number = path[-1]
        return construct.regions[number]

    def loops(self, node: Node) -> list[Node]:
        """Returns the serial loops around a node, from the outermost."""
        return [owner for owner, _ in self.paths[node] if owner.op in ops.LOOPS]

    def parallel(self, node: Node) -> Node | None:
        """Returns the parallel loop around a node, or None."""
        return next((owner for owner, _ in self.paths[node] if owner.op is ops.PARALLEL), None)

    def contains(self, construct: Node, node: Node) -> bool:
        """Returns whether a node is inside one of the construct's regions, at any depth."""
        return node is not construct and node in self.spans and self.spans[node].start in self.spans[construct]

    def is_contended(self, access: Node) -> bool:
        """Returns whether other threads can reach the buffer of an access while it runs."""
        loop = self.parallel(access)
        # A local buffer whose scope lies inside the loop has a copy for each iteration.
        return loop is not None and (loop, 0) not in self.scopes.get(access.attr, ())

    def may_follow(self, first: Node, second: Node) -> bool:
        """Returns whether the access `second` may reach a cell after `first` has reached it.

        Two iterations of a parallel loop have no order, so they do not count, unless the loop has barriers or fences.
        """
        common = _common(self.paths[first], self.paths[second])
        forms = [(self.linear[a], self.linear[b]) for a, b in zip(first.indices, second.indices)]
        # A loop around both accesses lets `second` follow `first` in a later trip, whatever their order in the text.
        # Loops outside a local buffer's scope are skipped, since each of their trips has a new buffer.
        for owner, _ in common[len(self.scopes.get(first.attr, ())) :]:
            if owner.op in ops.LOOPS or owner in self.communicating:
                if not any(self._differ_in_a_later_trip(a, b, owner) for a, b in forms):
                    return True
        # What remains is that both run in the same trip, where program order decides.
        if self.spans[first].start >= self.spans[second].start:
            return False
        first_rest, second_rest = self.paths[first][len(common) :], self.paths[second][len(common) :]
        if first_rest and second_rest and first_rest[0][0] is second_rest[0][0]:  # They are in two arms of one `if`.
            return False
        return not self.linear.are_apart(first.indices, second.indices)

    def top_level(self, node: Node) -> Node:
        """Returns the parallel loop around a node, or else the outermost serial loop, or else the node itself."""
        return self.parallel(node) or next(iter(self.loops(node)), node)

    def is_interrupted(self, atomic: Node) -> bool:
        """Returns whether another kind of access may reach an atomic's cell between two atomics of its op.

        Only the accesses in the atomic's own top-level loop count. Here the load interrupts the maximum:

            for k: atomic_max m[i], x[k]; y[k] = m[i]
        """
        alongside = [node for node in self.accesses[atomic.attr] if self.top_level(node) is self.top_level(atomic)]
        others = [node for node in alongside if node.op is not atomic.op and self.may_follow(atomic, node)]
        return any(self.may_follow(other, rival) for other in others for rival in alongside if rival.op is atomic.op)

    def _differ_in_a_later_trip(self, earlier: Linear, later: Linear, loop: Node) -> bool:
        """Returns whether the index `earlier`, in any trip, is certain to differ from `later` in all later trips."""
        if earlier.terms != later.terms or any(self.contains(loop, term) for term, _ in earlier.terms):
            return False
        step, gap = dict(earlier.terms).get(loop, 0), earlier.constant - later.constant
        if not step:
            return gap != 0
        # The indices are equal d trips apart if gap = step * d, and only a whole d > 0 is a later trip.
        return gap % step != 0 or gap // step <= 0

    def slice(
        self, roots: Iterable[Node], sources: Callable[[Node], Sequence[Node]], within: Node | None = None
    ) -> set[Node]:
        """Returns the backward slice of the roots: they and all that must run for them, inside the construct `within`.

        `sources` gives the nodes that a node is computed from. The slice also takes the constructs around each node,
        the `break` nodes of each loop, and the stores that a load of a variable may read.
        """
        found, pending = set[Node](), list(roots)
        # For each variable, the stores that the slice has not taken yet, with the earliest at the end of the list.
        unseen = {variable: self.writes[variable][::-1] for variable in self.variables}
        while pending:
            node = pending.pop()
            if node in found or not (self.contains(within, node) if within else node in self.spans):
                continue
            found.add(node)
            pending += (*sources(node), *self.breaks.get(node, ()), *(owner for owner, _ in self.paths[node][-1:]))
            if node.op is ops.LOAD and (stores := unseen.get(node.attr)):
                # A load may read any store before it. In a loop that carries the variable from trip to trip, it may
                # also read those after it, up to the end of the outermost such loop.
                repeated = (
                    owner for owner, _ in self.paths[node][len(self.scopes[node.attr]) :] if owner.op in ops.LOOPS
                )
                limit = self.spans[next(repeated, node)].stop
                while stores and self.spans[stores[-1]].start < limit:
                    pending.append(stores.pop())
        return found
