"""Waterfall loops: makes an index uniform if each lane loads its own, but all lanes are likely to load the same.

A batch of simulations keeps its arrays as `x[k, env]`, and takes `k` from tables such as `first[env]`, whose entries
mostly agree. Each access would be a gather or a scatter. A waterfall loop, as GPU compilers call it, avoids that:

    k = first[env]          =>      k = first[env]
    use(x[k, env])                  loop
                                        u = the k of the first active lane
                                        if k == u:
                                            use(x[u, env])
                                            break

The loop repeats once for each distinct index, and within it `x[u, env]` is one wide access.

Requires: legality is checked, and indices are logical.
"""

from collections.abc import Iterator

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.ops import FIRST_ACTIVE, row_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, const, used_values, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1
from quadrants_codegen.target import Lowering, compiler_pass

_ONE_TO_ONE = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.CAST)


@compiler_pass(requires=[Property.TASK, Property.LOGICAL, Property.NO_LEAVE])
def insert_waterfalls(kernel: Kernel, lowering: Lowering) -> Kernel:
    row = row_of(kernel.body)
    if not row or row.attr.why_scalar:
        return kernel
    divergence = Divergence(kernel.body, row)
    users: dict[Node, set[Node]] = {}
    for access in walk([row]):
        for index in _blocking_indices(access, divergence):
            users.setdefault(_origin(index, divergence), set()).add(access)
    return _WaterfallInserter(users).kernel(kernel) if users else kernel


def _blocking_indices(access: Node, divergence: Divergence) -> Iterator[Node]:
    """Yields the varying indices of an access that would be contiguous across the lanes if they were uniform."""
    if access.op.effect not in ops.ACCESSES or access.attr.space is not Space.GLOBAL:
        return
    strides = list(map(divergence.stride, access.indices))
    # Exactly one index must be linear, with stride 1, and any axes after it must have fixed extents, as components do.
    if [stride for stride in strides if stride] == [1] and None not in access.attr.shape[strides.index(1) + 1 :]:
        yield from (index for index, stride in zip(access.indices, strides) if stride is None)


def _origin(index: Node, divergence: Divergence) -> Node:
    """Returns the value that a varying index derives from.

    The indices `k` and `k + 1`, and the counter of a loop from `k`, then share one waterfall loop.
    """
    if index.op is ops.FOR:
        operands = index.args[:1]
    elif index.op in _ONE_TO_ONE:
        operands = index.args
    else:
        return index
    moving = [arg for arg in operands if divergence.stride(arg) != 0]
    if len(moving) == 1 and moving[0].type.is_integer and divergence.stride(moving[0]) is None:
        return _origin(moving[0], divergence)
    return index


class _WaterfallInserter(Rewriter):
    """Wraps the statements that follow each origin, up to the last access that needs it, in a waterfall loop."""

    def __init__(self, users: dict[Node, set[Node]]) -> None:
        super().__init__()
        self.users = users  # For each origin, the accesses that need it to be uniform.
        self.last: dict[Node, Node] = {}  # For each origin, the last statement that its waterfall loop holds.
        # A `break` or `continue` would now apply to the waterfall loop, so it sets one of these flags instead.
        self.flags: dict[ops.Op, Buffer] = {}

    def region(self, region: Region) -> Region:
        if not self.users.keys().isdisjoint(region):
            self.plan(region)
        return super().region(region)

    def plan(self, region: Region) -> None:
        """Decides where the waterfall loop of each origin in a region ends.

        A waterfall loop must hold all uses of each value that it defines, and the whole of each waterfall loop that
        begins within it.
        """
        place = {inner: number for number, node in enumerate(region) for inner in walk([node])}
        # For each statement, the last statement that must be in any loop that holds it.
        reach = list(range(len(region)))
        for number, node in enumerate(region):
            for value in filter(place.__contains__, used_values([node])):
                reach[place[value]] = number
        for start in reversed([number for number, node in enumerate(region) if node in self.users]):
            number = start
            end = max(place[access] for access in self.users[region[start]])
            while number < end:
                number += 1
                end = max(end, reach[number])
            self.last[region[start]], reach[start] = region[end], max(reach[start], end)

    def inline(self, region: Region) -> None:
        position = 0
        while position < len(region) and not self.b.has_exited:
            node = region[position]
            super().inline([node])
            position += 1
            if node in self.last:
                end = region.index(self.last[node], position) + 1
                self.waterfall(node, region[position:end])
                position = end

    def waterfall(self, origin: Node, body: Region) -> None:
        """Emits `body` in a waterfall loop over the values of `origin`, and then takes the exits that it flagged."""
        b, outer, varying = self.b, self.flags, self.values[origin]
        exits = [op for op in (ops.BREAK, ops.CONTINUE) if op in exits_of(body)]
        self.flags = flags = {op: b.variable("leaving", const(u1, False)) for op in exits}
        with b.nested(ops.LOOP, hints=(Hint.WATERFALL,)):
            self.values[origin] = uniform = b.emit(FIRST_ACTIVE, origin.type, (varying,))
            with b.nested(ops.IF, (b(ops.EQ, varying, uniform),), hints=(Hint.WATERFALL,)):
                self.inline(body)
                if not b.has_exited:
                    b.emit(ops.BREAK)
        self.flags, self.values[origin] = outer, varying
        for op, flag in flags.items():
            with b.when(b.load(flag)):
                self.exit(op)

    def exit(self, op: ops.Op) -> None:
        """Emits a `break` or a `continue`. Within a waterfall loop, it sets the exit's flag and leaves that loop."""
        if self.flags:
            self.b.store(self.flags[op], True)
        self.b.emit(ops.BREAK if self.flags else op)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op in (ops.BREAK, ops.CONTINUE):
            self.exit(node.op)
            return None
        outer = self.flags
        self.flags = {} if node.op in ops.LOOPS else outer
        made = self.copy(node, args)
        self.flags = outer
        return made
