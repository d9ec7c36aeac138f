"""What joins a pipe's links to those in other processes. Kernels know nothing of it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from quadrants._pipe.faults import StoppedCell, diagnose
from quadrants._pipe.links import Links


class WaitReason(NamedTuple):
    """Why this process cannot go on by itself."""

    stops: Callable[[], list[StoppedCell]]  # None of them, if its cells have finished.
    peer: int | None = None  # For a push or a pop from Python, the one rank on which it depends.
    timeout: float | None = None


class Transport(ABC):
    rank, ranks = 0, 1

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Held for a whole launch, push or pop.

    @abstractmethod
    def attach(self, make: Callable[[], Links]) -> Links:
        """Makes the links of a new pipe. If that fails in one process, it raises in all."""

    @abstractmethod
    def send(self, links: Links) -> None:
        """Passes on `links.news()`, without waiting."""

    @abstractmethod
    def wait(self, reason: WaitReason) -> bool:
        """True once some link has heard news, and False once the cells of all processes have finished.

        Raises `GridPipeError`, with the pipe emptied, if neither will ever happen.
        """

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Empties the pipe, and makes sure that no other process goes on waiting for this one."""

    def abandon(self, error: BaseException) -> None:
        """As `fail`, for an error that has done no harm to the pipe in this process."""
        self.fail(error)


class LocalTransport(Transport):
    """All cells are in this process, so when none can move, none ever will."""

    def attach(self, make: Callable[[], Links]) -> Links:
        self._links = make()
        return self._links

    def send(self, links: Links) -> None:
        """No link leaves the process."""

    def wait(self, reason: WaitReason) -> bool:
        if error := diagnose(reason.stops(), {}):
            self.fail(error)
            raise error
        return False

    def fail(self, error: BaseException) -> None:
        self._links.empty()

    def abandon(self, error: BaseException) -> None:
        """Nobody else is waiting."""
