"""Lets dumps and the profiler see each compilation and each launch. While there is an observer, none is native."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from quadrants._devices.base import Array, Device
from quadrants._frontend.inputs import Translation


class ObservedLaunch(NamedTuple):
    translation: Translation
    device: Device
    scalars: Sequence[int]  # The bits of each of the kernel's scalars.
    arrays: Sequence[Array]  # One for each of its buffers.
    written: Sequence[bool]
    arguments: Sequence[Any]
    task_id: int


class Observer:
    """Each method gives a context that surrounds the event. A GPU may still be running when a launch's context ends."""

    is_innermost = False  # For one that measures time, and must not measure the others'.

    def compiling(self, translation: Translation | None, name: str) -> AbstractContextManager[object]:
        """Without a translation it is the frontend that runs, and with one, the backend."""
        return contextlib.nullcontext()

    def launching(self, launch: ObservedLaunch) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


active: tuple[Observer, ...] = ()
is_watching = ContextVar("is_watching", default=True)  # Not for a launch that stands in for a copy on the host.
task_ids = itertools.count()  # Numbers the launches since there last was no observer.


def add(observer: Observer) -> None:
    global active, task_ids
    task_ids = task_ids if active else itertools.count()
    active = (*active, observer) if observer.is_innermost else (observer, *active)


def remove(observer: Observer) -> None:
    global active
    active = tuple(other for other in active if other is not observer)


@contextlib.contextmanager
def _all(contexts: Iterator[AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def compiling(translation: Translation | None, name: str) -> AbstractContextManager[None]:
    return _all(observer.compiling(translation, name) for observer in active)


def launching(launch: ObservedLaunch) -> AbstractContextManager[None]:
    return _all(observer.launching(launch) for observer in active)
