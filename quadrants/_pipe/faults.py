"""Builds the error for cells that can never go on, because of a deadlock or because they use a link that is missing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quadrants._errors import QuadrantsRuntimeError, locate
from quadrants._pipe.grid import Direction, GridCell, partner
from quadrants_codegen.ir.attributes import Position

PUSH_OFF_EDGE, POP_OFF_EDGE = 0x100, 0x200  # The direction's number is added to these two codes.
PUSH_TO_SOURCE, POP_ELSEWHERE = 0x105, 0x205
AWAITING_READY, AWAITING_FREE = 0x301, 0x302

_MOST_LISTED = 32


class GridPipeError(QuadrantsRuntimeError):
    """A push or a pop can never complete. By the time that this is raised, the pipe is empty and can be used again.

    `code` says what went wrong, `cell` and `direction` say which link it concerns, and `filename` and `line` locate the
    push or the pop. For a deadlock, they describe the first waiting cell. If the cause is an exception on another rank,
    they are None.
    """

    code: int | None = None
    cell: GridCell | None = None
    direction: Direction | None = None
    filename: str | None = None
    line: int | None = None


GridPipeError.__module__ = "quadrants"


class StoppedCell(NamedTuple):
    """A cell that is waiting in a push or a pop, with the source position of that call."""

    cell: GridCell
    direction: Direction
    is_push: bool
    position: Position | None
    peer: int | None  # The rank at the link's other end; None if there is no such link.

    @property
    def code(self) -> int:
        if self.peer is not None:
            return AWAITING_FREE if self.is_push else AWAITING_READY
        if not self.is_push:
            return POP_OFF_EDGE + self.direction
        return PUSH_OFF_EDGE + self.direction if self.direction else PUSH_TO_SOURCE

    def error(self, text: str, code: int | None = None) -> GridPipeError:
        """Returns an error with the message `text`, whose attributes describe this cell."""
        error = GridPipeError(text)
        error.code, error.cell, error.direction = code or self.code, self.cell, self.direction
        if self.position:
            error.filename, error.line = self.position.file, self.position.line
        return error

    def fault(self, cause: str = "", code: int | None = None) -> GridPipeError:
        """Returns the error for a push or a pop on a link that the cell does not have, or for another `cause`."""
        name = self.direction.name
        if self.is_push:
            cause = cause or (f"pushes {name}, across the grid's edge" if self.direction else "pushes to SOURCE")
        else:
            sender = partner(self.cell, self.direction, False)
            cause = cause or f"pops {name}, across the grid's edge: a tile that travels {name} comes from {sender}"
        text = f"GridPipe fault {code or self.code:#x}: cell {self.cell} {cause}."
        return self.error(locate(self.position, text), code)


def diagnose(stops: Sequence[StoppedCell], departed: Mapping[int, str], heading: str = "") -> GridPipeError | None:
    """Returns the error for a pipe in which no cell can go on, or None if that is because all cells have finished.

    A cell that uses a missing link is reported in preference to a deadlock. `departed` says what has become of each
    rank that will not use a pipe again. A `heading` replaces the first line of the message, as for a timeout.
    """
    stops = sorted(stops, key=lambda stop: stop.cell)
    if fault := next((stop for stop in stops if stop.peer is None), None):
        return fault.fault()
    if not stops:
        return None
    waiting = {stop.cell for stop in stops}

    def describe(stop: StoppedCell) -> str:
        other = partner(stop.cell, stop.direction, stop.is_push)
        if not stop.direction:
            whom = "the host, which has fed no more"
        # After a timeout, this rank does not know what the other cell is doing.
        elif heading:
            whom = f"cell {other}"
        elif stop.peer is not None and stop.peer in departed:
            whom = f"cell {other}, which has finished: rank {stop.peer} {departed[stop.peer]}"
        else:
            whom = f"cell {other}, which {'is waiting too' if other in waiting else 'has finished'}"
        what = f"push {stop.direction.name} into a full ring to" if stop.is_push else f"pop {stop.direction.name} from"
        place = f" ({stop.position.file}:{stop.position.line}, in `{stop.position.function}`)" if stop.position else ""
        return f"  cell {stop.cell} waits to {what} {whom}{place}"

    lines = [
        heading or f"GridPipe deadlock {stops[0].code:#x}: no cell can go on.",
        *map(describe, stops[:_MOST_LISTED]),
    ]
    if len(stops) > _MOST_LISTED:
        lines.append(f"  and {len(stops) - _MOST_LISTED:,} more")
    return stops[0].error("\n".join(lines))
