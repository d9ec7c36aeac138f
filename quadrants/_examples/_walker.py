"""A body of masses and springs on rough ground. Each spring is a muscle, with its own strength and phase."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

import quadrants as qd

SIDE, CELLS = 0.1, [(0, 0), (0, 1), (1, 1), (2, 1), (3, 1), (3, 0)]  # A back on two legs, in squares. Masses are 1.
DT, GRAVITY, STIFFNESS, DAMPING = 0.002, 9.8, 10_000.0, 30.0
FRICTION, SLIP = 0.8, 0.2  # Friction builds up smoothly over the speed SLIP, so that it has a gradient.
BEAT, STROKE = 2 * np.pi * 3, 0.08  # The muscles' angular frequency, and by what share each can change its length.
RATE = 0.25  # How far the controls move in a round of training.

_SQUARES = [[(x + i, y + j) for i in (0, 1) for j in (0, 1)] for x, y in CELLS]
_CORNERS = sorted({corner for square in _SQUARES for corner in square})
START = SIDE * np.array(_CORNERS, float)
SPRINGS = np.array(sorted({pair for s in _SQUARES for pair in itertools.combinations(map(_CORNERS.index, s), 2)}))
LENGTHS = np.linalg.norm(START[SPRINGS[:, 1]] - START[SPRINGS[:, 0]], axis=1)


@qd.data_oriented
class Walker:
    """The state of the body and the controls of its muscles, with the simulation and its training."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.x, self.v, self.force = (qd.Vector.field(2, qd.f32, len(START), needs_grad=True) for _ in range(3))
        self.controls = qd.Vector.field(2, qd.f32, len(SPRINGS), needs_grad=True)  # The weights of a sine and a cosine.
        self.distance = qd.field(qd.f32, (), needs_grad=True)
        self.ends, self.lengths = qd.Vector.field(2, qd.i32, len(SPRINGS)), qd.field(qd.f32, len(SPRINGS))
        self.ends.from_numpy(SPRINGS)
        self.lengths.from_numpy(LENGTHS)
        self.controls.from_numpy(np.random.default_rng(0).normal(0, 0.1, SPRINGS.shape))

    @qd.kernel
    def step(self, time: float) -> None:
        """Advances the simulation by DT. It overwrites the state, and a tape saves the old values that it needs."""
        for s in self.ends:
            a, b = self.ends[s]
            span = self.x[b] - self.x[a]
            along = span.normalized()
            effort = qd.tanh(self.controls[s].dot(qd.Vector([qd.sin(BEAT * time), qd.cos(BEAT * time)])))
            stretch = span.norm() - self.lengths[s] * (1 + STROKE * effort)
            pull = along * (STIFFNESS * stretch + DAMPING * (self.v[b] - self.v[a]).dot(along))
            self.force[a] += pull
            self.force[b] -= pull
        for i in self.x:
            support = STIFFNESS * max(-self.x[i].y, 0.0)
            outside = qd.Vector([-FRICTION * support * qd.tanh(self.v[i].x / SLIP), support - GRAVITY])
            self.v[i] += DT * (self.force[i] + outside)
            self.x[i] += DT * self.v[i]
            self.force[i] = 0

    @qd.kernel
    def measure(self) -> None:
        """Adds to `distance` how far the centre of mass has moved to the right."""
        for i in self.x:
            self.distance[None] += self.x[i].x / len(START)
        self.distance[None] -= START[:, 0].mean()

    def walk(self) -> Iterator[int]:
        """Resets the body and runs the simulation, yielding after each step."""
        self.x.from_numpy(START)
        self.v.fill(0)
        self.distance.fill(0)
        for step in range(self.steps):
            self.step(step * DT)
            yield step
        self.measure()

    def run(self) -> float:
        """Runs the whole simulation, and returns how far the centre of mass has moved."""
        for _ in self.walk():
            pass
        return float(self.distance[None])

    def gradient(self) -> np.ndarray:
        """Returns the gradient of the distance with respect to the controls."""
        with qd.ad.Tape(self.distance) as tape:
            self.run()
        self.tape_bytes = tape.peak_bytes
        return np.asarray(self.controls.grad.to_numpy())

    def train(self, rounds: Iterable[int]) -> Iterator[float]:
        """Does gradient ascent with momentum, yields the distance before each update, and ends on the best controls."""
        heading, tried = np.zeros(SPRINGS.shape), {}
        for _ in rounds:
            gradient = self.gradient()  # Its length varies wildly once the walker jumps, so only its direction is used.
            heading = 0.7 * heading + 0.3 * gradient / (np.linalg.norm(gradient) + 1e-30)
            controls = self.controls.to_numpy()
            tried[self.distance[None]] = controls
            self.controls.from_numpy(controls + RATE * heading)
            yield self.distance[None]
        self.controls.from_numpy(tried[max(tried)])


def distance_in_numpy(controls: np.ndarray, steps: int) -> float:
    """Runs the same simulation in NumPy with f64 and returns the distance, as a reference for the gradient."""
    x, v = START, np.zeros_like(START)
    incidence = np.diff(np.eye(len(START))[SPRINGS], axis=1)[:, 0]  # A row for each spring: -1 and 1 at its two ends.
    for phase in BEAT * DT * np.arange(steps):
        spans = incidence @ x
        lengths = np.linalg.norm(spans, axis=1)
        along, effort = spans / lengths[:, None], np.tanh(controls @ [np.sin(phase), np.cos(phase)])
        tension = STIFFNESS * (lengths - LENGTHS * (1 + STROKE * effort)) + DAMPING * (incidence @ v * along).sum(1)
        support = STIFFNESS * np.maximum(-x[:, 1], 0)
        outside = np.stack([-FRICTION * support * np.tanh(v[:, 0] / SLIP), support - GRAVITY], 1)
        v = v + DT * (outside - incidence.T @ (along * tension[:, None]))
        x = x + DT * v
    return float((x - START)[:, 0].mean())
