"""A real window on a virtual X screen, with keys and clicks from another program."""

import ctypes
import os
import shutil
import subprocess
import threading
import time

import numpy as np
import pytest
from PIL import ImageGrab

import quadrants as qd
from tests.optional import unavailable

W, H = 320, 200
PRESS, RELEASE, MOTION = qd.GUI.PRESS, qd.GUI.RELEASE, qd.GUI.MOTION


@pytest.fixture(scope="module")
def server():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        unavailable("Xvfb and xdotool are not installed")
    import pygame

    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "800x600x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as xvfb:
        try:
            yield f":{int(xvfb.stdout.readline())}"
        finally:
            pygame.display.quit()  # Xlib ends a process whose server goes away.
            xvfb.terminate()


@pytest.fixture(autouse=True)
def desktop(server, no_display, monkeypatch):
    monkeypatch.setenv("DISPLAY", server)
    monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
    monkeypatch.delenv("QD_GUI_DISPLAY")


def xdotool(*words):
    return subprocess.run(["xdotool", *map(str, words)], capture_output=True, text=True, timeout=20).stdout


def find(title):
    """xdotool's own search by name does not understand the encoding in which SDL gives it."""
    windows = xdotool("search", "--onlyvisible", "--pid", os.getpid()).split()
    return next((int(window) for window in windows if xdotool("getwindowname", window).startswith(title)), None)


