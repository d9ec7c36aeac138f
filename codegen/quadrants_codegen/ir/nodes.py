"""The IR's data structures: nodes, the regions that list them, and the kernel that holds the outermost region.

The IR is a tree. A region is a list of nodes, and a node for control flow holds further regions. Each node is also an
SSA value, which later nodes use as an operand. Constants and arguments are *leaves*: they are operands, but are in no
region.
"""

import enum
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message, Position, Space, Word
from quadrants_codegen.ir.enums import fast_enum
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import Type, i32, i64, u32, u64


@fast_enum
class Hint(enum.Enum):
    """A fact that one pass attaches to a node, because a later pass could not work it out.

    A hint never changes what the node does.
    """

    # On loops.

    # The loop runs only once. It has replaced a `labelled` region, so that `break` can leave that region.
    ONCE = enum.auto()
    # The loop retries a compare-and-swap. It ends by itself, so it is not waiting for another thread.
    RETRY = enum.auto()
    # The compiler added the loop for its own purposes. The loop needs no safepoint, and is not worth unrolling.
    BOOKKEEPING = enum.auto()
    # The loop runs scalar code for each active lane of a vector in turn.
    OVER_LANES = enum.auto()
    # The node is a waterfall loop, or the `if` inside one. Such a loop repeats for each distinct value that an index
    # has among the lanes, and the `if` picks the lanes that have the current value.
    WATERFALL = enum.auto()
    # The serial loop has a vectorised version, and runs only the trips that this version has left over.
    REMAINDER = enum.auto()
    # LLVM must neither unroll nor vectorise the loop.
    AS_WRITTEN = enum.auto()

    # On branches.

    # The condition of the `if` or the `select` is seldom true.
    RARE = enum.auto()
    # The condition of the `if` is usually true.
    USUAL = enum.auto()
    # The `if` tests whether a run-time check has failed. `lower_failures` makes two of these for each check: the
    # first reports the failure and is also RARE, and the second ends the iteration.
    CHECK = enum.auto()
    # The `if` chooses between plain updates, in its first arm, and real atomics. Its condition is the same throughout
    # the parallel loop.
    IS_PLAIN = enum.auto()

    # On memory accesses.

    # The store was part of an atomic update. Other iterations that read its cell may see it at any time, or never.
    WAS_ATOMIC = enum.auto()
    # No other iteration of the parallel loop reaches the cell of this access, although the indices do not show that.
    OWNED = enum.auto()

    # On arithmetic.

    # The cast widens an index. An index is within bounds, so the arithmetic that computed it cannot have wrapped.
    IN_BOUNDS = enum.auto()
    # The node is `min(x, max(x, bound))`. That always equals `x`, and only serves to say that `x` seldom exceeds the
    # bound. The CPU passes the hint on to the range of indices that it guesses from the bound.
    USUAL_BOUND = enum.auto()
    # The integer sum or product does not wrap around.
    NO_WRAP = enum.auto()
    # The value is the thread's own lane: its position in its subgroup.
    OWN_LANE = enum.auto()
    # The program itself wrote this integer arithmetic, so debug mode reports it if it overflows.
    SHOULD_FIT = enum.auto()

    # For automatic differentiation.

    # The node is the `select` in `x * select(x == 0, 0, factor)`, which keeps the product zero even if the factor is
    # infinite or NaN. For a finite factor, the `select` makes no difference to the product.
    ZERO_GUARD = enum.auto()
    # All threads do the same with the value of this `atomic_exchange`, so it does not matter which gets its tangent.
    ANY_ORDER = enum.auto()
    # The value of the load or the bit cast counts as a constant when the kernel is differentiated.
    NO_GRADIENT = enum.auto()


class Node:
    """One use of an op, and the SSA value that it gives.

    The value is visible to the later nodes of the same region, and to the regions that those hold. Nodes are compared
    by identity.
    """

    __slots__ = ("args", "attr", "hints", "op", "position", "regions", "type")

    def __init__(
        self,
        op: Op,
        type: Type,
        args: tuple["Node", ...] = (),
        attr: Any = None,
        regions: tuple[list["Node"], ...] = (),
        position: Position | None = None,
        hints: tuple[Hint, ...] = (),
    ) -> None:
        self.op = op
        self.type = type
        self.args = args
        self.attr = attr  # What the op needs besides operands, such as a buffer. `op.attribute` lists its classes.
        self.regions = regions
        self.position = position
        self.hints = hints

    @property
    def indices(self) -> tuple["Node", ...]:
        """The operands of a memory access that select the cell."""
        return self.args[: len(self.args) - (self.op.arity or 0)]

    @property
    def values(self) -> tuple["Node", ...]:
        """The operands of a memory access that follow its indices, such as the value that a store writes."""
        return self.args[len(self.args) - (self.op.arity or 0) :]


