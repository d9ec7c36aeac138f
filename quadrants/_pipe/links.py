"""The links of one pipe in one process, and the host's side of their protocol.

A link is a single-producer, single-consumer ring buffer with S slots and two counters. Only the sender writes `ready`,
and only the receiver writes `free`. Both count modulo 2S, which tells a full ring from an empty one for any S, however
long the stream is. Tile n lies in slot n % S.

Each cell has a link for each direction from which it receives. A link between two ranks has a ring on each of them, and
the transport copies tiles from the sender's ring, the proxy, to the receiver's. Link 0 means "no such link": a cell
that uses it waits for ever, which the host then reports as a fault.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import Array
from quadrants._pipe.faults import StoppedCell
from quadrants._pipe.grid import STEPS, Direction, GridCell, Partition, partner
from quadrants._storage import memory
from quadrants._storage.ndarray import Ndarray, make_ndarray
from quadrants_codegen.ir.attributes import Position
from quadrants_codegen.ir.types import Type, i32

READY, FREE = 0, 1  # The counters of link n are at 2n and 2n + 1.
# The columns of `Links.table`. INCOMING and OUTGOING each begin a group that has a link for each direction.
ROW, COLUMN, NUMBER, INCOMING, OUTGOING = 0, 1, 2, 3, 8
# The columns of `Links.stops`. A cell can go on once the counter with the index AWAITED no longer has the value SEEN.
SITE, DIRECTION, AWAITED, SEEN = STOP_FIELDS = range(4)

LinkName = tuple[int, int, int]  # The receiver's row and column, and the direction. It is the same on all ranks.


class Site(NamedTuple):
    """One push or pop in a kernel's code. Sites are numbered from 1, so that 0 can mean that a cell is not waiting."""

    is_push: bool
    position: Position | None


def _allocate(type: Type, shape: tuple[int, ...]) -> Ndarray:
    made = make_ndarray(type, (), shape)
    made._kind = "GridPipe"  # For the message after qd.reset().
    return made


class MirroredArray:
    """An array of i32 that both kernels and the host change.

    `host` is its NumPy array. On a GPU that is a copy, which `upload` and `download` keep in step with the device's.
    """

    def __init__(self, *shape: int) -> None:
        self.storage = _allocate(i32, shape)
        self._array = self.storage._live()
        self.host: NDArray[Any] = memory.read(self._array)
        self.is_copy = self.host is not self._array

    def upload(self) -> None:
        if self.is_copy:
            memory.write(self._array, self.host)

    def download(self) -> None:
        if self.is_copy:
            self.host[...] = memory.read(self._array)


