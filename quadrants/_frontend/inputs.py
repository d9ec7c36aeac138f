"""The result of tracing a kernel: its IR, the inputs that each launch takes from the arguments, and the guards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from quadrants._devices.base import Array
from quadrants._frontend.frozen import FrozenConstants
from quadrants._frontend.guards import Guard
from quadrants._frontend.paths import Path
from quadrants._lang.dtypes import ValueType
from quadrants._storage.forms import ArrayForm
from quadrants_codegen.ir.nodes import Kernel, Region
from quadrants_codegen.ir.types import Type


class ValueInput(NamedTuple):
    """An argument that is passed by value. It supplies one of the kernel's scalars for each leaf of its type."""

    path: Path
    type: ValueType
    # Whether the type was inferred from the value, so that another value may need another translation.
    is_inferred: bool = False


class ArrayInput(NamedTuple):
    """The source of one of the kernel's buffers: the argument at `path`, or else the `captured` array of a field."""

    path: Path | None
    form: ArrayForm
    element_rank: int = 0  # For another library's array, how many axes the annotation gives to an element.
    captured: Array | None = None
    companions: Mapping[str, Any] = {}  # A captured field's `.grad` and `.dual`, which may get their memory later.
    is_constant: bool = False  # Whether the annotation says that it takes no gradient.
    is_companion: bool = False  # Whether it is a captured `.grad` or `.dual`.
    is_bookkeeping: bool = False  # Whether it is an internal array of a sparse tree, such as a table.
    # For a misaligned member that is passed as an array of words, the member's own type.
    whole_type: Type | None = None


class Driver(Protocol):
    """An object that runs a kernel call which may take several launches, such as the rounds of a pipe."""

    is_random: bool  # Whether the kernel draws random numbers, so that all launches need the same seed.

    def __call__(self, launch: Callable[[], Any]) -> Any:
        """Calls `launch` as often as is needed, and returns the result of the last launch."""


@dataclass
class Translation:
    """A kernel's IR for one set of arguments, with all that a launch needs in order to check and pass arguments."""

    kernel: Kernel
    values: list[ValueInput] = field(default_factory=list)
    arrays: list[ArrayInput] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    watched: list[Any] = field(default_factory=list)  # The translation is void once any of these objects has died.
    kept: list[Any] = field(default_factory=list)  # These objects must live as long as the translation.
    frozen: FrozenConstants | None = None  # Under `debug=True`, the constants that it took from globals and members.
    result: ValueType | None = None
    driver: Driver | None = None
    uses_stream_parallel: bool = False
    location: tuple[str, int] = ("", 0)  # The file and the line of the `def`.
    parameters: Sequence[str] = ()
    sparse_trees: Sequence[Any] = ()  # The trees that the kernel uses. Their pools may have to grow after a launch.
    # With sparse trees, this returns the body that reverse mode differentiates, given whether a tape is recording.
    body_for_gradient: Callable[[bool], Region] | None = None
