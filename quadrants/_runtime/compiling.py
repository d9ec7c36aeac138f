"""The compiler's lock, and the decorators that every function which compiles a kernel runs under.

The decorators let one thread compile at a time, pause the garbage collector, and restore the recursion limit
afterwards. This module also makes a `fork` wait until no thread is compiling.
"""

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

# This depth is enough for the documented limits on inlining and nesting. No user's code runs under this limit.
_BACKEND_RECURSION = 12_000

lock = threading.RLock()  # A thread holds this lock to start or end a session, and to compile.
# A thread holds this lock to load the native executor, and it never takes `lock` meanwhile.
background_lock = threading.RLock()
_held_for_fork = contextlib.ExitStack()


def _before_fork() -> None:
    """Takes every lock that compiling uses, so that a child does not inherit one from a thread that the child lacks.

    llvmlite's lock is among them, because finalisers take it without holding ours.
    """
    lock.acquire()
    _held_for_fork.callback(lock.release)
    _held_for_fork.enter_context(background_lock)
    llvm_library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    if llvm_lock := getattr(llvm_library, "_lock", None):
        _held_for_fork.enter_context(llvm_lock)


def _after_fork() -> None:
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def compiling(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function that compiles, so that it runs under the compiler's lock with the garbage collector paused.

    The collector is paused because it would scan the growing IR again and again.

    This is not a context manager, because Ctrl-C can strike on entry to any Python function, `__exit__` included.
    Ctrl-C cannot strike before the first call of a built-in in a `finally` clause, so each setting that must be
    restored has a `finally` clause of its own.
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
                    sys.setrecursionlimit(limit)  # The frontend and the backend both raise this limit.
            finally:
                if collects:
                    gc.enable()

    return call


def in_backend(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function that runs the passes and a target.

    Beyond what `compiling` does, it raises the recursion limit, and turns a target's `Unsupported` into an error that
    points at the user's source.
    """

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
    """Calls `function` under `in_backend`, and shows the progress line for the kernel `name` if the call is slow."""
    return _progress.shown(name, function)
