"""The calling convention that all targets share: the argument pack and scratch memory.

A launch hands compiled code its arguments as a row of 8-byte words, the argument pack. The code hands back its results
and its first failure at the start of scratch memory. `Interface` gives the positions in both, and `Variant` says what
the code may assume about the arrays.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quadrants_codegen.analysis.effects import CallGraph, Effects
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.types import u32, u64

MESSAGE_FIELDS = 64  # The most values that the message of a `fail` can show.

# These two record the first failure of a launch. STATUS holds the number of its message plus one, and DETAILS holds the
# bits of the message's fields. The host sets STATUS to zero before a launch.
STATUS = Buffer("status", u32, Space.SCRATCH)
DETAILS = Buffer("details", u64, Space.SCRATCH, (MESSAGE_FIELDS,))

# The argument pack begins with these words. The runtime chooses the random seed, and the device fills in the others:
# the address of scratch memory, the Python object that native code calls back, and the address of the device's own
# record of the program.
HEAD = (Word("scratch"), Word("host"), Word("seed"), Word("program"))


# An array's last axis counts as short if its extent is at most LONGEST_SHORT_AXIS, and the extent of the axis before it
# is at least FEWEST_ROWS. A smaller array would never repay compiling the kernel again.
LONGEST_SHORT_AXIS, FEWEST_ROWS = 4, 256


class Contiguity(enum.Enum):
    """What compiled code may assume about the strides of an array."""

    CONTIGUOUS = enum.auto()  # The array is row-major and has no gaps, so its strides follow from its extents.
    UNIT_STRIDE = enum.auto()  # The stride of the last axis is one element.
    ANY = enum.auto()  # Nothing is known about the strides.


@dataclass(frozen=True)
class Variant:
    """What compiled code assumes about one launch's arrays, beyond their types.

    A kernel is compiled once for each variant. A buffer is named here by its position in `Kernel.buffers`.
    """

    contiguity: tuple[Contiguity, ...] = ()  # There is one for each buffer.
    # The buffers that share written memory with another buffer, or in which two cells have the same address.
    overlapping: frozenset[int] = frozenset()
    # Each buffer whose last axis is short, with the extent of that axis.
    short_extents: frozenset[tuple[int, int]] = frozenset()
    # The buffers with atomics that a launch on another stream may update at the same time.
    contended: frozenset[int] = frozenset()

    @staticmethod
    def plain(kernel: Kernel) -> "Variant":
        """Returns the variant in which all arrays are contiguous, and none overlap."""
        return Variant((Contiguity.CONTIGUOUS,) * len(kernel.buffers))

    def aliased(self, kernel: Kernel) -> set[Buffer]:
        """Returns the buffers that `overlapping` names."""
        return {kernel.buffers[number] for number in self.overlapping}

    def of_task(self, numbers: Sequence[int | None]) -> "Variant":
        """Returns the variant of one task of the kernel.

        `numbers` gives each of the task's buffers its position among the kernel's, or None if it is a scratch buffer.
        """
        contiguity = tuple(Contiguity.CONTIGUOUS if number is None else self.contiguity[number] for number in numbers)
        overlapping = frozenset(own for own, number in enumerate(numbers) if number in self.overlapping)
        contended = frozenset(own for own, number in enumerate(numbers) if number in self.contended)
        extents: dict[int | None, int] = dict(self.short_extents)
        short = frozenset((own, extents[number]) for own, number in enumerate(numbers) if number in extents)
        return Variant(contiguity, overlapping, short, contended)

    def __str__(self) -> str:
        contiguity = " ".join(contiguity.name for contiguity in self.contiguity)
        return f"{contiguity} {sorted(self.overlapping)} {sorted(self.short_extents)} {sorted(self.contended)}"


def short_axis(buffer: Buffer) -> int:
    """Returns the last axis whose extent comes with the launch, or 0 if there is none.

    A variant records the extent of this axis if the axis is short. Axis 0 never counts as short.
    """
    return max((axis for axis, size in enumerate(buffer.shape) if size is None), default=0)


def _numbered(head: Sequence[Word], kernel: Kernel, has_strides: Sequence[bool]) -> dict[Word, int]:
    """Returns the position of each word in a row that holds `head`, the scalars, and then the words of each buffer.

    `has_strides` says for each buffer whether the row has its strides, if the buffer is dynamic.
    """
    words = [*head, *(node.attr for node in kernel.scalars)]
    for buffer, is_strided in zip(kernel.buffers, has_strides):
        words.append(Word("address", buffer))
        if buffer.is_dynamic:
            words += [Word("extent", buffer, axis) for axis in range(len(buffer.shape))]
            if is_strided:
                words += [Word("stride", buffer, axis) for axis in range(len(buffer.shape))]
    return {word: number for number, word in enumerate(words)}


def task_words(task: Kernel, variant: Variant, callees: int = 0) -> dict[Word, int]:
    """Returns the position of each word that a task's code may read.

    Each task has its own row of words, so that its code does not depend on the rest of the kernel. `callees` is the
    number of functions that the task calls.
    """
    head = [Word("first_message"), Word("seed"), *(Word("callee", None, number) for number in range(callees))]
    return _numbered(head, task, [contiguity is not Contiguity.CONTIGUOUS for contiguity in variant.contiguity])


class Interface:
    """The positions of a kernel's arguments and results, and a summary of what a launch does to its arrays.

    The interface follows from the frontend's IR alone, so the host can launch cached code without running a pass.

    The argument pack begins with `HEAD`, and then has each scalar's bits, zero-extended. Each buffer then has its
    address, followed by its extents and its strides in elements if it is dynamic.

    Scratch memory begins with the *reply*, which the host reads back: the status, the details of a failure, the
    results, and the flags of warnings.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.words = _numbered(HEAD, kernel, [True] * len(kernel.buffers))  # The position of each word in the pack.
        graph = CallGraph(kernel.body)
        # The arrays that the kernel reads, that it writes, and that it has atomics on.
        self.read = {buffer for code in graph for buffer in code.read if buffer.space is Space.GLOBAL}
        self.written = {buffer for code in graph for buffer in code.written if buffer.space is Space.GLOBAL}
        self.updated = {buffer for code in graph for buffer in code.updated if buffer.space is Space.GLOBAL}
        self.prints = any(ops.PRINT in code.ops for code in graph)
        self.is_random = any(ops.RANDOM in code.ops for code in graph)
        flags = [kernel.warnings.flags] if kernel.warnings else []
        # A recursive function can overflow its stack. A warning is no failure, but the host must read the reply too.
        self.may_fail = any(map(may_fail, graph)) or any(map(graph.cycle, graph.functions)) or bool(flags)
        details = [DETAILS] if self.may_fail else []
        self.reply = ScratchMemory([STATUS, *details, *kernel.results, *flags])


def may_fail(code: Effects) -> bool:
    """Returns whether code can fail: by a `fail`, or by a checked block barrier that only some threads reach."""
    return ops.FAIL in code.ops or (ops.BLOCK_BARRIER in code.ops and bool(code.messages))


class ScratchMemory:
    """The layout of scratch memory: its size, and the offset of each buffer, in bytes. Offsets are multiples of 8."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        for buffer in dict.fromkeys(buffers):
            self.offsets[buffer] = self.size
            self.size += (buffer.cells * buffer.type.size + 7) // 8 * 8
