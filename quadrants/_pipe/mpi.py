"""The transport over MPI, with distributed detection of termination and of deadlocks.

All pipes on one communicator share one transport, so that it also detects a deadlock that spans several pipes.

Tiles and `free` counters go straight to their rank. A rank that cannot go on sends a *report* to rank 0, with the
number of messages that it has sent to and received from each other rank. Only a message can wake such a rank. So once
all ranks have reported and the counts agree, nothing will ever move, and rank 0 broadcasts the *verdict*: either all
cells have finished, or there is an error.

Each error starts a new *epoch*, with empty pipes, and each successful verdict starts a new *turn*. A message carries
both numbers. It is dropped if it comes from before an error, and held back if it has overtaken a verdict.
"""

import atexit
import contextlib
import functools
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from quadrants._pipe.faults import GridPipeError, StoppedCell, diagnose
from quadrants._pipe.links import Links
from quadrants._pipe.transport import Transport, WaitReason

_DATA, _FAILURE, _REPORT, _VERDICT = range(4)  # The kinds of message.
_COUNTED = (_DATA, _FAILURE)  # The kinds that termination detection counts.

# These times are in seconds.
_SPIN = 0.0001  # A wait polls without pause for this long, and then offers its core to other processes.
_SHORT_WAIT = 0.002  # Most waits are shorter, and need neither a report nor a sleep.
_LONGEST_SLEEP = 0.001
# After a failure on one rank, a push or a pop from Python still waits this long for a healthy rank.
_WAIT_AFTER_FAILURE = 5.0
_ABORT_AFTER = 10.0  # After an uncaught exception, the other ranks have this long to end before all are aborted.


class _Report(NamedTuple):
    """The state of a rank that cannot go on, which it sends to rank 0.

    `departure` says how the rank's program has ended, if it has. `sent` and `received` count messages by the other
    rank.
    """

    stops: list[StoppedCell]
    departure: str | None
    sent: dict[int, int]
    received: dict[int, int]


class MpiTransport(Transport):
    """The transport of all the pipes on one MPI communicator, as one rank sees it."""

    def __init__(self, comm: Any) -> None:
        super().__init__()
        self.comm, self.rank, self.ranks = comm.Dup(), comm.rank, comm.size
        self.pipes: weakref.WeakValueDictionary[int, Links] = weakref.WeakValueDictionary()
        self.pipe_count = self.epoch = self.turn = 0
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        # The sends that have not completed yet.
        self.requests: list[Any] = []
        # The messages from a later epoch or turn.
        self.held: list[tuple[Any, ...]] = []
        self.failures: dict[int, GridPipeError] = {}  # The errors that other ranks have announced in this epoch.
        # On rank 0, the latest report of each rank.
        self.reports: dict[int, _Report] = {}
        # The epoch, the turn and the message counts when this rank last reported.
        self.reported: object = None
        # The error, if any, and whether all ranks have ended.
        self.verdict: tuple[GridPipeError | None, bool] | None = None
        # How this rank's program has ended, if it has.
        self.departure: str | None = None
        # Whether a verdict has said that all ranks have ended.
        self.is_over = False

    def attach(self, make: Callable[[], Links]) -> Links:
        try:
            links = make()
        except Exception as error:
            self.comm.allgather(f"raised {_summary(error)}")
            raise
        mine = f"has {links.partition.grid} cells and {links.slots} slots of {links.type} with shape {links.shape}"
        for rank, theirs in enumerate(self.comm.allgather(mine)):
            if theirs != mine:
                raise GridPipeError(
                    f"Every rank must make the same pipe, but this one {mine}, and rank {rank} {theirs}."
                )
        links.number = self.pipe_count = self.pipe_count + 1
        self.pipes[links.number] = links
        return links

    # ------------------------------------------------------------ messages

    def post(self, rank: int, kind: int, *body: Any) -> None:
        """Sends a message to one rank, without waiting."""
        if kind in _COUNTED:
            self.sent[rank] += 1
        request = self.comm.isend((self.epoch, self.turn, self.rank, kind, *body), rank)
        if not request.Test():
            self.requests.append(request)

    def broadcast(self, kind: int, *body: Any) -> None:
        for rank in range(self.ranks):
            if rank != self.rank:
                self.post(rank, kind, *body)

    def send(self, links: Links) -> None:
        for rank, name, item in links.outgoing():
            self.post(rank, _DATA, links.number, name, item)

    def receive(self) -> bool:
        """Handles all the messages that have arrived, and returns whether any brought a tile or a `free` counter."""
        if self.requests:
            self.requests = [request for request in self.requests if not request.Test()]
        messages, self.held = self.held, []
        while probed := self.comm.improbe():
            message = probed.recv()
            messages.append(message)
            source, kind = message[2:4]
            if kind in _COUNTED:
                self.received[source] += 1
        has_data = False
        for message in messages:
            epoch, turn, source, kind, *body = message
            if (epoch, turn) > (self.epoch, self.turn):
                self.held.append(message)
            elif epoch < self.epoch or (kind == _REPORT and turn < self.turn):
                pass  # It is stale. Data from an earlier turn still counts, since only an error empties the pipes.
            elif kind == _DATA:
                has_data = True
                if links := self.pipes.get(body[0]):
                    links.deliver(*body[1:])
            elif kind == _FAILURE:
                self.failures[source] = body[0]
            elif kind == _REPORT:
                self.reports[source] = body[0]
            else:
                self.verdict = body[0]
        return has_data

    # ------------------------------------------------------------ waiting

    def wait(self, reason: WaitReason) -> bool:
        start, waited = time.monotonic(), 0.0
        while (outcome := self.poll(reason, waited)) is None:
            waited = _pause(start)
        return outcome

    def poll(self, reason: WaitReason, waited: float) -> bool | None:
        """Does one step of `wait`, which has lasted `waited` seconds. Returns its result, or None to go on waiting."""
        has_data = self.receive()
        if not has_data and not self.verdict:
            # A push or a pop from Python still gets all that a healthy peer sends, so that the call which raises does
            # not depend on timing.
            is_hopeless = reason.peer is None or reason.peer in self.failures or waited > _WAIT_AFTER_FAILURE
            if self.failures and is_hopeless:
                raise self.failed(self.failures[min(self.failures)])
            if reason.timeout is not None and waited > reason.timeout:
                heading = f"GridPipe timeout: rank {self.rank} has heard nothing for {reason.timeout:g} seconds."
                raise self.failed(diagnose(reason.stops(), {}, heading) or GridPipeError(heading))
            if reason.peer is None or waited > _SHORT_WAIT:
                self.report(reason)
        if not self.verdict:
            return has_data or None
        error, self.is_over = self.verdict
        if error:
            self.restart(error)
            raise error
        self.turn, self.verdict, self.reports = self.turn + 1, None, {}
        return False

    def report(self, reason: WaitReason) -> None:
        """Reports to rank 0, if anything has changed since the last report.

        Rank 0 also gives the verdict here, once all ranks have reported and no message is in flight.
        """
        state = self.epoch, self.turn, self.sent.total(), self.received.total()
        if state != self.reported:
            self.reported = state
            report = _Report(reason.stops(), self.departure, {**self.sent}, {**self.received})
            if self.rank:
                self.post(0, _REPORT, report)
            else:
                self.reports[0] = report
        reports = self.reports
        if len(reports) == self.ranks and _nothing_in_flight(reports):
            departed = {rank: report.departure for rank, report in reports.items() if report.departure}
            stops = [stop for report in reports.values() for stop in report.stops]
            self.verdict = diagnose(stops, departed), len(departed) == self.ranks
            self.broadcast(_VERDICT, self.verdict)

    # ------------------------------------------------------------ errors

    def restart(self, error: BaseException) -> None:
        """Begins a new epoch with empty pipes, and marks `error` as handled by this transport."""
        vars(error).setdefault("_told_ranks", set()).add((self.rank, id(self)))
        self.epoch, self.turn, self.verdict, self.reports, self.failures = self.epoch + 1, 0, None, {}, {}
        for links in self.pipes.values():
            links.empty()

    def failed(self, error: GridPipeError) -> GridPipeError:
        """Announces `error` to the other ranks, begins a new epoch, and returns the error for the caller to raise."""
        self.broadcast(_FAILURE, error)
        self.restart(error)
        return error

    def fail(self, error: BaseException) -> None:
        """Announces an exception to the other ranks, only once, although it passes several handlers on its way out."""
        if (self.rank, id(self)) not in vars(error).get("_told_ranks", ()) and not self.is_over:
            is_ours = isinstance(error, GridPipeError)
            self.broadcast(_FAILURE, error if is_ours else GridPipeError(f"Rank {self.rank} raised {_summary(error)}"))
            self.restart(error)


