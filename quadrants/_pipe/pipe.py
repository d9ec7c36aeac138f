"""`GridPipe`, the public class. In a kernel its methods emit IR, and in Python they work on the links directly."""

import itertools
import linecache
import operator
import sys
from collections import deque
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsRuntimeTypeError, QuadrantsTypeError, also
from quadrants._lang.dtypes import PUBLIC, DataType, scalar_type
from quadrants._lang.trace import state
from quadrants._lang.values import describe
from quadrants._pipe import protocol
from quadrants._pipe.faults import POP_ELSEWHERE, StoppedCell
from quadrants._pipe.grid import Direction, GridCell, Partition
from quadrants._pipe.links import Links
from quadrants._pipe.rounds import LocalPipe
from quadrants._pipe.transport import LocalTransport, Transport, WaitReason
from quadrants._runtime.shared_arguments import SharedArgument
from quadrants._storage.base import Storage, integers
from quadrants._storage.tensor import Tensor
from quadrants.tile._formulas import checked_shape
from quadrants_codegen.ir.attributes import Position

_WrongTile = also(QuadrantsRuntimeTypeError, ValueError)
# A link's counters count to twice its slots, and must fit in an i32.
_MOST_SLOTS = 1 << 29


class _Port(NamedTuple):
    """One end of a link as Python uses it, with the descriptions that a wait needs. It is cached between calls."""

    link: int
    stop: StoppedCell
    reason: WaitReason


