"""The host's part in a call of a kernel that loops over cells.

The kernel repeats its own rounds (see `stages`), so one launch is enough unless its cells come to wait for the host.
They do that for tiles in the backlog of a SOURCE link, for another rank, or in a deadlock, which the host reports.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quadrants._pipe.faults import StoppedCell
from quadrants._pipe.links import Links, MirroredArray, Site
from quadrants._pipe.transport import Transport, WaitReason

STAGE, HAS_BEGUN = range(2)  # The entries of `HostDriver.progress`: the stage, and whether its cells have started.


class LocalPipe(NamedTuple):
    """This process's part of a pipe.

    Compiled kernels refer to this instead of the `GridPipe`, so they do not keep the pipe alive, and are freed with it.
    """

    links: Links
    transport: Transport
    timeout: float | None

    def matches(self, other: "LocalPipe") -> bool:
        """Returns whether two pipes have the same cells in this process, so that one loop can use both."""
        is_alone = self.transport.ranks == other.transport.ranks == 1
        same_grid = self.links.partition.grid == other.links.partition.grid
        return same_grid and (is_alone or self.transport is other.transport)


@dataclass
class PipeStage:
    """What the host knows of one loop over cells: the pipes that it uses, and its pushes and pops."""

    pipes: list[LocalPipe] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)

    def stops(self) -> list[StoppedCell]:
        return [stop for local in self.pipes for stop in local.links.stopped(self.sites)]

    def wait_for_resumable_cell(self) -> bool:
        """Waits until a cell can go on, and returns True. Returns False if the cells of all ranks have finished."""
        _, transport, timeout = self.pipes[0]
        while not any(links.can_resume() for links, _, _ in self.pipes):
            if not transport.wait(WaitReason(self.stops, timeout=timeout)):
                return False
        return True


class HostDriver:
    """Runs each call of a kernel that loops over cells, by launching the kernel as often as it takes.

    `progress` is shared with the kernel, and says at which stage the next launch begins. A launch that ends past the
    last stage has run the whole kernel. `has_tail` says whether code follows the last loop over cells, and `is_random`
    whether the kernel draws random numbers.
    """

    def __init__(self, stages: list[PipeStage], has_tail: bool, progress: MirroredArray, is_random: bool) -> None:
        self.stages, self.has_tail, self.is_random = stages, has_tail, is_random
        self.progress, self._progress_cells = progress, progress.host.data
        self.pipes = list(dict.fromkeys(local for stage in stages for local in stage.pipes))
        self.transports = sorted({local.transport for local in self.pipes}, key=id)
        mirrors = [progress, *(part for local in self.pipes for part in (local.links.counters, local.links.stops))]
        # Only the arrays on a GPU need to be uploaded and downloaded.
        self.copies = [mirror for mirror in mirrors if mirror.is_copy]

    def __call__(self, launch: Callable[[], Any], locked: int = 0) -> Any:
        """Runs the call with the lock of every transport held. `locked` counts the locks that are taken already."""
        if locked < len(self.transports):
            with self.transports[locked].lock:
                return self(launch, locked + 1)
        try:
            return self.run(launch)
        except BaseException as error:
            self.go_to(0)
            for transport in self.transports:
                transport.fail(error)
            raise

    def go_to(self, stage: int) -> None:
        """Makes the next launch begin at the top of a stage."""
        self._progress_cells[STAGE], self._progress_cells[HAS_BEGUN] = stage, False

    def run(self, launch: Callable[[], Any]) -> Any:
        """Launches until the kernel has finished, and returns the last launch's result.

        If `launch` declines by returning NotImplemented, so does this. A call with another `launch` then goes on from
        the same point.
        """
        while (result := self.exchange(launch)) is not NotImplemented:
            number = self._progress_cells[STAGE]
            if number < len(self.stages):
                if self.stages[number].wait_for_resumable_cell():
                    continue
                if number + 1 < len(self.stages) or self.has_tail:
                    self.go_to(number + 1)
                    continue
            self.go_to(0)
            break
        return result

    def exchange(self, launch: Callable[[], Any]) -> Any:
        """Feeds and uploads the links, launches the kernel once, and sends the links' changes to other ranks."""
        for links, _, _ in self.pipes:
            links.refill()
        for mirror in self.copies:
            mirror.upload()
        result = launch()
        for mirror in self.copies:
            mirror.download()
        for links, transport, _ in self.pipes:
            transport.send(links)
            links.refill()
        return result
