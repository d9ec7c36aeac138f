"""What becomes of a frame without a desktop: files, notebooks, and the end of the loop."""

import base64
import io
import os
import subprocess
import sys
import types

import numpy as np
import pytest
from PIL import Image

import quadrants as qd
from quadrants._gui import gui as gui_module
from quadrants._gui import notebook
from quadrants.tools import imread

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def without_display(**options):
    with pytest.warns(
        RuntimeWarning, match=r"no display for 'lost'.*gui\.show\(\"name\.png\"\).*QD_GUI_OUTPUT"
    ) as seen:
        gui = qd.GUI("lost", 4, **options)
    assert seen[0].filename == __file__
    return gui


@pytest.mark.parametrize(("fast_gui", "second"), [(False, [1, 2, 3]), (True, [255, 128, 0])])
def test_show_writes_the_frame_and_clears_it(fast_gui, second, tmp_path):
    with qd.GUI(res=(4, 2), background_color=0x010203, show_gui=False, fast_gui=fast_gui) as gui:
        gui.clear(0xFF8000)
        gui.show(tmp_path / "first.png")
        gui.show("second.png")
        assert gui.running and gui.frame == 2
    assert not gui.running
    assert (imread("first.png") == [255, 128, 0]).all() and (imread("second.png") == second).all()


@pytest.mark.parametrize(
    "goes_on",
    [lambda gui: gui.running, lambda gui: not gui.get_event(gui.ESCAPE), lambda gui: not gui.get_event(gui.EXIT)],
)
def test_a_loop_that_nobody_sees_ends_and_says_why(goes_on):
    gui = without_display()
    with pytest.warns(RuntimeWarning, match="no display for 300 frames.*QD_GUI_FRAMES"):
        while goes_on(gui):
            gui.show()
    assert gui.frame == 300


def test_a_counted_loop_is_not_cut_short():
    gui = without_display()
    with pytest.warns(RuntimeWarning) as seen:
        for _ in range(1000):
            gui.show()
    assert len(seen) == 1


@pytest.mark.parametrize("use", [lambda gui: gui.show("a.bmp"), lambda gui: (gui.get_image(), gui.show())])
def test_a_loop_that_uses_its_frames_goes_on(use):
    gui = without_display()
    for _ in range(2):
        for _ in range(200):
            gui.show()
        use(gui)
    assert gui.running


def test_a_hidden_picture_warns_once_and_goes_on():
    gui = qd.GUI(res=4, show_gui=False)
    with pytest.warns(RuntimeWarning, match="is hidden") as seen:
        while gui.running and gui.frame < 1000:
            gui.show()
    assert (gui.frame, len(seen)) == (1000, 1)


def test_variables_turn_a_script_into_one_that_writes_files(monkeypatch):
    monkeypatch.setenv("QD_GUI_OUTPUT", "out/here")
    monkeypatch.setenv("QD_GUI_FRAMES", "2")
    gui = qd.GUI("../my film", 4)
    while gui.running:
        gui.clear(gui.frame + 1)
        gui.show()
    qd.tools.imshow(np.ones((3, 2)), "../my film")
    names = sorted(os.listdir("out/here"))
    assert names == [f"_my_film_00000{number}.png" for number in range(3)]
    assert [imread(f"out/here/{name}")[0, 0, 2] for name in names] == [1, 2, 255]
    with pytest.raises(SystemExit) as stop:  # A loop that never asks is ended too.
        for _ in range(100):
            gui.show()
    assert not stop.value.code and len(os.listdir("out/here")) == 3


@pytest.mark.parametrize(("name", "value"), [("QD_GUI_FRAMES", "0"), ("QD_GUI_FRAMES", "x"), ("QD_GUI_DISPLAY", "tv")])
def test_a_bad_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*'{value}'"):
        qd.GUI()


def test_without_a_window_there_is_no_input_to_wait_for():
    gui = without_display()
    assert (gui.get_event(), list(gui.get_events()), gui.is_pressed("a"), gui.event) == (False, [], False, None)
    with pytest.raises(RuntimeError, match="would wait for ever"):
        gui.get_key_event()
    with pytest.warns(RuntimeWarning, match="no display for 'imshow'") as seen:
        qd.tools.imshow(np.zeros((2, 2)))
    assert seen[0].filename == __file__


