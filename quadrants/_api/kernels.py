"""The decorator of kernels, and what their loops run over."""

from quadrants._lang.iteration import grouped, ndrange, static
from quadrants._runtime.kernel import kernel

__all__ = ["grouped", "kernel", "ndrange", "static"]