def until(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


class User:
    def __init__(self, gui):
        self.gui, self.window = gui, until(lambda: find(gui.name))
        xdotool("windowfocus", "--sync", self.window)

    def does(self, actions):
        """Returns the events. The last key marks their end."""
        xdotool(*actions.replace("move", f"mousemove --window {self.window}").split(), "key", "F9")
        events = []
        until(lambda: events.extend(self.gui.get_events()) or [event.key for event in events[-2:]] == ["F9", "F9"])
        return events[:-2]

    def sees(self):
        place = dict(line.split("=") for line in xdotool("getwindowgeometry", "--shell", self.window).split())
        x, y, width, height = (int(place[name]) for name in ("X", "Y", "WIDTH", "HEIGHT"))
        rows = ImageGrab.grab((x, y, x + width, y + height), xdisplay=os.environ["DISPLAY"])
        return np.rot90(np.asarray(rows), -1)


def click_the_close_button(window):
    """Sends the message that a window manager would. An XEvent is 24 longs, and a ClientMessage is of type 33."""
    x11 = ctypes.CDLL("libX11.so.6")
    x11.XOpenDisplay.restype = ctypes.c_void_p
    display = ctypes.c_void_p(x11.XOpenDisplay(None))
    protocols, delete = (x11.XInternAtom(display, name, 0) for name in (b"WM_PROTOCOLS", b"WM_DELETE_WINDOW"))
    message = (ctypes.c_long * 24)(33, 0, 0, 0, window, protocols, 32, delete)
    x11.XSendEvent(display, ctypes.c_ulong(window), 0, ctypes.c_long(0), message)
    x11.XCloseDisplay(display)


@pytest.fixture
def gui():
    with qd.GUI("first", (W, H)) as gui:
        yield gui


def test_the_window_shows_the_frame(gui):
    user, image = User(gui), np.random.default_rng(0).integers(0, 256, (W, H, 3), np.uint8)
    gui.set_image(image)
    gui.show()
    until(lambda: np.array_equal(user.sees(), image))


def test_keys_have_taichis_names(gui):
    names = {
        "a": "a", "1": "1", "comma": ",", "space": gui.SPACE, "Escape": gui.ESCAPE, "Return": gui.RETURN,
        "BackSpace": gui.BACKSPACE, "Left": gui.LEFT, "Right": gui.RIGHT, "Up": gui.UP, "Down": gui.DOWN, "F1": "F1",
        "Tab": gui.TAB, "Delete": "Delete", "Prior": "Prior", "Control_L": "Control_L", "Alt_L": "Alt_L",
    }  # fmt: skip
    events = User(gui).does(f"key {' '.join(names)}")
    found = [(event.type, event.key) for event in events if event.type != MOTION]
    assert found == [(kind, name) for name in names.values() for kind in (PRESS, RELEASE)]


def test_held_keys_and_modifiers(gui):
    user = User(gui)
    events = user.does("keydown Shift_L key a")
    assert [event.modifier for event in events if event.key == "a"] == [[gui.SHIFT]] * 2
    assert gui.is_pressed(gui.SHIFT) and gui.is_pressed("x", "Shift_L") and not gui.is_pressed("a", gui.CTRL)
    user.does("keyup Shift_L")
    assert not gui.is_pressed(gui.SHIFT)


def test_a_program_that_reads_no_events_still_sees_what_is_held(gui):
    User(gui)
    for action, is_down in (("keydown", True), ("keyup", False)):
        xdotool(action, "w")
        until(lambda: gui.show() or gui.is_pressed("w") == is_down)  # noqa: B023


def test_filters_drop_other_events_and_a_quick_tap_is_held_at_its_event(gui):
    User(gui)
    xdotool("key", "a", "b", "c", "d")
    until(lambda: gui.get_event((RELEASE, "b")))
    assert (gui.event.type, gui.event.key) == (RELEASE, "b")
    until(lambda: gui.get_event(PRESS))
    assert gui.event.key == "c" and gui.is_pressed("c")
    until(lambda: gui.get_event("x", "d"))
    assert gui.event.type == PRESS and gui.get_key_event().type == RELEASE and not gui.has_key_event()


def test_the_mouse(gui):
    events = User(gui).does("move 80 49 click 1 click 2 click 4 click 5 click 6 mousedown 3")
    place = (80 / W, 150 / H)
    assert [(event.type, event.key, event.delta) for event in events if event.key != gui.MOVE] == [
        *((kind, button, (0, 0)) for button in (gui.LMB, gui.MMB) for kind in (PRESS, RELEASE)),
        *((MOTION, gui.WHEEL, delta) for delta in [(0, 120), (0, -120), (120, 0)]),
        (PRESS, gui.RMB, (0, 0)),
    ]
    assert events[-1].pos == gui.get_cursor_pos() == place and gui.is_pressed(gui.RMB) and not gui.is_pressed(gui.LMB)
    assert place in [event.pos for event in events if event.key == gui.MOVE]
    xdotool("mouseup", 3)


def test_widgets(gui):
    smooth, stepped = gui.slider("smooth", 0, 1), gui.slider("stepped", 10, 50, step=5)
    label, okay, user = gui.label("label"), gui.button("OK"), User(gui)
    assert (smooth.value, stepped.value, label.value) == (0, 10, 0)
    user.does("move 175 28 click 1 move 200 68 mousedown 1 move 250 190 mouseup 1 move 140 68")
    assert (smooth.value, stepped.value) == (pytest.approx(0.25), 35)
    user.does("move 200 28 mousedown 1 move 5 5 mouseup 1")
    assert smooth.value == 0
    events = user.does("move 60 120 click 1 move 200 90 click 1 move 200 120 click 3 click 1")
    assert [event.type for event in events if event.key == okay] == [PRESS] and not gui.is_pressed(okay)

    gui.show("before.png")
    label.value = 1234
    gui.show("after.png")
    before, after = qd.tools.imread("before.png"), qd.tools.imread("after.png")
    xs, ys = np.nonzero((before != after).any(axis=-1))
    assert xs.min() > W - 200 and H - 100 <= ys.min() < ys.max() < H - 80
    until(lambda: np.array_equal(user.sees(), after))


def test_closing_one_of_two_windows(gui):
    with qd.GUI("second", 50) as second:
        click_the_close_button(until(lambda: find("second")))
        until(lambda: gui.running and not second.running)
        assert second.get_event(second.EXIT) and not gui.get_event(gui.EXIT)
        with pytest.raises(RuntimeError, match="'second' was closed"):
            for _ in range(100):
                second.show()
        second.running = True
        second.show()
    until(lambda: not find("second"))
    second.close()
    assert [event.key for event in User(gui).does("key a") if event.type == PRESS] == ["a"]


def test_a_larger_window_scales_the_picture_and_the_mouse(gui):
    user = User(gui)
    gui._screen._window.size = 2 * W + 100, 2 * H
    xdotool("windowmove", "--sync", user.window, 0, 0)
    assert user.does("move 210 99 click 1")[-1].pos == (0.25, 0.75)
    gui.clear(0xFF0000)
    gui.show()
    until(lambda: np.flatnonzero(user.sees()[:, 7, 0] > 250).tolist() == list(range(50, 50 + 2 * W)))


def test_imshow_waits_for_escape():
    seen = []

    def look_and_leave():
        user = User(qd.GUI("still", show_gui=False))
        try:
            until(lambda: (user.sees() == 255).all())
            seen.append(user.sees().shape)
        finally:
            xdotool("key", "Escape")

    (thread := threading.Thread(target=look_and_leave)).start()
    qd.tools.imshow(np.ones((60, 40)), "still")
    thread.join()
    assert seen == [(60, 40, 3)]
