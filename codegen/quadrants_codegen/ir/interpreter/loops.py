"""Runs a parallel loop in the interpreter.

The iterations run one after another, unless they cooperate through shared memory, barriers, fences, subgroup ops or
spin-waits. Cooperating iterations run a block at a time.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.interpreter.blocks import run_block
from quadrants_codegen.ir.interpreter.global_races import GlobalRaceDetector, Iteration
from quadrants_codegen.ir.interpreter.threads import (
    FOUND_RACES,
    GLOBAL_DETECTOR,
    ITERATION,
    BasicBlock,
    Registers,
    advance,
)

_DEFAULT_BLOCK_DIM = 128
_GARBAGE = 0x7B  # These bytes make a large number in every type, so that a read of uninitialised shared memory shows.


def allocate(buffer: Buffer) -> Any:
    """Returns a NumPy array for a buffer of static shape. It is zeroed, except that shared numbers start as garbage."""
    array = np.zeros([extent or 0 for extent in buffer.shape], buffer.type.dtype)
    if buffer.space is Space.SHARED and buffer.type.bits > 1:
        array.reshape(-1).view(np.uint8)[:] = _GARBAGE
    return array


@dataclass
class ParallelStep:
    """The step by which the serial thread runs a whole parallel loop. The iterations inherit its registers."""

    block_dim: int | None
    # For each axis, the registers that hold its begin and its end.
    bounds: list[tuple[int, int]]
    # For each axis, the register for its index.
    indices: list[int]
    # The register for the iteration's number.
    iteration: int
    # The entry of the loop's body.
    start: BasicBlock = field(default_factory=BasicBlock)
    # The shared arrays and each thread's local arrays, by register.
    arrays: dict[int, Buffer] = field(default_factory=dict)
    # Whether the threads of a block must run together.
    cooperates: bool = False
    watched: set[Buffer] = field(default_factory=set)  # The buffers on which to look for races.

    def __call__(self, r: Registers) -> None:
        r[GLOBAL_DETECTOR] = GlobalRaceDetector(self.cooperates, r[FOUND_RACES])
        if not self.cooperates:
            self.allocate_locals(r)
            for _ in self.iterations(r):
                advance(self.start, r)
            return
        iterations = self.iterations(r)
        while True:
            threads = [r.copy() for _ in itertools.islice(iterations, self.block_dim or _DEFAULT_BLOCK_DIM)]
            if not threads:
                return
            shared = {n: allocate(buffer) for n, buffer in self.arrays.items() if buffer.space is Space.SHARED}
            for registers in threads:
                self.allocate_locals(registers)
                for number, array in shared.items():
                    registers[number] = array
            run_block(self.start, threads)

    def allocate_locals(self, r: Registers) -> None:
        for number, buffer in self.arrays.items():
            if buffer.space is Space.LOCAL:
                r[number] = allocate(buffer)

    def iterations(self, r: Registers) -> Iterator[None]:
        """Yields once for each iteration, in row-major order, after writing its number and indices to the registers."""
        axes = [
            (index, type(r[begin]), int(r[begin]), max(0, int(r[end]) - int(r[begin])))
            for index, (begin, end) in zip(self.indices, self.bounds)
        ]
        axes.reverse()  # The last index changes fastest.
        for iteration in range(math.prod(extent for *_, extent in axes)):
            r[self.iteration] = np.int64(iteration)
            r[ITERATION] = Iteration(iteration) if self.watched else None
            for index, scalar, first, extent in axes:
                iteration, offset = divmod(iteration, extent)
                r[index] = scalar(first + offset)
            yield
