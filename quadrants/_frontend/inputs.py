"""What a translated kernel takes from its arguments at each launch, and what it checks about them."""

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
    """Gives one of the kernel's scalars for each leaf of its type."""

    path: Path
    type: ValueType
    is_inferred: bool = False  # From the value, so that another value may need another translation.


class ArrayInput(NamedTuple):
    """Gives one of the kernel's buffers: from the arguments, or else the field's array that it captured."""

    path: Path | None
    form: ArrayForm
    element_rank: int = 0  # What the annotation asks of another library's array.
    captured: Array | None = None
    companions: Mapping[str, Any] = {}  # A captured field's `.grad` and `.dual`, which may get their memory later.
    is_constant: bool = False  # Whether the annotation says that it takes no gradient.
    is_companion: bool = False  # Whether it is a captured `.grad` or `.dual`.
    is_bookkeeping: bool = False  # Whether it is a table or the like of a sparse tree.
    whole_type: Type | None = None  # If it is the words of a misaligned member of a record array, that member's type.


class Driver(Protocol):
    """Runs a call of a kernel that may take several launches."""

    is_random: bool  # If so, those launches must all have one seed.

    def __call__(self, launch: Callable[[], Any]) -> Any:
        """Gives the result of the last launch."""


@dataclass
class Translation:
    kernel: Kernel
    values: list[ValueInput] = field(default_factory=list)
    arrays: list[ArrayInput] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    watched: list[Any] = field(default_factory=list)  # The translation is void once any of these objects has died.
    kept: list[Any] = field(default_factory=list)  # These objects must live as long as the translation.
    frozen: FrozenConstants | None = None  # Under `debug=True`, the constants that it took from globals and members.
    result: ValueType | None = None
    driver: Driver | None = None
    uses_stream_parallel: bool = False  # Whether it uses `qd.stream_parallel`.
    location: tuple[str, int] = ("", 0)  # The file and the line of the `def`.
    parameters: Sequence[str] = ()
    sparse_trees: Sequence[Any] = ()  # Those that the kernel uses. Their pools may have to grow after a launch.
    # If it uses any: the body that reverse mode differentiates, given whether the launch is under a tape.
    body_for_gradient: Callable[[bool], Region] | None = None
