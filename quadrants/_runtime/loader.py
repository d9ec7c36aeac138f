"""Loads the native executor of launch plans, once for the process, from the disk cache or else by compiling it."""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from quadrants._devices.cache import DiskCache
from quadrants._devices.signals import uninterrupted
from quadrants._runtime.compiling import background_lock
from quadrants._runtime.specialisation import Specialisation
from quadrants._session import Session

# A launcher is the native executor, bound to one plan. It takes a call's arguments and returns the kernel's result, or
# NotImplemented if it leaves the call to the Python executor.
Launcher = Callable[[tuple[Any, ...]], Any]

_LONG_COMPILE_SECONDS = 0.5  # This is several times the executor's own compile time, so that compiling it adds little.

# `load` sets this function. Until then, every launch goes through the Python executor.
make_launcher: Callable[[Specialisation], Launcher] | None = None
# Whether a loading thread has ever been started, and whether the interpreter has begun to exit.
_has_thread = _is_exiting = False
_first_launch_seconds = 0.0  # The time that the process has spent on launches that had to compile.


@contextlib.contextmanager
def load_in_background(session: Session) -> Iterator[None]:
    """Surrounds a launch that has to compile, and adds up the time that such launches take.

    Once that time is long, a thread loads the executor while the next kernel compiles.
    """
    global _first_launch_seconds, _has_thread
    is_wanted = not (make_launcher or _has_thread) and session.device.has_launch_stubs
    # No thread may start once the main thread has ended.
    if is_wanted and _first_launch_seconds >= _LONG_COMPILE_SECONDS and threading.main_thread().is_alive():
        _has_thread = True
        # If the system has no thread to spare, a later launch loads the executor.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=load, args=(session.cache,), name="quadrants-loader", daemon=True).start()
    began = time.perf_counter()
    yield
    _first_launch_seconds += time.perf_counter() - began


def load(cache: DiskCache) -> None:
    """Loads the executor and sets `make_launcher`, unless this interpreter lays out its objects in an unknown way."""
    global make_launcher
    with background_lock:
        if make_launcher or _is_exiting:
            return
        # These imports would slow down the start of every program.
        from quadrants._devices.cpu import jit
        from quadrants._devices.launcher import records
        from quadrants._runtime import native

        def compile() -> bytes:
            from quadrants._devices.launcher import executor

            return jit.compile(executor.source(jit.host()))

        if not records.objects_look_as_expected():
            return
        library = jit.link(cache.fetch(f"executor for {jit.identity()}, {sys.version}", compile), ["launch"])
        library.detach()
        bind = records.launcher_maker(library["launch"])
        make_launcher = lambda specialisation: bind(native.encode(specialisation))  # noqa: E731


@atexit.register
def _wait_for_thread() -> None:
    """Waits at exit for the loading thread. The process would crash if LLVM's destructors ran while it was in LLVM."""
    global _is_exiting
    _is_exiting = True
    if _has_thread:
        uninterrupted(_pass_through_lock)()


def _pass_through_lock() -> None:
    with background_lock:
        pass
