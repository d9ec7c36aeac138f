"""What a lane is: a list of registers, and a place in a graph of stretches. So it can stop anywhere and go on later."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from quadrants_codegen.ir.attributes import Position
from quadrants_codegen.ir.nodes import Node

SUBGROUP_SIZE = 32

Registers = list[Any]
Step = Callable[[Registers], None]

# The registers that every lane has. The rest hold values, slots and arrays.
ALWAYS, THREAD, RACES, ITERATION, WATCH, FOUND_RACES = range(6)


class Fault(Exception):
    """The user's program failed an assertion, or did what would corrupt or hang a device."""

    def __init__(self, cause: str, position: Position | None) -> None:
        super().__init__(cause)
        self.position = position


class Reason(enum.Enum):
    END = "has run to the end of its iteration"
    QUIT = "has ended early, and takes no part in later barriers"
    SPIN = "is about to repeat a loop that may be waiting for another lane"
    SUBGROUP = "waits for those of its subgroup that are behind it"
    BARRIER = "waits for its whole block"


class Stop(NamedTuple):
    order: int  # In the program's text.
    reason: Reason
    node: Node | None = None
    exchange: Callable[[dict[int, Registers]], None] | None = None  # Run on the lanes that have met, by lane number.


class Stretch:
    """Steps, and then either a stop or a choice of what comes next. After a stop comes `taken`."""

    __slots__ = ("condition", "skipped", "steps", "stop", "taken")
    taken: "Stretch"
    skipped: "Stretch"

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.stop: Stop | None = None
        self.condition = ALWAYS


def advance(stretch: Stretch, registers: Registers) -> tuple[Stop, Stretch]:
    """Runs a lane up to its next stop. Also returns where it would go on."""
    while True:
        for step in stretch.steps:
            step(registers)
        if stretch.stop is not None:
            return stretch.stop, stretch.taken
        stretch = stretch.taken if registers[stretch.condition] else stretch.skipped
