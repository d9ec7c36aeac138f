"""Snow by the moving least squares material point method (MLS-MPM), in the unit square or cube.

Particles carry the material; a grid, rebuilt at each step, carries the forces between them. This file uses nothing
that Genesis AI's Quadrants lacks, so that benchmarks/mpm.py can run it on both.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import quadrants as qd

GRAVITY = 9.8
YOUNG, POISSON = 1400.0, 0.2  # For a density of 1.
MU, LAMBDA = YOUNG / (2 * (1 + POISSON)), YOUNG * POISSON / ((1 + POISSON) * (1 - 2 * POISSON))
LEAST_STRETCH, MOST_STRETCH = 0.975, 1.0075  # Beyond these, snow yields.
HARDENING = 10.0
WALL = 3  # The thickness of the walls, in grid cells.


def two_snowballs(particles: int, dimensions: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the positions and the velocities of the particles of two balls that fly towards each other."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(particles, dimensions))
    radii = 0.12 * rng.random((particles, 1)) ** (1 / dimensions)
    offsets = directions * radii / np.linalg.norm(directions, axis=1, keepdims=True)
    ball = np.arange(particles) % 2
    positions = np.array([[0.385, 0.56, 0.5], [0.615, 0.47, 0.5]])[ball, :dimensions] + offsets
    velocities = np.array([[4.0, 0.5, 0], [-4.0, 1.5, 0]])[ball, :dimensions]
    return positions.astype(np.float32), velocities.astype(np.float32)


@qd.data_oriented
class Snow:
    """The particles and the grid of one simulation. `step` advances it by `dt`."""

    def __init__(self, particles: int, cells: int, dimensions: int = 2) -> None:
        self.cells, self.dimensions, self.dt = cells, dimensions, 0.008 / cells
        self.x = qd.Vector.field(dimensions, qd.f32, particles)
        self.v = qd.Vector.field(dimensions, qd.f32, particles)
        self.affine = qd.Matrix.field(dimensions, dimensions, qd.f32, particles)  # The gradient of the velocity.
        self.elastic = qd.Matrix.field(dimensions, dimensions, qd.f32, particles)  # The deformation that springs back.
        self.plastic = qd.field(qd.f32, particles)  # The change of volume that does not.
        self.grid_v = qd.Vector.field(dimensions, qd.f32, (cells,) * dimensions)
        self.grid_mass = qd.field(qd.f32, (cells,) * dimensions)
        positions, velocities = two_snowballs(particles, dimensions)
        self.x.from_numpy(positions)
        self.v.from_numpy(velocities)
        self.elastic.from_numpy(np.tile(np.eye(dimensions, dtype=np.float32), (particles, 1, 1)))
        self.plastic.fill(1)

    @qd.func
    def stencil(self, p: int) -> Any:
        """Returns a particle's first grid node, its offset from that node in cells, and its interpolation weights.

        A particle touches 3 nodes along each axis, and `weights[k, axis]` is the weight of node `k` along one axis.
        """
        base = qd.cast(self.x[p] * self.cells - 0.5, qd.i32)
        f = self.x[p] * self.cells - base
        return base, f, qd.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])

    @qd.func
    def deform(self, p: int) -> Any:
        """Updates a particle's deformation, and returns its stress. What exceeds the elastic limits becomes plastic."""
        identity = qd.Matrix.identity(qd.f32, self.dimensions)
        U, S, V = qd.svd((identity + self.dt * self.affine[p]) @ self.elastic[p])
        volume, plastic = 1.0, self.plastic[p]
        for axis in qd.static(range(self.dimensions)):
            stretch = qd.math.clamp(S[axis, axis], LEAST_STRETCH, MOST_STRETCH)
            plastic *= S[axis, axis] / stretch
            S[axis, axis] = stretch
            volume *= stretch
        F = U @ S @ V.transpose()
        self.elastic[p], self.plastic[p] = F, plastic
        hardness = qd.min(qd.exp(HARDENING * (1 - plastic)), 4.0)  # Stiffer snow would need shorter steps.
        shear = 2 * MU * (F - U @ V.transpose()) @ F.transpose()
        return hardness * (shear + LAMBDA * volume * (volume - 1) * identity)

    @qd.kernel
    def step(self) -> None:
        """Advances the simulation by `dt`: particles to grid, then the grid's own update, and grid to particles."""
        for node in qd.grouped(self.grid_mass):
            self.grid_v[node], self.grid_mass[node] = qd.Vector.zero(qd.f32, self.dimensions), 0.0

        for p in self.x:  # Particles to grid. Each has a mass of 1, and `+=` on a field is atomic.
            base, f, weights = self.stencil(p)
            gradient = self.affine[p] / self.cells - 4 * self.dt * self.cells * self.deform(p)
            v = self.v[p]
            for offset in qd.static(qd.grouped(qd.ndrange(*(3,) * self.dimensions))):
                weight = 1.0
                for axis in qd.static(range(self.dimensions)):
                    weight *= weights[offset[axis], axis]
                self.grid_v[base + offset] += weight * (v + gradient @ (offset - f))
                self.grid_mass[base + offset] += weight

        for node in qd.grouped(self.grid_mass):  # Momentum to velocity, then gravity and the walls.
            if self.grid_mass[node] > 0:
                velocity = self.grid_v[node] / self.grid_mass[node]
                velocity[1] -= self.dt * GRAVITY
                hits_wall = ((node < WALL) & (velocity < 0)) | ((node > self.cells - 1 - WALL) & (velocity > 0))
                self.grid_v[node] = qd.select(hits_wall.any(), 0.0, velocity)

        for p in self.x:  # Grid to particles.
            base, f, weights = self.stencil(p)
            v = qd.Vector.zero(qd.f32, self.dimensions)
            affine = qd.Matrix.zero(qd.f32, self.dimensions, self.dimensions)
            for offset in qd.static(qd.grouped(qd.ndrange(*(3,) * self.dimensions))):
                weight = 1.0
                for axis in qd.static(range(self.dimensions)):
                    weight *= weights[offset[axis], axis]
                share = weight * self.grid_v[base + offset]
                v += share
                affine += share.outer_product(offset - f)
            self.v[p], self.affine[p] = v, 4 * self.cells * affine
            self.x[p] = qd.math.clamp(self.x[p] + self.dt * v, 1 / self.cells, 1 - 2 / self.cells)
