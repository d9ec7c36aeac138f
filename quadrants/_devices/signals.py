"""Postpones Python's signal handlers during calls into LLVM.

A handler can raise an exception, such as `KeyboardInterrupt`, between almost any two steps of the main thread. llvmlite
does not survive that: it may then free an object twice, free a module after its context, or keep its lock.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds enumerations, which make these calls 20 times slower.
import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SIGNALS = sorted(_signal.valid_signals())


def uninterrupted(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function, so that the handler of a signal that arrives while it runs is called once it has ended."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        # Only a handler that is written in Python can raise an exception, and only such a handler is callable.
        handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
        arrived: dict[int, FrameType | None] = {}
        is_running = False

        def stand_in(number: int, frame: FrameType | None) -> Any:
            """Postpones a signal while the function runs, and otherwise calls the real handler.

            The second case arises because one signal can arrive while the handler of another is being swapped.
            """
            return arrived.setdefault(number, frame) if is_running else handlers[number](number, frame)

        try:
            for number in handlers:
                _signal.signal(number, stand_in)
        except ValueError:  # This is not the main thread, which is the only one that runs handlers.
            handlers = {}
        try:
            is_running = True
            return function(*args, **kwargs)
        finally:
            is_running = False
            with ExitStack() as postponed:  # The stack calls every handler, even if one of them raises.
                for number, frame in arrived.items():
                    postponed.callback(handlers[number], number, frame)
                for number, handler in handlers.items():
                    _signal.signal(number, handler)

    return call
