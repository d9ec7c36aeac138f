"""Analysis: how the iterations of a parallel loop share memory."""

from collections.abc import Hashable

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.analysis.uniformity import varying_values
from quadrants_codegen.analysis.waiting import has_polling_loop
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, accesses, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import Type

Affine = tuple[int, Hashable]  # An axis, and which one-to-one function of its index a value is.


def communicates(loop: Node) -> bool:
    """Whether lanes may watch each other's writes while the loop runs, so that none may be delayed or merged."""
    used = {node.op for node in walk([loop])} - {ops.LANE_REDUCE}
    return ops.VOLATILE_LOAD in used or any(op.effect is Effect.SYNC for op in used)


class Sharing:
    """Of a `parallel`, or of a `for` whose iterations are as free. Ownership needs logical indices."""

    def __init__(self, loop: Node, aliased: set[Buffer], launches_overlap: bool) -> None:
        self.loop = loop
        self.used = used_values([loop])
        self.aliased = aliased
        self.communicates = communicates(loop)
        self.accesses = {buffer: nodes for buffer, nodes in accesses([loop]).items() if buffer.space is not Space.LOCAL}
        sees_old_values = any(node.op.effect is Effect.UPDATE for node in self.used)
        # Another launch may be waiting for this loop's atomics before it ends the wait, so none may be delayed.
        inner_code = [loop] if loop.attr is None else loop.regions[0]  # An inner loop may itself be the one that waits.
        self.polls = launches_overlap and sees_old_values and has_polling_loop(inner_code)
        self.varies = varying_values(loop.regions[0], [loop])
        self.fixed: list[Node] = []  # The values that the loop computes, and yet are the same in every iteration.
        self.linear = LinearForms()
        self._slices: dict[Buffer, dict[Node, list[Node]]] = {}
        self._owned: dict[object, bool] = {}
        self.affine: dict[Node, Affine] = {loop: (0, None)}
        for node in walk(loop.regions[0]):
            if node not in self.varies:
                self.fixed.append(node)
            elif form := self.affine_form(node):
                self.affine[node] = form

    def affine_form(self, node: Node) -> Affine | None:
        if node.op is ops.INDEX:
            return node.attr, None
        moving = [arg for arg in node.args if arg in self.varies]
        if len(moving) != 1 or moving[0] not in self.affine:
            return None
        axis, form = self.affine[moving[0]]
        if node.op is ops.CAST:
            return (axis, (node.type, form)) if _widens(moving[0].type, node.type) else None
        if node.op is ops.ADD and _is_within_step(moving[0], node):
            return axis, form
        scales = node.op is ops.MUL and any(arg.op is ops.CONST and 0 < abs(int(arg.attr)) < 256 for arg in node.args)
        if node.op in (ops.ADD, ops.SUB) or scales:
            operands = (
                form if arg in self.varies else arg.attr if arg.op is ops.ARGUMENT else arg for arg in node.args
            )
            return axis, (node.op, *operands)
        return None

    def slices(self, buffer: Buffer) -> dict[Node, list[Node]]:
        """For each access, those that may reach the same cells. `u[t, i]` and `u[t + 1, j]` never do."""
        if buffer not in self._slices:
            nodes, groups = self.accesses[buffer], dict[object, list[Node]]()
            columns = [[self.linear[index] for index in column] for column in zip(*(node.indices for node in nodes))]
            fixed = [
                column
                for column in columns
                if len({form.terms for form in column}) == 1 and not any(x in self.varies for x, _ in column[0].terms)
            ]
            for number, node in enumerate(nodes):
                groups.setdefault(tuple(column[number].constant for column in fixed), []).append(node)
            self._slices[buffer] = {node: group for group in groups.values() for node in group}
        return self._slices[buffer]

    def owns(self, access: Node) -> bool:
        """Whether no other iteration can reach the cell of an access."""
        if Hint.OWNED in access.hints:
            return True
        rivals = self.slices(access.attr)[access]
        if rivals[0] not in self._owned:
            is_apart = len(self.separated_axes(access.attr, rivals)) == len(self.loop.args) // 2
            self._owned[rivals[0]] = is_apart and access.attr.space is not Space.SHARED
        return self._owned[rivals[0]]

    def is_sole_writer(self, access: Node) -> bool:
        """Whether no other iteration can write the cell of an access, although they may read it."""
        rivals = self.slices(access.attr)[access]
        if (key := (rivals[0], "writes")) not in self._owned:
            is_apart = len(self.separated_axes(access.attr, list(filter(writes, rivals)))) == len(self.loop.args) // 2
            self._owned[key] = is_apart and access.attr.space is not Space.SHARED
        return self._owned[key]

    def separated_axes(self, buffer: Buffer, nodes: list[Node] | None = None) -> set[int]:
        """The axes along which two different iterations can never reach the same cell of `buffer` through `nodes`."""
        if buffer in self.aliased:
            return set()
        columns = zip(*(node.indices for node in nodes or self.accesses[buffer]))
        forms = [{self.affine.get(index) for index in column} for column in columns]
        return {form[0] for found in forms if len(found) == 1 and (form := found.pop())}

    def is_owned(self, buffer: Buffer) -> bool:
        return all(map(self.owns, self.accesses[buffer]))

    def has_invariant_cell(self, access: Node) -> bool:
        """Whether every iteration that reaches `access` names the same cell."""
        return not any(index in self.varies for index in access.indices)

    def invariant_operands(self, nodes: Region) -> Region:
        """The nodes to repeat after the loop, so that `nodes` can have their fixed operands there."""
        needed, found = used_values(nodes) - set(walk(nodes)), []
        for node in reversed(self.fixed):
            if node in needed:
                found.append(node)
                needed.update(node.args)
        return found[::-1]

    def reason_not_to_delay(self, atomic: Node) -> str | None:
        """Why an atomic's operands cannot be combined first and applied later; None if they can."""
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
    """The commutative op by which an atomic's operands gather."""
    return ops.ADD if atomic.op is ops.ATOMIC_SUB else atomic.op.combines


def _is_within_step(product: Node, total: Node) -> bool:
    """Whether `total` is as `3 * i + 2`, which is not the `3 * i` or `3 * i + 1` of any other iteration."""
    steps, shifts = ([int(arg.attr) for arg in node.args if arg.op is ops.CONST] for node in (product, total))
    return product.op is ops.MUL and bool(steps and shifts) and 0 <= shifts[0] < steps[0]


def _widens(source: Type, result: Type) -> bool:
    return result.is_integer and result.bits >= source.bits
