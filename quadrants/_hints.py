"""Upstream's hints to its compiler and its cache. We accept them, and none of them changes a result."""

from typing import Any, TypeVar

from quadrants import _hooks
from quadrants._runtime.kernel import Kernel

_T = TypeVar("_T")


def _ignored(name: str) -> Any:
    """Returns a function called `name` that takes any arguments and does nothing."""

    def hint(*args: Any) -> None:
        """Has no effect."""

    hint.__name__ = hint.__qualname__ = name
    return hint


block_local, cache_read_only, mesh_local = map(_ignored, ("block_local", "cache_read_only", "mesh_local"))


def assume_in_range(val: _T, base: Any, low: Any, high: Any) -> _T:
    """Returns `val` unchanged. The range is a hint for upstream's compiler, and has no effect here."""
    return val


def pure(fn: _T) -> _T:
    """Deprecated: use `@qd.kernel(fastcache=True)`."""
    _hooks.warn("@qd.pure is deprecated; use @qd.kernel(fastcache=True) instead.", DeprecationWarning, stacklevel=2)
    if isinstance(fn, Kernel):
        fn._definition.checks_purity = True
    return fn
