"""The interface between `GUI` and the place where its frames appear."""

from quadrants._gui.canvas import Canvas
from quadrants._gui.events import Event


class NoDisplay(Exception):
    """A screen cannot be opened. The message gives the reason."""


class Screen:
    """A destination for frames and a source of events. This base class shows nothing, and is the hidden screen."""

    is_seen = False
    has_input = False

    def show(self, canvas: Canvas) -> None:
        pass

    def new_events(self) -> list[Event]:
        return []

    def close(self) -> None:
        pass
