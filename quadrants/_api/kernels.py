"""The decorator `kernel`, and the functions that a kernel's loops iterate over."""

from quadrants._lang.iteration import grouped, ndrange, static
from quadrants._runtime.kernel import kernel

__all__ = ["grouped", "kernel", "ndrange", "static"]
