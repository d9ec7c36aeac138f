"""Microscaling (MX) formats: floats of 4 or 8 bits, in which each 32 along an axis share one power-of-two scale."""

from quadrants.mx._tensors import dequantize, quantize

__all__ = ["dequantize", "quantize"]
