"""The CUDA target, which adds its rules, member masks and the PTX emitter to the shared GPU pipeline."""

from pathlib import Path

from quadrants_codegen.cuda.emitter import PtxEmitter
from quadrants_codegen.cuda.member_masks import WARP_SIZE, add_member_masks
from quadrants_codegen.cuda.ptx import PTX_VERSIONS, to_ptx
from quadrants_codegen.cuda.rules import DECOMPOSITIONS, RULES
from quadrants_codegen.gpu.frames import LARGEST_FRAME, move_large_frames
from quadrants_codegen.gpu.grid import Grid
from quadrants_codegen.gpu.target import GpuTarget
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.passes.exits import lower_exits
from quadrants_codegen.passes.legalize import legalize
from quadrants_codegen.target import Lowering, Unsupported

OLDEST_CAPABILITY = min(PTX_VERSIONS)
MAX_PARAMETER_BYTES = 32764  # CUDA's limit on the parameters of a kernel.


class CudaTarget(GpuTarget):
    """Compiles tasks to PTX for one compute capability.

    A GPU that is newer than LLVM gets PTX for the newest capability that LLVM knows. Its driver compiles that too.
    """

    name = "cuda"
    decompositions = DECOMPOSITIONS
    subgroup_size = WARP_SIZE
    local_bytes = LARGEST_FRAME
    kernel_passes = (*GpuTarget.kernel_passes, move_large_frames)
    legalizing_passes = (legalize, add_member_masks, lower_exits)

    def __init__(self, capability: int = 75, libdevice: Path | None = None) -> None:
        self.capability = max(known for known in PTX_VERSIONS if known <= capability)
        self.libdevice = libdevice
        self.features = {f"sm_{known}" for known in PTX_VERSIONS if known <= capability}
        self.rules = {key: rule for key, rule in RULES.items() if not rule.needs or rule.needs in self.features}

    def emit(self, task: Kernel, grid: Grid, lowering: Lowering) -> str:
        if (size := 8 * len(lowering.words)) > MAX_PARAMETER_BYTES:
            raise Unsupported(
                f"this kernel's arguments and arrays take {size:,} bytes to describe, but cuda allows "
                f"{MAX_PARAMETER_BYTES:,}. Split the kernel, or gather its scalars in an array."
            )
        emitter = PtxEmitter(task, grid.block_dim, lowering)
        return to_ptx(emitter.module(), emitter.declarations, self.capability, self.libdevice)
