"""Shows frames in a window on the desktop, through pygame-ce's binding of SDL."""

import os
import time
import weakref

from quadrants._gui.canvas import Canvas
from quadrants._gui.events import Event, Keys
from quadrants._gui.extra import needed_for
from quadrants._gui.screen import NoDisplay, Screen

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
# SDL would otherwise turn SIGTERM into an event, which a program may ignore.
os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
os.environ.setdefault("SDL_VIDEO_ALLOW_SCREENSAVER", "1")

with needed_for("A window", "pygame-ce (in place of pygame, which has the same import name)"):
    import pygame
    from pygame import Window as SdlWindow

_BUTTONS = {pygame.BUTTON_LEFT: Keys.LMB, pygame.BUTTON_MIDDLE: Keys.MMB, pygame.BUTTON_RIGHT: Keys.RMB}
_KEYS = {
    pygame.K_SPACE: Keys.SPACE, pygame.K_BACKSPACE: Keys.BACKSPACE, pygame.K_CAPSLOCK: Keys.CAPSLOCK,
    pygame.K_LSHIFT: "Shift_L", pygame.K_RSHIFT: "Shift_R", pygame.K_LCTRL: "Control_L", pygame.K_RCTRL: "Control_R",
    pygame.K_LALT: "Alt_L", pygame.K_RALT: "Alt_R", pygame.K_PAGEUP: "Prior", pygame.K_PAGEDOWN: "Next",
}  # fmt: skip
_NOTCH = 120
_REPEAT_MILLISECONDS = 400, 30  # Before the first repeat of a key that is held, and between later ones.

_windows: weakref.WeakValueDictionary[int, "Window"] = weakref.WeakValueDictionary()


def _start() -> None:
    """Starts SDL's video system, or raises `NoDisplay` if there is no desktop."""
    was_started = pygame.display.get_init()  # The program may use pygame itself.
    try:
        pygame.display.init()
    except pygame.error as error:
        raise NoDisplay(str(error)) from None
    if pygame.display.get_driver() in ("offscreen", "dummy"):  # SDL falls back to these.
        if not was_started:
            pygame.display.quit()
        raise NoDisplay("no desktop was found")
    if pygame.display.get_driver() == "x11":  # There, shared memory is quicker than a detour through OpenGL.
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
    os.environ.setdefault("SDL_MOUSE_FOCUS_CLICKTHROUGH", "1")
    pygame.key.set_repeat(*_REPEAT_MILLISECONDS)


def _key_name(code: int) -> str:
    name = _KEYS.get(code) or pygame.key.name(code, use_compat=False)
    return name.lower() if len(name) == 1 else name


class Window(Screen):
    """A window on the desktop. If its size differs from the picture's, as on a full screen, the picture is scaled."""

    is_seen = has_input = True

    def __init__(self, title: str, size: tuple[int, int], fullscreen: bool) -> None:
        _start()
        self._title, self._size = title, size
        self._window = SdlWindow(title, size, fullscreen_desktop=fullscreen)
        self._events: list[Event] = []
        self._cursor = (0.0, 0.0)
        self._frames, self._counted_since = 0, time.perf_counter()
        _windows[self._window.id] = self

    def _area(self) -> pygame.Rect:
        """Returns the rectangle of the window that the picture fills."""
        return pygame.Rect((0, 0), self._size).fit((0, 0), self._window.size)

    def show(self, canvas: Canvas) -> None:
        pixels, area, surface = canvas.padded(), self._area(), self._window.get_surface()
        picture = pygame.image.frombuffer(pixels.data, self._size, "BGRA", pixels.strides[0])
        if area.size != self._size:
            picture = pygame.transform.smoothscale(picture, area.size)
        picture.set_alpha(None)  # It is opaque, and a copy is quicker than a blend.
        surface.blit(picture, area)
        self._window.flip()
        self._frames += 1
        if (seconds := time.perf_counter() - self._counted_since) >= 1:
            self._window.title = f"{self._title} ({self._frames / seconds:.1f} FPS)"
            self._frames, self._counted_since = 0, time.perf_counter()

    def new_events(self) -> list[Event]:
        for raw in pygame.event.get():  # SDL has one queue for all windows.
            for window in _windows.values():
                if raw.type == pygame.QUIT or getattr(raw, "window", None) is window._window:
                    window._receive(raw)
        events, self._events = self._events, []
        return events

    def _receive(self, raw: pygame.Event) -> None:
        """Translates one of SDL's events to an `Event`, if it is of a kind that `GUI` reports."""
        if hasattr(raw, "pos"):
            area = self._area()
            self._cursor = (raw.pos[0] - area.left) / area.width, (area.bottom - 1 - raw.pos[1]) / area.height
        kind = Keys.PRESS if raw.type in (pygame.KEYDOWN, pygame.MOUSEBUTTONDOWN) else Keys.RELEASE
        match raw.type:
            case pygame.KEYDOWN | pygame.KEYUP:
                self._events.append(Event(kind, _key_name(raw.key), self._cursor))
            case pygame.MOUSEBUTTONDOWN | pygame.MOUSEBUTTONUP if raw.button in _BUTTONS:
                self._events.append(Event(kind, _BUTTONS[raw.button], self._cursor))
            case pygame.MOUSEMOTION:
                self._events.append(Event(Keys.MOTION, Keys.MOVE, self._cursor))
            case pygame.MOUSEWHEEL:
                self._events.append(Event(Keys.MOTION, Keys.WHEEL, self._cursor, (-raw.x * _NOTCH, raw.y * _NOTCH)))
            case pygame.WINDOWCLOSE | pygame.QUIT:
                self._events.append(Event(Keys.PRESS, Keys.EXIT, self._cursor))

    def close(self) -> None:
        del _windows[self._window.id]
        pygame.event.pump()
        self._window.destroy()
