"""The IR's data: nodes in regions, and the kernel that holds them."""

import enum
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message, Position, Space, Word
from quadrants_codegen.ir.enums import quick
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import Type, i32, i64, u32, u64


@quick
class Hint(enum.Enum):
    """What a pass knows about a node, and a later one could not work out. A hint never changes what the node does."""

    ONCE = "a loop that never repeats, since it stands for a block"
    RETRY = "a compare-and-swap loop, which ends without any help from the program"
    BOOKKEEPING = "a loop of the compiler's own, which needs no safepoint and is not worth unrolling"
    OVER_LANES = "a loop over the active lanes of a vector"
    WATERFALL = "a loop that repeats for each distinct value of an index among the lanes, or the `if` within it"
    REMAINDER = "a serial loop that does only the iterations that its vector version has left"
    AS_WRITTEN = "a loop that LLVM must neither unroll nor vectorise"
    RARE = "an `if` or a `select` whose condition seldom holds"
    USUAL = "an `if` whose condition mostly holds"
    CHECK = "an `if` on whether a check has failed. The one that reports this is also RARE, and the other leaves"
    IS_PLAIN = "an `if` on whether atomics may be plain updates, which holds for a whole parallel loop"
    IN_BOUNDS = "a cast of an index, whose arithmetic therefore cannot have wrapped"
    WAS_ATOMIC = (
        "a store that was part of an atomic, and which other iterations therefore see at any time or not at all"
    )
    OWNED = (
        "an access to a cell that no other iteration of the parallel loop reaches, although its indices do not show it"
    )
    USUAL_BOUND = "a `min(x, max(x, bound))`, which is `x`, and says that `x` is seldom above the bound"
    NO_WRAP = "an integer sum or product that does not wrap around"
    OWN_LANE = "a value that is the lane's own number in its subgroup"
    ZERO_GUARD = "a `select` that gives 0 for a factor whose product is 0 anyway, unless the factor is not finite"
    ANY_ORDER = "an `atomic_exchange` whose threads all do the same with its value, so any of them may get its tangent"
    NO_GRADIENT = "a load or a bit cast whose value counts as a constant when the kernel is differentiated"
    SHOULD_FIT = "integer arithmetic that the program wrote, whose overflow debug mode reports"


class Node:
    """One op, and the value that it gives. A value is visible to the rest of its region, and to regions within."""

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
        self.attr = attr  # One of the classes that `op.attribute` lists.
        self.regions = regions
        self.position = position
        self.hints = hints

    @property
    def indices(self) -> tuple["Node", ...]:
        """The operands of a memory access that name the cell."""
        return self.args[: len(self.args) - (self.op.arity or 0)]

    @property
    def values(self) -> tuple["Node", ...]:
        """The operands of a memory access that follow its indices."""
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
    """Python's floats are told apart by their bytes, since -0.0 equals 0.0."""
    return _float_constant(type, type.to_bits(type.convert(*struct.unpack("d", packed))))


def const(type: Type, value: Any) -> Node:
    if not type.is_float:
        return _integer_constant(type, int(value))
    if value.__class__ is float:
        return _rounded_constant(type, struct.pack("d", value))
    return _float_constant(type, type.to_bits(type.convert(value)))


def is_const(node: Node, value: int) -> bool:
    return node.op is ops.CONST and bool(node.attr.item() == value)


def slot(name: str, type: Type) -> Buffer:
    return Buffer(name, type, Space.LOCAL)


# The type of each role of a word. A word with the role "scalar" may have any type.
WORD_TYPES = {
    "address": u64,  # Of a buffer's first element.
    "extent": i64,
    "stride": i64,  # In elements.
    "seed": u64,  # Differs between launches that draw random numbers.
    "first_message": u32,  # The kernel's number for the task's first message.
}


@functools.cache
def scalar(number: int, type: Type) -> Node:
    """The kernel's scalar argument with that number."""
    return Node(ops.ARGUMENT, type, attr=Word("scalar", None, number))


def word_of(role: str, buffer: Buffer, axis: int = 0) -> Node:
    word = Word(role, buffer, axis)
    if word not in buffer.leaves:
        buffer.leaves[word] = Node(ops.ARGUMENT, WORD_TYPES[role], attr=word)
    return buffer.leaves[word]  # type: ignore[no-any-return]


def extent(buffer: Buffer, axis: int) -> Node:
    size = buffer.shape[axis]
    return word_of("extent", buffer, axis) if size is None else const(i64, size)


