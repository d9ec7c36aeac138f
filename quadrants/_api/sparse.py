"""The functions of sparse nodes that return a number."""

from quadrants._sparse.functions import append, is_active, length

__all__ = ["append", "is_active", "length"]
