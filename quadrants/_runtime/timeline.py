"""The observer behind `qd.profiler`, which records when each compilation and each launch began and ended."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from quadrants._frontend.inputs import Translation
from quadrants._runtime import observers


@dataclass(slots=True)
class TimeSpan:
    """One timed event: a kernel's translation, its compilation or its launch."""

    kernel: str
    phase: str  # "translate", "compile" or "launch"
    begin: float  # In seconds since qd.init.
    seconds: float
    thread: int
    task_id: int | None = None  # A compilation has the id of the launch that caused it, if that launch took place.


class Timeline(observers.Observer):
    """Collects the spans of one session. It waits for the device before and after each launch, to time a GPU too.

    Each thread keeps its latest compilations in `_local.waiting`, until its next launch gives them a task id.
    """

    is_innermost = True

    def __init__(self) -> None:
        self.compilations: list[TimeSpan] = []
        self.launches: list[TimeSpan] = []
        self._origin, self._local = time.perf_counter(), threading.local()

    @contextlib.contextmanager
    def _timed(self, spans: list[TimeSpan], kernel: str, phase: str) -> Iterator[TimeSpan]:
        span = TimeSpan(kernel, phase, 0.0, 0.0, threading.get_native_id())
        span.begin = time.perf_counter() - self._origin
        try:
            yield span
        finally:
            span.seconds = time.perf_counter() - self._origin - span.begin
            spans.append(span)

    @contextlib.contextmanager
    def compiling(self, translation: Translation | None, name: str) -> Iterator[None]:
        # A compilation keeps the translation before it waiting. A translation begins a new call, so it keeps nothing.
        earlier = vars(self._local).pop("waiting", []) if translation else []
        with self._timed(self.compilations, name, "compile" if translation else "translate") as span:
            yield
        self._local.waiting = [*earlier, span]

    @contextlib.contextmanager
    def launching(self, launch: observers.ObservedLaunch) -> Iterator[None]:
        name = launch.translation.kernel.name
        for span in vars(self._local).pop("waiting", ()):
            span.task_id = launch.task_id if span.kernel == name else None
        launch.device.sync()
        with self._timed(self.launches, name, "launch") as span:
            span.task_id = launch.task_id
            yield
            launch.device.sync()

    def _release(self) -> None:
        observers.remove(self)
