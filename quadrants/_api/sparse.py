"""The functions of sparse nodes that give a number."""

from quadrants._sparse.functions import append, is_active, length

__all__ = ["append", "is_active", "length"]
