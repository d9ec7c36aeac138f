"""Wherever a kernel is written, its source is found."""

import code
import os
import re
import subprocess
import sys
import textwrap

import pytest

import quadrants as qd

PROGRAM = """\
import quadrants as qd
qd.init(arch=qd.python)
@qd.func
def square(x):
    return x * x

@qd.kernel
def run(x: int) -> int:
    return square(x) + 1

print("result", run(6))
"""


def test_python_dash_c():
    done = subprocess.run([sys.executable, "-c", PROGRAM, "extra"], capture_output=True, text=True, check=True)
    assert done.stdout == "result 37\n"


def test_a_terminal(tmp_path):
    pytest.importorskip("readline")
    terminal, its_end = os.openpty()
    environment = os.environ | {"HOME": str(tmp_path), "TERM": "dumb", "PYTHON_BASIC_REPL": "1"}
    with subprocess.Popen([sys.executable, "-q"], stdin=its_end, stdout=its_end, stderr=its_end, env=environment):
        os.close(its_end)
        shown = b""
        for line in [*PROGRAM.splitlines(), "exit()"]:
            start = len(shown)
            while not shown[start:].endswith((b">>> ", b"... ")):
                shown += os.read(terminal, 4096)
            os.write(terminal, line.encode() + b"\n")
    os.close(terminal)
    assert b"result 37" in shown


def test_a_console(capsys):
    console = code.InteractiveConsole()
    for line in PROGRAM.splitlines():
        console.push(line)
    assert capsys.readouterr().out == "result 37\n"


def test_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    first, second = PROGRAM.split("\n\n", 1)
    cells = f"import IPython; s = IPython.InteractiveShell.instance(); s.run_cell({first!r}); s.run_cell({second!r})"
    assert "result 37" in subprocess.run([sys.executable, "-c", cells], capture_output=True, text=True).stdout


def test_an_error_in_a_notebook_names_its_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        "import quadrants as qd; qd.init(arch=qd.python)",
        "@qd.func\ndef check(x):\n    assert x > 0",
        "@qd.kernel\ndef run(x: int):\n    y = x\n    check(y)",
        "try: run(0)\nexcept AssertionError as error: print(error)",
    ]
    program = f"import IPython\nfor cell in {cells}: IPython.InteractiveShell.instance().run_cell(cell, True)"
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "Cell In[2], line 3, in `check`" in shown and "called from Cell In[3], line 4, in `run`" in shown


def test_warnings_in_a_notebook_name_its_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        "import numpy as np, quadrants as qd; qd.init(arch=qd.python)",
        "@qd.func\ndef put(x: qd.template(), i):\n    x[0] = i * 0.5",
        "@qd.kernel\ndef run(x: qd.types.ndarray()):\n    for i in range(4):\n        put(x, 2 * i)",
        "run(np.zeros(1, np.int32))",
    ]
    program = f"import IPython\nfor cell in {cells}: IPython.InteractiveShell.instance().run_cell(cell, True)"
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.search(r"Cell In\[2\]:3: UserWarning: Assigning f32.*\n  x\[0\] = i \* 0.5", shown), shown
    assert re.search(r"RuntimeWarning: A race .* at Cell In\[2\]:3", shown) and "ipython-input" not in shown, shown


def test_cell_magics(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = "@qd.kernel\ndef run(x: int) -> int:\n    return x {} 2\n"
    factory = "%%time\ndef make{}():\n" + textwrap.indent(kernel + "return run", "    ")
    show = "print('result', run(6))\n"
    magics = ("%%time\n", "%%time\n\n\n", "%%timeit -n 1 -r 1\n", "%%prun -q\n", "%%capture --no-stdout\n")
    cells = [
        "import quadrants as qd; qd.init(arch=qd.python)",
        *(magic + kernel.format("+") + show + kernel.format("*") + show for magic in magics),
        factory.format("_difference", "-"),
        factory.format("_quotient", "//"),
        "print('result', make_difference()(6)); print('result', make_quotient()(6))",
    ]
    program = f"import IPython\nfor cell in {cells}: IPython.InteractiveShell.instance().run_cell(cell, True)"
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert re.findall(r"result (\d+)", shown) == ["8", "12"] * len(magics) + ["4", "3"], shown


def test_missing_source_is_named():
    with pytest.raises(qd.QuadrantsSyntaxError, match="source of `run` cannot be found"):
        exec(PROGRAM, {})


@pytest.mark.backends("python")
def test_odd_layouts(backend, define):
    module = define(
        '''
if True:
\t@qd.kernel
\tdef run(
x: int,
) -> int:
\t\t"""A docstring
at the margin."""
# A comment at the margin.
\t\treturn (x +
1
)
\t@qd.kernel
\tdef brief(x: int) -> int: return -x
'''
    )
    assert (module.run(1), module.brief(1)) == (2, -1)


@pytest.mark.backends("python")
def test_a_later_edit_of_the_file_changes_nothing(backend, define):
    module = define("@qd.kernel\ndef run() -> int:\n    return 1")
    with open(module.__file__, "w") as file:
        file.write("import quadrants as qd\n@qd.kernel\ndef run() -> int:\n    return 22\n")
    assert module.run() == 1


@pytest.mark.backends("python")
def test_postponed_annotations(backend, tmp_path):
    path = tmp_path / "postponed.py"
    path.write_text(
        """
from __future__ import annotations
import quadrants as qd

def make(dtype):
    @qd.kernel
    def run(x: dtype, v: Later) -> dtype:
        y: qd.f64 = x / 2
        return y + v[1]
    return run

run = make(qd.f64)
Later = qd.types.vector(2, int)
"""
    )
    exec(compile(path.read_text(), path, "exec"), scope := {})
    assert scope["run"](0.2, (0, 1)) == 1.1
