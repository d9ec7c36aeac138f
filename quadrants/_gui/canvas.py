"""The pixels of one picture, and the order in which things are drawn on them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._gui import raster
from quadrants._gui.host_kernel import HostKernel

_MOST_QUEUED = 1 << 14


def _channels(pixels: NDArray[np.int32]) -> NDArray[np.uint8]:
    """A view with a last axis of blue, green, red and alpha."""
    return pixels[..., None].view(np.uint8)


def as_image(pixels: NDArray[np.int32]) -> NDArray[np.uint8]:
    """A view that is indexed as a program's images are: by x, by y from the bottom, and by red, green or blue."""
    return _channels(pixels)[::-1, :, 2::-1].swapaxes(0, 1)


class Canvas:
    """A launch costs far more than a small shape, so single shapes of one kind are queued and drawn together."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        # A row is an odd number of cache lines, so that the pixels of a column do not compete for one set of the cache.
        self._pixels = np.zeros((height, (-(-(width + raster.LANES) // 16) | 1) * 16), np.int32)
        self._queued: list[tuple[Any, ...]] = []
        self._queued_kernel = raster.circles
        self._background: int | None = 0  # A colour that has yet to be filled in. An image makes that needless.

    def padded(self) -> NDArray[np.int32]:
        """The pixels as `raster` describes them, with all that has been drawn."""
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
        return self.padded()[:, : self.width]

    def clear(self, colour: int) -> None:
        self._queued, self._background = [], colour

    def set_image(self, image: NDArray[Any]) -> None:
        self._queued, self._background = [], None
        raster.image(self._pixels, np.require(image, requirements=["C", "A"]).reshape(self.width, -1), image.shape[2])

    def draw(self, kernel: HostKernel, *arrays: NDArray[Any]) -> None:
        kernel(self.padded(), self.width, *arrays)

    def draw_one(self, kernel: HostKernel, *shape: Any) -> None:
        """`shape` has an element for each of the kernel's arrays."""
        if kernel is not self._queued_kernel or len(self._queued) >= _MOST_QUEUED:
            self.padded()
            self._queued_kernel = kernel
        self._queued.append(shape)

    def box(self, left: int, top: int, right: int, bottom: int, colour: int) -> None:
        """Here and in `stamp`, places are in pixels from the upper left corner."""
        self.pixels()[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)] = raster.OPAQUE | colour

    def stamp(self, left: int, top: int, mask: NDArray[np.uint8], colour: int) -> None:
        """Paints through a mask, in which 255 covers a pixel wholly."""
        mask = mask[max(-top, 0) :, max(-left, 0) :]
        target = _channels(self.pixels())[max(top, 0) :, max(left, 0) :][: mask.shape[0], : mask.shape[1]]
        weight = mask[: target.shape[0], : target.shape[1], None].astype(np.uint16)
        paint = np.array([raster.OPAQUE | colour], np.int32).view(np.uint8)
        target[...] = (paint * weight + target * (255 - weight) + 127) // 255
