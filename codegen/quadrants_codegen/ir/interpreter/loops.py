"""Runs a parallel loop: its iterations in order, and block by block where they can see each other."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.interpreter.blocks import run_block
from quadrants_codegen.ir.interpreter.global_races import Iteration, Watch
from quadrants_codegen.ir.interpreter.lanes import FOUND_RACES, ITERATION, WATCH, Registers, Stretch, advance

_DEFAULT_BLOCK_DIM = 128
_GARBAGE = 0x7B  # A large number in every type, so that reading shared memory before writing it shows.


def allocate(buffer: Buffer) -> Any:
    array = np.zeros([extent or 0 for extent in buffer.shape], buffer.type.dtype)
    if buffer.space is Space.SHARED and buffer.type.bits > 1:
        array.reshape(-1).view(np.uint8)[:] = _GARBAGE
    return array


@dataclass
class ParallelLoop:
    """A step of the serial lane, whose registers each iteration inherits. The integers are registers' numbers."""

    block_dim: int | None
    bounds: list[tuple[int, int]]
    indices: list[int]
    iteration: int
    start: Stretch = field(default_factory=Stretch)
    arrays: dict[int, Buffer] = field(default_factory=dict)  # The shared ones, and those that each lane has.
    cooperates: bool = False
    watched: set[Buffer] = field(default_factory=set)  # Those on which its iterations may race.

    def __call__(self, r: Registers) -> None:
        r[WATCH] = Watch(self.cooperates, r[FOUND_RACES])
        if not self.cooperates:
            self.allocate_locals(r)
            for _ in self.iterations(r):
                advance(self.start, r)
            return
        iterations = self.iterations(r)
        while threads := [r.copy() for _ in itertools.islice(iterations, self.block_dim or _DEFAULT_BLOCK_DIM)]:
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
        """Puts each iteration's indices in the registers in turn."""
        axes = [
            (index, type(r[begin]), int(r[begin]), max(0, int(r[end]) - int(r[begin])))
            for index, (begin, end) in zip(self.indices, self.bounds)
        ][::-1]
        for iteration in range(math.prod(extent for *_, extent in axes)):
            r[self.iteration], r[ITERATION] = np.int64(iteration), self.watched and Iteration(iteration)
            for index, scalar, first, extent in axes:
                iteration, offset = divmod(iteration, extent)
                r[index] = scalar(first + offset)
            yield
