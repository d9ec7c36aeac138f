"""Draw a part of the Mandelbrot set. Each pixel loops for as long as it needs, and the loop is still vectorised."""

import argparse
import time
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import quadrants as qd
from quadrants._examples import positive
from quadrants._examples._display import add_picture_argument, progress, save_picture
from quadrants.math import cmul, log2, vec2

Image = qd.types.NDArray[qd.f32, Literal[2]]

LEFT, TOP, WIDTH = -0.7507, 0.1179, 0.0112  # In the valley between the two largest bulbs.
ESCAPED = 256.0  # The square of a radius from which no point returns.
BAND = 64  # Each launch draws this many rows, so that the progress bar has something to show.


@qd.kernel
def escape_times(band: Image, first_row: int, limit: int) -> None:
    pixel = WIDTH / band.shape[1]
    for i, j in band:
        c = vec2(LEFT + j * pixel, TOP - (first_row + i) * pixel)
        z, steps = c, 0
        while steps < limit and z.norm_sqr() < ESCAPED:
            z = cmul(z, z) + c
            steps += 1
        # How far z has overshot gives a fraction of a step, which smooths the colours.
        band[i, j] = steps + 3 - log2(log2(z.norm_sqr())) if steps < limit else limit


def escape_time_in_python(c: complex, limit: int) -> float:
    z, steps = c, 0
    while steps < limit and abs(z) ** 2 < ESCAPED:
        z, steps = z * z + c, steps + 1
    return float(steps + 3 - np.log2(np.log2(abs(z) ** 2))) if steps < limit else limit


def is_right(image: NDArray[Any], limit: int) -> bool:
    """Checks a sample of pixels. It skips those in the set, or so near it that f32's rounding may decide the result."""
    for i, j in np.random.default_rng(0).integers(image.shape, size=(300, 2)).tolist():
        c = complex(LEFT, TOP) + complex(j, -i) * WIDTH / image.shape[1]
        times = [escape_time_in_python(c + 1e-6 * nudge, limit) for nudge in (0, 1, -1, 1j, -1j)]
        if max(times) < min(min(times) + 0.5, limit - 2) and not abs(image[i, j] - times[0]) < 0.5:
            return False
    return True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--width", type=positive, default=2400, help="in pixels")
    parser.add_argument("--limit", type=positive, default=1000, help="steps for a pixel")
    add_picture_argument(parser, "fractal.png")


def run(options: argparse.Namespace) -> int:
    """Computes the image band by band, and checks it against plain Python. Returns the exit status."""
    image = np.zeros(((options.width + 1) // 2, options.width), np.float32)
    first_rows = range(0, len(image), BAND)
    start = time.perf_counter()
    for k in progress(len(first_rows), "bands"):
        escape_times(image[first_rows[k] :][:BAND], first_rows[k], options.limit)
    seconds = time.perf_counter() - start

    if not is_right(image, options.limit):
        print("The escape times differ from plain Python's.")
        return 1
    print(f"{image.size:,} pixels on {options.arch}: their escape times match plain Python's.")
    print(f"{image.sum(dtype=float):,.0f} steps in {1e3 * seconds:.0f} ms, compiling included")

    def draw(figure: Any) -> None:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[], facecolor="black")
        axes.imshow(np.ma.masked_where(image >= options.limit, np.log1p(image)), cmap="magma", aspect="auto")

    return save_picture(options.picture, (8, 4), draw)
