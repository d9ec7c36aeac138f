"""What the attribute of a node can be: a buffer, a word of the argument pack, a label, a message and so on."""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quadrants_codegen.ir.enums import quick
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
    caller: "Position | None" = None  # Where the function was called, once it has been inlined there.

    def called_from(self, site: "Position | None") -> "Position":
        """This position, in a copy of its outermost function that was inlined at `site`."""
        return Position(*self[:-1], self.caller.called_from(site) if self.caller else site)


@quick
class Space(enum.Enum):
    GLOBAL = "global"  # An argument, or storage that the kernel captured.
    SCRATCH = "scratch"  # Global memory that lasts for one launch.
    SHARED = "shared"  # One copy for each block.
    LOCAL = "local"  # One copy for each lane. It lasts as long as the innermost region that holds all its accesses.


_serials = itertools.count()


@dataclass(eq=False)
class Buffer:
    """A strided array of scalars. A local buffer of rank 0 is a *slot*: the IR's mutable variable.

    An extent of None, and strides of None in a global buffer, come with the launch. Other buffers are row-major.
    """

    name: str
    type: Type
    space: Space
    shape: tuple[int | None, ...] = ()
    strides: tuple[int, ...] | None = None  # In elements.
    of: "Buffer | None" = None  # Set if this is only another buffer's memory, seen as another type.
    # Set if this is a member of row-major records: the elements from one record to the next. The axes whose extents
    # come with the launch run over the records, so the strides follow from the extents.
    pitch: int | None = None

    def __post_init__(self) -> None:
        self.is_slot = self.space is Space.LOCAL and not self.shape
        self.serial = next(_serials)  # It tells which of two buffers was made first.
        self.leaves: dict[Word, Any] = {}  # The nodes for its words, so that each word has only one.

    @property
    def is_dynamic(self) -> bool:
        return self.space is Space.GLOBAL and self.strides is None

    @property
    def cells(self) -> int:
        """The size of a buffer whose shape is static."""
        return math.prod(extent or 0 for extent in self.shape)


class Word(NamedTuple):
    """Names eight bytes that come with the launch. `nodes.WORD_TYPES` lists the roles."""

    role: str
    buffer: Buffer | None = None
    position: int = 0  # Which scalar, or which axis.


class Label:
    """Identifies a block."""


@dataclass(frozen=True)
class ParallelOptions:
    block_dim: int | None = None
    threads: int | None = None  # At most this many CPU threads.
    checked: bool = False  # If so, each block barrier's `attr` is the Message for when only some threads reach it.
    fast_math: bool = False  # Whether float atomics that turn out to be plain updates may be fused and reassociated.
    vectorise: bool | None = None  # Overrules the CPU's cost model.
    most_blocks: int | None = None  # At most this many blocks of a GPU take iterations. Only passes set it.


class LoopPlan:
    """The base of the dataclasses in which a target records how it will run a loop."""


@dataclass(eq=False)
class Function:
    """Code that several calls share. It reaches the kernel's arrays and arguments directly.

    Its body begins with its `parameter` nodes, and ends with its only `return`.
    """

    name: str
    parameters: tuple[Type, ...]
    results: tuple[Type, ...]
    references: tuple[Buffer, ...]  # Locals of the body, each of which stands for one of the caller's.
    body: list[Any]
    is_outlined: bool = False  # Whether it was a region of a task, and so must not be moved out of itself again.
    # A *composite* function is pure, and is differentiated by this rule instead of through its body. The rule takes
    # lists of `Term`s: the parameters, the results and the parameters' tangents. It gives the results' tangents.
    derivative: Callable[[list[Any], list[Any], list[Any]], list[Any]] | None = None


class Call(NamedTuple):
    function: Function
    references: tuple[Buffer, ...] = ()  # The caller's local for each of the function's references. No two are one.


@dataclass(eq=False)
class Message:
    """Text with a field for each operand of a `print` or `fail`. The host formats it, so no target sees the text."""

    parts: tuple[str | tuple[Type, str], ...]  # A field is a type and a format specification.
    position: Position | None = None

    @property
    def types(self) -> list[Type]:
        return [part[0] for part in self.parts if not isinstance(part, str)]

    def render(self, words: Sequence[int]) -> str:
        """The text, given the bit pattern of each field."""
        remaining = iter(words)
        return "".join(part if isinstance(part, str) else _format(*part, next(remaining)) for part in self.parts)

    def render_values(self, values: Sequence[Any]) -> str:
        """The text, given each field as a NumPy scalar."""
        return self.render([type.to_bits(value) for type, value in zip(self.types, values)])


def noted(notes: Sequence[Message]) -> Message:
    """The line that a failure adds about the `note` nodes in whose scope it is. Its fields are theirs."""
    listed = [part for note in notes for part in (", ", *note.parts)][1:]
    return Message(("\nThis happened in the iteration with ", *listed, ".") if notes else ())


def _format(type: Type, specification: str, bits: int) -> str:
    value = type.from_bits(bits)
    if type.is_float:
        return format_number(float(value), specification or (".12f" if type.bits == 64 else "f"))
    return format_number(int(value), specification)
