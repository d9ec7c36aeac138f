"""The base class of the GPU targets, with the pipeline of passes that they share."""

from abc import abstractmethod

from quadrants_codegen.gpu.aggregation import aggregate_atomics
from quadrants_codegen.gpu.grid import Grid, check_memory, plan_grid
from quadrants_codegen.gpu.parallel import lower_parallel
from quadrants_codegen.gpu.prints import DROPPED, LOG, RESERVED, lower_prints
from quadrants_codegen.gpu.privatisation import privatise_in_shared
from quadrants_codegen.gpu.reductions import lower_lane_reductions, reduce_in_blocks
from quadrants_codegen.gpu.results import accumulate_in_results
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.passes.atomics import relax_atomics
from quadrants_codegen.passes.exits import lower_exits
from quadrants_codegen.passes.failures import lower_failures, lower_reports
from quadrants_codegen.passes.layouts import lower_layouts, split_constants
from quadrants_codegen.passes.legalize import legalize
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Code, Lowering, Pass, Target


class GpuTarget(Target):
    """A target that runs each task on a grid of blocks. A subclass supplies the rules and the emitter.

    Besides the IR's own ops, the rules must cover `thread`, `block_index` and `block_count`.
    """

    queues_tasks = True
    print_buffers = (RESERVED, DROPPED, LOG)
    local_bytes: int  # The limit on the local arrays of one thread.
    kernel_passes: tuple[Pass, ...] = (accumulate_in_results,)
    legalizing_passes: tuple[Pass, ...] = (legalize,)  # A subclass may add its own passes around `legalize`.

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        """Lowers one task and emits its code.

        The grid is planned between two runs of passes, since the second adds shuffles and volatile loads that
        `plan_grid` would take for communication between iterations.
        """
        task = lowering.run(
            task, relax_atomics, reduce_in_blocks, privatise_in_shared, lower_failures, lower_reports, lower_exits
        )
        grid = plan_grid(task.body, lowering)
        task = lowering.run(
            task,
            aggregate_atomics,
            lower_prints,
            lower_lane_reductions,
            lower_parallel,
            lower_exits,  # `lower_parallel` may have made labelled regions again.
            lower_layouts,
            split_constants,
            *self.legalizing_passes,
            simplify,
        )
        check_memory(task.body, Space.SHARED, self.shared_bytes, self.name)
        check_memory(task.body, Space.LOCAL, self.local_bytes, self.name)
        return Code(self.emit(task, grid, lowering), lowering, grid)

    @abstractmethod
    def emit(self, task: Kernel, grid: Grid, lowering: Lowering) -> str:
        """Returns the code of a task: one entry point, whose only parameter is the task's words or their address."""
