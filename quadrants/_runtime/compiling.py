"""What holds while a kernel compiles."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from quadrants import _progress
from quadrants._errors import QuadrantsUnsupportedError, locate
from quadrants_codegen.target import Unsupported

_P = ParamSpec("_P")
_T = TypeVar("_T")

_BACKEND_RECURSION = 12_000  # Enough for the stated limits on inlining and nesting. No user's code runs under it.

lock = threading.RLock()  # Held to start, end or compile.
background_lock = threading.RLock()  # Held to load the native executor, which never takes `lock`.
_held_for_fork = contextlib.ExitStack()


def _before_fork() -> None:
    """A child must inherit no lock from a thread that it does not have. Finalisers take llvmlite's outside ours."""
    lock.acquire()
    _held_for_fork.callback(lock.release)
    _held_for_fork.enter_context(background_lock)
    if llvm_lock := getattr(getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None), "_lock", None):
        _held_for_fork.enter_context(llvm_lock)


def _after_fork() -> None:
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def compiling(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function that compiles, which one thread does at a time.

    The garbage collector pauses meanwhile, since it would scan the growing IR again and again.

    This is not a context manager, because Ctrl-C can strike on entry to any Python function, `__exit__` included. It
    cannot strike before the first call of a built-in in a `finally` clause, so each thing to restore has its own.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with lock:
            limit, collects = sys.getrecursionlimit(), gc.isenabled()
            try:
                try:
                    gc.disable()
                    return function(*args, **kwargs)
                finally:
                    sys.setrecursionlimit(limit)  # The frontend and the backend both raise it.
            finally:
                if collects:
                    gc.enable()

    return call


def in_backend(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """As `compiling`, for a function that runs the passes and a target."""

    @compiling
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _BACKEND_RECURSION))
        try:
            return function(*args, **kwargs)
        except Unsupported as error:
            raise QuadrantsUnsupportedError(locate(error.position, str(error))) from None

    return call


@in_backend
def run_in_backend(function: Callable[[], _T], name: str) -> _T:
    """`name` is that of the kernel."""
    return _progress.shown(name, function)
