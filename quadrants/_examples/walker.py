"""Teach a body of springs to run, by the gradient of its distance through the whole simulation.

The simulation is in _walker.py, beside this file.
"""

import argparse
import time
from typing import Any

import numpy as np

from quadrants._examples import positive
from quadrants._examples._display import add_picture_argument, progress, save_picture
from quadrants._examples._walker import DT, SPRINGS, Walker, distance_in_numpy

_POSES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=1_000, help=f"of {DT} s, in each round")
    parser.add_argument("--rounds", type=positive, default=30, help="of gradient ascent")
    add_picture_argument(parser, "walker.png")


def _slopes(walker: Walker) -> tuple[float, float]:
    """Returns the distance's derivative along a random direction, from the gradient and from finite differences."""
    controls, direction = walker.controls.to_numpy(), np.random.default_rng(1).normal(size=SPRINGS.shape)
    ahead, behind = (distance_in_numpy(controls + h * direction, walker.steps) for h in (1e-6, -1e-6))
    return float((walker.gradient() * direction).sum()), (ahead - behind) / 2e-6


def _poses(walker: Walker) -> list[Any]:
    """Returns the positions of the masses at evenly spaced moments of one run."""
    wanted = np.linspace(0, walker.steps - 1, _POSES).astype(int).tolist()
    return [walker.x.to_numpy() for step in walker.walk() if step in wanted]


def run(options: argparse.Namespace) -> int:
    """Checks the gradient against finite differences, and then trains the walker. Returns the exit status."""
    walker = Walker(options.steps)
    found, expected = _slopes(walker)
    if not abs(found - expected) <= 0.02 * abs(expected) + 1e-6:
        print(f"The gradient is wrong: it gives a slope of {found:.6g}, and finite differences {expected:.6g}.")
        return 1
    print(f"The gradient gives a slope of {found:.4g}, and NumPy's finite differences {expected:.4g}.")

    start = time.perf_counter()
    distances = list(walker.train(progress(options.rounds, "rounds")))
    seconds = time.perf_counter() - start
    poses = _poses(walker)
    print(f"In {options.steps * DT:g} s the walker went {distances[0]:.3f} m, and now goes {max(distances):.3f} m.")
    print(
        f"{1e3 * seconds / options.rounds:.0f} ms a round on {options.arch}, with {walker.tape_bytes:,} bytes of tape"
    )

    def draw(figure: Any) -> None:
        track, curve = figure.subplots(1, 2, width_ratios=(3.5, 1))
        for number, x in enumerate(poses, 1):
            track.plot(*x[SPRINGS].transpose(2, 1, 0), color="#1d5fa8", alpha=0.15 + 0.85 * number / len(poses), lw=1)
        track.axhspan(-0.05, 0, color="#c9b99b")
        track.set(ylim=(-0.05, 0.45), yticks=[], aspect=1, xlabel="metres", title="The best run, at equal intervals")
        curve.plot(distances, color="#1d5fa8")
        curve.set(xlabel="round", ylabel="metres", title="Distance")

    return save_picture(options.picture, (9.6, 2.3), draw)
