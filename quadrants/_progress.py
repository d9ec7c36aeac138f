"""Shows on a terminal which kernel is being compiled, once compiling has kept the program waiting.

A thread draws the line, since the compiling thread may be inside LLVM for seconds. That thread lives only as long as
one compile, and writes straight to the file descriptor, so that a forked child inherits no lock from it.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

DELAY = 1.0  # The line appears after this many seconds of compiling.
_LONGEST_GAP = 1.0  # Compilations that are at most this many seconds apart count as one wait.
# The line is redrawn at this interval, in seconds.
_PERIOD = 0.25

# The line is drawn where the cursor is, without wrapping, and the cursor then returns. So it spares an unfinished line
# of the program's own, and it can be erased however narrow the terminal is.
_ERASE = "\x1b[K"
_DRAW = f"\x1b7\x1b[?7l{{}}{_ERASE}\x1b[?7h\x1b8"


class _StatusLine:
    """The state of the line. There is one for the process, since only one thread compiles at a time."""

    is_open = False  # Whether `shown` is running a function.
    drawn_on: int | None = None  # The file descriptor, while the line is on the screen.
    waited = 0.0  # The seconds that were spent in the compilations just before this one.
    # The time at which the last compilation ended.
    last_end = -_LONGEST_GAP


def shown(name: str, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls a function that compiles the kernel `name`, and shows the progress line meanwhile.

    The caller holds the compiler's lock.
    """
    if _StatusLine.is_open or (terminal := _terminal()) is None:
        return function(*args, **kwargs)
    running = threading.Lock()  # The painter draws until this is released.
    running.acquire()
    painter = threading.Thread(target=_paint, args=(terminal, name, running), name="quadrants-progress", daemon=True)
    try:
        _StatusLine.is_open = True
        painter.start()
        return function(*args, **kwargs)
    finally:
        # Ctrl-C cannot strike before the next two statements are done, and then the painter erases the line whatever
        # happens in this thread.
        _StatusLine.is_open = False
        running.release()
        if painter.is_alive():
            painter.join()


def erase() -> None:
    """Erases the line to make way for other output. The line comes back if compiling goes on."""
    terminal, _StatusLine.drawn_on = _StatusLine.drawn_on, None
    if terminal is not None:
        _write(terminal, _ERASE)


def _terminal() -> int | None:
    """Returns the file descriptor of stderr, or None if no line can be drawn.

    That includes the time when Python exits, since no thread can start then.
    """
    with contextlib.suppress(AttributeError, OSError, ValueError):  # A program may have replaced or closed stderr.
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and threading.main_thread().is_alive():
            return sys.stderr.fileno()
    return None


def _paint(terminal: int, name: str, running: "threading.Lock") -> None:
    """Redraws the line until `running` is released, and then erases it. This runs on a thread of its own."""
    start = time.monotonic()
    earlier = _StatusLine.waited if start - _StatusLine.last_end <= _LONGEST_GAP else 0.0
    pause = max(0.0, DELAY - earlier)
    while not running.acquire(timeout=pause):
        _write(terminal, _DRAW.format(f"Compiling the kernel {name} ({earlier + time.monotonic() - start:.0f} s)"))
        _StatusLine.drawn_on, pause = terminal, _PERIOD
    erase()
    _StatusLine.last_end = time.monotonic()
    _StatusLine.waited = earlier + _StatusLine.last_end - start


def _write(terminal: int, text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have been closed, which is no reason to stop compiling.
        os.write(terminal, text.encode(errors="replace"))
