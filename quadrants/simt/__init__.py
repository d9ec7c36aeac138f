"""Cooperation between threads: blocks with shared memory, subgroups, register tiles and memory fences.

The name stands for "single instruction, multiple threads", which is how a GPU runs. It all works on every backend.
"""

from quadrants.simt import block, grid, subgroup, warp
from quadrants.simt._register_tiles import Tile16x16, Tile32x32

__all__ = ["Tile16x16", "Tile32x32", "block", "grid", "subgroup", "warp"]
