"""Quantised types, which take a few bits of a word. Only fields hold them."""

from quadrants._quant.types import fixed, float, int

__all__ = ["fixed", "float", "int"]
