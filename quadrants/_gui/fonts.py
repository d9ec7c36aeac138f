"""Renders text in DejaVu Sans, a font that comes with matplotlib and has accents, Greek and mathematical signs."""

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._gui.extra import needed_for

_EM_PER_LINE = 0.8  # `font_size` is the height of a line, which is more than the size that a font is given.


@functools.lru_cache(maxsize=16)
def _font(size: float) -> Any:
    from PIL import ImageFont

    with needed_for("Drawing text", "matplotlib"):
        import matplotlib

    path = os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(path, max(size * _EM_PER_LINE, 1))


@functools.lru_cache(maxsize=1024)
def mask_of(text: str, size: float) -> NDArray[np.uint8]:
    """Returns how much the text covers each pixel, from 0 to 255, in rows from the top of its first line."""
    with needed_for("Drawing text", "pillow"):
        from PIL import Image, ImageDraw

    *_, right, bottom = ImageDraw.Draw(Image.new("L", (0, 0))).textbbox((0, 0), text, _font(size))
    picture = Image.new("L", (int(right) + 1, int(bottom) + 1))
    ImageDraw.Draw(picture).text((0, 0), text, 255, _font(size))
    return np.asarray(picture)
