"""Count samples into bins with atomics, and compare the result and the time with NumPy's."""

import argparse
import timeit
from typing import Any, Literal

import numpy as np

import quadrants as qd
from quadrants._examples import positive

Samples = qd.types.NDArray[qd.f32, Literal[1]]
Counts = qd.types.NDArray[qd.i32, Literal[1]]

LOW, HIGH = -4.0, 4.0


@qd.kernel
def histogram(samples: Samples, counts: Counts) -> None:
    for k in counts:
        counts[k] = 0
    for i in samples:
        if LOW <= samples[i] < HIGH:
            counts[int((samples[i] - LOW) * (counts.shape[0] / (HIGH - LOW)))] += 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--samples", type=positive, default=10_000_000)


def run(options: argparse.Namespace) -> int:
    """Prints the histogram, and compares its counts and its time with NumPy's. Returns the exit status."""
    # Multiples of 1/4096, so that no rounding can move a sample across the edge of a bin.
    samples = np.round(np.random.default_rng(0).standard_normal(options.samples, np.float32) * 4096) / 4096
    counts = np.zeros(16, np.int32)

    def with_numpy() -> Any:
        return np.histogram(samples, len(counts), (LOW, HIGH))[0]

    expected = with_numpy()
    expected[-1] -= np.count_nonzero(samples == HIGH)  # NumPy's last bin includes its upper edge.
    first = timeit.timeit(lambda: histogram(samples, counts), number=1)
    ours = min(timeit.repeat(lambda: histogram(samples, counts), number=1, repeat=3))
    numpy = min(timeit.repeat(with_numpy, number=1, repeat=3))

    for edge, count in zip(np.linspace(LOW, HIGH, len(counts) + 1), counts.tolist()):
        print(f"{edge:5.1f} {count:>10,} {'#' * round(50 * count / max(counts.max(), 1))}")
    if not np.array_equal(counts, expected):
        print(f"The counts differ from NumPy's: {expected}")
        return 1
    print(f"\n{options.samples:,} samples on {options.arch}: the counts match NumPy's.")
    print(f"kernel {1e3 * ours:.1f} ms (first call, with compiling: {1e3 * first:.0f} ms)")
    print(f"NumPy  {1e3 * numpy:.1f} ms, {numpy / ours:.1f} times as long")
    return 0
