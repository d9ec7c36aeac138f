"""`qd.GridPipe`: a grid of cells that pass tiles to their neighbours, in one process or across MPI ranks.

In this package a *cell* is one position of that grid, and runs one iteration of the loop over `pipe.cells()`. A *link*
is a bounded queue from a cell to a neighbour. A cell that must wait for a link is suspended like a coroutine.

- `pipe` has the public class, and `grid` divides the cells among the ranks.
- `links` holds the queues and has the host's side of their protocol. `protocol` emits a kernel's side as IR.
- `stages` rewrites a kernel so that its cells can be suspended and resumed.
- `rounds` launches such a kernel again whenever its cells have had to wait for the host.
- `transport` and `mpi` connect the links of different processes.
- `faults` turns the cells that can never go on into an error.
"""

from quadrants._pipe.faults import GridPipeError
from quadrants._pipe.grid import Direction
from quadrants._pipe.pipe import GridPipe

__all__ = ["Direction", "GridPipe", "GridPipeError"]
