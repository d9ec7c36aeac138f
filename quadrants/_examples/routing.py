"""Route each token to its 8 best of 64 experts with tiles, and compare the result and the time with NumPy's."""

import argparse
import timeit
from typing import Any, Literal

import numpy as np

import quadrants as qd
from quadrants._examples import positive

Floats = qd.types.NDArray[qd.f32, Literal[2]]
Integers = qd.types.NDArray[qd.i32, Literal[2]]

EXPERTS, K = 64, 8
TOKENS = 8  # In one tile.


@qd.kernel
def route(logits: Floats, experts: Integers, weights: Floats) -> None:
    for number in range((logits.shape[0] + TOKENS - 1) // TOKENS):
        corner = (number * TOKENS, 0)
        scores = qd.tile.load(logits, corner, (TOKENS, EXPERTS))  # The last tile may hang over the edge.
        best, chosen = qd.tile.topk(scores, K, qd.tile.ci(0, (1, EXPERTS)))
        shares = qd.exp(best - best[:, :1])
        qd.tile.store(experts, corner, chosen)
        qd.tile.store(weights, corner, shares / shares.sum(axis=1, keepdims=True))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=positive, default=100_000)


def run(options: argparse.Namespace) -> int:
    """Routes random tokens, and compares the routes and the time with NumPy's. Returns the exit status."""
    # Rounded to f16, as a model's logits often are, so that some experts tie.
    logits = np.random.default_rng(0).standard_normal((options.tokens, EXPERTS)).astype(np.float16).astype(np.float32)
    experts, weights = np.zeros((options.tokens, K), np.int32), np.zeros((options.tokens, K), np.float32)

    def with_numpy() -> Any:
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, :K]
        shares = np.exp(np.take_along_axis(logits, chosen, 1))
        return chosen, shares / shares.sum(axis=1, keepdims=True)

    expected = with_numpy()
    first = timeit.timeit(lambda: route(logits, experts, weights), number=1)
    ours = min(timeit.repeat(lambda: route(logits, experts, weights), number=1, repeat=3))
    numpy = min(timeit.repeat(with_numpy, number=1, repeat=3))

    for token in range(min(4, options.tokens)):
        print(f"token {token}:", *(f"{e:2} ({w:.0%})" for e, w in zip(experts[token], weights[token])))
    if not np.array_equal(experts, expected[0]) or not np.allclose(weights, expected[1], rtol=1e-4):
        print("The routes differ from NumPy's.")
        return 1
    print(f"\n{options.tokens:,} tokens on {options.arch}: the routes match NumPy's.")
    print(f"kernel {1e3 * ours:.1f} ms (first call, with compiling: {1e3 * first:.0f} ms)")
    print(f"NumPy  {1e3 * numpy:.1f} ms with a stable sort, {numpy / ours:.1f} times as long")
    return 0
