"""SciPy is an optional extra and slow to import, so it is imported when a sparse matrix first needs it."""

import functools
import importlib
from typing import Any


@functools.cache
def scipy(name: str) -> Any:
    """The module `scipy.<name>`."""
    try:
        return importlib.import_module(f"scipy.{name}")
    except ImportError as error:
        raise ImportError(
            f"Sparse matrices need SciPy, which cannot be imported ({error}). Install the extra "
            "quadrants-jit[linalg], or run `pip install scipy`."
        ) from None
