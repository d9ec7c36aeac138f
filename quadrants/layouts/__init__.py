"""Layouts, which say where in memory a tensor keeps each element.

A layout never changes what indices, shapes and `to_numpy()` mean.
"""

from quadrants._storage.layouts import FieldLayout as FieldLayout  # Pickles look for it here.
from quadrants._storage.layouts import StorageLayout, StridedLayout
from quadrants.layouts._blocked import BlockedLayout
from quadrants.layouts._conversion import convert_layout
from quadrants.layouts._scales import BlackwellActMXScaleLayout, BlackwellMXScaleLayout, HopperMXScaleLayout

__all__ = [
    "BlackwellActMXScaleLayout",
    "BlackwellMXScaleLayout",
    "BlockedLayout",
    "HopperMXScaleLayout",
    "StorageLayout",
    "StridedLayout",
    "convert_layout",
]