Region = list[Node]


@functools.lru_cache(maxsize=1 << 14)
def _integer_constant(type: Type, value: int) -> Node:
    return Node(ops.CONST, type, attr=type.convert(value))


@functools.lru_cache(maxsize=1 << 14)
def _float_constant(type: Type, bits: int) -> Node:
    return Node(ops.CONST, type, attr=type.from_bits(bits))


@functools.lru_cache(maxsize=1 << 10)
def _rounded_constant(type: Type, packed: bytes) -> Node:
    """Returns the constant for a Python float. The cache's key is the float's bytes, since -0.0 equals 0.0."""
    return _float_constant(type, type.to_bits(type.convert(*struct.unpack("d", packed))))


def const(type: Type, value: Any) -> Node:
    """Returns the leaf for a constant, whose value is wrapped or rounded to the type.

    Recent constants are cached, so equal constants are usually the same node.
    """
    if not type.is_float:
        return _integer_constant(type, int(value))
    if value.__class__ is float:
        return _rounded_constant(type, struct.pack("d", value))
    return _float_constant(type, type.to_bits(type.convert(value)))


def is_const(node: Node, value: int) -> bool:
    return node.op is ops.CONST and bool(node.attr.item() == value)


def slot(name: str, type: Type) -> Buffer:
    """Returns a new slot, which is a mutable variable."""
    return Buffer(name, type, Space.LOCAL)


# The type of an argument, by the role of its word. An argument with the role "scalar" may have any type.
WORD_TYPES = {
    "address": u64,  # The address of a buffer's first element.
    "extent": i64,  # The length of an axis.
    "stride": i64,  # The stride of an axis, in elements.
    "seed": u64,  # This differs between launches that draw random numbers.
    "first_message": u32,  # The kernel's number for the task's first message.
}


@functools.cache
def scalar(number: int, type: Type) -> Node:
    """Returns the leaf for the kernel's scalar argument with the given number."""
    return Node(ops.ARGUMENT, type, attr=Word("scalar", None, number))


def word_of(role: str, buffer: Buffer, axis: int = 0) -> Node:
    """Returns the leaf for a buffer's "address", or for the "extent" or the "stride" of one of its axes."""
    word = Word(role, buffer, axis)
    if word not in buffer.leaves:
        buffer.leaves[word] = Node(ops.ARGUMENT, WORD_TYPES[role], attr=word)
    return buffer.leaves[word]  # type: ignore[no-any-return]


def extent(buffer: Buffer, axis: int) -> Node:
    """Returns the length of a buffer's axis: a constant if it is known, and otherwise an argument."""
    size = buffer.shape[axis]
    return word_of("extent", buffer, axis) if size is None else const(i64, size)


SEED, FIRST_MESSAGE = (Node(ops.ARGUMENT, WORD_TYPES[role], attr=Word(role)) for role in ("seed", "first_message"))


@fast_enum
class Property(enum.Enum):
    """An invariant that a kernel has at some stage of compiling.

    Passes declare the properties that they require and ensure, and the verifier checks them.
    """

    # Each access has an index for each axis of its buffer. Without this property, it has one offset, in elements.
    LOGICAL = enum.auto()
    # The kernel has no `random` node.
    NO_RANDOM = enum.auto()
    # The kernel is one task. It is either serial code, or one `parallel` with the code that each worker runs before
    # and after that loop.
    TASK = enum.auto()
    # The kernel's body is that of a function, which other tasks call.
    FUNCTION = enum.auto()
    # The task may be started after an earlier task has failed, and must then do nothing.
    AFTER_FAILURE = enum.auto()
    # The kernel has no `fail` node.
    NO_FAIL = enum.auto()
    # The kernel has no `labelled` or `leave` node.
    NO_LEAVE = enum.auto()
    # The kernel has no `parallel`, `index` or `iteration` node.
    NO_PARALLEL = enum.auto()
    # The kernel is legalised: the target has a rule for each of its nodes that needs one.
    LEGAL = enum.auto()


class Warnings(NamedTuple):
    """The warnings that a kernel can raise at run time, each of which has a flag in scratch memory.

    The host clears the flags before a launch. Afterwards, it shows the message of each flag that is set.
    """

    flags: Buffer
    messages: Sequence[Message]
    given: set[int]  # The numbers of the messages that the host has shown already.


