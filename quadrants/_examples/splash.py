"""Throw drops of water across a box, with the material point method on a sparse grid.

Only the sparse blocks that hold water exist. Each step frees them all, and the particles activate those they need.
"""

import argparse
import time
from typing import Any

import numpy as np

import quadrants as qd
from quadrants._examples import positive
from quadrants._examples._display import add_picture_argument, progress, save_picture
from quadrants.math import ivec2, vec2

BLOCK = 8  # Nodes along each side of a block.
WALL = 3  # The nodes at each edge that water cannot pass.
STIFFNESS, GRAVITY = 150.0, 9.8
DROPS = (((0.15, 0.7), (2.2, 0.5)), ((0.85, 0.66), (-2.0, 1.0)), ((0.5, 0.2), (0.0, 3.4)))  # Centres and velocities.
_MOMENTS = (0.1, 0.35, 0.6, 1.0)  # When the picture's panels are taken, as shares of the run.


@qd.data_oriented
class Water:
    """The particles and the sparse grid of one simulation. `step` advances it by `dt`."""

    def __init__(self, particles: int, blocks: int) -> None:
        self.nodes = blocks * BLOCK
        self.dt = 0.35 / (self.nodes * STIFFNESS**0.5)  # Sound crosses a third of a cell in one step.
        self.x, self.v = (qd.Vector.field(2, qd.f32, particles) for _ in range(2))
        self.slope, self.volume = qd.Matrix.field(2, 2, qd.f32, particles), qd.field(qd.f32, particles)
        self.mass, self.momentum = qd.field(qd.f32), qd.Vector.field(2, qd.f32)
        self.blocks = qd.root.pointer(qd.ij, blocks)
        self.blocks.dense(qd.ij, BLOCK).place(self.mass, self.momentum)

        number = np.arange(particles)
        centres, velocities = np.array(DROPS)[number * len(DROPS) // particles].transpose(1, 0, 2)
        spiral = 0.055 * np.sqrt(number * len(DROPS) / particles % 1) * np.exp(2.39996j * number)  # It fills a disc.
        self.x.from_numpy(centres + np.stack([spiral.real, spiral.imag], 1))
        self.v.from_numpy(velocities)
        self.volume.fill(1)

    @qd.func
    def around(self, p: int) -> tuple[ivec2, vec2, qd.Matrix]:
        """Returns the first of the 3 x 3 nodes around a particle, its offset from that node, and the nodes' weights."""
        first = qd.floor(self.x[p] * self.nodes - 0.5, qd.i32)
        f = self.x[p] * self.nodes - first
        return first, f, qd.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])

    @qd.kernel
    def transfer(self) -> None:
        """Scatters the particles to the grid, applies gravity and the walls there, and gathers the velocities back."""
        for p in self.x:
            first, f, weights = self.around(p)
            push = 4 * self.dt * self.nodes * STIFFNESS * (1 - self.volume[p])
            for i, j in qd.static(qd.ndrange(3, 3)):
                arm, weight = qd.Vector([i, j]) - f, weights[i, 0] * weights[j, 1]
                self.mass[first.x + i, first.y + j] += weight
                self.momentum[first.x + i, first.y + j] += weight * (self.v[p] + self.slope[p] @ arm + push * arm)
        for node in qd.grouped(self.mass):  # This visits only the blocks that the loop above has activated.
            v = self.momentum[node] / qd.max(self.mass[node], 1e-20) - qd.Vector([0, GRAVITY * self.dt])
            v = qd.select(node < WALL, qd.max(v, 0), v)
            self.momentum[node] = qd.select(node >= self.nodes - WALL, qd.min(v, 0), v)
        for p in self.x:
            first, f, weights = self.around(p)
            v, slope = qd.Vector.zero(qd.f32, 2), qd.Matrix.zero(qd.f32, 2, 2)
            for i, j in qd.static(qd.ndrange(3, 3)):
                share = weights[i, 0] * weights[j, 1] * self.momentum[first.x + i, first.y + j]
                v += share
                slope += 4 * share.outer_product(qd.Vector([i, j]) - f)
            self.v[p], self.slope[p] = v, slope
            self.volume[p] = qd.min(1, self.volume[p] * (1 + self.dt * self.nodes * slope.trace()))
            self.x[p] = qd.math.clamp(self.x[p] + self.dt * v, 1 / self.nodes, 1 - 2 / self.nodes)

    def step(self) -> None:
        self.blocks.deactivate_all()
        self.transfer()

    @qd.kernel
    def mark_blocks(self, active: qd.types.NDArray) -> None:
        for i, j in self.blocks:
            active[i, j] = 1


def blocks_under(x: Any, blocks: int) -> Any:
    """Returns an array with a 1 for each sparse block that holds one of the nodes around some particle."""
    first = np.floor(x * np.float32(blocks * BLOCK) - 0.5).astype(int)
    wanted = np.zeros((blocks, blocks), np.int32)
    for corner in np.ndindex(2, 2):
        wanted[tuple((first + 2 * np.array(corner)).T // BLOCK)] = 1
    return wanted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--particles", type=positive, default=9_000)
    parser.add_argument("--blocks", type=positive, default=32, help="along each side of the grid")
    parser.add_argument("--steps", type=positive, default=4_500)
    add_picture_argument(parser, "splash.png")


def run(options: argparse.Namespace) -> int:
    """Simulates the water, and checks the grid's mass and its active blocks. Returns the exit status."""
    water, frames = Water(options.particles, options.blocks), {}
    wanted = {int(share * (options.steps - 1)) for share in _MOMENTS}
    start = time.perf_counter()
    for step in progress(options.steps, "steps"):
        x = water.x.to_numpy() if step in wanted else None
        water.step()
        if x is not None:
            active = np.zeros(water.blocks.shape, np.int32)
            water.mark_blocks(active)
            frames[step * water.dt] = x, active
    seconds = time.perf_counter() - start

    if not abs(water.mass.to_numpy().sum(dtype=float) / options.particles - 1) < 1e-3:
        print("The simulation has failed: its grid does not hold the particles' mass.")
        return 1
    if not all(np.array_equal(active, blocks_under(x, options.blocks)) for x, active in frames.values()):
        print("The simulation has failed: its active blocks are not those under the particles.")
        return 1
    print(
        f"{options.particles:,} particles on {options.arch}: the grid has their mass, and only the blocks under them."
    )
    print(f"{1e3 * seconds / options.steps:.2f} ms a step, compiling included")

    def draw(figure: Any) -> None:
        colours = np.array(["#7cc4ff", "#f4f8ff", "#5eead4"])[np.arange(options.particles) * 3 // options.particles]
        for axes, (moment, (x, active)) in zip(figure.subplots(1, len(frames), squeeze=False)[0], frames.items()):
            edges = np.linspace(0, 1, options.blocks + 1)
            blocks = np.ma.masked_equal(active.T, 0)
            axes.pcolormesh(edges, edges, blocks, cmap="Blues", vmin=0, vmax=1.25, edgecolors="#14213d", linewidth=0.3)
            axes.scatter(x[:, 0], x[:, 1], s=0.5, c=colours, linewidths=0)
            axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect=1, facecolor="#14213d")
            axes.set_title(f"{moment:.2f} s: {active.mean():.0%} of the blocks", fontsize=10)

    return save_picture(options.picture, (2.4 * len(frames), 2.75), draw)
