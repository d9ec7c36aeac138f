"""`qd.GUI`: showing frames, reading events, and deciding when the program's loop should end."""

import itertools
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadrants import _hooks
from quadrants._errors import QuadrantsRuntimeError
from quadrants._gui import arguments, events, settings, widgets
from quadrants._gui.arguments import BadInput, Colour, Path
from quadrants._gui.canvas import as_image
from quadrants._gui.drawing import Drawing
from quadrants._gui.events import EventPattern, Keys
from quadrants._gui.files import imwrite
from quadrants._gui.screen import NoDisplay, Screen
from quadrants._unsupported import add_stand_ins

_Self = TypeVar("_Self", bound="GUI")

_MOST_UNSEEN_FRAMES = 300
_FRAMES_OF_GRACE = 5  # A program that was told to stop may show this many more frames, to finish its loop's body.
_POLL_SECONDS = 0.01
_HOW_TO_SAVE = (
    'To get the frames as files, call gui.show("name.png"), or set QD_GUI_OUTPUT to a folder and QD_GUI_FRAMES to '
    "their number."
)


def _warn(text: str) -> None:
    """Issues a warning that is attributed to the user's line, which is the nearest frame outside this file."""
    own = itertools.takewhile(lambda entry: entry[0].f_globals is globals(), traceback.walk_stack(sys._getframe()))
    _hooks.warn(text, RuntimeWarning, stacklevel=len(list(own)) + 1)


