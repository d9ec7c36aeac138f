"""The line that names the kernel during a long compile, as a pseudo-terminal receives it.

No test depends on how long a compile takes: each holds the compiler in a `qd.static`, or changes the delay.
"""

import contextlib
import os
import re
import subprocess
import sys
import textwrap

import pytest

pty = pytest.importorskip("pty")

START = """
import os, signal, sys, threading, time
import numpy as np
import quadrants as qd
from quadrants import _progress
qd.init(qd.python)

def until_drawn():
    while _progress._StatusLine.drawn_on is None:
        time.sleep(0.01)

@qd.kernel
def slow(hold: qd.template(), number: qd.template()):
    qd.static(hold())
"""


def output_of(folder, program, on_terminal=True, term="xterm"):
    """All that a program writes to stdout and stderr, which are one terminal or one pipe."""
    (file := folder / "program.py").write_text(START + textwrap.dedent(program), "utf-8")
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    command, chunks = [sys.executable, "-u", "-W", "error::DeprecationWarning", file], []
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": term}) as child:
        os.close(theirs)
        try:
            with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error.
                while chunk := os.read(ours, 4096):
                    chunks.append(chunk)
            child.wait(10)
        finally:
            child.kill()
            os.close(ours)
    assert child.returncode == 0, b"".join(chunks).decode()
    return b"".join(chunks).decode()


def screen(output):
    """What a terminal shows in the end."""
    lines, column, saved = [""], 0, 0
    for piece in re.findall(r"\x1b\[\?7[lh]|\x1b\[K|\x1b[78]|.", output, re.DOTALL):
        if piece == "\x1b7":
            saved = column
        elif piece in ("\x1b8", "\r"):
            column = saved if piece == "\x1b8" else 0
        elif piece == "\x1b[K":
            lines[-1] = lines[-1][:column]
        elif piece == "\n":
            lines.append("")
        elif len(piece) == 1:
            lines[-1] = lines[-1][:column].ljust(column) + piece + lines[-1][column + 1 :]
            column += 1
    return "\n".join(lines)


def test_a_long_compile_is_named_and_the_line_is_erased(tmp_path):
    program = """
        def hold():
            until_drawn()
            qd.static_print("so far")
            until_drawn()

        print("Building: ", end="")
        slow(hold, 0)
        print("done", threading.active_count())
    """
    output = output_of(tmp_path, program)
    assert re.search(r"Building: Compiling the kernel slow \([1-9]\d* s\)", screen(output[: output.index("\x1b8")]))
    assert screen(output) == "Building: so far\ndone 1\n"


def test_short_compiles_in_a_row_add_up(tmp_path):
    """Each is held for a tenth of the delay."""
    program = """
        _progress._LONGEST_GAP, _progress.DELAY = 1000, 0.5
        hold = lambda: time.sleep(0.05)
        for number in range(13):
            slow(hold, number)
        print("done")
    """
    output = output_of(tmp_path, program)
    assert "Compiling the kernel slow" in output and screen(output) == "done\n"


def test_a_short_compile_after_a_pause_shows_nothing(tmp_path):
    program = """
        _progress._LONGEST_GAP, _progress.DELAY, _progress._StatusLine.waited = 0, 1000, 2000
        slow(lambda: time.sleep(0.05), 0)
        print("done")
    """
    assert output_of(tmp_path, program) == "done\r\n"


@pytest.mark.parametrize(("on_terminal", "term"), [(False, "xterm"), (True, "dumb")])
def test_nothing_is_shown_and_no_thread_starts_elsewhere(tmp_path, on_terminal, term):
    program = """
        _progress.DELAY = 0
        slow(lambda: print(time.sleep(0.05), threading.active_count()), 0)
    """
    assert output_of(tmp_path, program, on_terminal, term).strip() == "None 1"


def test_ctrl_c_and_fork_leave_a_clean_screen(tmp_path):
    program = """
        _progress.DELAY = 0
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            slow(lambda: (until_drawn(), signal.raise_signal(signal.SIGINT)), 0)
        except KeyboardInterrupt:
            print("interrupted", threading.active_count())
        if not (child := os.fork()):
            slow(until_drawn, 1)
            print("child")
            os._exit(0)
        os.waitpid(child, 0)
        slow(until_drawn, 2)
        print("parent")
    """
    assert screen(output_of(tmp_path, program)) == "interrupted 1\nchild\nparent\n"


def test_a_function_that_compiles_during_a_launch_is_named(tmp_path):
    program = """
        from quadrants_codegen.cpu.target import CpuTarget
        qd.init(qd.cpu, unrolling_limit=0)

        @qd.kernel
        def branchy(x: qd.types.ndarray()):
            if x[0]:
                for k in qd.static(range(1, 400)):
                    x[k] = x[k - 1] + 1

        branchy(np.zeros(400, np.int32))
        print("launched")
        _progress.DELAY, compile = 0, CpuTarget.compile
        CpuTarget.compile = lambda *args: until_drawn() or compile(*args)
        branchy(x := np.ones(400, np.int32))
        print(x[-1])
    """
    output = output_of(tmp_path, program)
    assert "Compiling the kernel branchy" in output.partition("launched")[2] and screen(output) == "launched\n400\n"
