"""Recovers the source of a function that has no file: one from a terminal, `python -c` or an IPython cell magic."""

import __future__

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType


def candidate_texts(function: FunctionType) -> Iterator[tuple[list[str], bool]]:
    """Yields the lines of each text that may define `function`, and whether the function's line numbers apply there."""
    yield from _magic_cells(function.__code__)
    yield from _typed_texts(function)


def _magic_cells(code: CodeType) -> Iterator[tuple[list[str], bool]]:
    """Yields the candidates among the bodies of cell magics such as `%%time`, which IPython compiles without a file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    running = [frame.f_locals["cell"] for frame in _callers() if frame.f_code.co_name == "run_cell_magic"]
    history = [cell.lstrip() for cell in reversed(shell.history_manager.input_hist_raw)]
    earlier = [cell.partition("\n")[2] for cell in history if cell.startswith("%%")]
    texts = [shell.transform_cell(cell) for cell in running + earlier if code.co_name in cell]
    # Every magic cell has the same file name, so only the bytecode tells which of them defined this function.
    yield from ((text.splitlines(keepends=True), True) for text in texts if _defines(text, code))
    # `%%timeit` wraps its cell in a function, which changes the bytecode.
    if code.co_filename == "<magic-timeit>":
        yield from ((shell.transform_cell(cell).splitlines(keepends=True), True) for cell in running)


def _defines(text: str, code: CodeType) -> bool:
    """Returns whether compiling `text` produces the code object `code`."""
    try:
        flags = code.co_flags & __future__.annotations.compiler_flag
        pending = [compile(text, code.co_filename, "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError):  # It is a cell in another language.
        return False
    for outer in pending:
        pending += [constant for constant in outer.co_consts if isinstance(constant, CodeType)]
    return code in pending


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _typed_texts(function: FunctionType) -> Iterator[tuple[list[str], bool]]:
    """Yields the candidates from Python's own interactive prompts, and from `python -c`."""
    code = function.__code__
    with contextlib.suppress(OSError):
        yield inspect.findsource(function)[0], True  # Python 3.13 remembers what was typed.
    if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        yield (sys.orig_argv[-len(sys.argv)] + "\n").splitlines(keepends=True), True
    for frame in _callers():
        if frame.f_code.co_name == "runsource" and isinstance(text := frame.f_locals.get("source"), str):
            yield (text + "\n").splitlines(keepends=True), True  # A console from the `code` module.
    if code.co_filename == "<stdin>" and (readline := sys.modules.get("readline")):
        # History drops a line that repeats the one before it. The function is then too short, and is refused.
        count = readline.get_current_history_length()
        yield [f"{readline.get_history_item(number)}\n" for number in range(1, count + 1)], False
