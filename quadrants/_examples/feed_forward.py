"""A feed-forward network whose weights are spread over a grid of cells. It runs alone, or under mpiexec.

Each row of cells has a share of the tokens, and each column a shard of the weights. A cell's partial result travels
east, and is added to on the way. Only the inputs are loaded, and only the last column stores.
"""

import argparse
import hashlib
import timeit
from typing import Any, Literal

import numpy as np

import quadrants as qd
from quadrants._examples import _ranks, positive

Halves = qd.types.NDArray[qd.f16, Literal[3]]
Floats = qd.types.NDArray[qd.f32, Literal[3]]

T, H, F = 16, 64, 64  # The tokens in a tile, the model's width, and the hidden units in a shard.
SLOPE = 0.1
TOLERANCE = 1e-3


@qd.func
def partial_result(x: Any, gate_weights: Any, up_weights: Any, down_weights: Any) -> Any:
    """Applies one shard of a gated feed-forward layer, with a leaky ReLU, to a tile of tokens."""
    gate, up = x @ gate_weights, x @ up_weights  # Products of f16 are summed in f32.
    hidden = qd.cast(qd.tile.where(gate > 0, gate, SLOPE * gate) * up, qd.f16)
    return hidden @ down_weights


@qd.kernel
def feed_forward(
    pipe: qd.Template[qd.GridPipe], x: Halves, gates: Halves, ups: Halves, downs: Halves, y: Floats
) -> None:
    """Applies the whole layer to `x`, giving `y`. The arrays hold only what this rank's cells need."""
    for row, col in pipe.cells():
        share, shard = row - pipe.owned[0].start, col - pipe.owned[1].start
        gate_weights = qd.tile.load(gates, (shard, 0, 0), (H, F))
        up_weights = qd.tile.load(ups, (shard, 0, 0), (H, F))
        down_weights = qd.tile.load(downs, (shard, 0, 0), (F, H))
        for first in range(0, x.shape[1], T):
            tokens = qd.tile.load(x, (share, first, 0), (T, H))
            partial = partial_result(tokens, gate_weights, up_weights, down_weights)
            if col > 0:
                partial += pipe.pop(qd.Direction.EAST)
            if col < pipe.grid[1] - 1:
                pipe.push(qd.Direction.EAST, partial)
            else:
                qd.tile.store(y, (share, first, 0), partial)


def make_inputs(rows: int, cols: int, tokens: int) -> list[Any]:
    """Returns random tokens and the three arrays of weights. They have both signs, so that the ReLU's slope matters."""
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((cols, *shape)) / shape[0] ** 0.5 for shape in ((H, F), (H, F), (F, H))]
    return [array.astype(np.float16) for array in (rng.standard_normal((rows, tokens, H)), *weights)]


def with_numpy(x: Any, gates: Any, ups: Any, downs: Any) -> Any:
    x, gates, ups, downs = (
        array.astype(np.float32) for array in (x, np.hstack(gates), np.hstack(ups), np.vstack(downs))
    )
    gate = x @ gates
    return (np.where(gate > 0, gate, SLOPE * gate) * (x @ ups)).astype(np.float16).astype(np.float32) @ downs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grid", type=positive, nargs=2, default=(2, 2), metavar=("ROWS", "COLS"))
    parser.add_argument("--tokens", type=positive, default=256, help="for each row of cells")
    parser.add_argument("--slots", type=positive, default=4)


def run(options: argparse.Namespace) -> int:
    """Times the layer on the grid, and checks its result against NumPy. Returns the exit status."""
    comm, (rows, cols) = _ranks.world(), options.grid
    try:
        pipe = qd.GridPipe((rows, cols), qd.f32, (T, H), slots=options.slots, comm=comm)
    except ValueError as refusal:
        raise SystemExit(f"{refusal} Choose another --grid.") from None
    x, *weights = inputs = make_inputs(rows, cols, options.tokens)
    own_rows, own_cols = pipe.owned
    x, gates, ups, downs = x[own_rows], *(array[own_cols] for array in weights)
    y = np.zeros(x.shape, np.float32)
    first, second = timeit.repeat(lambda: feed_forward(pipe, x, gates, ups, downs, y), number=1, repeat=2)

    parts = _ranks.gathered(comm, y if cols - 1 in own_cols else y[:0])
    if not parts:
        return 0
    result, expected = np.concatenate(parts), with_numpy(*inputs)
    error = abs(result - expected).max() / abs(expected).max()
    if not error < TOLERANCE:
        print(f"The result differs from NumPy's by {error:.1e} of its largest value.")
        return 1
    print(
        f"{rows} x {cols} cells on {len(parts)} rank(s) of {options.arch}: the result matches NumPy's to {error:.0e}."
    )
    print(
        f"{rows * options.tokens:,} tokens in {1e3 * second:.2f} ms (first call, with compiling: {1e3 * first:.0f} ms)"
    )
    print(f"digest {hashlib.sha256(result.tobytes()).hexdigest()[:16]}, for any number of ranks and slots")
    return 0
