"""Threads that cooperate: blocks with shared memory, subgroups, register tiles and fences. All backends have them."""

from quadrants.simt import block, grid, subgroup, warp
from quadrants.simt._register_tiles import Tile16x16, Tile32x32

__all__ = ["Tile16x16", "Tile32x32", "block", "grid", "subgroup", "warp"]
