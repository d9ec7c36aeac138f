"""How the interpreter represents a thread: as a list of registers, and a position in a graph of basic blocks.

A thread has no Python stack of its own, so it can stop between any two basic blocks, and go on later.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from quadrants_codegen.ir.attributes import Position
from quadrants_codegen.ir.nodes import Node

SUBGROUP_SIZE = 32

Registers = list[Any]
# A closure that does the work of one node on a thread's registers.
Step = Callable[[Registers], None]

# The numbers of the registers that every thread has. The registers after them hold values, slots and arrays.
ALWAYS = 0  # True, as the condition of an unconditional jump.
THREAD = 1  # The thread's number in its block.
SHARED_DETECTOR = 2  # The block's detector of races on shared memory.
ITERATION = 3  # The current `Iteration`, if the parallel loop is watched for races.
GLOBAL_DETECTOR = 4  # The parallel loop's detector of races on global memory.
FOUND_RACES = 5  # The launch's list of the races on global memory.


class Fault(Exception):
    """Raised when the user's program fails an assertion, or does something that would corrupt or hang a device."""

    def __init__(self, cause: str, position: Position | None) -> None:
        super().__init__(cause)
        self.position = position


class StopKind(enum.Enum):
    """Why a thread has stopped."""

    END = enum.auto()  # It has run to the end of its iteration.
    QUIT = enum.auto()  # It has ended its iteration early, and takes no part in later barriers.
    SPIN = enum.auto()  # It is about to repeat a loop that may be waiting for another thread.
    SUBGROUP = enum.auto()  # It waits for the threads of its subgroup that are behind it in program order.
    BARRIER = enum.auto()  # It waits for its whole block.


class StopPoint(NamedTuple):
    """A place in the program at which a thread stops, and the scheduler takes over."""

    order: int  # Its position among all stops, in program order.
    reason: StopKind
    node: Node | None = None
    # The work of a subgroup op. It is given the registers of the threads that have arrived, by lane.
    exchange: Callable[[dict[int, Registers]], None] | None = None


class BasicBlock:
    """Steps that run in sequence, followed by a branch or a stop.

    After the steps, a thread goes to `taken` if the register `condition` is true, and otherwise to `skipped`. If there
    is a `stop`, the thread stops instead, and later resumes at `taken`.
    """

    __slots__ = ("condition", "skipped", "steps", "stop", "taken")
    taken: "BasicBlock"
    skipped: "BasicBlock"

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.stop: StopPoint | None = None
        self.condition = ALWAYS


def advance(current: BasicBlock, registers: Registers) -> tuple[StopPoint, BasicBlock]:
    """Runs a thread up to its next stop. Returns that stop, and the basic block at which the thread will resume."""
    while True:
        for step in current.steps:
            step(registers)
        if current.stop is not None:
            return current.stop, current.taken
        current = current.taken if registers[current.condition] else current.skipped