def test_a_mouse_that_never_rests_does_not_hold_up_the_loop(monkeypatch):
    gui = qd.GUI(res=4, show_gui=False)
    monkeypatch.setattr(gui._screen, "new_events", lambda: [gui.Event(gui.MOTION, gui.MOVE)])
    assert [gui.get_event() for _ in range(4)] == [True, False, True, False]


def test_sdl_finds_no_desktop(monkeypatch):
    monkeypatch.delenv("QD_GUI_DISPLAY")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    for driver in ("offscreen", "no such driver", *[""] * (sys.platform == "linux")):
        monkeypatch.setenv("SDL_VIDEODRIVER", driver)
        without_display()


@pytest.mark.parametrize(
    ("module", "package", "use"),
    [
        ("pygame", "pygame-ce", lambda: qd.GUI()),
        ("PIL", "pillow", lambda: qd.tools.imwrite(np.zeros((2, 2)), "a.png")),
        ("PIL", "pillow", lambda: qd.tools.imread("a.png")),
        ("PIL", "pillow", lambda: qd.GUI(show_gui=False).text("never drawn", (0, 0))),
        ("imageio_ffmpeg", "imageio-ffmpeg", lambda: qd.tools.VideoManager("a").write_frames(np.zeros((4, 2, 2)))),
    ],
)
def test_a_missing_library_names_the_extra(monkeypatch, module, package, use):
    monkeypatch.setenv("QD_GUI_DISPLAY", "window")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "quadrants._gui.window", raising=False)
    with pytest.raises(ImportError, match=rf"needs the package {package}.*\.\[gui\]"):
        use()


def test_nothing_is_imported_before_it_is_needed():
    script = """if True:
        import sys, quadrants as qd
        assert "quadrants._gui" not in sys.modules
        qd.tools.PLYWriter, qd.GUI(show_gui=False).get_image()
        assert not {"PIL", "pygame", "matplotlib", "imageio_ffmpeg"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def clock(monkeypatch):
    """It moves only when someone sleeps."""
    clock = types.SimpleNamespace(now=100.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (gui_module, notebook):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def run_cell(monkeypatch, clock):
    """Runs a cell in IPython, and returns what a notebook is sent: is it an update, the picture's id, and its blue."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    def publish(data, transient, update=False, **rest):
        with Image.open(io.BytesIO(base64.b64decode(data["image/png"]))) as picture:
            sent.append((update, transient["display_id"], picture.getpixel((0, 0))[2]))

    def run_cell(source):
        sent.clear()
        shell.run_cell(source).raise_error()
        return list(sent)

    monkeypatch.delenv("QD_GUI_DISPLAY")
    monkeypatch.setenv("IPYTHONDIR", os.getcwd())
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    sent, config = [], Config(HistoryManager=Config(enabled=False))
    shell = InteractiveShell.instance(user_ns={"qd": qd, "np": np}, config=config)
    shell.kernel, shell.display_pub.publish = object(), publish
    yield run_cell
    InteractiveShell.clear_instance()


def test_a_cell_has_one_picture_that_ends_on_the_last_frame(run_cell, clock):
    assert run_cell("gui = qd.GUI(res=4)\ngui.fps_limit = 40") == []
    sent = run_cell("for blue in range(1, 7):\n    gui.clear(blue)\n    gui.show()")
    first = sent[0][1]
    assert sent == [(False, first, 1), (True, first, 3), (True, first, 5), (True, first, 6)]
    assert clock.now == pytest.approx(100 + 5 / 40)

    ((is_update, second, blue),) = run_cell("gui.fps_limit = None\ngui.clear(9)\ngui.show()")
    assert (is_update, blue) == (False, 9) and second != first and clock.now == pytest.approx(100 + 5 / 40)
    assert [blue for *_, blue in run_cell("qd.tools.imshow(np.array([[0.0, 1.0]]))")] == [255]


def test_frames_that_nobody_sees_are_not_held_back(clock):
    gui = without_display()
    gui.show()
    gui.show()
    assert clock.now == 100