class GUI(Drawing, Keys):
    """A picture that is shown in a window, or in the cell's output if the program runs in a notebook.

    Points run from (0, 0) at the lower left to (1, 1), radii are in pixels, and colours are 0xRRGGBB. With
    `show_gui=False` nothing is shown. With `fast_gui=True`, `show` does not clear the picture.
    """

    Event: TypeAlias = events.Event
    EventFilter: TypeAlias = events.EventFilter
    WidgetValue: TypeAlias = widgets.WidgetValue

    name: str
    """The title."""
    fast_gui: bool
    """Whether `show` leaves the picture as it is, instead of clearing it."""
    frame: int
    """The number of frames that have been shown."""
    event: events.Event
    """The event that `get_event` found last. It is None until then."""

    def __init__(
        self,
        name: str = "Quadrants",
        res: int | Sequence[int] | NDArray[np.integer] = 512,
        background_color: Colour = 0x000000,
        show_gui: bool = True,
        fullscreen: bool = False,
        fast_gui: bool = False,
    ) -> None:
        if not isinstance(name, str):
            raise BadInput(f"The first argument of GUI is its title, not {name!r}. Give the size as `res`.")
        super().__init__(res, background_color)
        self.name, self.fast_gui, self.frame = name, fast_gui, 0
        self.event = None  # type: ignore[assignment]  # Programs read it only after `get_event`, and need no check.
        self._events = events.EventQueue()
        self._panel = widgets.Panel(self._canvas)
        self._screen = Screen()
        self._frame_limit, self._output = settings.frame_limit(), settings.output_folder()
        self._fps_limit: float | None = 60
        self._next_frame_time = 0.0
        self._is_running, self._lacks_display, self._had_event = True, False, False
        # The frame at which the program was told to stop, and the exception that `show` raises if it goes on.
        self._end: tuple[int, BaseException] | None = None
        self._unseen_frames = 0  # The frames since one was last displayed, saved or read by the program.
        if show_gui:
            try:
                self._screen = settings.open_screen(name, self.res, fullscreen)
            except NoDisplay as reason:
                self._lacks_display = True
                if not self._frame_limit:
                    outcome = f"Its frames go to {self._output}." if self._output else _HOW_TO_SAVE
                    _warn(f"There is no display for {name!r}: {reason}. {outcome}")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the window. The picture can still be drawn on and saved."""
        screen, self._screen = self._screen, Screen()
        self._is_running = False
        screen.close()

    @property
    def running(self) -> bool:
        """Whether the program's loop should go on. Closing the window makes it False, and so may the program."""
        self._receive()
        if self._is_running and self._is_long_unseen():
            _warn(f"{self.name!r} is hidden, so `gui.running` stays True until the program sets it. {_HOW_TO_SAVE}")
        return self._is_running

    @running.setter
    def running(self, value: bool) -> None:
        self._is_running = bool(value)
        if value:
            self._end = None

    @property
    def fps_limit(self) -> float | None:
        """The most frames that `show` displays in a second, or None for no limit.

        Without a display it has no effect.
        """
        return self._fps_limit

    @fps_limit.setter
    def fps_limit(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise BadInput(f"`fps_limit` must be positive or None, not {value!r}.")
        self._fps_limit = value

    def get_image(self) -> NDArray[np.float32]:
        self._unseen_frames = 0
        return super().get_image()

    def show(self, file: Path | None = None) -> None:
        """Shows the frame, writes it to `file` if that is given, and clears the picture for the next."""
        if self._end and self.frame >= self._end[0] + _FRAMES_OF_GRACE:
            raise self._end[1]
        self._panel.draw()
        if file is not None:
            imwrite(as_image(self._canvas.pixels()), file)
        if self._output:
            imwrite(as_image(self._canvas.pixels()), settings.next_frame_path(self._output, self.name))
        self._limit_frame_rate()
        self._screen.show(self._canvas)
        if not self.fast_gui:
            self.clear()
        self.frame += 1
        self._unseen_frames = 0 if self._screen.is_seen or file is not None else self._unseen_frames + 1
        self._receive()
        self._events.catch_up()
        if self.frame == self._frame_limit:
            self._output = None
            self._stop(Keys.ESCAPE, Keys.EXIT, otherwise=SystemExit())
        elif self._lacks_display and self._is_long_unseen():
            self._stop(Keys.ESCAPE, Keys.EXIT)
            _warn(
                f"{self.name!r} has had no display for {_MOST_UNSEEN_FRAMES} frames, so `gui.running` is now False. "
                "For more frames, set QD_GUI_FRAMES or pass show_gui=False."
            )

    def _is_long_unseen(self) -> bool:
        """Returns True at the one frame at which unseen frames reach their limit, unless QD_GUI_FRAMES is set."""
        return self._unseen_frames == _MOST_UNSEEN_FRAMES and not self._frame_limit

    def _limit_frame_rate(self) -> None:
        """Sleeps until the next frame is due. It counts from when the last was due, so late wake-ups do not add up."""
        if self._screen.is_seen and self._fps_limit:
            now = time.perf_counter()
            if now < self._next_frame_time:
                time.sleep(self._next_frame_time - now)
            self._next_frame_time = max(now, self._next_frame_time) + 1 / self._fps_limit

    def _stop(self, *keys: str, otherwise: BaseException | None = None) -> None:
        """Tells the program to stop, through `running` and presses of `keys`.

        If the program goes on all the same, `show` raises `otherwise`.
        """
        self._is_running = False
        if otherwise and not self._end:
            self._end = self.frame, otherwise
        for key in keys:
            self._events.add_signal(key)

    def _receive(self) -> None:
        """Moves the screen's new events to the queue, and lets the widgets react to them."""
        for event in self._screen.new_events():
            if event.key == Keys.EXIT:
                text = f"The window {self.name!r} was closed. To end quietly, loop with `while gui.running`."
                self._stop(Keys.EXIT, otherwise=QuadrantsRuntimeError(text))
                continue
            self._events.add(event)
            if button := self._panel.react(event):
                self._events.add_signal(button)

    def has_key_event(self) -> bool:
        """Returns whether an event of any kind is waiting, from the keyboard or the mouse."""
        # This returns False at least once between two polls of the screen. Otherwise a moving mouse could keep a slow
        # event loop busy for ever.
        if not self._had_event and not self._events:
            self._receive()
        self._had_event = bool(self._events)
        return self._had_event

    def get_key_event(self) -> events.Event:
        """Returns the next event of any kind, and waits until there is one."""
        while not self.has_key_event():
            if not self._screen.has_input:
                raise QuadrantsRuntimeError(f"{self.name!r} has no window, so get_key_event would wait for ever.")
            time.sleep(_POLL_SECONDS)
        return self._events.take()

    def get_events(self, *e_filter: EventPattern) -> Iterator[events.Event]:
        """Yields the waiting events that match a filter, and drops the others.

        A filter is a key, an event type, or a pair `(type, key)`. Without filters, every event matches.
        """
        wanted = events.EventFilter(*e_filter)
        while self.has_key_event():
            if wanted.match(event := self._events.take()):
                yield event

    def get_event(self, *e_filter: EventPattern) -> bool:
        """Stores the next event that `get_events` would yield in `gui.event`, and returns whether there was one."""
        for event in self.get_events(*e_filter):
            self.event = event
            return True
        return False

    def is_pressed(self, *keys: str) -> bool:
        """Returns whether any of these keys or mouse buttons is down."""
        return any(events.is_held(key, self._events.held) for key in keys)

    def get_cursor_pos(self) -> tuple[float, float]:
        """Returns the last known position of the mouse, from (0, 0) at the lower left to (1, 1)."""
        return self._events.cursor

    def slider(self, text: str, minimum: float, maximum: float, step: float | None = None) -> widgets.WidgetValue:
        """Adds a slider and returns it. Its `value` begins at the minimum, and without a `step` it moves smoothly."""
        return self._panel.add(widgets.Slider(text, minimum, maximum, step))

    def label(self, text: str) -> widgets.WidgetValue:
        """Adds a label and returns it. The label shows the text, followed by its `value`."""
        return self._panel.add(widgets.Widget(text))

    def button(self, text: str, event_name: str | None = None) -> str:
        """Adds a button, and returns the key of the `PRESS` event that a click on it gives."""
        key = event_name or f"WidgetButton_{text}"
        self._panel.add(widgets.Button(text, key))
        return key


add_stand_ins(GUI)


def imshow(img: ArrayLike, title: str = "imshow") -> None:
    """Shows an image in a notebook, or in a window until that is closed or Escape is pressed."""
    image = arguments.image(img)
    with GUI(title, image.shape[:2], fast_gui=True) as gui:
        gui.set_image(image)
        gui.show()
        while gui._screen.has_input and gui.running and not gui.get_event(Keys.ESCAPE):
            gui._output = None  # The later frames only repeat the first.
            gui.show()
