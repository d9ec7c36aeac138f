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

DELAY = 1.0  # Seconds of compiling before the line appears.
_LONGEST_GAP = 1.0  # Compiles with at most so many seconds between them count as one wait.
_PERIOD = 0.25

# The line is drawn where the cursor is, without wrapping, and the cursor then returns. So it spares an unfinished line
# of the program's own, and it can be erased however narrow the terminal is.
_ERASE = "\x1b[K"
_DRAW = f"\x1b7\x1b[?7l{{}}{_ERASE}\x1b[?7h\x1b8"


class _StatusLine:
    """The state is that of the process, since one thread compiles at a time."""

    is_open = False  # Whether `shown` is running a function.
    drawn_on: int | None = None  # The file descriptor, while the line is on the screen.
    waited = 0.0  # Seconds, in the compiles that came just before this one.
    last_end = -_LONGEST_GAP


def shown(name: str, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls a function that compiles the kernel `name`. The caller holds the compiler's lock."""
    if _StatusLine.is_open or (terminal := _terminal()) is None:
        return function(*args, **kwargs)
    (running := threading.Lock()).acquire()
    painter = threading.Thread(target=_paint, args=(terminal, name, running), name="quadrants-progress", daemon=True)
    try:
        _StatusLine.is_open = True
        painter.start()
        return function(*args, **kwargs)
    finally:
        # Ctrl-C cannot strike before these two are done, and the painter then erases the line whatever happens here.
        _StatusLine.is_open = False
        running.release()
        if painter.is_alive():
            painter.join()


def erase() -> None:
    """Makes way for other output. The line comes back if the compile goes on."""
    terminal, _StatusLine.drawn_on = _StatusLine.drawn_on, None
    if terminal is not None:
        _write(terminal, _ERASE)


def _terminal() -> int | None:
    """The file descriptor of stderr, if a line can be drawn there. No thread can start while Python exits."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Programs replace stderr, and close it.
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and threading.main_thread().is_alive():
            return sys.stderr.fileno()
    return None


def _paint(terminal: int, name: str, running: "threading.Lock") -> None:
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
