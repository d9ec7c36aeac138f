"""The host's part in a call of a kernel with cells.

The kernel repeats its own rounds, so one launch is enough unless its cells come to wait for the host: for tiles that
were fed beyond a ring's slots, for another rank, or for the report of a deadlock.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quadrants._pipe.faults import StoppedCell
from quadrants._pipe.links import Links, MirroredArray, Site
from quadrants._pipe.transport import Transport, WaitReason

STAGE, HAS_BEGUN = range(2)  # The cells of `HostDriver.progress`.


class LocalPipe(NamedTuple):
    """This process's part of a pipe. Kernels hold this rather than the pipe, whose death then frees them."""

    links: Links
    transport: Transport
    timeout: float | None

    def matches(self, other: "LocalPipe") -> bool:
        """Whether both have the same cells in this process."""
        is_alone = self.transport.ranks == other.transport.ranks == 1
        same_grid = self.links.partition.grid == other.links.partition.grid
        return same_grid and (is_alone or self.transport is other.transport)


@dataclass
class PipeStage:
    pipes: list[LocalPipe] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)

    def stops(self) -> list[StoppedCell]:
        return [stop for local in self.pipes for stop in local.links.stopped(self.sites)]

    def wait_for_resumable_cell(self) -> bool:
        """Waits until a cell can go on. False means that the cells of all ranks have finished."""
        _, transport, timeout = self.pipes[0]
        while not any(links.can_resume() for links, _, _ in self.pipes):
            if not transport.wait(WaitReason(self.stops, timeout=timeout)):
                return False
        return True


class HostDriver:
    """`progress` says where the next launch begins. A launch that ends past the last stage has run the whole kernel."""

    def __init__(self, stages: list[PipeStage], has_tail: bool, progress: MirroredArray, is_random: bool) -> None:
        self.stages, self.has_tail, self.is_random = stages, has_tail, is_random
        self.progress, self._progress_cells = progress, progress.host.data
        self.pipes = list(dict.fromkeys(local for stage in stages for local in stage.pipes))
        self.transports = sorted({local.transport for local in self.pipes}, key=id)
        mirrors = [progress, *(part for local in self.pipes for part in (local.links.counters, local.links.stops))]
        self.copies = [mirror for mirror in mirrors if mirror.is_copy]

    def __call__(self, launch: Callable[[], Any], locked: int = 0) -> Any:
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
        self._progress_cells[STAGE], self._progress_cells[HAS_BEGUN] = stage, False

    def run(self, launch: Callable[[], Any]) -> Any:
        """If `launch` declines with NotImplemented, a call with another one goes on from the same place."""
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
