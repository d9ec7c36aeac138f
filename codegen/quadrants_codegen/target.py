"""What every backend's compiler is: a rule table, a pipeline of passes, and an emitter."""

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

# An op, its operands' type, and the memory space of an access or the result type of a conversion.
Key = tuple[Op, Type, Space | Type | None]


class Rule(NamedTuple):
    instruction: str  # What the support matrix shows, and what tests look for in the emitted code.
    emit: Any  # For the target's emitter: a template or a function.
    needs: str = ""  # A device feature.


class Remark(NamedTuple):
    """What the compiler made of a loop or an atomic."""

    position: Position | None
    text: str

    def __str__(self) -> str:
        return f"{self.position.function}:{self.position.line}: {self.text}" if self.position else self.text


class Unsupported(Exception):
    """The program is right, but the target cannot run it."""

    def __init__(self, cause: str, position: Position | None = None) -> None:
        super().__init__(cause)
        self.position = position


def key_of(node: Node) -> Key:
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
    """One run of a pipeline, on a whole kernel or on one task: what its passes know, and what they report."""

    target: "Target"
    variant: Variant = field(default_factory=Variant)
    words: Mapping[Word, int] = field(default_factory=dict)  # A task's, from `task_words`.
    message_numbers: Mapping[Message, int] = field(default_factory=dict)  # A task's, counted from its first.
    callees: Sequence[Function] = ()  # A task's, in the order of their words.
    stages: list[Stage] | None = None  # A list, if the IR after each pass is wanted.
    remarks: list[Remark] = field(default_factory=list)
    plainly_updated: set[Buffer] = field(default_factory=set)  # Those on which some atomic is now a load and a store.

    def sharing(self, kernel: Kernel, loop: Node) -> "Sharing":
        from quadrants_codegen.analysis.sharing import Sharing  # A warm start needs no analysis.

        launches_overlap = self.target.launches_overlap or bool(self.variant.contended)
        return Sharing(loop, self.variant.aliased(kernel), launches_overlap)

    def remark(self, node: Node, text: str) -> None:
        self.remarks.append(Remark(node.position, text))

    def run(self, kernel: Kernel, *passes: "Pass") -> Kernel:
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
        if os.environ.get("QD_VERIFY_IR"):
            verify(kernel, after, lambda node: key_of(node) in self.target.rules)


_Rewrite = Callable[[Kernel, Lowering], Kernel]


@dataclass(frozen=True)
class Pass:
    """A rewrite of a kernel, with its contract. It keeps every property that it does not list under `breaks`."""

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
    return lambda rewrite: Pass(rewrite.__name__, rewrite, *map(frozenset, (requires, ensures, breaks)))


@dataclass(eq=False, repr=False)
class Code:
    """One task in the target's language."""

    text: str
    lowering: Lowering
    grid: Any = None  # On a GPU, the `Grid` that runs it.


class Target(ABC):
    name: str
    rules: Mapping[Key, Rule]  # Only those whose feature the device has.
    decompositions: Sequence[Any] = ()  # Its own, which `legalize` tries before the shared ones.
    subgroup_size: int = 32
    has_shuffles: bool = True  # If not, a shuffle goes through memory and costs a barrier.
    max_block_dim: int = 1024
    shared_bytes: int = 48 << 10
    stack_bytes: int = 16 << 10  # What one lane may use for the frames of recursive functions.
    launches_overlap: bool = False  # Whether two launches can run at once, so that one may wait for the other.
    has_calls: bool = False  # Whether a serial task can call another, which is then compiled when it is first called.
    serial_lanes: int = 0  # How many independent iterations of a serial loop it can run at once. That needs calls.
    keeps_composites: bool = False  # Whether the inliner leaves the calls of functions that have a derivative.
    queues_tasks: bool = False  # Whether a task is started before it is known how the one before it has ended.
    checks_accesses: bool = False  # Whether any access may fail, although the IR has no check for it.
    kernel_passes: Sequence[Pass] = ()  # Its own passes over the whole kernel, which run just before tasks are split.
    print_buffers: Sequence[Buffer] = ()  # The scratch buffers that a task needs in order to print.

    @abstractmethod
    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        """Raises `Unsupported` before any other tool sees the code."""
