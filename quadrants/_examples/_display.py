"""The progress bar and the picture that examples share."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_BAR = 30
_FORMATS = (".png", ".jpg", ".svg", ".pdf")


def progress(count: int, unit: str) -> Iterator[int]:
    """Yields `range(count)`, with a progress bar on standard error.

    Without a terminal, only the full bar is written.
    """
    shown = -1
    for done in range(count + 1):
        percent = 100 * done // count
        if percent > shown and (done == count or sys.stderr.isatty()):
            shown = percent
            bar = "#" * (_BAR * done // count)
            print(f"[{bar:<{_BAR}}] {done:,}/{count:,} {unit}", end="\r" if done < count else "\n", file=sys.stderr)
        if done < count:
            yield done


def _picture_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in _FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} does not end in one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    return path


def add_picture_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--picture", type=_picture_path, default=default, metavar="FILE", help="default: %(default)s")


def save_picture(path: Path, inches: tuple[float, float], draw: Callable[[Any], None]) -> int:
    """Calls `draw` on a new matplotlib figure, saves the figure to `path`, and returns the exit status."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a picture, install matplotlib (the extra `plot`).")
        return 0
    figure = Figure(figsize=inches, dpi=100, layout="constrained")
    draw(figure)
    try:
        figure.savefig(path)
    except OSError as error:
        print(f"Cannot write the picture: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {path}.")
    return 0
