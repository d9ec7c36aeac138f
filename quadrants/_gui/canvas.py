"""The framebuffer of one picture. It defers some drawing, but keeps the order in which things are drawn."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._gui import raster
from quadrants._gui.host_kernel import HostKernel

_MOST_QUEUED = 1 << 14


def _channels(pixels: NDArray[np.int32]) -> NDArray[np.uint8]:
    """Returns a view of the pixels with a last axis of four bytes: blue, green, red and alpha."""
    return pixels[..., None].view(np.uint8)


def as_image(pixels: NDArray[np.int32]) -> NDArray[np.uint8]:
    """Returns a view that is indexed like a user's image: by x, by y from the bottom, and by red, green or blue."""
    return _channels(pixels)[::-1, :, 2::-1].swapaxes(0, 1)


class Canvas:
    """The pixels of one picture, with a queue of shapes that have yet to be drawn on them.

    A launch costs far more than a small shape, so consecutive single shapes of one kind are drawn in one launch.
    """

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        # A row is an odd number of cache lines, so that the pixels of a column do not compete for one set of the cache.
        self._pixels = np.zeros((height, (-(-(width + raster.LANES) // 16) | 1) * 16), np.int32)
        self._queued: list[tuple[Any, ...]] = []
        self._queued_kernel = raster.circles
        self._background: int | None = 0  # A fill that is still pending. `set_image` cancels it.

    def padded(self) -> NDArray[np.int32]:
        """Finishes all pending drawing, and returns the pixels with their padded rows, as `raster` describes them."""
        if self._background is not None:
            self._pixels.fill(raster.OPAQUE | self._background)
            self._background = None
        if self._queued:
            *floats, colours = zip(*self._queued)
            self._queued = []
            columns = [np.array(column, np.float32) for column in floats]
            self._queued_kernel(self._pixels, self.width, *columns, np.array(colours, np.int32))
        return self._pixels

    def pixels(self) -> NDArray[np.int32]:
        """Finishes all pending drawing, and returns a view of the pixels without the padding."""
        return self.padded()[:, : self.width]

    def clear(self, colour: int) -> None:
        self._queued, self._background = [], colour

    def set_image(self, image: NDArray[Any]) -> None:
        self._queued, self._background = [], None
        raster.image(self._pixels, np.require(image, requirements=["C", "A"]).reshape(self.width, -1), image.shape[2])

    def draw(self, kernel: HostKernel, *arrays: NDArray[Any]) -> None:
        """Draws many shapes at once, by launching one of the kernels in `raster` on their arrays."""
        kernel(self.padded(), self.width, *arrays)

    def draw_one(self, kernel: HostKernel, *shape: Any) -> None:
        """Queues one shape. `shape` has an element for each of the kernel's arrays."""
        if kernel is not self._queued_kernel or len(self._queued) >= _MOST_QUEUED:
            self.padded()
            self._queued_kernel = kernel
        self._queued.append(shape)

    def box(self, left: int, top: int, right: int, bottom: int, colour: int) -> None:
        """Fills a rectangle, whose edges are given in pixels from the upper left corner."""
        self.pixels()[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)] = raster.OPAQUE | colour

    def stamp(self, left: int, top: int, mask: NDArray[np.uint8], colour: int) -> None:
        """Paints a colour through a mask, in which 255 is opaque. The position is in pixels from the upper left."""
        mask = mask[max(-top, 0) :, max(-left, 0) :]
        target = _channels(self.pixels())[max(top, 0) :, max(left, 0) :][: mask.shape[0], : mask.shape[1]]
        weight = mask[: target.shape[0], : target.shape[1], None].astype(np.uint16)
        paint = np.array([raster.OPAQUE | colour], np.int32).view(np.uint8)
        target[...] = (paint * weight + target * (255 - weight) + 127) // 255
