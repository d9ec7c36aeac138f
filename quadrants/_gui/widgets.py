"""Sliders, labels and buttons, which stand in a column at the upper right of the picture."""

from quadrants._gui.arguments import BadInput
from quadrants._gui.canvas import Canvas
from quadrants._gui.events import Event, Keys
from quadrants._gui.fonts import mask_of

_WIDTH, _MARGIN = 200, 10  # All sizes and positions here are in pixels, from the upper left corner.
_BACKGROUND, _FOREGROUND, _KNOB = 0xCCCCCC, 0x202020, 0x1060B0


class WidgetValue:
    """A slider or a label, as `GUI.slider` and `GUI.label` return it."""

    value: float
    """The number that it shows. The program may assign to it."""


class Widget(WidgetValue):
    """A label, which shows a text and a number. It is also the base class of the other widgets."""

    height, font_size = 20, 15

    def __init__(self, text: str, value: float = 0.0) -> None:
        self.text, self.value = text, value

    def caption(self) -> str:
        return f"{self.text}: {self.value:.6g}"

    def draw(self, canvas: Canvas, left: int, top: int) -> None:
        canvas.box(left + 1, top + 1, canvas.width - 1, top + self.height - 1, _BACKGROUND)
        canvas.stamp(left + _MARGIN, top + self.font_size // 5, mask_of(self.caption(), self.font_size), _FOREGROUND)


class Button(Widget):
    """A button, which shows only its text. A click on it is reported as a press of `key`."""

    height, font_size = 40, 26

    def __init__(self, text: str, key: str) -> None:
        super().__init__(text)
        self.key = key

    def caption(self) -> str:
        return self.text


class Slider(Widget):
    """A label with a knob, which the user drags to set the value between a minimum and a maximum."""

    height = 40

    def __init__(self, text: str, minimum: float, maximum: float, step: float | None) -> None:
        if not minimum <= maximum:
            raise BadInput(f"The slider {text!r} has a minimum of {minimum}, which is above its maximum of {maximum}.")
        super().__init__(text, float(minimum))
        self.minimum, self.span = float(minimum), float(maximum - minimum)
        self.step = step if step and 0 < step <= self.span else None

    def drag(self, fraction: float) -> None:
        """Moves the knob to a fraction of its track, and rounds the value to the nearest step."""
        offset = min(max(fraction, 0), 1) * self.span
        self.value = self.minimum + (min(round(offset / self.step) * self.step, self.span) if self.step else offset)

    def draw(self, canvas: Canvas, left: int, top: int) -> None:
        super().draw(canvas, left, top)
        start, stop = left + _MARGIN, canvas.width - _MARGIN
        knob = start + round((stop - start) * min(1, max(0, (self.value - self.minimum) / (self.span or 1))))
        canvas.box(start, top + 27, stop, top + 30, _FOREGROUND)
        canvas.box(knob - 4, top + 21, knob + 4, top + 36, _KNOB)


class Panel:
    """The column of a GUI's widgets, which draws them and passes mouse events to them."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas, self._left = canvas, max(canvas.width - _WIDTH, 0)
        self._placed: list[tuple[Widget, int]] = []  # Each widget, with the y of its top edge.
        self._dragged: Slider | None = None

    def add(self, widget: Widget) -> Widget:
        self._placed.append((widget, sum(other.height for other, _ in self._placed)))
        return widget

    def draw(self) -> None:
        for widget, top in self._placed:
            widget.draw(self._canvas, self._left, top)

    def react(self, event: Event) -> str | None:
        """Moves a slider, or returns the key of the button that the event has clicked."""
        x, y = event.pos[0] * self._canvas.width - self._left, (1 - event.pos[1]) * self._canvas.height
        if event.key == Keys.LMB:
            under = (widget for widget, top in self._placed if x >= 0 and top < y <= top + widget.height)
            pressed = next(under, None) if event.type is Keys.PRESS else None
            self._dragged = pressed if isinstance(pressed, Slider) else None
            if isinstance(pressed, Button):
                return pressed.key
        if self._dragged:
            self._dragged.drag((x - _MARGIN) / max(self._canvas.width - self._left - 2 * _MARGIN, 1))
        return None
