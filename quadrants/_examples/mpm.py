"""Throw two snowballs at each other, with the material point method.

The simulation is in _snow.py, beside this file.
"""

import argparse
import time
from typing import Any

import numpy as np

from quadrants._examples import positive
from quadrants._examples._display import add_picture_argument, progress, save_picture
from quadrants._examples._snow import WALL, Snow

_MOMENTS = (0.04, 0.15, 0.4, 1.0)  # When the picture's panels are taken, as shares of the run.


def _cells(text: str) -> int:
    if positive(text) < 4 * WALL:
        raise argparse.ArgumentTypeError(f"the walls need a grid of at least {4 * WALL} cells")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--particles", type=positive, default=12_000)
    parser.add_argument("--cells", type=_cells, default=128, help="along each side of the grid")
    parser.add_argument("--steps", type=positive, default=6_000)
    parser.add_argument("--dimensions", type=int, choices=(2, 3), default=2)
    add_picture_argument(parser, "mpm.png")


def run(options: argparse.Namespace) -> int:
    """Simulates the snow, and checks that the grid holds all its mass. Returns the exit status."""
    snow, frames = Snow(options.particles, options.cells, options.dimensions), {}
    wanted = {int(share * (options.steps - 1)) for share in _MOMENTS}
    start = time.perf_counter()
    for step in progress(options.steps, "steps"):
        snow.step()
        if step in wanted:
            frames[(step + 1) * snow.dt] = snow.x.to_numpy()
    seconds = time.perf_counter() - start

    mass = snow.grid_mass.to_numpy().sum(dtype=float)
    if not np.isfinite(snow.v.to_numpy()).all() or not abs(mass / options.particles - 1) < 1e-3:
        print(f"The simulation has failed: its grid holds the mass of {mass:,.1f} particles.")
        return 1
    print(f"{options.particles:,} particles on {options.arch}: the grid holds all their mass.")
    print(f"{1e3 * seconds / options.steps:.2f} ms a step, compiling included")

    def draw(figure: Any) -> None:
        colours = np.resize(["#f4f8ff", "#7cc4ff"], options.particles)
        for axes, (moment, x) in zip(figure.subplots(1, len(frames), squeeze=False)[0], frames.items()):
            axes.scatter(x[:, 0], x[:, 1], s=0.8, c=colours, linewidths=0)
            axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect=1, facecolor="#14213d")
            axes.set_title(f"{moment:.3f} s", fontsize=10)

    return save_picture(options.picture, (2.4 * len(frames), 2.75), draw)
