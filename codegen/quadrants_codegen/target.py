"""The parts that every target is made of: a table of rules, a pipeline of passes, and an emitter.

A *rule* says how the target emits one op on one type. A *pass* rewrites a kernel, and declares the properties that it
requires and ensures. A `Lowering` runs passes in turn, and holds what they need to know about the target and the
launch.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from quadrants_codegen.abi import Variant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message, Position, Space, Word
from quadrants_codegen.ir.nodes import Kernel, Node, Property
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.types import Type, void
from quadrants_codegen.ir.verifier import InvalidIR, verify

if TYPE_CHECKING:
    from quadrants_codegen.analysis.sharing import Sharing

# The key of a rule is an op, the type of its operands, and a detail: the memory space of an access, the result type of
# a conversion, or else None.
Key = tuple[Op, Type, Space | Type | None]


class Rule(NamedTuple):
    """How a target emits one op on one type."""

    instruction: str  # The support matrix shows this name, and tests look for it in the emitted code.
    emit: Any  # A template or a function, whose form the target's emitter defines.
    needs: str = ""  # The device feature that the rule needs, if it needs one.


class Remark(NamedTuple):
    """A message that says what the compiler did with a loop or an atomic, and why."""

    position: Position | None
    text: str

    def __str__(self) -> str:
        return f"{self.position.function}:{self.position.line}: {self.text}" if self.position else self.text


class Unsupported(Exception):
    """Raised for a valid program that the target cannot run."""

    def __init__(self, cause: str, position: Position | None = None) -> None:
        super().__init__(cause)
        self.position = position


def key_of(node: Node) -> Key:
    """Returns the key of the rule that emits a node.

    Scratch memory uses the rules of global memory, and a vector those of its element type. The key's type is that of
    the last operand, since the first may be a `select`'s condition or a shuffle's lane.
    """
    if node.op.effect in ops.ACCESSES:
        space = node.attr.space
        return node.op, node.attr.type, Space.GLOBAL if space is Space.SCRATCH else space
    operand = node.args[-1].type.element if node.args else void
    return node.op, operand, node.type.element if node.op in ops.CONVERSIONS else None


class Stage(NamedTuple):
    """The IR after one pass."""

    name: str
    """The name of the pass."""
    ir: str
    """The IR's text."""
    seconds: float
    """How long the pass took."""
    task: int | None = None
    """The number of the task that the pass worked on, or None if it worked on the whole kernel."""


@dataclass(eq=False, repr=False)
class Lowering:
    """The context of one run of a pipeline, on a whole kernel or on one task.

    Passes read the target and the variant here, and leave their remarks here.
    """

    target: "Target"
    variant: Variant = field(default_factory=Variant)
    words: Mapping[Word, int] = field(default_factory=dict)  # The position of each of a task's words. See `task_words`.
    message_numbers: Mapping[Message, int] = field(default_factory=dict)  # A task's messages, counted from 0.
    callees: Sequence[Function] = ()  # The functions that a task calls, in the order of their words.
    stages: list[Stage] | None = None  # If this is a list, the IR after each pass is appended to it.
    remarks: list[Remark] = field(default_factory=list)
    # The buffers on which a pass has turned an atomic into a load and a store.
    plainly_updated: set[Buffer] = field(default_factory=set)

    def sharing(self, kernel: Kernel, loop: Node) -> "Sharing":
        """Returns the analysis of how the iterations of `loop` share memory, under this variant and target."""
        from quadrants_codegen.analysis.sharing import Sharing  # A warm start needs no analysis.

        launches_overlap = self.target.launches_overlap or bool(self.variant.contended)
        return Sharing(loop, self.variant.aliased(kernel), launches_overlap)

    def remark(self, node: Node, text: str) -> None:
        self.remarks.append(Remark(node.position, text))

    def run(self, kernel: Kernel, *passes: "Pass") -> Kernel:
        """Applies the passes to the kernel in order, and returns the result."""
        self.check(kernel, "the stage before")
        for step in passes:
            start = time.perf_counter()
            kernel = step(kernel, self)
            if self.stages is not None:
                seconds = time.perf_counter() - start
                self.stages.append(Stage(step.name, to_text(kernel), seconds))
            self.check(kernel, step.name)
        return kernel

    def check(self, kernel: Kernel, after: str) -> None:
        """Runs the verifier if QD_VERIFY_IR is set. `after` names the stage that made the kernel."""
        if os.environ.get("QD_VERIFY_IR"):
            verify(kernel, after, lambda node: key_of(node) in self.target.rules)


_Rewrite = Callable[[Kernel, Lowering], Kernel]


@dataclass(frozen=True)
class Pass:
    """A rewrite of a kernel, with its contract.

    The input must have the properties in `requires`. The output has those in `ensures`, and keeps each property of the
    input that is not in `breaks`.
    """

    name: str
    rewrite: _Rewrite
    requires: frozenset[Property]
    ensures: frozenset[Property]
    breaks: frozenset[Property]

    def __call__(self, kernel: Kernel, lowering: Lowering) -> Kernel:
        if missing := self.requires - kernel.properties:
            raise InvalidIR(f"{self.name} requires {', '.join(sorted(each.name for each in missing))}")
        properties = kernel.properties - self.breaks | self.ensures
        result = self.rewrite(kernel, lowering)
        return result if result.properties == properties else replace(result, properties=properties)


def compiler_pass(
    requires: Collection[Property] = (), ensures: Collection[Property] = (), breaks: Collection[Property] = ()
) -> Callable[[_Rewrite], Pass]:
    """Returns a decorator that turns a function of a kernel and a `Lowering` into a `Pass` with this contract."""
    return lambda rewrite: Pass(rewrite.__name__, rewrite, *map(frozenset, (requires, ensures, breaks)))


@dataclass(eq=False, repr=False)
class Code:
    """The result of compiling one task: its text in the target's language."""

    text: str
    lowering: Lowering
    grid: Any = None  # On a GPU, this is the `Grid` of blocks that runs the task.


class Target(ABC):
    """The compiler for one kind of device. Its attributes tell the shared passes what the device can do."""

    name: str
    rules: Mapping[Key, Rule]  # A rule is left out if the device lacks the feature that it needs.
    decompositions: Sequence[Any] = ()  # `legalize` tries these before the shared decompositions.
    subgroup_size: int = 32
    has_shuffles: bool = True  # Without a native shuffle, the value goes through memory and costs a barrier.
    max_block_dim: int = 1024
    shared_bytes: int = 48 << 10
    stack_bytes: int = 16 << 10  # The memory that one thread may use for the frames of recursive functions.
    launches_overlap: bool = False  # Whether two launches can run at once, so that one may wait for the other.
    has_calls: bool = False  # Whether a serial task can call another, which is then compiled when it is first called.
    serial_lanes: int = 0  # How many independent trips of a serial loop fit in a vector. This needs `has_calls`.
    keeps_composites: bool = False  # Whether the inliner leaves the calls of composite functions in place.
    queues_tasks: bool = False  # Whether a task is started before the host knows if the task before it has failed.
    checks_accesses: bool = False  # Whether any access may fail, although the IR has no check for it.
    # The target's own passes over the whole kernel, which run just before it is split into tasks.
    kernel_passes: Sequence[Pass] = ()
    print_buffers: Sequence[Buffer] = ()  # The scratch buffers that a task needs in order to print.

    @abstractmethod
    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        """Lowers one task and emits its code.

        A task that the target cannot run raises `Unsupported` here, before LLVM or a driver sees any code.
        """
