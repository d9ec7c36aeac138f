"""For examples that run alone or under `mpiexec`."""

import os
from typing import Any

_LAUNCHERS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # A variable that each kind of launcher sets.


def world() -> Any:
    """The communicator of all ranks, or None if this process was started alone."""
    if not any(name in os.environ for name in _LAUNCHERS):
        return None
    try:
        from mpi4py import MPI
    except ImportError:
        raise SystemExit("Under mpiexec, this example needs mpi4py: install quadrants-jit[mpi].") from None
    return MPI.COMM_WORLD


def gathered(comm: Any, part: Any) -> list[Any]:
    """Every rank's part on rank 0, and nothing on the others."""
    if comm is None:
        return [part]
    return comm.gather(part) or []
