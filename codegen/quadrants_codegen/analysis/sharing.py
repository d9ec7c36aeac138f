"""Dependence analysis for a parallel loop: which cells its iterations share, and which a single iteration owns.

    for i in range(n):          # A parallel loop.
        y[2 * i + 1] += 1       # Each iteration owns its cell, since the index is a one-to-one function of `i`.
        total[0] += x[i]        # The cell is invariant: all iterations name the same one.
        bins[x[i]] += 1         # Nothing is known about the cell.

The passes on atomics use these answers to replace an atomic by a plain update, or to combine many atomics into one.
"""

from collections.abc import Hashable

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.analysis.uniformity import varying_values
from quadrants_codegen.analysis.waiting import has_polling_loop
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, accesses, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import Type

# A value that identifies the iteration along one axis. The pair holds that axis, and a description of the one-to-one
# function that computes the value from the axis's index. Descriptions are only ever compared.
Affine = tuple[int, Hashable]

# A product with a constant is one-to-one only while it does not wrap around. That is assumed of an index if the factor
# is below this limit, but not for a larger factor, as in a hash.
_FACTOR_LIMIT = 256


def communicates(loop: Node) -> bool:
    """Returns whether the loop's threads may observe each other's writes, so that none may be delayed or merged."""
    used = {node.op for node in walk([loop])} - {ops.LANE_REDUCE}  # That op only combines registers.
    return ops.VOLATILE_LOAD in used or any(op.effect is Effect.SYNC for op in used)


