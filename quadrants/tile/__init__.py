"""Tiles: small arrays of fixed shape inside a kernel, with operations like NumPy's.

Each thread has its own tiles. They are compiled to local arrays and loops, so they work on every backend.
"""

from quadrants.tile._arrays import load, store
from quadrants.tile._constructors import ci, full, where, zeros
from quadrants.tile._gather import gather
from quadrants.tile._sorting import merge, sort, sort32, topk
from quadrants.tile._value import Tile, matmul

arange = ci
sum, prod, min, max, any, all = Tile.sum, Tile.prod, Tile.min, Tile.max, Tile.any, Tile.all

__all__ = [
    "Tile", "all", "any", "arange", "ci", "full", "gather", "load", "matmul", "max", "merge", "min", "prod", "sort",
    "sort32", "store", "sum", "topk", "where", "zeros",
]  # fmt: skip