@dataclass
class Kernel:
    """The code that a pass works on, with its parameters: first a whole kernel, and later each of its tasks."""

    name: str
    body: Region
    scalars: list[Node] = field(default_factory=list)  # The leaves for the scalar arguments, which `scalar` makes.
    buffers: list[Buffer] = field(default_factory=list)  # The buffers whose addresses come with the launch.
    results: list[Buffer] = field(default_factory=list)  # Scratch cells, which the host reads after the launch.
    properties: frozenset[Property] = frozenset({Property.LOGICAL})
    warnings: Warnings | None = None

    def nodes(self) -> Iterator[Node]:
        """Yields every node of the body, but not those of the functions that it calls."""
        return walk(self.body)


def walk(region: Sequence[Node]) -> Iterator[Node]:
    """Yields every node of a region in program order. A node comes before the nodes in its own regions."""
    pending = [*region]
    pending.reverse()
    while pending:
        node = pending.pop()
        yield node
        if node.regions:
            for inner in node.regions[::-1]:
                pending += inner[::-1]


def walk_with_callees(region: Sequence[Node]) -> Iterator[Node]:
    """Yields every node of a region, and then the nodes of each function that it can reach, each function once."""
    bodies = [region]
    seen: set[Function] = set()
    for body in bodies:  # The list grows as calls are found.
        for node in walk(body):
            yield node
            if node.op is ops.CALL and node.attr.function not in seen:
                seen.add(node.attr.function)
                bodies.append(node.attr.function.body)


def accesses(region: Sequence[Node]) -> dict[Buffer, list[Node]]:
    """Returns the loads, stores and atomics within a region, grouped by buffer and in program order."""
    found: dict[Buffer, list[Node]] = {}
    for node in walk(region):
        if node.op.effect in ops.ACCESSES:
            found.setdefault(node.attr, []).append(node)
    return found


def cells_of(buffers: Sequence[Buffer]) -> list[tuple[Buffer, list[Node]]]:
    """Returns the buffer and the constant indices of every cell of the buffers, whose shapes must be static."""
    return [
        (buffer, [const(i32, k) for k in index])
        for buffer in buffers
        for index in itertools.product(*(range(size or 0) for size in buffer.shape))
    ]


def writes(node: Node) -> bool:
    """Returns whether a node is a store or an atomic."""
    return node.op.effect is Effect.WRITE or node.op.effect is Effect.UPDATE


def is_local_access(node: Node) -> bool:
    """Returns whether a node is a load, a store or an atomic on a slot or a local array."""
    return node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL


def used_values(region: Sequence[Node]) -> set[Node]:
    """Returns the values that are an operand of some node within a region."""
    return {arg for node in walk(region) for arg in node.args}


def free_values(region: Region) -> list[Node]:
    """Returns the values that a region uses and that code outside it computes, in the order of their first use."""
    inside = dict.fromkeys(walk(region))
    used = (arg for node in inside for arg in node.args if arg not in inside and arg.op.effect is not Effect.LEAF)
    return list(dict.fromkeys(used))


def is_source_loop(node: Node) -> bool:
    """Returns whether a node is a serial loop that the program wrote, as opposed to one that a pass has made."""
    # A serial loop has an attribute only if a target has made it, as the CPU does for a row.
    return node.op in ops.LOOPS and node.attr is None and _GENERATED_LOOPS.isdisjoint(node.hints)


_GENERATED_LOOPS = frozenset({Hint.ONCE, Hint.RETRY, Hint.BOOKKEEPING, Hint.OVER_LANES, Hint.WATERFALL})


def is_check(node: Node) -> bool:
    """Returns whether a node is an assertion or a bounds check: an `if` that does nothing but fail when taken."""
    if node.op is not ops.IF or node.regions[1] or not node.regions[0]:
        return False
    return node.regions[0][-1].op is ops.FAIL and all(
        inner.op.effect in (Effect.PURE, Effect.READ) for inner in node.regions[0][:-1]
    )


def parallel_loop(task: Region) -> Node | None:
    """Returns the parallel loop of a task, or None if the task is serial."""
    return next((node for node in task if node.op is ops.PARALLEL), None)


def axes(loop: Node) -> list[tuple[Node, Node]]:
    """Returns the `(begin, end)` pair of each axis of a `parallel` or a `for`."""
    return list(zip(loop.args[::2], loop.args[1::2]))