def _nothing_in_flight(reports: dict[int, _Report]) -> bool:
    """Returns whether every message that some rank has sent has also been received."""
    sent = {(rank, to): count for rank, report in reports.items() for to, count in report.sent.items() if count}
    return sent == {(by, rank): n for rank, report in reports.items() for by, n in report.received.items() if n}


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _pause(start: float) -> float:
    """Pauses between two polls, and returns the time since `start`.

    A long wait gives up the core, since there may be more ranks than cores.
    """
    waited = time.monotonic() - start
    if waited > _SHORT_WAIT:
        # Sleeping for a small share of the time so far lengthens the wait only a little.
        time.sleep(min(waited / 32, _LONGEST_SLEEP))
    elif waited > _SPIN and hasattr(os, "sched_yield"):
        os.sched_yield()
    return waited


_transports: list[MpiTransport] = []


def _shut_down(*_: object) -> None:
    """Runs before MPI is finalised, and keeps answering the other ranks until all of them are shutting down too."""
    error = getattr(sys, "last_value", None) if sys.flags.interactive == 0 else None
    staying = list(_transports)
    _transports.clear()
    for transport in staying:
        transport.departure = f"has ended with {_summary(error)}" if error else "has ended"
        if error:
            transport.fail(error)
    start = time.monotonic()
    while True:
        staying = [transport for transport in staying if not transport.is_over or transport.requests]
        if not staying:
            return
        for transport in staying:
            with contextlib.suppress(GridPipeError):
                if transport.is_over:
                    transport.receive()
                else:
                    transport.poll(WaitReason(stops=list), 0)
        if _pause(start) > _ABORT_AFTER and error:  # The others are stuck elsewhere, perhaps in a collective call.
            sys.stdout.flush()
            MPI.COMM_WORLD.Abort(1)


@functools.cache
def _attribute() -> Any:
    """Returns the key under which a communicator keeps its transport. The first call also registers `_shut_down`."""
    atexit.register(_shut_down)
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_shut_down), None)  # An explicit MPI.Finalize deletes this.
    return MPI.Comm.Create_keyval()


def transport_of(comm: Any) -> MpiTransport:
    """Returns a communicator's transport. The first call creates it, and must be made by all ranks."""
    transport: MpiTransport | None = comm.Get_attr(_attribute())
    if transport is None:
        transport = MpiTransport(comm)
        comm.Set_attr(_attribute(), transport)
        _transports.append(transport)
    return transport
