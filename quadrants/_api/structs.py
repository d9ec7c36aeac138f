"""Structs and their types."""

from quadrants._lang.struct import Struct, dataclass, struct

__all__ = ["Struct", "dataclass", "struct"]
