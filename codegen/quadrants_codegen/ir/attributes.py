"""The attributes of nodes: buffers, words of the argument pack, labels, functions, messages and the options of loops.

An attribute is the part of a node that is fixed while compiling, as opposed to its operands, which are values.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quadrants_codegen.ir.enums import fast_enum
from quadrants_codegen.ir.formats import format_number
from quadrants_codegen.ir.types import Type


class Position(NamedTuple):
    """A span of the user's source. Columns count UTF-8 bytes, as Python's `ast` does."""

    file: str
    function: str
    line: int
    column: int
    end_line: int
    end_column: int
    caller: "Position | None" = None  # In an inlined copy of a function, this is the position of the call.

    def called_from(self, site: "Position | None") -> "Position":
        """Returns this position with `site` added at the outer end of its chain of callers."""
        return Position(*self[:-1], self.caller.called_from(site) if self.caller else site)


@fast_enum
class Space(enum.Enum):
    """The address space of a buffer, which says who shares the buffer and how long it lasts."""

    GLOBAL = "global"  # An array argument, or storage that the kernel captured.
    SCRATCH = "scratch"  # Global memory that lasts for one launch.
    SHARED = "shared"  # Each block has its own copy.
    # Each thread has its own copy, which lasts as long as the innermost region that holds all its accesses.
    LOCAL = "local"


_serials = itertools.count()


@dataclass(eq=False)
class Buffer:
    """A strided array of scalars. A local buffer of rank 0 is a *slot*: the IR's mutable variable.

    An extent of None comes with the launch. If `strides` is None, the strides of a global buffer come with the launch
    too, and any other buffer is row-major. Buffers are compared by identity.
    """

    name: str
    type: Type
    space: Space
    shape: tuple[int | None, ...] = ()
    strides: tuple[int, ...] | None = None  # In elements.
    of: "Buffer | None" = None  # If this is set, the buffer is a view of that buffer's memory as another type.
    # If this is set, the buffer is one member of a row-major array of records, and this is the distance between
    # records, in elements. The leading axes, whose extents come with the launch, run over the records, and the others
    # lie within one record. So the strides follow from the extents.
    pitch: int | None = None

    def __post_init__(self) -> None:
        self.is_slot = self.space is Space.LOCAL and not self.shape
        self.serial = next(_serials)  # This tells which of two buffers was made first.
        self.leaves: dict[Word, Any] = {}  # `nodes.word_of` keeps its nodes here, so that each word has only one.

    @property
    def is_dynamic(self) -> bool:
        """Whether the launch passes the extents and the strides of this buffer."""
        return self.space is Space.GLOBAL and self.strides is None

    @property
    def cells(self) -> int:
        """The number of cells, if the shape is static."""
        return math.prod(extent or 0 for extent in self.shape)


class Word(NamedTuple):
    """Names one 8-byte word that comes with a launch, such as the extent of a buffer's axis.

    `nodes.WORD_TYPES` lists the roles that an `argument` node can have.
    """

    role: str
    buffer: Buffer | None = None
    position: int = 0  # The number of the scalar, the axis or the callee.


class Label:
    """The identity of a `labelled` region, by which a `leave` names it."""


@dataclass(frozen=True)
class ParallelOptions:
    """The attribute of a `parallel` node, until a target replaces it by a `LoopPlan`."""

    block_dim: int | None = None  # The number of threads in a block. With None, the target chooses.
    threads: int | None = None  # The most workers that may run the loop on the CPU.
    # Whether block barriers are checked. Each then has the message to fail with, if only some threads reach it.
    checked: bool = False
    fast_math: bool = False  # Whether float atomics that turn out to be plain updates may be fused and reassociated.
    vectorise: bool | None = None  # If this is set, it overrules the CPU's cost model.
    most_blocks: int | None = None  # The most blocks that may run the loop on a GPU. Only passes set it.


class LoopPlan:
    """The base of the dataclasses in which a target records how it will run a loop."""


@dataclass(eq=False)
class Function:
    """A function of the IR, which several calls share. It uses the kernel's arrays and arguments directly.

    Its body begins with its `parameter` nodes, and ends with its only `return`.
    """

    name: str
    parameters: tuple[Type, ...]
    results: tuple[Type, ...]
    # The by-reference parameters: local buffers, each of which stands for one of the caller's.
    references: tuple[Buffer, ...]
    body: list[Any]
    is_outlined: bool = False  # Whether a pass has moved it out of a task, so that it must not be outlined again.
    # A function that has this rule is *composite*: it is pure, and is differentiated by the rule instead of through its
    # body. The rule takes three lists of `Term`s: the parameters, the results and the parameters' tangents. It returns
    # the results' tangents.
    derivative: Callable[[list[Any], list[Any], list[Any]], list[Any]] | None = None


class Call(NamedTuple):
    """The attribute of a `call` node."""

    function: Function
    references: tuple[Buffer, ...] = ()  # The caller's local for each of the function's references. All are distinct.


@dataclass(eq=False)
class Message:
    """The text of a `print` or a `fail`, with a field for each of the node's operands.

    Compiled code hands back only the message's number and the fields' bits. The host does the formatting, so no target
    sees the text.
    """

    # Each part is literal text, or a field: a type and a format specification.
    parts: tuple[str | tuple[Type, str], ...]
    position: Position | None = None

    @property
    def types(self) -> list[Type]:
        """The type of each field."""
        return [part[0] for part in self.parts if not isinstance(part, str)]

    def render(self, words: Sequence[int]) -> str:
        """Returns the text, given the bit pattern of each field."""
        remaining = iter(words)
        return "".join(part if isinstance(part, str) else _format(*part, next(remaining)) for part in self.parts)

    def render_values(self, values: Sequence[Any]) -> str:
        """Returns the text, given each field as a NumPy scalar."""
        return self.render([type.to_bits(value) for type, value in zip(self.types, values)])


def iteration_line(notes: Sequence[Message]) -> Message:
    """Returns the line of an error that names the iteration, given the messages of the `note` nodes in scope.

    The line has the fields of all the notes, in order. It is empty if there are no notes.
    """
    listed = [part for note in notes for part in (", ", *note.parts)][1:]  # The slice drops the first comma.
    return Message(("\nThis happened in the iteration with ", *listed, ".") if notes else ())


def _format(type: Type, specification: str, bits: int) -> str:
    value = type.from_bits(bits)
    if type.is_float:
        return format_number(float(value), specification or (".12f" if type.bits == 64 else "f"))
    return format_number(int(value), specification)