class GridPipe(SharedArgument):
    """A grid of cells, each of which can pass tiles of one dtype and shape to its four neighbours.

    `grid` is `(rows, columns)`, and each link between two cells holds up to `slots` tiles. With `comm`, an mpi4py
    communicator, each rank owns a rectangle of cells, and every rank must create the pipe. `timeout` is the number of
    seconds to wait for other ranks that are busy with something else; by default there is no limit.
    """

    def __init__(
        self, grid: Any, dtype: Any, shape: Any, slots: int = 4, comm: Any = None, *, timeout: float | None = None
    ) -> None:
        if state.trace:
            raise QuadrantsTypeError("A kernel cannot make a pipe. Make it in Python, and pass it as a qd.Template.")
        transport = _transport(comm)

        def make() -> Links:
            extents = integers(grid, "grid")
            if len(extents) != 2 or min(extents) < 1:
                raise ValueError(f"A pipe's grid is (rows, columns), both positive, not {grid!r}.")
            if not 1 <= operator.index(slots) <= _MOST_SLOTS:
                raise ValueError(f"slots must be from 1 to {_MOST_SLOTS:,}, not {slots}.")
            if timeout is not None and not timeout > 0:
                raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout}.")
            partition = Partition((extents[0], extents[1]), transport.ranks)
            return Links(partition, transport.rank, scalar_type(dtype), checked_shape(shape, "GridPipe"), int(slots))

        self._local = LocalPipe(transport.attach(make), transport, timeout)
        self._links = self._local.links
        self._ports: dict[tuple[Any, GridCell | None, bool], _Port] = {}

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of rows and of columns of cells."""
        return self._links.partition.grid

    @property
    def dtype(self) -> DataType:
        """The type of the tiles' elements."""
        return PUBLIC[self._links.type]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each tile."""
        return self._links.shape

    @property
    def slots(self) -> int:
        """The number of tiles that each link can hold."""
        return self._links.slots

    @property
    def owned(self) -> tuple[range, range]:
        """The rows and the columns of this rank's cells, as two ranges."""
        return self._links.rows, self._links.columns

    def owner(self, cell: GridCell) -> int:
        """Returns the rank that runs the cell `(row, col)`."""
        return self._links.partition.owner(self._checked_cell(cell))

    def __repr__(self) -> str:
        return f"GridPipe({self.grid}, {self.dtype}, {self.shape}, slots={self.slots})"

    def cells(self) -> Any:
        """Returns this rank's cells, each as `(row, col)`.

        In a kernel, the body of a `for` loop over them is the program that each cell runs.
        """
        return protocol.CellRange(self._local) if state.trace else list(itertools.product(*self.owned))

    def push(self, direction: Any, tile: Any, cell: GridCell | None = None) -> None:
        """Sends a tile to the neighbour in the given direction, and waits while the link is full.

        In Python, the tile is an array, and `cell` names the sender if this rank has several cells. Python can also
        push to `SOURCE`, which feeds that cell itself and never waits.
        """
        if state.trace:
            return protocol.push(self._in_kernel(cell), direction, tile)
        links, transport, _ = self._local
        with transport.lock, self:
            port, array = self._port(direction, cell, True), self._checked_tile(tile)
            if port.stop.direction is Direction.SOURCE:
                links.backlog.setdefault(port.link, deque()).append(array.copy())
            else:
                self._await(port, links.slots)
                links.put(port.link, array)
                transport.send(links)

    def pop(self, direction: Any, cell: GridCell | None = None) -> Any:
        """Returns the next tile that travels to this cell in the given direction, and waits until there is one.

        In Python, the result is a NumPy array, and `cell` names the receiver if this rank has several cells.
        """
        if state.trace:
            return protocol.pop(self._in_kernel(cell), direction)
        links, transport, _ = self._local
        with transport.lock, self:
            port = self._port(direction, cell, False)
            if links.backlog:
                links.refill()
            self._await(port, 0)
            tile = links.take(port.link)
            transport.send(links)
            return tile

    def __enter__(self) -> "GridPipe":
        """Begins `with pipe:`. If an exception leaves the statement, the ranks that wait for this one raise too."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error:
            self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        with self._local.transport.lock:
            self._local.transport.abandon(error)

    def _in_kernel(self, cell: GridCell | None) -> LocalPipe:
        if cell is not None:
            raise QuadrantsTypeError("In a kernel, each cell pushes and pops for itself. Leave `cell` out.")
        return self._local

    def _port(self, direction: Any, cell: Any, is_push: bool) -> _Port:
        self._links.rings._live()  # Raises if qd.reset() has freed the pipe.
        key = direction, cell if cell is None else self._checked_cell(cell), is_push
        if key not in self._ports:
            self._ports[key] = self._new_port(Direction(direction), key[1] or self._only_cell(), is_push)
        return self._ports[key]

    def _new_port(self, direction: Direction, cell: GridCell, is_push: bool) -> _Port:
        links, transport, timeout = self._local
        if not links.owns(cell):
            cause = f"belongs to rank {self.owner(cell)}, and only that rank can {'push' if is_push else 'pop'} for it"
            if is_push:
                raise ValueError(f"Cell {cell} {cause}.")
            raise StoppedCell(cell, direction, False, _caller(), None).fault(cause, POP_ELSEWHERE)
        stop = links.stop(cell, direction, is_push, None)
        # Python feeds SOURCE through the cell's own incoming link.
        link = links.link(cell, direction, is_push and direction is not Direction.SOURCE)
        if not link:
            error = stop._replace(position=_caller()).fault()
            transport.fail(error)
            raise error
        return _Port(link, stop, WaitReason(lambda: [stop._replace(position=_caller())], stop.peer, timeout))

    def _await(self, port: _Port, blocking: int) -> None:
        """Waits for as long as the port's link holds `blocking` tiles: none for a pop, and a full ring for a push."""
        while self._links.filled(port.link) == blocking:
            self._local.transport.wait(port.reason)

    def _checked_cell(self, cell: Any) -> GridCell:
        found = integers(cell, "cell")
        if len(found) != 2 or not self._links.partition.holds((found[0], found[1])):
            raise ValueError(f"There is no cell {cell!r} in a grid of {self.grid}.")
        return found[0], found[1]

    def _only_cell(self) -> GridCell:
        links = self._links
        if links.cells > 1:
            raise ValueError(f"This process has {links.cells} cells. Say which one, with cell=(row, col).")
        return links.rows.start, links.columns.start

    def _checked_tile(self, tile: Any) -> NDArray[Any]:
        links = self._links
        array = tile.to_numpy() if isinstance(tile, (Storage, Tensor)) else tile
        if not isinstance(array, np.ndarray) or array.shape != links.shape or array.dtype != links.type.dtype:
            got = f"{array.dtype} with shape {array.shape}" if isinstance(array, np.ndarray) else describe(array)
            raise _WrongTile(f"This pipe carries arrays of dtype {links.type} and shape {links.shape}, not {got}.")
        return array


GridPipe.__module__ = "quadrants"


def _transport(comm: Any) -> Transport:
    if comm is None:
        return LocalTransport()
    mpi = sys.modules.get("mpi4py.MPI")  # Whoever has a communicator has imported it, and importing it starts MPI.
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {describe(comm)}.")
    if comm.size == 1:
        return LocalTransport()
    from quadrants._pipe.mpi import transport_of

    return transport_of(comm)


def _caller() -> Position:
    """Returns the source position of the user's call: that of the nearest frame outside this package."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, line).rstrip().encode()
    return Position(file, frame.f_code.co_name, line, len(text) - len(text.lstrip()), line, len(text))
