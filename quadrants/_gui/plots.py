"""The geometry and the colours of plots: arrows, grids of points, and colour maps."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._gui.extra import needed_for

_Floats = NDArray[np.floating[Any]]
_LONGEST_ARROW = 0.1  # In a vector field, as a fraction of the picture.


def arrow_lines(origins: _Floats, directions: _Floats, tip_scale: float, angle: float) -> list[tuple[_Floats, _Floats]]:
    """Returns a pair of start points and end points for the arrows' shafts, and one for each side of their heads."""
    tips = origins + directions
    cos, sin = tip_scale * np.cos(np.radians(angle)), tip_scale * np.sin(np.radians(angle))
    return [(origins, tips), *((tips, tips + directions @ [[-cos, side], [-side, -cos]]) for side in (sin, -sin))]


def lattice(xs: _Floats, ys: _Floats) -> _Floats:
    """Returns every point (x, y) with x in `xs` and y in `ys`, as an array of the shape (n, 2)."""
    return np.stack(np.meshgrid(xs, ys, indexing="ij"), axis=-1).reshape(-1, 2)


def cell_points(shape: tuple[int, ...], bound: float) -> _Floats:
    """Returns a point for each cell of a grid. The outermost points are `bound` cells from the picture's edge."""
    return lattice(*(np.linspace(bound / cells, 1 - bound / cells, cells) for cells in shape[:2]))


def sampled_arrows(vectors: NDArray[Any], spacing: int) -> tuple[_Floats, _Floats]:
    """Returns the origins and directions of arrows for every `spacing`-th vector, scaled by the longest in the grid."""
    lengths = np.hypot(vectors[..., 0], vectors[..., 1])
    longest = lengths.max(initial=0, where=np.isfinite(lengths)) or 1
    origins = lattice(*(np.arange(0, cells, spacing) / cells for cells in lengths.shape))
    return origins, vectors[::spacing, ::spacing].reshape(-1, 2) / longest * _LONGEST_ARROW


@functools.cache
def _plasma() -> NDArray[np.uint8]:
    """Returns the 256 colours of the colour map "plasma", followed by black for NaN."""
    with needed_for("GUI.contour", "matplotlib"):
        from matplotlib import colormaps

    return np.vstack([colormaps["plasma"](np.arange(256), bytes=True), np.zeros(4, np.uint8)])


def colour_mapped(values: NDArray[Any], shape: tuple[int, int], normalize: bool) -> NDArray[np.uint8]:
    """Returns an image of the given shape in which colours show the values, interpolated bilinearly. NaN is black."""
    finite = values[np.isfinite(values)].astype(np.float64) if normalize else ()
    with np.errstate(invalid="ignore", over="ignore"):
        if len(finite):
            values = (values - np.min(finite)) / (np.ptp(finite) or 1)
        values = _resampled(_resampled(values.astype(np.float32).T, shape[1]).T, shape[0])
        return _plasma().take(np.fmin(np.clip(values * 256, 0, 255), 256).astype(np.intp), axis=0)


def _resampled(rows: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Interpolates linearly between the rows to give `count` rows. The first and the last row stay the same."""
    places = np.linspace(0, len(rows) - 1, count, dtype=np.float32)
    below, above = rows[np.floor(places).astype(np.intp)], rows[np.ceil(places).astype(np.intp)]
    return below + (above - below) * (places % 1)[:, None]
