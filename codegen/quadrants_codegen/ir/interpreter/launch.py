"""The interpreter's entry point, which puts a launch's arguments in registers and runs the kernel."""

from collections.abc import Collection, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.interpreter.blocks import run_block
from quadrants_codegen.ir.interpreter.global_races import Race
from quadrants_codegen.ir.interpreter.graph import ControlFlowGraph
from quadrants_codegen.ir.interpreter.loops import allocate
from quadrants_codegen.ir.interpreter.threads import FOUND_RACES
from quadrants_codegen.ir.nodes import Kernel


class Interpreter:
    """A kernel that is ready to be interpreted. It keeps no state of a launch, so several may run at once.

    Requires: indices are logical, calls are inlined, and `random` is lowered.
    """

    def __init__(self, kernel: Kernel, aliased: Container[Buffer] = (), unwatched: Collection[Buffer] = ()) -> None:
        """`aliased` holds the buffers that may overlap. Races on the buffers in `unwatched` are not reported."""
        self.kernel = kernel
        self.graph = ControlFlowGraph(kernel.body, aliased, unwatched)

    def run(
        self, scalars: Sequence[int], arrays: Sequence[NDArray[Any]], seed: int = 0, races: list[Race] | None = None
    ) -> list[Any]:
        """Runs the kernel, given the bits of each scalar and an array for each buffer, and returns its results.

        A failure raises `Fault`, and so does a race on shared memory. Other races are appended to `races`.
        """
        graph = self.graph
        given = dict(zip(self.kernel.buffers, arrays))
        memory = {cell: allocate(cell) for cell in self.kernel.results} | given
        r = graph.initial.copy()
        r[FOUND_RACES] = [] if races is None else races
        for number, buffer in graph.arrays.items():
            r[number] = memory[buffer] if buffer in memory else allocate(buffer)
        for number, node in graph.arguments.items():
            role, buffer, position = node.attr
            if buffer:
                bits = given[buffer].ctypes.data if role == "address" else given[buffer].shape[position]
            else:
                bits = seed if role == "seed" else scalars[position]
            r[number] = node.type.from_bits(bits)
        with np.errstate(all="ignore"):
            run_block(graph.start, [r])
        return [memory[cell][()] for cell in self.kernel.results]
