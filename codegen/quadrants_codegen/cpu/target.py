"""The CPU as a `Target`. Its rules and passes are imported on first use, since a warm start needs none of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.target import Code, Key, Lowering, Rule, Target


class CpuTarget(Target):
    """The target that compiles tasks for one processor.

    Each LLVM module that it emits defines `void task(ptr words, ptr worker, ptr frame)`, and may call the pool's `qd_`
    functions.
    """

    name = "cpu"
    has_shuffles = False
    launches_overlap = has_calls = True
    stack_bytes = 64 << 20

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        # A serial loop's vector version takes only multiples of this, so more lanes would leave too many iterations to
        # scalar code.
        self.serial_lanes = min(processor.lanes, 8)

    @cached_property
    def rules(self) -> Mapping[Key, Rule]:  # type: ignore[override]
        from quadrants_codegen.cpu.rules import RULES

        return RULES

    @cached_property
    def decompositions(self) -> Sequence[Any]:  # type: ignore[override]
        from quadrants_codegen.cpu.blocks.threads import BLOCK_DECOMPOSITIONS
        from quadrants_codegen.cpu.rules import DECOMPOSITIONS

        return (*BLOCK_DECOMPOSITIONS, *DECOMPOSITIONS)

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        from quadrants_codegen.cpu.pipeline import compile_task

        return compile_task(task, lowering, self.processor)
