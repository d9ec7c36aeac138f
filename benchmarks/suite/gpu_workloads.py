"""The GPU benchmarks' kernels, written the plain way, each with its inputs and with what NumPy says of its output."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import quadrants as qd

Array = qd.types.ndarray()


@qd.kernel
def saxpy(x: Array, y: Array, out: Array):
    for i in x:
        out[i] = 2.5 * x[i] + y[i]


@qd.kernel
def stencil(u: Array, out: Array):
    for i, j in qd.ndrange((1, u.shape[0] - 1), (1, u.shape[1] - 1)):
        out[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@qd.kernel
def dot(x: Array, y: Array, out: Array):
    for i in x:
        out[0] += x[i] * y[i]


@qd.kernel
def returned_dot(x: Array, y: Array) -> float:
    total = 0.0
    for i in x:
        total += x[i] * y[i]
    return total


@qd.kernel
def histogram(keys: Array, bins: Array):
    for i in keys:
        bins[keys[i]] += 1


@qd.kernel
def row_sums(m: Array, out: Array):
    for i, j in m:
        out[i] += m[i, j]


@qd.kernel
def waves(x: Array, out: Array):
    for i in x:
        out[i] = qd.exp(-x[i]) * qd.sin(9 * x[i]) + qd.log(1 + x[i])


class Workload(NamedTuple):
    kernel: Callable
    inputs: list
    expected: np.ndarray  # The last argument after one call, if it was zero before.

    def arguments(self):
        return [*self.inputs, np.zeros_like(self.expected)]

    def agrees(self, output):
        return np.allclose(output, self.expected, rtol=1e-3 * (output.dtype.kind == "f"), atol=1e-5)


def workloads(n):
    """Matrices are `n` by `n`, and vectors have as many elements."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, n * n), np.float32)
    m, keys = x.reshape(n, n), rng.integers(0, 256, n * n, np.int32)
    return {
        "saxpy": Workload(saxpy, [x, y], 2.5 * x + y),
        "stencil": Workload(stencil, [m], np.pad(0.25 * (m[:-2, 1:-1] + m[2:, 1:-1] + m[1:-1, :-2] + m[1:-1, 2:]), 1)),
        "dot": Workload(dot, [x, y], np.float32([(x * y).sum(dtype=np.float64)])),
        "histogram": Workload(histogram, [keys], np.bincount(keys, minlength=256).astype(np.int32)),
        "row_sums": Workload(row_sums, [m], m.sum(1, np.float64).astype(np.float32)),
        "waves": Workload(waves, [x], np.exp(-x) * np.sin(9 * x) + np.log1p(x)),
    }


def on_device(array):
    made = qd.ndarray(getattr(qd, f"{array.dtype.kind}{8 * array.itemsize}"), array.shape)
    made.from_numpy(array)
    return made
