"""Optional callbacks, through which higher layers watch or take over what the lower layers do.

The *listener* belongs to a program that embeds the runtime, as Genesis does. The *interceptor* is the tape or the
forward mode that is active in this thread. The lower layers work without either, unlike the calls in `_services.py`.
This module also issues the runtime's warnings, since the listener may take them.
"""

import warnings
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Protocol

from quadrants import _progress
from quadrants_codegen.ir.attributes import Position


class Listener(Protocol):
    """The callbacks of a program that embeds the runtime. `_genesis` installs one as `listener`."""

    def before_use(self) -> None:
        """Called before a kernel is translated or launched, and before Python touches the elements of a field."""

    def after_reset(self) -> None:
        """Called when `qd.reset` or `qd.init` has freed all storage."""

    def log(self, level: str, text: str) -> bool:
        """Receives a message at one of `LOG_LEVELS`, and returns whether it has taken the message."""


listener: Listener | None = None


class Interceptor(Protocol):
    """The callbacks of a `qd.ad.Tape` or a `qd.ad.FwdMode`, which must know of every launch and access to storage."""

    def launch(self, specialisation: Any, bound: Any) -> Any:
        """Is called in place of a kernel's launch, and returns the kernel's result."""

    def before_read(self, container: object, key: Hashable) -> None:
        """Is called before Python reads the element, entry or member `key`, or all of them if `key` is None."""

    def assign(self, container: object, key: Hashable, store: Callable[[], None]) -> None:
        """Is called in place of an assignment to an element, an entry or a member. `store` does that assignment."""

    def before_write(self, storage: Any, index: tuple[int, ...]) -> None:
        """Is called before Python writes the cells whose physical indices begin with `index`."""

    def copy(self, target: Any, source: Any) -> bool:
        """May do the work of `copy_from`, and returns whether it has."""


interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
# The interceptors of all threads. Hot paths test this list first, which is quicker than reading `interceptor`.
intercepting: list[Interceptor] = []


def before_read(container: object, key: Hashable) -> None:
    if found := interceptor.get():
        found.before_read(container, key)


def assign(container: object, key: Hashable, store: Callable[[], None]) -> None:
    if found := interceptor.get():
        found.assign(container, key, store)
    else:
        store()


def before_use() -> None:
    if listener:
        listener.before_use()


def log(level: str, text: str) -> bool:
    """Offers a message to the listener, and returns whether there is one that has taken it."""
    return listener is not None and listener.log(level, text)


def warn(text: str, category: type[Warning], stacklevel: int) -> None:
    """Gives a warning to the listener, or else to Python's `warnings`. `stacklevel` counts from the caller."""
    _progress.erase()
    if not log("warn", text):
        warnings.warn(text, category, stacklevel + 1)


def warn_at(position: Position | None, text: str, category: type[Warning], module: str = "") -> None:
    """Gives a warning as `warn` does, but for a position in a kernel's source.

    Python hides a deprecation warning unless `module` is `__main__`.
    """
    _progress.erase()
    file, line = (position.file, position.line) if position else ("", 0)
    if not log("warn", f"{file}:{line}: {text}"):
        warnings.warn_explicit(text, category, file, line, module or file.removesuffix(".py"))
