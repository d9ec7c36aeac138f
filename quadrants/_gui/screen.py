"""What `GUI` needs from the place where its frames appear."""

from quadrants._gui.canvas import Canvas
from quadrants._gui.events import Event


class NoDisplay(Exception):
    """Says why a screen cannot be opened."""


class Screen:
    """This base class is the screen that nobody sees."""

    is_seen = False
    has_input = False

    def show(self, canvas: Canvas) -> None:
        pass

    def new_events(self) -> list[Event]:
        return []

    def close(self) -> None:
        pass
