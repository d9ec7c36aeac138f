"""Observers, through which dumps and the profiler see each compilation and each launch.

While any observer is active, every launch goes through the Python executor.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from quadrants._devices.base import Array, Device
from quadrants._frontend.inputs import Translation


class ObservedLaunch(NamedTuple):
    """What an observer is told about one launch."""

    translation: Translation
    device: Device
    scalars: Sequence[int]  # The bits of each of the kernel's scalars.
    arrays: Sequence[Array]  # The array for each of the kernel's buffers.
    written: Sequence[bool]
    arguments: Sequence[Any]
    task_id: int


class Observer:
    """The base class of observers. Each method returns a context manager that surrounds the event.

    A GPU may still be running the kernel when the context of its launch ends.
    """

    is_innermost = False  # An observer that measures time sets this, so that it does not measure the other observers.

    def compiling(self, translation: Translation | None, name: str) -> AbstractContextManager[object]:
        """Surrounds the frontend's work on the kernel `name` if `translation` is None, and otherwise the backend's."""
        return contextlib.nullcontext()

    def launching(self, launch: ObservedLaunch) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


active: tuple[Observer, ...] = ()
# This is false during a launch that the runtime makes for itself, such as a copy, which observers must not see.
is_watching = ContextVar("is_watching", default=True)
# This numbers the observed launches. It restarts when an observer is added while there is no other.
task_ids = itertools.count()


def add(observer: Observer) -> None:
    global active, task_ids
    task_ids = task_ids if active else itertools.count()
    active = (*active, observer) if observer.is_innermost else (observer, *active)


def remove(observer: Observer) -> None:
    global active
    active = tuple(other for other in active if other is not observer)


@contextlib.contextmanager
def _all(contexts: Iterator[AbstractContextManager[object]]) -> Iterator[None]:
    """Enters each of `contexts` in turn, so that the last one is innermost."""
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def compiling(translation: Translation | None, name: str) -> AbstractContextManager[None]:
    return _all(observer.compiling(translation, name) for observer in active)


def launching(launch: ObservedLaunch) -> AbstractContextManager[None]:
    return _all(observer.launching(launch) for observer in active)
