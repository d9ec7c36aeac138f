"""The software rasteriser, written in the kernel language.

`pixels` holds 0xAARRGGBB in rows from the top, which is the form that a screen takes. Points run from (0, 0) at the
lower left to (1, 1), and radii are in pixels. The picture is cut into horizontal bands, and each iteration draws all
the shapes, in order, on one band. A later shape therefore covers an earlier one, whatever the number of threads.

For anti-aliasing, a pixel's coverage is the radius minus the pixel's distance from the circle's centre or from the
line, limited to between 0 and 1. That distance is measured from the pixel's centre for a line, and from its lower left
corner for a circle, so that the pictures match Taichi's.
"""

from typing import Any

from quadrants._frontend.func_definition import func
from quadrants._gui.host_kernel import HostKernel
from quadrants._lang import functions as fn
from quadrants._lang.annotations import NDArray, Static
from quadrants._lang.iteration import loop_config, ndrange, static
from quadrants._lang.matrix import Vector
from quadrants.types import f32, i32, u8

Array: Any = NDArray
Int: Any = i32

LANES = 8  # A row of `pixels` ends in at least this many unused cells, which a vector may overwrite.
OPAQUE = -1 << 24
_BANDS = 4


@func
def _point(points: Static, n: Any, pixels: Static, width: Any) -> Any:
    """Returns point `n` in pixels."""
    return Vector([points[n, 0] * width, points[n, 1] * pixels.shape[0]])


@func
def _clipped(low: Any, high: Any, start: Any, stop: Any) -> Any:
    """Returns the bounds of the `range` of integers from `low` to `high` that lie in `range(start, stop)`.

    NaN gives an empty range.
    """
    first = fn.min(fn.max(fn.ceil(low), start), stop)
    last = fn.min(fn.max(fn.floor(high), start - 1), stop - 1)
    return fn.cast(first, i32), fn.cast(last, i32) + 1


