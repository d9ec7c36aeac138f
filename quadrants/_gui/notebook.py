"""Shows frames in the output of a Jupyter notebook's cell."""

import io
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._gui.canvas import Canvas, as_image
from quadrants._gui.files import to_pillow
from quadrants._gui.screen import NoDisplay, Screen

_REST = 3  # After a frame is sent, frames are skipped for this many times as long as the sending took.
_LEAST_REST_SECONDS = 0.04  # They are skipped for at least this long, since a browser would fall behind.


def shell() -> Any:
    """Returns IPython's shell if the program runs in a notebook, and otherwise None."""
    found = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return found if hasattr(found, "kernel") else None


class Notebook(Screen):
    """The screen of a notebook. Each cell that shows frames has one picture, which every frame replaces.

    Frames that come too fast are skipped, but the last one is always sent when the cell ends.
    """

    is_seen = True

    def __init__(self, title: str) -> None:
        if shell() is None:
            raise NoDisplay("this is no notebook")
        self._title = title
        self._picture: Any = None  # IPython's handle, while a cell has one.
        self._skipped: NDArray[np.int32] | None = None
        self._rest_until = 0.0

    def show(self, canvas: Canvas) -> None:
        if self._picture and time.perf_counter() < self._rest_until:
            self._skipped = canvas.pixels().copy()
        else:
            self._send(canvas.pixels())

    def _send(self, pixels: NDArray[np.int32]) -> None:
        began, file = time.perf_counter(), io.BytesIO()
        to_pillow(as_image(pixels)).save(file, "png", compress_level=1)
        display = sys.modules["IPython"].display
        png = display.Image(file.getvalue(), alt=self._title)
        if self._picture:
            self._picture.update(png)
        else:
            self._picture = display.display(png, display_id=True)
            shell().events.register("post_run_cell", self._end_cell)
        now = time.perf_counter()
        self._skipped, self._rest_until = None, now + max(_REST * (now - began), _LEAST_REST_SECONDS)

    def _end_cell(self, result: object) -> None:
        shell().events.unregister("post_run_cell", self._end_cell)
        if self._skipped is not None:
            self._send(self._skipped)
        self._picture = None
