"""Reads, writes and resizes images. Pillow handles the file formats.

An image in memory is indexed by x and then by y from the bottom, whereas a file has rows from the top.
"""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadrants._gui import arguments
from quadrants._gui.arguments import BadInput, Path
from quadrants._gui.extra import needed_for

if TYPE_CHECKING:
    from PIL import Image

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Frames are written often, and PNG's default level takes several times as long for a slightly smaller file.
_OPTIONS: dict[str, dict[str, int]] = {"PNG": {"compress_level": 1}, "JPEG": {"quality": 95}}


def to_pillow(image: NDArray[np.uint8]) -> "Image.Image":
    with needed_for("Encoding an image", "pillow"):
        from PIL import Image

    planes = [Image.fromarray(np.ascontiguousarray(plane[::-1])) for plane in image.T]
    return Image.merge(_MODES[len(planes)], planes)


def imwrite(img: ArrayLike, filename: Path) -> None:
    """Writes a grey, RGB or RGBA image, in the format that the name's suffix gives: .png, .jpg, .bmp and others."""
    with needed_for("Writing an image", "pillow"):
        from PIL import Image

    image = arguments.image_of_bytes(img)
    kind = Image.registered_extensions().get(os.path.splitext(filename)[1].lower(), "")
    if kind not in Image.SAVE:
        raise BadInput(f"{os.fspath(filename)!r} does not end in the suffix of an image format, such as .png or .jpg.")
    if kind == "JPEG" and image.shape[2] in (2, 4):  # JPEG has no alpha channel.
        image = image[..., :-1]
    to_pillow(image).save(filename, kind, **_OPTIONS.get(kind, {}))


def imread(filename: Path, channels: int = 0) -> NDArray[np.uint8]:
    """Reads an image file into an array of bytes of the shape (width, height, channels), with y from the bottom.

    `channels` is from 1 to 4, or 0 for as many as the file has.
    """
    with needed_for("Reading an image", "pillow"):
        from PIL import Image

    if channels not in (0, *_MODES):
        raise BadInput(f"`channels` must be from 0 to 4, not {channels!r}.")
    with Image.open(filename) as file:
        # Pillow's own conversion would clip 16-bit levels at 255.
        picture = Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)) if file.mode.startswith("I;16") else file
        colours = 1 if Image.getmodebase(picture.mode) == "L" else 3
        if not channels:
            channels = colours + 1 if picture.has_transparency_data else colours
        rows = np.asarray(picture.convert(_MODES[channels]))
    return np.atleast_3d(rows)[::-1].swapaxes(0, 1).copy()


def imresize(img: ArrayLike, w: int, h: int | None = None) -> NDArray[Any]:
    """Returns the image resized to `w` by `h` pixels, or to a square without `h`.

    Nothing is interpolated: each new pixel takes the value of the old pixel in which its corner lies.
    """
    image, h = np.asarray(img), w if h is None else h
    if image.ndim < 2 or min(w, h, *image.shape[:2]) < 1:
        raise BadInput(f"An array of the shape {image.shape} cannot be resized to an image of {w} by {h}.")
    for axis, side in ((1, h), (0, w)):
        image = image.take(np.arange(side) * image.shape[axis] // side, axis)
    return image
