"""The directions on a pipe's grid, and the division of its cells among MPI ranks."""

import bisect
import enum

GridCell = tuple[int, int]


class Direction(enum.IntEnum):
    """The direction in which a tile travels through a `GridPipe`, so `pop(EAST)` receives from the western neighbour.

    Row 0 is the northern edge. `SOURCE` is the link through which Python feeds a cell.
    """

    SOURCE = 0
    NORTH = 1
    EAST = 2
    WEST = 3
    SOUTH = 4


Direction.__module__ = "quadrants"

STEPS = {Direction.NORTH: (-1, 0), Direction.EAST: (0, 1), Direction.WEST: (0, -1), Direction.SOUTH: (1, 0)}


def partner(cell: GridCell, direction: Direction, is_push: bool) -> GridCell:
    """Returns the cell that a push sends to, or that a pop receives from. It may lie outside the grid."""
    rows, columns = STEPS.get(direction, (0, 0))
    sign = 1 if is_push else -1
    return cell[0] + sign * rows, cell[1] + sign * columns


def _cuts(extent: int, parts: int) -> list[int]:
    """Returns the `parts + 1` boundaries that divide `range(extent)` as evenly as possible."""
    return [extent * part // parts for part in range(parts + 1)]


class Partition:
    """The assignment of one rectangle of the grid's cells to each rank.

    The rows are cut into horizontal bands, and each band into rectangles. Ranks are numbered from left to right, band
    by band.
    """

    def __init__(self, grid: GridCell, ranks: int) -> None:
        self.grid = grid
        rows, columns = grid
        if ranks > rows * columns:
            raise ValueError(f"A grid of {rows} x {columns} cells cannot give a cell to each of {ranks} ranks.")

        def cost(bands: int) -> tuple[int, int, int]:
            """Returns a sort key: first the most cells on any rank, and then the number of links between ranks."""
            tops, firsts = _cuts(rows, bands), _cuts(ranks, bands)
            sizes = [(tops[n + 1] - tops[n], firsts[n + 1] - firsts[n]) for n in range(bands)]
            crossing = (bands - 1) * columns + sum(height * (count - 1) for height, count in sizes)
            return max(height * -(-columns // count) for height, count in sizes), crossing, -bands

        # A band needs a row and a rank, and can have at most one rank for each column.
        bands = min(range(-(-ranks // columns), min(rows, ranks) + 1), key=cost)
        # For each band: its first row, its first rank, and the first column of each rank. Each list also has the end.
        self._tops, self._firsts = _cuts(rows, bands), _cuts(ranks, bands)
        self._lefts = [_cuts(columns, self._firsts[n + 1] - self._firsts[n]) for n in range(bands)]

    def holds(self, cell: GridCell) -> bool:
        return 0 <= cell[0] < self.grid[0] and 0 <= cell[1] < self.grid[1]

    def owner(self, cell: GridCell) -> int:
        band = bisect.bisect(self._tops, cell[0]) - 1
        return self._firsts[band] + bisect.bisect(self._lefts[band], cell[1]) - 1

    def rectangle(self, rank: int) -> tuple[range, range]:
        """Returns the rows and the columns of a rank's cells."""
        band = bisect.bisect(self._firsts, rank) - 1
        part = rank - self._firsts[band]
        return range(*self._tops[band : band + 2]), range(*self._lefts[band][part : part + 2])