@func
def _rows(low: Any, high: Any, pixels: Static, band: Any) -> Any:
    """Returns the bounds of the rows from `low` to `high` that lie in this band."""
    return _clipped(low, high, pixels.shape[0] * band // _BANDS, pixels.shape[0] * (band + 1) // _BANDS)


@func
def _columns(low: Any, high: Any, width: Any) -> Any:
    """Returns the bounds of the columns from `low` to `high`, lengthened to a whole number of SIMD vectors.

    A scalar remainder loop would take longer than all the rest.
    """
    first, stop = _clipped(low, high, 0, width)
    return first, stop + (first - stop) % LANES


@func
def _unit(x: Any) -> Any:
    """Clamps `x` to the range from 0 to 1. NaN gives 0."""
    return fn.min(fn.max(x, 0), 1)


@func
def _blend(pixels: Static, x: Any, y: Any, colour: Any, coverage: Any) -> None:
    """Blends a colour into one pixel. Red and blue are far enough apart in a word to share one multiplication."""
    weight = fn.cast(_unit(coverage) * 256 + 0.5, i32)
    old = pixels[pixels.shape[0] - 1 - y, x]
    outer = (colour & 0xFF00FF) * weight + (old & 0xFF00FF) * (256 - weight) + 0x800080
    green = (colour & 0xFF00) * weight + (old & 0xFF00) * (256 - weight) + 0x8000
    pixels[pixels.shape[0] - 1 - y, x] = fn.cast(OPAQUE | (outer >> 8) & 0xFF00FF | (green >> 8) & 0xFF00, i32)


@HostKernel
def circles(pixels: Array, width: Int, centres: Array, radii: Array, colours: Array) -> None:
    loop_config(block_dim=1, vectorize=False)
    for band in range(_BANDS):
        for n in range(colours.shape[0]):
            centre, radius, colour = _point(centres, n, pixels, width), radii[n], colours[n]
            y0, y1 = _rows(centre.y - radius, centre.y + radius, pixels, band)
            if y0 < y1:
                x0, x1 = _columns(centre.x - radius, centre.x + radius, width)
                for y in range(y0, y1):
                    for x in range(x0, x1):
                        _blend(pixels, x, y, colour, radius - (Vector([x, y]) - centre).norm())


@HostKernel
def lines(pixels: Array, width: Int, begins: Array, ends: Array, radii: Array, colours: Array) -> None:
    loop_config(block_dim=1, vectorize=False)
    for band in range(_BANDS):
        for n in range(colours.shape[0]):
            a, b = _point(begins, n, pixels, width) - 0.5, _point(ends, n, pixels, width) - 0.5
            along, radius, colour = b - a, radii[n], colours[n]
            y0, y1 = _rows(fn.min(a.y, b.y) - radius, fn.max(a.y, b.y) + radius, pixels, band)
            if y0 < y1 and along.norm_sqr() * 0 == 0:  # The product is NaN unless both ends are finite.
                to_fraction = along / along.norm_sqr()
                for y in range(y0, y1):
                    # Only the part of the line that is within a radius of this row can cover any of it.
                    near = a.x + along.x * _unit((Vector([y - radius, y + radius]) - a.y) / along.y)
                    x0, x1 = _columns(near.min() - radius, near.max() + radius, width)
                    for x in range(x0, x1):
                        offset = Vector([x, y]) - a
                        _blend(pixels, x, y, colour, radius - (offset - along * _unit(offset.dot(to_fraction))).norm())


@HostKernel
def triangles(pixels: Array, width: Int, firsts: Array, seconds: Array, thirds: Array, colours: Array) -> None:
    """Fills triangles. A pixel whose centre is on an edge is covered, so that a mesh has no cracks."""
    loop_config(block_dim=1, vectorize=False)
    for band in range(_BANDS):
        for n in range(colours.shape[0]):
            a = _point(firsts, n, pixels, width) - 0.5
            b = _point(seconds, n, pixels, width) - 0.5
            c = _point(thirds, n, pixels, width) - 0.5
            low, high, area, colour = fn.min(a, b, c), fn.max(a, b, c), (b - a).cross(c - a), colours[n]
            y0, y1 = _rows(low.y, high.y, pixels, band)
            if y0 < y1 and area / area == 1:  # The quotient is NaN unless the area is finite and not zero.
                x0, x1 = _columns(low.x, high.x, width)
                for y in range(y0, y1):
                    for x in range(x0, x1):
                        u, v, w = a - Vector([x, y]), b - Vector([x, y]), c - Vector([x, y])
                        sides = Vector([u.cross(v), v.cross(w), w.cross(u)]) * area
                        _blend(pixels, x, y, colour, fn.cast(sides.min() >= 0, f32))


@HostKernel
def image(pixels: Array, values: Array, channels: Static) -> None:
    """Copies an image to the pixels. `values[x]` is its column x from the bottom up, with interleaved channels."""
    for x, row in ndrange(values.shape[0], pixels.shape[0]):
        colour = fn.cast(OPAQUE, i32)
        for c in static(range(2 if channels == 2 else 3)):
            level = values[x, (pixels.shape[0] - 1 - row) * channels + c % channels]
            if static(values.dtype == u8):
                colour |= fn.cast(fn.cast(level, i32) << (16 - 8 * c), i32)
            else:
                colour |= fn.cast(fn.cast(_unit(fn.cast(level, f32)) * 255, i32) << (16 - 8 * c), i32)
        pixels[row, x] = colour


@HostKernel
def fractions(pixels: Array, values: Array) -> None:
    """Copies the pixels to an image that is laid out as for `image`, as red, green, blue and alpha from 0 to 1."""
    for x, y in ndrange(values.shape[0], pixels.shape[0]):
        for c, shift in static(enumerate((16, 8, 0, 24))):
            values[x, 4 * y + c] = fn.cast(pixels[pixels.shape[0] - 1 - y, x] >> shift & 0xFF, f32) / 255
