"""The drawing calls of `GUI`."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadrants._gui import arguments, plots, raster
from quadrants._gui.arguments import BadInput, Colour, Number, Point
from quadrants._gui.canvas import Canvas
from quadrants._gui.fonts import mask_of

_WHITE = 0xFFFFFF


class Drawing:
    """A picture with methods that draw on it. `GUI` derives from it, and adds the screen and the events."""

    res: tuple[int, int]
    """The width and the height, in pixels."""
    background_color: int
    """The colour with which each frame begins."""

    def __init__(self, res: Any, background_color: Colour) -> None:
        sides = np.array([res, res] if np.ndim(res) == 0 else res)
        if sides.shape != (2,) or sides.dtype.kind not in "iuf" or (sides < 1).any() or (sides % 1).any():
            raise BadInput(f"`res` must be a positive integer, or a width and a height, not {res!r}.")
        self.res, self.background_color = (int(sides[0]), int(sides[1])), arguments.colour(background_color)
        self._canvas = Canvas(*self.res)
        self.clear()

    def clear(self, color: Colour | None = None) -> None:
        """Fills the picture with a colour, by default that of the background."""
        self._canvas.clear(arguments.colour(self.background_color if color is None else color))

    def set_image(self, img: ArrayLike) -> None:
        """Replaces the picture by an image of the same size, which is a field or an array.

        The image is grey, RG, RGB or RGBA. Its alpha is ignored.
        """
        image = arguments.image(img)
        if image.shape[:2] != self.res:
            raise BadInput(
                f"The image has the size {image.shape[:2]}, but the GUI has {self.res}. The first index is x. "
                "qd.tools.imresize changes an image's size."
            )
        self._canvas.set_image(image)

    def get_image(self) -> NDArray[np.float32]:
        """Returns what has been drawn since the last `show`, as floats from 0 to 1 of the shape (width, height, 4)."""
        image = np.empty((*self.res, 4), np.float32)
        raster.fractions(self._canvas.padded(), image.reshape(self.res[0], -1))
        return image

    def contour(self, scalar_field: ArrayLike, normalize: bool = False) -> None:
        """Replaces the picture by a colour map of a 2-D array of any size.

        The colours span the values from 0 to 1, or with `normalize` the array's own range.
        """
        self.set_image(plots.colour_mapped(arguments.grid("scalar_field", scalar_field), self.res, normalize))

    def circle(self, pos: Point, color: Colour = _WHITE, radius: Number = 1) -> None:
        """Draws a disc at `pos`, with a radius in pixels."""
        self._canvas.draw_one(raster.circles, arguments.point("pos", pos), float(radius), arguments.colour(color))

    def circles(
        self,
        pos: ArrayLike,
        radius: ArrayLike = 1,
        color: ArrayLike = _WHITE,
        palette: ArrayLike | None = None,
        palette_indices: ArrayLike | None = None,
    ) -> None:
        """Draws a disc at each point. With a palette, disc `i` has the colour `palette[palette_indices[i]]`."""
        (centres,) = arguments.points(pos=pos)
        if palette is None and palette_indices is None:
            colours = arguments.colours("color", color, len(centres))
        else:
            colours = arguments.from_palette(palette, palette_indices, len(centres))
        self._canvas.draw(raster.circles, centres, arguments.radii(radius, len(centres)), colours)

    def line(self, begin: Point, end: Point, radius: Number = 1, color: Colour = _WHITE) -> None:
        """Draws a line with round ends."""
        ends = arguments.point("begin", begin), arguments.point("end", end)
        self._canvas.draw_one(raster.lines, *ends, float(radius), arguments.colour(color))

    def lines(self, begin: ArrayLike, end: ArrayLike, radius: ArrayLike = 1, color: ArrayLike = _WHITE) -> None:
        """Draws a line from each point of `begin` to the corresponding point of `end`."""
        begins, ends = arguments.points(begin=begin, end=end)
        radii, colours = arguments.radii(radius, len(ends)), arguments.colours("color", color, len(ends))
        self._canvas.draw(raster.lines, begins, ends, radii, colours)

    def rect(self, topleft: Point, bottomright: Point, radius: Number = 1, color: Colour = _WHITE) -> None:
        """Draws the outline of a rectangle."""
        (left, top), (right, bottom) = arguments.point("topleft", topleft), arguments.point("bottomright", bottomright)
        corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        for begin, end in itertools.pairwise(corners):
            self.line(begin, end, radius, color)

    def triangle(self, a: Point, b: Point, c: Point, color: Colour = _WHITE) -> None:
        """Fills the triangle with the corners `a`, `b` and `c`."""
        corners = arguments.point("a", a), arguments.point("b", b), arguments.point("c", c)
        self._canvas.draw_one(raster.triangles, *corners, arguments.colour(color))

    def triangles(self, a: ArrayLike, b: ArrayLike, c: ArrayLike, color: ArrayLike = _WHITE) -> None:
        """Fills many triangles. Triangle `i` has the corners `a[i]`, `b[i]` and `c[i]`."""
        corners = arguments.points(a=a, b=b, c=c)
        self._canvas.draw(raster.triangles, *corners, arguments.colours("color", color, len(corners[0])))

    def arrow(
        self,
        orig: Point,
        direction: Point,
        radius: Number = 1,
        color: Colour = _WHITE,
        *,
        tip_scale: float = 0.2,
        angle: float = 45,
    ) -> None:
        """Draws an arrow from `orig` to `orig + direction`.

        The two lines of its head are `tip_scale` times as long as the shaft, at `angle` degrees to it.
        """
        origin, along = np.array(arguments.point("orig", orig)), np.array(arguments.point("direction", direction))
        for begin, end in plots.arrow_lines(origin, along, tip_scale, angle):
            self.line(begin, end, radius, color)

    def arrows(
        self,
        orig: ArrayLike,
        direction: ArrayLike,
        radius: ArrayLike = 1,
        color: ArrayLike = _WHITE,
        *,
        tip_scale: float = 0.2,
        angle: float = 45,
    ) -> None:
        """Draws an arrow, as `arrow` does, for each point of `orig` and the corresponding vector of `direction`."""
        origins, directions = arguments.points(orig=orig, direction=direction)
        for begins, ends in plots.arrow_lines(origins, directions, tip_scale, angle):
            self.lines(begins, ends, radius, color)

    def arrow_field(
        self,
        direction: ArrayLike,
        radius: ArrayLike = 1,
        color: ArrayLike = _WHITE,
        bound: float = 0.5,
        *,
        tip_scale: float = 0.2,
        angle: float = 45,
    ) -> None:
        """Draws an arrow for each vector of a 2-D array, on a regular grid that spans the picture.

        The outermost arrows begin `bound` cells from the picture's edge.
        """
        vectors = arguments.grid("direction", direction, 2)
        origins, style = plots.cell_points(vectors.shape, bound), (_flat(radius), _flat(color))
        self.arrows(origins, vectors.reshape(-1, 2), *style, tip_scale=tip_scale, angle=angle)

    def point_field(self, radius: ArrayLike, color: ArrayLike = _WHITE, bound: float = 0.5) -> None:
        """Draws a disc for each radius in a 2-D array, at the points where `arrow_field` would begin its arrows."""
        radii = arguments.grid("radius", radius)
        self.circles(plots.cell_points(radii.shape, bound), radii.ravel(), _flat(color))

    def vector_field(self, vector_field: ArrayLike, arrow_spacing: int = 5, color: Colour = _WHITE) -> None:
        """Draws an arrow every `arrow_spacing` cells of a grid. The longest vector spans a tenth of the picture."""
        if arrow_spacing < 1:
            raise BadInput(f"`arrow_spacing` must be at least 1, not {arrow_spacing}.")
        self.arrows(*plots.sampled_arrows(arguments.grid("vector_field", vector_field, 2), arrow_spacing), color=color)

    def text(self, content: str, pos: Point, font_size: Number = 15, color: Colour = _WHITE) -> None:
        """Writes text whose upper left corner is at `pos`. `font_size` is the height of a line, in pixels."""
        x, y = arguments.point("pos", pos)
        if not font_size > 0:
            raise BadInput(f"`font_size` must be positive, not {font_size}.")
        if math.isfinite(x + y):
            mask = mask_of(str(content), float(font_size))
            self._canvas.stamp(round(x * self.res[0]), round((1 - y) * self.res[1]), mask, arguments.colour(color))


def _flat(values: ArrayLike) -> NDArray[Any]:
    """Flattens a grid of values, and leaves a single value as it is."""
    array = np.asarray(values)
    return array.ravel() if array.ndim else array
