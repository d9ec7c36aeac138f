"""Keyboard and mouse events, the names of keys, and the queue in which events wait for the program."""

import dataclasses
import enum
from collections import deque
from typing import Final

_MOST_WAITING = 4096  # Older events are dropped, since a program may never read them.


class EventType(enum.Enum):
    """What an event reports: a movement of the mouse or its wheel, or the press or release of a key or a button."""

    Move = 0
    Press = 1
    Release = 2


class Keys:
    """The kinds of event, and the keys that are not named by the character on them."""

    MOTION: Final = EventType.Move
    PRESS: Final = EventType.Press
    RELEASE: Final = EventType.Release

    ALT: Final = "Alt"
    BACKSPACE: Final = "BackSpace"
    CAPSLOCK: Final = "Caps_Lock"
    CTRL: Final = "Control"
    DOWN: Final = "Down"
    ESCAPE: Final = "Escape"
    LEFT: Final = "Left"
    RETURN: Final = "Return"
    RIGHT: Final = "Right"
    SHIFT: Final = "Shift"
    SPACE: Final = " "
    TAB: Final = "Tab"
    UP: Final = "Up"

    LMB: Final = "LMB"
    MMB: Final = "MMB"
    RMB: Final = "RMB"
    MOVE: Final = "Motion"
    WHEEL: Final = "Wheel"
    EXIT: Final = "WMClose"


@dataclasses.dataclass
class Event:
    """One action of the user: a key or a mouse button went down or up, or the mouse or its wheel moved."""

    type: EventType
    """`GUI.PRESS`, `GUI.RELEASE` or `GUI.MOTION`."""
    key: str
    """The key or mouse button, such as `"a"`, `GUI.ESCAPE` or `GUI.LMB`."""
    pos: tuple[float, float] = (0.0, 0.0)
    """The position of the cursor when the event happened."""
    delta: tuple[int, int] = (0, 0)
    """How far the wheel turned to the left and up, at 120 for each notch."""
    modifier: list[str] = dataclasses.field(default_factory=list)
    """The modifier keys that were already down: any of `GUI.SHIFT`, `GUI.CTRL` and `GUI.ALT`."""


EventPattern = str | EventType | tuple[EventType, str]


class EventFilter:
    """Matches an event by its key, its type, or a pair of type and key. With no patterns, it matches every event."""

    def __init__(self, *e_filter: EventPattern) -> None:
        self._patterns = {tuple(each) if isinstance(each, list) else each for each in e_filter}

    def match(self, e: Event) -> bool:
        """Returns whether the event `e` matches any of the patterns, or there are no patterns."""
        return not self._patterns or not self._patterns.isdisjoint((e.key, e.type, (e.type, e.key)))


def is_held(key: str, held: frozenset[str]) -> bool:
    """Returns whether `key` is among the held keys. The name of a modifier stands for both its left and right key."""
    return not held.isdisjoint((key, f"{key}_L", f"{key}_R"))


class EventQueue:
    """The events that the program has not read yet, and the keys that are held down.

    While the program reads events, `held` is as it was at the event last read, so that `is_pressed` sees even a quick
    tap.
    """

    def __init__(self) -> None:
        self.cursor = (0.0, 0.0)
        self.held = self._held_now = frozenset[str]()
        self._waiting: deque[tuple[Event, frozenset[str]]] = deque(maxlen=_MOST_WAITING)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, event: Event) -> None:
        event.modifier = [key for key in (Keys.SHIFT, Keys.CTRL, Keys.ALT) if is_held(key, self._held_now)]
        self.cursor = event.pos
        if event.type is Keys.PRESS:
            self._held_now |= {event.key}
        elif event.type is Keys.RELEASE:
            self._held_now -= {event.key}
        self._waiting.append((event, self._held_now))

    def add_signal(self, key: str) -> None:
        """Adds a press that has no release and leaves no key held, such as a click on a button widget."""
        self._waiting.append((Event(Keys.PRESS, key, self.cursor), self._held_now))

    def take(self) -> Event:
        event, self.held = self._waiting.popleft()
        return event

    def catch_up(self) -> None:
        """Sets `held` to the keys that are down now, even if there are unread events."""
        self.held = self._held_now
