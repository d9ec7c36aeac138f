"""Reads the environment variables that control a `GUI`, so that a program can run unchanged without a desktop."""

import itertools
import os
import re
import sys
from collections import defaultdict

from quadrants._gui import notebook
from quadrants._gui.screen import NoDisplay, Screen

_DISPLAYS = ("window", "notebook", "none")

_frame_numbers: defaultdict[str, "itertools.count[int]"] = defaultdict(itertools.count)


def open_screen(title: str, size: tuple[int, int], fullscreen: bool) -> Screen:
    """Opens the screen that QD_GUI_DISPLAY names, or by default a notebook or a window, or raises `NoDisplay`."""
    wanted = os.environ.get("QD_GUI_DISPLAY") or ("notebook" if notebook.shell() else "window")
    if wanted not in _DISPLAYS:
        raise ValueError(f"QD_GUI_DISPLAY must be one of {', '.join(_DISPLAYS)}, not {wanted!r}")
    if wanted == "none":
        raise NoDisplay("QD_GUI_DISPLAY is none")
    if wanted == "notebook":
        return notebook.Notebook(title)
    # Otherwise SDL would print errors as it tried each driver, and might take over the machine's console.
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))):
        raise NoDisplay("neither DISPLAY nor WAYLAND_DISPLAY is set")
    from quadrants._gui.window import Window  # Only a window needs pygame.

    return Window(title, size, fullscreen)


def frame_limit() -> int | None:
    text = os.environ.get("QD_GUI_FRAMES")
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"QD_GUI_FRAMES must be a positive integer, not {text!r}")
    return int(text) if text else None


def output_folder() -> str | None:
    return os.environ.get("QD_GUI_OUTPUT")


def next_frame_path(folder: str, title: str) -> str:
    """Returns the path for the next frame's file. GUIs with one title share a counter, so no file is overwritten."""
    os.makedirs(folder, exist_ok=True)
    stem = re.sub(r"\W+", "_", title)[:60]
    return os.path.join(folder, f"{stem}_{next(_frame_numbers[stem]):06d}.png")
