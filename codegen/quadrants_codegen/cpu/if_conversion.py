"""If-conversion: replaces short branches in a row by selects, since each branch costs masks in vector code.

    if c: y[i] = a          =>      y[i] = select(c, a, b)
    else: y[i] = b

There are two steps. If both arms end with a store to the same cell, the store sinks below the branch. If the arms are
then short and only set slots, both are executed speculatively. The branches that remain get masks in `lanes/steps.py`.

Requires: legality is checked.
Ensures: both steps are done in a legal row.
"""

from quadrants_codegen.cpu.costs import is_short_and_pure
from quadrants_codegen.cpu.ops import is_row
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, slot
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.target import Lowering, compiler_pass


@compiler_pass(requires=[Property.TASK, Property.NO_LEAVE])
def if_convert(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _IfConverter().kernel(kernel)


def _can_speculate(region: Region) -> bool:
    """Returns whether an arm is short, straight-line code whose only effects are on slots."""
    return is_short_and_pure(region) and not any(node.regions or node.op.effect is Effect.EXIT for node in region)


def _end_with_same_store(yes: Region, no: Region) -> bool:
    """Returns whether both arms end with a store to the same cell of an array."""
    if not (yes and no and yes[-1].op is no[-1].op is ops.STORE) or yes[-1].attr.is_slot:
        return False
    return (yes[-1].attr, yes[-1].indices) == (no[-1].attr, no[-1].indices)


class _IfConverter(Rewriter):
    """Applies both steps to each branch of a legal row, from the innermost outwards."""

    in_row = False

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if is_row(node):
            self.in_row = node.attr.why_scalar is None
            self.copy(node, args)
            self.in_row = False
        elif self.in_row and node.op is ops.IF:
            self.branch(self.copy(node, args))
        else:
            return self.copy(node, args)
        return None

    def branch(self, made: Node) -> None:
        """Sinks the common stores of the branch that was just emitted, and replaces it by selects if it can."""
        b = self.b
        stores: list[list[Node]] = []  # The pairs of stores that sink, in program order.
        while _end_with_same_store(*made.regions):
            stores.insert(0, [arm.pop() for arm in made.regions])
        # Each arm now leaves its value in a slot, and one store after the branch takes it from there.
        chosen = [slot("chosen", first.attr.type) for first, _ in stores]
        for variable, pair in zip(chosen, stores):
            for arm, store in zip(made.regions, pair):
                with b.into(arm):
                    b.store(variable, store.args[-1])
        if all(map(_can_speculate, made.regions)):
            # This removes the `if` itself.
            b.region.pop()
            yes, no = map(self.speculate, made.regions)
            for variable in {**yes, **no}:
                values = (arm.get(variable) or b.load(variable) for arm in (yes, no))
                b.store(variable, b(ops.SELECT, made.args[0], *values))
        for value, (store, _) in zip([b.load(variable) for variable in chosen], stores):
            b.store(store.attr, value, store.indices)

    def speculate(self, arm: Region) -> dict[Buffer, Node]:
        """Emits an arm without its stores, and returns the value that it would leave in each slot."""
        values: dict[Node, Node] = {}
        slots: dict[Buffer, Node] = {}
        for node in arm:
            args = tuple(values.get(arg, arg) for arg in node.args)
            if node.op is ops.STORE:
                slots[node.attr] = args[0]
            elif node.op is ops.LOAD and node.attr in slots:
                values[node] = slots[node.attr]
            else:
                values[node] = self.copy(node, args)
        return slots
