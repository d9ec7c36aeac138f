"""What a launch hands to compiled code, on every target: the argument pack and scratch memory."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quadrants_codegen.analysis.effects import CallGraph, Effects
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.types import u32, u64

MESSAGE_FIELDS = 64  # The most that a `fail` may have.

# The first failure: its message's number plus one, then its fields' bits. The host zeroes the status.
STATUS = Buffer("status", u32, Space.SCRATCH)
DETAILS = Buffer("details", u64, Space.SCRATCH, (MESSAGE_FIELDS,))

# The argument pack begins with these words. The device fills in all but the seed.
HEAD = (Word("scratch"), Word("host"), Word("seed"), Word("program"))


# An axis counts as short up to the first extent, if the axis before it has at least the second. A smaller array would
# never repay compiling the kernel again.
LONGEST_SHORT_AXIS, FEWEST_ROWS = 4, 256


class Contiguity(enum.Enum):
    CONTIGUOUS = "row-major without gaps"
    UNIT_STRIDE = "the last stride is one element"
    ANY = "any strides"


@dataclass(frozen=True)
class Variant:
    """What is known about one launch's arrays beyond their types. Code is compiled once for each variant."""

    contiguity: tuple[Contiguity, ...] = ()  # One for each of `Kernel.buffers`.
    overlapping: frozenset[int] = frozenset()  # Buffers that share written memory with another, or with themselves.
    short_extents: frozenset[tuple[int, int]] = frozenset()  # Buffers with a short last axis, each with its extent.
    contended: frozenset[int] = frozenset()  # Buffers with atomics, which a launch on another stream may also update.

    @staticmethod
    def plain(kernel: Kernel) -> "Variant":
        return Variant((Contiguity.CONTIGUOUS,) * len(kernel.buffers))

    def aliased(self, kernel: Kernel) -> set[Buffer]:
        return {kernel.buffers[number] for number in self.overlapping}

    def of_task(self, numbers: Sequence[int | None]) -> "Variant":
        """The variant of a task whose buffers have these numbers in the kernel. None stands for a scratch buffer."""
        contiguity = tuple(Contiguity.CONTIGUOUS if number is None else self.contiguity[number] for number in numbers)
        overlapping, contended = (
            frozenset(own for own, number in enumerate(numbers) if number in chosen)
            for chosen in (self.overlapping, self.contended)
        )
        extents: dict[int | None, int] = dict(self.short_extents)
        short = frozenset((own, extents[number]) for own, number in enumerate(numbers) if number in extents)
        return Variant(contiguity, overlapping, short, contended)

    def __str__(self) -> str:
        contiguity = " ".join(contiguity.name for contiguity in self.contiguity)
        return f"{contiguity} {sorted(self.overlapping)} {sorted(self.short_extents)} {sorted(self.contended)}"


def short_axis(buffer: Buffer) -> int:
    """The axis whose extent a variant knows if it is short: the last that comes with the launch. 0 stands for none."""
    return max((axis for axis, size in enumerate(buffer.shape) if size is None), default=0)


def _numbered(head: Sequence[Word], kernel: Kernel, has_strides: Sequence[bool]) -> dict[Word, int]:
    words = [*head, *(node.attr for node in kernel.scalars)]
    for buffer, is_strided in zip(kernel.buffers, has_strides):
        words.append(Word("address", buffer))
        for role in ("extent", "stride")[: 1 + is_strided] if buffer.is_dynamic else ():
            words += [Word(role, buffer, axis) for axis in range(len(buffer.shape))]
    return {word: number for number, word in enumerate(words)}


def task_words(task: Kernel, variant: Variant, callees: int = 0) -> dict[Word, int]:
    """The words that a task's code may read, in its own order, so that the code does not depend on the other tasks."""
    head = [Word("first_message"), Word("seed"), *(Word("callee", None, number) for number in range(callees))]
    return _numbered(head, task, [contiguity is not Contiguity.CONTIGUOUS for contiguity in variant.contiguity])


class Interface:
    """A kernel's interface. It follows from the frontend's IR, so that the host needs no pass to have run.

    The argument pack is a row of 8-byte words: `HEAD`; each scalar's bits, zero-extended; then each buffer's address,
    followed, if it is dynamic, by its extents and its strides in elements. Scratch memory begins with the *reply*,
    which the host reads back: the status, the details of a failure, the results, and the flags of warnings.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.words = _numbered(HEAD, kernel, [True] * len(kernel.buffers))
        graph = CallGraph(kernel.body)
        self.read = {buffer for code in graph for buffer in code.read if buffer.space is Space.GLOBAL}
        self.written = {buffer for code in graph for buffer in code.written if buffer.space is Space.GLOBAL}
        self.updated = {buffer for code in graph for buffer in code.updated if buffer.space is Space.GLOBAL}
        self.prints, self.is_random = (any(op in code.ops for code in graph) for op in (ops.PRINT, ops.RANDOM))
        flags = [kernel.warnings.flags] if kernel.warnings else []  # Like a failure, they make the host read the reply.
        self.may_fail = any(map(may_fail, graph)) or any(map(graph.cycle, graph.functions)) or bool(flags)
        self.reply = ScratchMemory([STATUS, *[DETAILS] * self.may_fail, *kernel.results, *flags])


def may_fail(code: Effects) -> bool:
    """A block barrier that has a message fails too, if only some threads reach it."""
    return ops.FAIL in code.ops or (ops.BLOCK_BARRIER in code.ops and bool(code.messages))


class ScratchMemory:
    """The byte offset of each scratch buffer."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        for buffer in dict.fromkeys(buffers):
            self.offsets[buffer] = self.size
            self.size += (buffer.cells * buffer.type.size + 7) // 8 * 8
