"""Heat spreads through a plate, of which each rank has a strip. It runs alone, or under mpiexec.

The kernel is an ordinary one. Between its launches, Python passes each strip's outer rows to its neighbours.
"""

import argparse
import hashlib
import time
from typing import Any, Literal

import numpy as np

import quadrants as qd
from quadrants._examples import _ranks, positive

Plate = qd.types.NDArray[qd.f32, Literal[2]]

RATE = 0.2


@qd.kernel
def diffuse(old: Plate, new: Plate) -> None:
    for i, j in qd.ndrange((1, old.shape[0] - 1), (1, old.shape[1] - 1)):
        around = old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]
        new[i, j] = old[i, j] + RATE * (around - 4 * old[i, j])


def exchange_halos(pipe: Any, strip: Any) -> None:
    """Sends the strip's outermost own rows to its neighbours, and receives theirs into its first and last row.

    At the top and the bottom of the plate, that halo row is the fixed boundary instead.
    """
    row = pipe.owned[0].start
    has_north, has_south = row > 0, row < pipe.grid[0] - 1
    if has_north:
        pipe.push(qd.Direction.NORTH, strip[1])
    if has_south:
        pipe.push(qd.Direction.SOUTH, strip[-2])
    if has_north:
        strip[0] = pipe.pop(qd.Direction.SOUTH)
    if has_south:
        strip[-1] = pipe.pop(qd.Direction.NORTH)


def make_pipe(plate: Any, comm: Any) -> Any:
    return qd.GridPipe((comm.size if comm else 1, 1), qd.f32, plate.shape[1:], slots=2, comm=comm)


def strips_of(plate: Any, pipe: Any) -> tuple[Any, Any]:
    """Returns two copies of this rank's rows of the plate, each with a halo row above and below."""
    first, end = ((len(plate) - 2) * (pipe.owned[0].start + k) // pipe.grid[0] for k in (0, 1))
    return plate[first : end + 2].copy(), plate[first : end + 2].copy()


def simulate(pipe: Any, old: Any, new: Any, steps: int) -> Any:
    """Runs the steps, and returns this rank's own rows of the result."""
    for _ in range(steps):
        diffuse(old, new)
        exchange_halos(pipe, new)
        old, new = new, old
    return old[1:-1]


def make_plate(size: int) -> Any:
    return np.random.default_rng(0).random((size + 2, size + 2), np.float32)


def with_numpy(plate: Any, steps: int) -> Any:
    u = plate.astype(np.float64)
    for _ in range(steps):
        u[1:-1, 1:-1] += RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return u[1:-1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=positive, default=512)
    parser.add_argument("--steps", type=positive, default=200)


def run(options: argparse.Namespace) -> int:
    """Times the simulation, and checks it against NumPy and against one process. Returns the exit status."""
    comm, plate, steps = _ranks.world(), make_plate(options.size), options.steps
    if comm and comm.size > options.size:
        raise SystemExit("Each rank needs a row of its own. Choose a larger --size.")
    pipe = make_pipe(plate, comm)
    simulate(pipe, *strips_of(plate, pipe), steps=1)  # This compiles.
    old, new = strips_of(plate, pipe)
    start = time.perf_counter()
    strip = simulate(pipe, old, new, steps)
    seconds = time.perf_counter() - start

    parts = _ranks.gathered(comm, strip)
    if not parts:
        return 0
    field, alone = np.concatenate(parts), make_pipe(plate, None)
    if not np.allclose(field, with_numpy(plate, steps), atol=1e-4):
        print("The field differs from NumPy's.")
        return 1
    if comm and not np.array_equal(field, simulate(alone, *strips_of(plate, alone), steps=steps)):
        print("The field differs from that of one process.")
        return 1
    print(
        f"{options.size} x {options.size} points on {len(parts)} rank(s) of {options.arch}: the field matches NumPy's."
    )
    print(f"{steps:,} steps in {1e3 * seconds:.1f} ms")
    print(f"digest {hashlib.sha256(field.tobytes()).hexdigest()[:16]}, for any number of ranks")
    return 0
