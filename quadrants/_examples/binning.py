"""Sort moving particles into the cells of a grid with atomics and a scan, then count each one's neighbours."""

import argparse
import time
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import quadrants as qd
from quadrants._examples import positive
from quadrants._examples._display import add_picture_argument, progress, save_picture
from quadrants.math import clamp, ivec2, rotation2d, vec2

Points = qd.types.NDArray[vec2, Literal[1]]
Integers = qd.types.NDArray[qd.i32, Literal[1]]


@qd.kernel
def orbit(x: Points, dt: float) -> None:
    for p in x:  # The inner ones turn faster, which winds a bar into a spiral.
        x[p] = rotation2d(dt / (x[p].norm() + 0.25)) @ x[p]


@qd.func
def cell_of(point: vec2, side: int) -> ivec2:
    """Returns the cell that holds a point, in a grid of `side` by `side` cells over the square from -1 to 1."""
    return clamp(qd.floor((point + 1) * (side / 2), qd.i32), 0, side - 1)


@qd.kernel
def count(x: Points, side: int, counts: Integers, cells: Integers, ranks: Integers) -> None:
    """Counts the particles in each cell, and records each particle's cell and its rank within that cell."""
    for cell in counts:
        counts[cell] = 0
    for p in x:
        i, j = cell_of(x[p], side)
        cells[p] = i * side + j
        ranks[p] = qd.atomic_add(counts[cells[p]], 1)  # The old value is this particle's place within its cell.


@qd.kernel
def place(x: Points, cells: Integers, ranks: Integers, starts: Integers, binned: Points) -> None:
    """Copies each particle to its sorted position. `starts` has the index at which each cell begins."""
    for p in x:
        binned[starts[cells[p]] + ranks[p]] = x[p]


@qd.kernel
def count_neighbours(x: Points, side: int, starts: Integers, neighbours: Integers) -> None:
    """Counts the particles within one cell's width of each particle, itself included.

    The particles are sorted by cell, so those of three adjacent cells in a row are consecutive.
    """
    for p in x:
        cell, found = cell_of(x[p], side), 0
        low, high = qd.max(cell - 1, 0), qd.min(cell + 2, side)
        for i in range(low.x, high.x):
            for other in range(starts[i * side + low.y], starts[i * side + high.y]):
                found += (x[other] - x[p]).norm_sqr() < (2 / side) ** 2
        neighbours[p] = found


def bar(particles: int) -> NDArray[Any]:
    """Returns random points that form a horizontal bar inside the unit disc."""
    x = np.random.default_rng(0).normal(size=(particles, 2)) * [0.5, 0.14]
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1) ** 2, np.float32)


def is_right(x: NDArray[Any], neighbours: NDArray[Any], radius: float) -> bool:
    """Checks a sample of the counts by brute force. A particle at almost exactly the radius may be counted or not."""
    points = x @ np.array([1, 1j])
    for p in np.random.default_rng(0).integers(len(x), size=100):
        distances = abs(points - points[p]) / radius
        if not np.sum(distances < 0.9999) <= neighbours[p] <= np.sum(distances < 1.0001):
            return False
    return True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--particles", type=positive, default=300_000)
    parser.add_argument("--steps", type=positive, default=100)
    add_picture_argument(parser, "binning.png")


def run(options: argparse.Namespace) -> int:
    """Moves and bins the particles, and checks their numbers of neighbours against NumPy. Returns the exit status."""
    side = int(np.ceil(0.6 * options.particles**0.5))
    x, binned = (qd.ndarray(vec2, options.particles) for _ in range(2))
    cells, ranks, neighbours = (qd.ndarray(qd.i32, options.particles) for _ in range(3))
    counts, starts = (qd.ndarray(qd.i32, side * side + 1) for _ in range(2))  # One more, for where the last one ends.
    x.from_numpy(bar(options.particles))
    start = time.perf_counter()
    for _ in progress(options.steps, "steps"):
        orbit(x, 0.03)
        count(x, side, counts, cells, ranks)
        qd.algorithms.exclusive_scan_add(counts, starts)
        place(x, cells, ranks, starts, binned)
        x, binned = binned, x
        count_neighbours(x, side, starts, neighbours)
    points, crowding = x.to_numpy(), neighbours.to_numpy()
    seconds = time.perf_counter() - start

    if not is_right(points, crowding, 2 / side):
        print("The numbers of neighbours differ from NumPy's.")
        return 1
    print(f"{options.particles:,} particles in {side}x{side} cells on {options.arch}: their neighbours match NumPy's.")
    print(f"{1e3 * seconds / options.steps:.1f} ms a step, compiling included")

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        dots = axes.scatter(*points.T, c=crowding, s=0.5, linewidths=0, cmap="inferno", norm="log")
        axes.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[], aspect=1, facecolor="black")
        figure.colorbar(dots, label="neighbours", format="%d")

    return save_picture(options.picture, (4.8, 4), draw)