class Sharing:
    """How the iterations of one loop share memory.

    The loop is a `parallel`, or a `for` whose trips may likewise run in any order. The questions about ownership need
    logical indices.
    """

    def __init__(self, loop: Node, aliased: set[Buffer], launches_overlap: bool) -> None:
        """`aliased` holds the buffers that may overlap. `launches_overlap` says if another launch may run meanwhile."""
        self.loop = loop
        self.used = used_values([loop])
        self.aliased = aliased
        self.communicates = communicates(loop)
        self.accesses = {buffer: nodes for buffer, nodes in accesses([loop]).items() if buffer.space is not Space.LOCAL}
        sees_old_values = any(node.op.effect is Effect.UPDATE for node in self.used)
        # A loop without an attribute is an inner serial loop, and may itself be the one that waits.
        inner_code = [loop] if loop.attr is None else loop.regions[0]
        # A loop that polls may be waiting for another launch, which may in turn be waiting for this loop's atomics. So
        # no atomic may be delayed then.
        self.polls = launches_overlap and sees_old_values and has_polling_loop(inner_code)
        self.varies = varying_values(loop.regions[0], [loop])  # The values that may differ between iterations.
        self.invariants: list[Node] = []  # The loop-invariant values that the loop computes, in program order.
        self.linear = LinearForms()
        self._alias_groups: dict[Buffer, dict[Node, list[Node]]] = {}
        # The answers of `owns` and `is_sole_writer` for each alias group, which goes by its first access.
        self._exclusive: dict[object, bool] = {}
        # The values that identify the iteration. A `for` node is its own index, and None describes the index itself.
        self.affine: dict[Node, Affine] = {loop: (0, None)}
        for node in walk(loop.regions[0]):
            if node not in self.varies:
                self.invariants.append(node)
            elif form := self.affine_form(node):
                self.affine[node] = form

    def affine_form(self, node: Node) -> Affine | None:
        """Returns the axis and the function by which a varying value identifies the iteration, if it does."""
        if node.op is ops.INDEX:
            return node.attr, None
        varying = [arg for arg in node.args if arg in self.varies]
        if len(varying) != 1 or varying[0] not in self.affine:
            return None
        axis, form = self.affine[varying[0]]
        if node.op is ops.CAST:
            return (axis, (node.type, form)) if _widens(varying[0].type, node.type) else None
        if node.op is ops.ADD and _is_within_step(varying[0], node):
            return axis, form
        scales = node.op is ops.MUL and any(
            arg.op is ops.CONST and 0 < abs(int(arg.attr)) < _FACTOR_LIMIT for arg in node.args
        )
        if node.op in (ops.ADD, ops.SUB) or scales:
            operands = (form if arg in self.varies else _identity_of(arg) for arg in node.args)
            return axis, (node.op, *operands)
        return None

    def alias_groups(self, buffer: Buffer) -> dict[Node, list[Node]]:
        """Returns, for each access to a buffer, the group of accesses that may reach the same cells.

        For example, `u[t, i]` and `u[t + 1, j]` are in different groups, since their first indices are invariant and
        differ by a constant.
        """
        if buffer not in self._alias_groups:
            nodes = self.accesses[buffer]
            # A column holds the forms of all accesses' indices along one axis of the buffer.
            columns = [[self.linear[index] for index in column] for column in zip(*(node.indices for node in nodes))]
            # Only a column whose indices are one invariant value plus constants can tell accesses apart.
            comparable = [
                column
                for column in columns
                if len({form.terms for form in column}) == 1 and not any(x in self.varies for x, _ in column[0].terms)
            ]
            groups: dict[tuple[int, ...], list[Node]] = {}
            for number, node in enumerate(nodes):
                groups.setdefault(tuple(column[number].constant for column in comparable), []).append(node)
            self._alias_groups[buffer] = {node: group for group in groups.values() for node in group}
        return self._alias_groups[buffer]

    def owns(self, access: Node) -> bool:
        """Returns whether no other iteration can reach the cell of an access."""
        if Hint.OWNED in access.hints:
            return True
        group = self.alias_groups(access.attr)[access]
        if group[0] not in self._exclusive:
            # Two iterations may differ along any one axis, so all must be separated. The loop has two bounds for each.
            is_apart = len(self.separated_axes(access.attr, group)) == len(self.loop.args) // 2
            self._exclusive[group[0]] = is_apart and access.attr.space is not Space.SHARED
        return self._exclusive[group[0]]

    def is_sole_writer(self, access: Node) -> bool:
        """Returns whether no other iteration can write the cell of an access, although others may read it."""
        group = self.alias_groups(access.attr)[access]
        key = group[0], "writes"
        if key not in self._exclusive:
            is_apart = len(self.separated_axes(access.attr, list(filter(writes, group)))) == len(self.loop.args) // 2
            self._exclusive[key] = is_apart and access.attr.space is not Space.SHARED
        return self._exclusive[key]

    def separated_axes(self, buffer: Buffer, nodes: list[Node] | None = None) -> set[int]:
        """Returns the axes such that two iterations which differ along one of them never reach the same cell.

        An axis qualifies if, in some position, all accesses have the same one-to-one function of its index. The
        accesses are `nodes`, or by default all of the loop's accesses to `buffer`.
        """
        if buffer in self.aliased:
            return set()
        separated = set()
        for column in zip(*(node.indices for node in nodes or self.accesses[buffer])):
            form = self.affine.get(column[0])
            if form and all(self.affine.get(index) == form for index in column):
                separated.add(form[0])
        return separated

    def is_owned(self, buffer: Buffer) -> bool:
        """Returns whether each cell of a buffer is reached by at most one iteration."""
        return all(map(self.owns, self.accesses[buffer]))

    def has_invariant_cell(self, access: Node) -> bool:
        """Returns whether an access names the same cell in every iteration."""
        return not any(index in self.varies for index in access.indices)

    def invariant_operands(self, nodes: Region) -> Region:
        """Returns the loop's own nodes that compute the invariant operands of `nodes`, in program order.

        A pass that moves `nodes` out of the loop must emit these before them.
        """
        needed = used_values(nodes) - set(walk(nodes))
        found = []
        for node in reversed(self.invariants):
            if node in needed:
                found.append(node)
                needed.update(node.args)
        return found[::-1]

    def reason_not_to_delay(self, atomic: Node) -> str | None:
        """Returns why an atomic's operands cannot be combined first and applied later, or None if they can."""
        if atomic in self.used:
            return "its old value is used"
        if atomic.op.combines is None:
            return "its order matters"
        if self.communicates:
            return "the loop has a fence, a barrier or a volatile load"
        if self.polls:
            return "the loop waits for an atomic"
        if atomic.attr in self.aliased:
            return "its array overlaps another argument"
        return None


def combining_op(atomic: Node) -> ops.Op | None:
    """Returns the commutative op by which the operands of several such atomics can be combined, if there is one."""
    return ops.ADD if atomic.op is ops.ATOMIC_SUB else atomic.op.combines


def _is_within_step(product: Node, total: Node) -> bool:
    """Returns whether `total` adds a constant that is less than the factor of `product`, as in `3 * i + 2`.

    The sum then identifies the iteration just as the product does: it cannot equal another iteration's `3 * i + 1`.
    """
    steps = [int(arg.attr) for arg in product.args if arg.op is ops.CONST]
    shifts = [int(arg.attr) for arg in total.args if arg.op is ops.CONST]
    return product.op is ops.MUL and bool(steps and shifts) and 0 <= shifts[0] < steps[0]


def _identity_of(value: Node) -> Hashable:
    """Returns what identifies an invariant value: its word if it is an argument, and otherwise its node."""
    return value.attr if value.op is ops.ARGUMENT else value


def _widens(source: Type, result: Type) -> bool:
    return result.is_integer and result.bits >= source.bits