SEED, FIRST_MESSAGE = (Node(ops.ARGUMENT, WORD_TYPES[role], attr=Word(role)) for role in ("seed", "first_message"))


@quick
class Property(enum.Enum):
    """What holds of a kernel between two passes. Passes require and ensure these, and the verifier checks them."""

    LOGICAL = "an access has an index for each axis of its buffer; otherwise it has one offset, in elements"
    NO_RANDOM = "no `random` remains"
    TASK = "it is one task: serial code, or one `parallel` with code that each worker runs before and after it"
    FUNCTION = "its body is that of a function, which other tasks call"
    AFTER_FAILURE = "it may be started although an earlier task has failed, and must then do nothing"
    NO_FAIL = "no `fail` remains"
    NO_LEAVE = "no `labelled` or `leave` remains"
    NO_PARALLEL = "no `parallel`, `index` or `iteration` remains"
    LEGAL = "the target has a rule for every op that needs one"


class Warnings(NamedTuple):
    """What a launch may have to warn of. The host zeroes the flags, and gives the message of each that is then set."""

    flags: Buffer
    messages: Sequence[Message]
    given: set[int]  # The numbers of those that the host has given already.


@dataclass
class Kernel:
    """What passes work on: first a whole kernel, and then each of its tasks."""

    name: str
    body: Region
    scalars: list[Node] = field(default_factory=list)  # Each is made by `scalar`.
    buffers: list[Buffer] = field(default_factory=list)  # Those whose addresses come with the launch.
    results: list[Buffer] = field(default_factory=list)  # Scratch cells, which the host reads after the launch.
    properties: frozenset[Property] = frozenset({Property.LOGICAL})
    warnings: Warnings | None = None

    def nodes(self) -> Iterator[Node]:
        """The nodes of the body, without those of the functions that it calls."""
        return walk(self.body)


def walk(region: Sequence[Node]) -> Iterator[Node]:
    """Every node in program order, each before the nodes in its regions."""
    pending = [*region]
    pending.reverse()
    while pending:
        node = pending.pop()
        yield node
        if node.regions:
            for inner in node.regions[::-1]:
                pending += inner[::-1]


def walk_with_callees(region: Sequence[Node]) -> Iterator[Node]:
    """Every node of a region, and then those of each function that it can reach, once."""
    bodies, seen = [region], set[Function]()
    for body in bodies:
        for node in walk(body):
            yield node
            if node.op is ops.CALL and node.attr.function not in seen:
                seen.add(node.attr.function)
                bodies.append(node.attr.function.body)


def accesses(region: Sequence[Node]) -> dict[Buffer, list[Node]]:
    found: dict[Buffer, list[Node]] = {}
    for node in walk(region):
        if node.op.effect in ops.ACCESSES:
            found.setdefault(node.attr, []).append(node)
    return found


def cells_of(buffers: Sequence[Buffer]) -> list[tuple[Buffer, list[Node]]]:
    """Each cell of buffers whose shapes are static, as its buffer and its indices."""
    return [
        (buffer, [const(i32, k) for k in index])
        for buffer in buffers
        for index in itertools.product(*(range(size or 0) for size in buffer.shape))
    ]


def writes(node: Node) -> bool:
    return node.op.effect is Effect.WRITE or node.op.effect is Effect.UPDATE


def used_values(region: Sequence[Node]) -> set[Node]:
    return {arg for node in walk(region) for arg in node.args}


def is_source_loop(node: Node) -> bool:
    """Whether a node is a serial loop that the program wrote, as opposed to one that a pass has made."""
    return node.op in ops.LOOPS and node.attr is None and _COMPILERS_OWN.isdisjoint(node.hints)


_COMPILERS_OWN = frozenset({Hint.ONCE, Hint.RETRY, Hint.BOOKKEEPING, Hint.OVER_LANES, Hint.WATERFALL})


def is_check(node: Node) -> bool:
    """Whether a node is an `if` that only fails when its condition holds, as an assertion or a bounds check is."""
    if node.op is not ops.IF or node.regions[1] or not node.regions[0]:
        return False
    return node.regions[0][-1].op is ops.FAIL and all(
        inner.op.effect in (Effect.PURE, Effect.READ) for inner in node.regions[0][:-1]
    )


def parallel_loop(task: Region) -> Node | None:
    return next((node for node in task if node.op is ops.PARALLEL), None)


def axes(loop: Node) -> list[tuple[Node, Node]]:
    """The (begin, end) pairs of a parallel loop."""
    return list(zip(loop.args[::2], loop.args[1::2]))
