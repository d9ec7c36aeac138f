"""The annotations of parameters that are not plain values."""

from quadrants._lang.annotations import NDArray, Template

ndarray, template = NDArray, Template

__all__ = ["NDArray", "Template", "ndarray", "template"]
