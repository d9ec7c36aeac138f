"""The memory fence for a grid, which is all the blocks of one parallel loop."""

from quadrants.simt._support import deprecated, fence
from quadrants_codegen.ir import ops

__all__ = ["mem_fence", "memfence"]


def mem_fence() -> None:
    """Orders this thread's memory accesses, so that all threads see the earlier ones happen before the later ones.

    It does not wait for other threads.
    """
    fence("qd.simt.grid.mem_fence", ops.GRID_FENCE)


def memfence() -> None:
    """Deprecated: use `mem_fence`, which does the same."""
    deprecated("grid.memfence", "grid.mem_fence")
    mem_fence()
