"""Hooks into the runtime: for a program that embeds it, as Genesis does, and for automatic differentiation."""

import warnings
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Protocol

from quadrants import _progress
from quadrants_codegen.ir.attributes import Position


class Listener(Protocol):
    def before_use(self) -> None:
        """Called before a kernel is translated or launched, and before Python touches the elements of a field."""

    def after_reset(self) -> None:
        """Called when `qd.reset` or `qd.init` has freed all storage."""

    def log(self, level: str, text: str) -> bool:
        """Offers a message at one of `LOG_LEVELS`. Returns whether the listener has taken it."""


listener: Listener | None = None


class Interceptor(Protocol):
    """Inside a `qd.ad.Tape` or a `qd.ad.FwdMode`, it is told of all that changes storage."""

    def launch(self, specialisation: Any, bound: Any) -> Any:
        """Stands in for a kernel's launch."""

    def before_read(self, container: object, key: Hashable) -> None:
        """Python is about to read an element of storage, or an entry or a member of one. None stands for all."""

    def assign(self, container: object, key: Hashable, store: Callable[[], None]) -> None:
        """Python assigns to such an item, which `store` carries out."""

    def before_write(self, storage: Any, index: tuple[int, ...]) -> None:
        """Python is about to write the cells whose physical indices begin with `index`."""

    def copy(self, target: Any, source: Any) -> bool:
        """May stand in for `copy_from`, and says whether it has."""


interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
intercepting: list[Interceptor] = []  # Those of all threads. To test this takes less time than to get the variable.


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
    return listener is not None and listener.log(level, text)


def warn(text: str, category: type[Warning], stacklevel: int) -> None:
    """Gives a warning to the listener, or else to Python's `warnings`. `stacklevel` counts from the caller."""
    _progress.erase()
    if not log("warn", text):
        warnings.warn(text, category, stacklevel + 1)


def warn_at(position: Position | None, text: str, category: type[Warning], module: str = "") -> None:
    """Like `warn`, for a place in a kernel's source. Python hides deprecations unless `module` is `__main__`."""
    _progress.erase()
    file, line = (position.file, position.line) if position else ("", 0)
    if not log("warn", f"{file}:{line}: {text}"):
        warnings.warn_explicit(text, category, file, line, module or file.removesuffix(".py"))
