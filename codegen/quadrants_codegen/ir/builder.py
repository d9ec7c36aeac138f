"""The IR builder, which appends nodes to a region and folds constants as it goes.

    b = Builder()
    with b.count(const(i32, 0), n) as i:                   # for i in range(n):
        b.store(x, b(ops.MUL, b.load(x, [i]), 2), [i])     #     x[i] = x[i] * 2

An op whose result is known emits no node: `b(ops.ADD, i, 0)` returns `i` itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Label, Position
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, slot
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import Type, void

Operand = Node | int | float
Hints = tuple[Hint, ...]

# For each integer op, the right operand that leaves the left operand unchanged.
_NEUTRAL = {ops.ADD: 0, ops.SUB: 0, ops.MUL: 1, ops.OR: 0, ops.XOR: 0, ops.RAW_SHL: 0, ops.RAW_SHR: 0, ops.QUOTIENT: 1}
_FOLD_WITHOUT_CONSTANTS = frozenset({ops.SELECT, *ops.CONVERSIONS})  # These ops may fold without a constant operand.
_PURE, _CONST = Effect.PURE, ops.CONST
_COMMUTATIVE = (ops.ADD, ops.MUL, ops.AND, ops.OR, ops.XOR)


class Builder:
    """Emits nodes at the end of `region`, and gives each the source position `position`."""

    def __init__(self, position: Position | None = None) -> None:
        self.region: Region = []
        self.position = position

    def __call__(self, op: Op, *operands: Operand, attr: Any = None, hints: Hints = ()) -> Node:
        """Emits a pure op, and returns its value. A Python number takes the type of the last operand that is a node."""
        for operand in operands:
            if isinstance(operand, Node):
                type = operand.type
        args = tuple([operand if isinstance(operand, Node) else const(type, operand) for operand in operands])
        result = op.result or type
        if type.lanes:
            result = result.shaped_as(type)
        return self.emit(op, result, args, attr, hints)

    def emit(self, op: Op, type: Type = void, args: tuple[Node, ...] = (), attr: Any = None, hints: Hints = ()) -> Node:
        """Emits a node that holds no regions, and returns it. If the op folds, it returns an existing value."""
        # Most nodes cannot fold, and this quick test spares them the call.
        if op.effect is _PURE and (args[0].op is _CONST or args[-1].op is _CONST or op in _FOLD_WITHOUT_CONSTANTS):
            if known := _fold(op, type, args):
                return known
        node = Node(op, type, args, attr, (), self.position, hints)
        self.region.append(node)
        return node

    def rematerialise(self, value: Node) -> Node:
        """Emits the whole computation of a value again. The value must follow from leaves by pure ops alone."""
        if not value.args:
            return value
        return self.emit(value.op, value.type, tuple(map(self.rematerialise, value.args)), value.attr)

    def cast(self, value: Node, type: Type) -> Node:
        return self.emit(ops.CAST, type, (value,))

    def bitcast(self, value: Node, type: Type) -> Node:
        return self.emit(ops.BITCAST, type, (value,))

    def access(self, op: Op, buffer: Buffer, indices: Sequence[Node] = (), *values: Operand) -> Node:
        """Emits a load, a store or an atomic. A Python number among the values takes the buffer's type."""
        args = (*indices, *(value if isinstance(value, Node) else const(buffer.type, value) for value in values))
        return self.emit(op, op.result or buffer.type, args, buffer)

    def load(self, buffer: Buffer, indices: Sequence[Node] = ()) -> Node:
        return self.emit(ops.LOAD, buffer.type, tuple(indices), buffer)

    def store(self, buffer: Buffer, value: Operand, indices: Sequence[Node] = ()) -> None:
        self.access(ops.STORE, buffer, indices, value)

    def call(self, call: Call, args: Sequence[Node]) -> list[Node]:
        """Emits a call, and returns the function's results."""
        made = self.emit(ops.CALL, void, tuple(args), call)
        return [self.emit(ops.RESULT, type, (made,), number) for number, type in enumerate(call.function.results)]

    def variable(self, name: str, initial: Node) -> Buffer:
        """Makes a slot, stores `initial` in it, and returns the slot."""
        made = slot(name, initial.type)
        self.store(made, initial)
        return made

    @property
    def has_exited(self) -> bool:
        """Whether the current region ends with an exit, so that a further node could never run."""
        return bool(self.region) and self.region[-1].op.effect is Effect.EXIT

    def into(self, region: Region) -> AbstractContextManager[Region]:
        """Returns a context in which nodes are appended to `region`."""
        return _Into(self, region)

    @contextmanager
    def nested(self, op: Op, args: tuple[Node, ...] = (), attr: Any = None, hints: Hints = ()) -> Iterator[Node]:
        """Emits a node that holds regions. Within the context, nodes are appended to its first region."""
        regions: tuple[Region, ...] = ([], []) if op is ops.IF else ([],)
        node = Node(op, args[0].type if op is ops.FOR else void, args, attr, regions, self.position, hints)
        self.region.append(node)
        with self.into(regions[0]):
            yield node

    def when(self, condition: Node) -> AbstractContextManager[Node]:
        """Emits an `if`. The context fills its first arm."""
        return self.nested(ops.IF, (condition,))

    def otherwise(self, branch: Node) -> AbstractContextManager[Region]:
        """Returns a context that fills the `else` arm of an `if`."""
        return self.into(branch.regions[1])

    def loop(self) -> AbstractContextManager[Node]:
        return self.nested(ops.LOOP)

    def count(self, begin: Node, end: Node) -> AbstractContextManager[Node]:
        """Emits a `for` over [begin, end). The context fills its body, and gives its index."""
        return self.nested(ops.FOR, (begin, end))

    def labelled(self, label: Label) -> AbstractContextManager[Node]:
        return self.nested(ops.LABELLED, attr=label)

    def exit_if(self, condition: Node, exit: Op = ops.BREAK, label: Label | None = None) -> None:
        """Emits a conditional `break`, `continue` or `leave`."""
        with self.when(condition):
            self.emit(exit, attr=label)


