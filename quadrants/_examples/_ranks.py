"""Helpers for the examples that run either alone or under `mpiexec`."""

import os
from typing import Any

_LAUNCHERS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # A variable that each kind of launcher sets.


def world() -> Any:
    """Returns the communicator of all ranks, or None if this process was started alone."""
    if not any(name in os.environ for name in _LAUNCHERS):
        return None
    try:
        from mpi4py import MPI
    except ImportError:
        raise SystemExit("Under mpiexec, this example needs mpi4py: install quadrants-jit[mpi].") from None
    return MPI.COMM_WORLD


def gathered(comm: Any, part: Any) -> list[Any]:
    """Returns the list of every rank's `part` on rank 0, and an empty list on the other ranks."""
    if comm is None:
        return [part]
    return comm.gather(part) or []
