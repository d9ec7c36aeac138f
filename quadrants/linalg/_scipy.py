"""Imports SciPy when a sparse matrix first needs it, since SciPy is optional and slow to import."""

import functools
import importlib
from typing import Any


@functools.cache
def scipy(name: str) -> Any:
    """Returns the module `scipy.<name>`, or raises an ImportError that says how to install SciPy."""
    try:
        return importlib.import_module(f"scipy.{name}")
    except ImportError as error:
        raise ImportError(
            f"Sparse matrices need SciPy, which cannot be imported ({error}). Install the extra "
            "quadrants-jit[linalg], or run `pip install scipy`."
        ) from None
