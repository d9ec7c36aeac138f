"""The CUDA target, with signal handlers postponed during its calls into LLVM."""

from quadrants._devices.signals import uninterrupted
from quadrants_codegen.cuda.target import CudaTarget
from quadrants_codegen.gpu.grid import Grid
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.target import Lowering


class UninterruptedCudaTarget(CudaTarget):
    """A CUDA target that Ctrl-C cannot interrupt inside LLVM. `_devices/signals.py` says why that is needed."""

    @uninterrupted
    def emit(self, task: Kernel, grid: Grid, lowering: Lowering) -> str:
        """Emits a task's PTX. This is the only step of the target that calls LLVM."""
        return super().emit(task, grid, lowering)