class _Into:
    """The context of `Builder.into`.

    Every pass enters every region through it, and a class is three times as fast as `contextmanager`.
    """

    __slots__ = ("builder", "outer", "region")

    def __init__(self, builder: Builder, region: Region) -> None:
        self.builder, self.region = builder, region

    def __enter__(self) -> Region:
        self.outer, self.builder.region = self.builder.region, self.region
        return self.region

    def __exit__(self, *error: object) -> None:
        self.builder.region = self.outer


def _fold(op: Op, type: Type, args: tuple[Node, ...]) -> Node | None:
    """Returns the value of a pure op if it is a constant or one of the operands, and otherwise None."""
    first, last = args[0], args[-1]
    if op is ops.SELECT:
        if first.op is ops.CONST:
            return args[1] if first.attr else last
        return last if args[1] is last else None
    if op in ops.CONVERSIONS and first.type is type:
        return first
    if first.op is not ops.CONST and last.op is not ops.CONST:
        return None
    if first.op is last.op and op.evaluate and all(arg.op is ops.CONST for arg in args):
        operands = [arg.attr for arg in args]
        if op in ops.CONVERSIONS:
            operands.append(type)
        with np.errstate(all="ignore"):
            return const(type, op.evaluate(*operands))
    # What remains are identities such as `x + 0` and `x * 0`, which are written for a constant on the right.
    if first.op is ops.CONST and op in _COMMUTATIVE:
        first, last = last, first
    if type.is_float:  # Only adding -0.0 leaves every float unchanged: adding 0.0 turns -0.0 into 0.0.
        return first if op is ops.ADD and last.op is ops.CONST and last.attr == 0 and np.signbit(last.attr) else None
    if last.op is not ops.CONST or not (op in _NEUTRAL or op is ops.AND):
        return None
    value = int(last.attr)
    if value == _NEUTRAL.get(op):
        return first
    if value == 0 and op in (ops.AND, ops.MUL):
        return last
    if value == 1 and op in (ops.AND, ops.OR) and type.bits == 1:
        return first if op is ops.AND else last
    return None
