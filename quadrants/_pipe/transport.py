"""The interface that connects a pipe's links to those in other processes, and its version for a single process.

Kernels see only the rings in their own process, so they know nothing of the transport.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from quadrants._pipe.faults import StoppedCell, diagnose
from quadrants._pipe.links import Links


class WaitReason(NamedTuple):
    """The reason why this process cannot go on by itself."""

    stops: Callable[[], list[StoppedCell]]  # It lists the waiting cells. The list is empty if all have finished.
    peer: int | None = None  # For a push or a pop from Python, the one rank on which it depends.
    timeout: float | None = None


class Transport(ABC):
    """Carries tiles and counters between the processes of a pipe, and detects when no cell can ever go on."""

    rank, ranks = 0, 1

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Held for a whole launch, push or pop.

    @abstractmethod
    def attach(self, make: Callable[[], Links]) -> Links:
        """Calls `make` to create the links of a new pipe. If that fails in one process, this raises in all of them."""

    @abstractmethod
    def send(self, links: Links) -> None:
        """Sends `links.outgoing()` to the other processes, without waiting."""

    @abstractmethod
    def wait(self, reason: WaitReason) -> bool:
        """Returns True once some link has received data, or False once the cells of all processes have finished.

        If neither will ever happen, it empties the pipe and raises `GridPipeError`.
        """

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Empties the pipe, and makes sure that no other process goes on waiting for this one."""

    def abandon(self, error: BaseException) -> None:
        """Does the same as `fail`, for an error that has done no harm to the pipe in this process."""
        self.fail(error)


class LocalTransport(Transport):
    """The transport of a pipe whose cells are all in this process. When none of them can go on, none ever will."""

    def attach(self, make: Callable[[], Links]) -> Links:
        self._links = make()
        return self._links

    def send(self, links: Links) -> None:
        """Does nothing, since no link leaves the process."""

    def wait(self, reason: WaitReason) -> bool:
        if error := diagnose(reason.stops(), {}):
            self.fail(error)
            raise error
        return False

    def fail(self, error: BaseException) -> None:
        self._links.empty()

    def abandon(self, error: BaseException) -> None:
        """Does nothing, since no other process is waiting."""
