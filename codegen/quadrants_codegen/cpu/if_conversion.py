"""Simplify the branches of rows that may get lanes, since each costs masks.

Requires: obstacles found. Ensures, in a row without any: a store that both arms of a branch end with follows the
branch, and a branch whose arms are short and only set slots has become selects.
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
    return is_short_and_pure(region) and not any(node.regions or node.op.effect is Effect.EXIT for node in region)


def _end_with_same_store(yes: Region, no: Region) -> bool:
    if not (yes and no and yes[-1].op is no[-1].op is ops.STORE) or yes[-1].attr.is_slot:
        return False
    return (yes[-1].attr, yes[-1].indices) == (no[-1].attr, no[-1].indices)


class _IfConverter(Rewriter):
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
        b, stores = self.b, list[list[Node]]()
        while _end_with_same_store(*made.regions):
            stores.insert(0, [arm.pop() for arm in made.regions])
        chosen = [slot("chosen", first.attr.type) for first, _ in stores]
        for variable, pair in zip(chosen, stores):
            for arm, store in zip(made.regions, pair):
                with b.into(arm):
                    b.store(variable, store.args[-1])
        if all(map(_can_speculate, made.regions)):
            b.region.pop()
            yes, no = map(self.speculate, made.regions)
            for variable in {**yes, **no}:
                values = (arm.get(variable) or b.load(variable) for arm in (yes, no))
                b.store(variable, b(ops.SELECT, made.args[0], *values))
        for value, (store, _) in zip([b.load(variable) for variable in chosen], stores):
            b.store(store.attr, value, store.indices)

    def speculate(self, arm: Region) -> dict[Buffer, Node]:
        """Emits an arm without its stores, and gives what it would leave in each slot."""
        values: dict[Node, Node] = {}
        slots: dict[Buffer, Node] = {}
        for node in arm:
            args = tuple(values.get(arg, arg) for arg in node.args)
            if node.op is ops.STORE:
                slots[node.attr] = args[0]
            else:
                values[node] = (node.op is ops.LOAD and slots.get(node.attr)) or self.copy(node, args)
        return slots