class Links:
    """The arrays that hold all the links of one pipe on one rank.

    - `table` has a row for each local cell, with its coordinates and the numbers of its links.
    - `rings` has the slots of every link, and `counters` has their `ready` and `free` counters.
    - `stops` has a row for each local cell, which says what the cell is waiting for.
    """

    def __init__(self, partition: Partition, rank: int, type: Type, shape: tuple[int, ...], slots: int) -> None:
        self.partition, self.type, self.shape, self.slots = partition, type, shape, slots
        self.rank, self.number = rank, 0  # The transport assigns `number`, which identifies the pipe in messages.
        self.rows, self.columns = partition.rectangle(rank)
        self.cells = len(self.rows) * len(self.columns)
        self.table = MirroredArray(self.cells, OUTGOING + len(Direction))
        # The number of links: link 0, each cell's incoming links, and then the proxies that `_connect` adds.
        self.count = 1 + self.cells * len(Direction)
        # For each counter that this rank writes and another reads: its index, that rank, and the link's name.
        self.remote_counters: list[tuple[int, int, LinkName]] = []
        self._connect()
        self.link_by_name = {name: counter // 2 for counter, _, name in self.remote_counters}
        self._sent_counts = [0] * len(self.remote_counters)
        self.rings = _allocate(type, (self.count, slots, *shape))
        self.counters, self.stops = MirroredArray(2 * self.count), MirroredArray(self.cells, len(STOP_FIELDS))
        self._counts = self.counters.host.data  # A memoryview is many times quicker than NumPy for one number.
        # For each SOURCE link, the tiles that did not fit in its ring yet.
        self.backlog: dict[int, deque[NDArray[Any]]] = {}

    def _connect(self) -> None:
        """Fills the table. It first links all cells as if they were interior, and then corrects those on the rim."""
        rows, columns, table = self.rows, self.columns, self.table.host
        row, column = (x.ravel() for x in np.meshgrid(rows, columns, indexing="ij"))
        table[:, ROW], table[:, COLUMN] = row, column
        table[:, NUMBER] = row * self.partition.grid[1] + column
        table[:, INCOMING:OUTGOING] = np.arange(1, self.count).reshape(self.cells, -1)
        for direction, (down, right) in STEPS.items():
            # A cell's outgoing link is its neighbour's incoming link for the same direction.
            table[:, OUTGOING + direction] = table[:, INCOMING + direction]
            table[:, OUTGOING + direction] += (down * len(columns) + right) * len(Direction)
        rim = {*itertools.product((rows[0], rows[-1]), columns), *itertools.product(rows, (columns[0], columns[-1]))}
        for cell, direction, is_push in itertools.product(sorted(rim), STEPS, (False, True)):
            other, entry = partner(cell, direction, is_push), self._entry(cell, direction, is_push)
            if not self.partition.holds(other):
                table[entry] = 0
            elif not self.owns(other):
                if is_push:
                    table[entry] = self.count  # A new proxy link.
                    self.count += 1
                counter, receiver = (READY, other) if is_push else (FREE, cell)
                name = (*receiver, int(direction))
                self.remote_counters.append((2 * int(table[entry]) + counter, self.partition.owner(other), name))
        self.table.upload()

    def owns(self, cell: GridCell) -> bool:
        return cell[0] in self.rows and cell[1] in self.columns

    def _entry(self, cell: GridCell, direction: Direction, is_push: bool) -> tuple[int, int]:
        """Returns the row and the column of the table that hold the number of one of a cell's links."""
        number = (cell[0] - self.rows.start) * len(self.columns) + cell[1] - self.columns.start
        return number, (OUTGOING if is_push else INCOMING) + direction

    def link(self, cell: GridCell, direction: Direction, is_push: bool) -> int:
        return int(self.table.host.item(self._entry(cell, direction, is_push)))

    def stop(self, cell: GridCell, direction: Direction, is_push: bool, position: Position | None) -> StoppedCell:
        """Returns the description of a cell that waits in a push or a pop."""
        exists = self.link(cell, direction, is_push)
        peer = self.partition.owner(partner(cell, direction, is_push)) if exists else None
        return StoppedCell(cell, direction, is_push, position, peer)

    # ------------------------------------------------------------ between launches, when no cell is running

    def filled(self, link: int) -> int:
        """Returns the number of tiles in a link."""
        return (self._counts[2 * link + READY] - self._counts[2 * link + FREE]) % (2 * self.slots)

    def _advance(self, counter: int) -> Array:
        """Increments a counter, and returns the slot that its old value referred to."""
        count = self._counts[counter]
        self._counts[counter] = (count + 1) % (2 * self.slots)
        return memory.part(self.rings._live(), (counter // 2, count % self.slots))

    def put(self, link: int, tile: NDArray[Any]) -> None:
        memory.write(self._advance(2 * link + READY), tile)

    def take(self, link: int) -> NDArray[Any]:
        return memory.read(self._advance(2 * link + FREE)).copy()

    def refill(self) -> None:
        """Moves tiles from the backlog into their SOURCE rings, as far as there is room."""
        for link, tiles in list(self.backlog.items()):
            while tiles and self.filled(link) < self.slots:
                self.put(link, tiles.popleft())
            if not tiles:
                del self.backlog[link]

    def can_resume(self) -> bool:
        """Returns whether some cell's awaited counter has changed."""
        stops = self.stops.host
        # A cell that is not waiting has zeros here, which name a counter of link 0. That counter is always 0.
        return bool((self.counters.host[stops[:, AWAITED]] != stops[:, SEEN]).any())

    def stopped(self, sites: Sequence[Site]) -> list[StoppedCell]:
        """Returns the cells that are waiting. `sites` are the pushes and pops of the loop that they are in."""
        table, stops = self.table.host, self.stops.host
        found = []
        for n in np.flatnonzero(stops[:, SITE]):
            cell = int(table[n, ROW]), int(table[n, COLUMN])
            site = sites[stops[n, SITE] - 1]
            found.append(self.stop(cell, Direction(stops[n, DIRECTION]), site.is_push, site.position))
        return found

    def empty(self) -> None:
        """Discards all tiles, and forgets which cells were waiting."""
        self.counters.host[...] = self.stops.host[...] = 0
        self._sent_counts = [0] * len(self.remote_counters)
        self.backlog.clear()

    # ------------------------------------------------------------ for a transport

    def outgoing(self) -> Iterator[tuple[int, LinkName, bytes | int]]:
        """Yields `(rank, link name, item)` for each change that another rank has not been sent yet.

        The item is the bytes of a tile that was pushed to that rank, or the new `free` counter of a link from it.
        """
        for number, (counter, rank, name) in enumerate(self.remote_counters):
            sent, count = self._sent_counts[number], self._counts[counter]
            if count == sent:
                continue
            self._sent_counts[number] = count
            if counter % 2 == FREE:
                yield rank, name, count
                continue
            for unsent in range(sent, sent + (count - sent) % (2 * self.slots)):
                slot = memory.part(self.rings._live(), (counter // 2, unsent % self.slots))
                yield rank, name, memory.read(slot).tobytes()

    def deliver(self, name: LinkName, item: bytes | int) -> None:
        """Applies an item that another rank's `outgoing` has yielded."""
        if isinstance(item, int):
            self._counts[2 * self.link_by_name[name] + FREE] = item
        elif self.rings._array is not None:  # After qd.reset(), nobody can pop it.
            self.put(self.link_by_name[name], np.ndarray(self.shape, self.type.dtype, item))
