"""Turns any exception that was raised during tracing into one error that points at the user's source."""

import itertools
import os
import re
import traceback
from types import FrameType, ModuleType, TracebackType

from quadrants._errors import (
    NotConstant,
    QuadrantsCompilationError,
    QuadrantsIndexError,
    QuadrantsNameError,
    QuadrantsRuntimeError,
    QuadrantsTypeError,
    QuadrantsUnsupportedError,
    describe_calls,
    describe_line,
    locate,
    suggestion,
)
from quadrants._frontend.introspection import is_library_name
from quadrants._frontend.source import PACKAGE_FOLDER, is_library
from quadrants._lang.atomics import NoOldValue
from quadrants._lang.trace import Trace
from quadrants._lang.values import Scalar, describe, is_array
from quadrants_codegen.ir.attributes import Position

_ERROR_CLASSES: dict[type[Exception], type[Exception]] = {
    TypeError: QuadrantsTypeError,
    NameError: QuadrantsNameError,
    IndexError: QuadrantsIndexError,
    Exception: QuadrantsCompilationError,
}
_LONGEST_CAUSE = 2000
# Python's own messages name the classes of the compiler, which the user has never heard of.
_PLAIN_NAMES = {
    "Scalar": "number",
    "ArrayView": "array",
    "ScalarField": "field",
    "MatrixField": "field",
    "Func": "func",
}
_CLASS_NAME = re.compile(rf"""(?<=['"])({"|".join(_PLAIN_NAMES)})(?=['"])""")
# The advice to add to a TypeError from Python whose text contains the key.
_ADVICE = {
    "'NoneType'": "A func without a `return` gives None.",
    **dict.fromkeys(("'field' object is not callable", "'array' object is not callable"), "Index it with [...]."),
    'concatenate str (not "number")': "To put a number into text, use an f-string.",
    "<a runtime ": "Python's own functions run while the kernel compiles, and so take only constants.",
}


def diagnose(error: Exception, trace: Trace) -> Exception:
    """Returns the error to raise in place of `error`.

    It has the source line, the cause and the calls that led there.
    """
    is_limit = isinstance(error, (RecursionError, QuadrantsUnsupportedError))  # No one line of a helper is to blame.
    helpers = [] if is_limit else _plain_calls(error.__traceback__)
    kind, cause = _explain(error, helpers[0].function if helpers else None)
    if NoOldValue.__name__ in cause:  # Whichever operation has refused the value, the mistake is the same.
        cause = NoOldValue.CAUSE
    # A library's own lines are of no help. If it launched the kernel itself, the traceback shows who called it.
    positions = dict.fromkeys([*helpers, trace.b.position, *reversed(trace.calls)])
    calls = [position for position in positions if position and not is_library(position.file)]
    lines = [locate(calls.pop(0) if calls else None, cause)]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = frame.filename.startswith(PACKAGE_FOLDER) or "quadrants_codegen" in frame.filename
    if not is_ours and not (helpers and helpers[0].file == frame.filename):
        lines.append(
            f"  raised at {describe_line(frame.filename, frame.lineno)}, in the Python function `{frame.name}`"
        )
    return kind("\n".join([*lines, *describe_calls(calls)]))


def _explain(error: Exception, helper: str | None) -> tuple[type[Exception], str]:
    """Returns the error class and the text of the cause.

    `helper` names the user's plain function that raised, if any.
    """
    if isinstance(error, NotConstant):
        if helper is None or not helper.isidentifier():
            return QuadrantsTypeError, str(error)
        return QuadrantsTypeError, (
            f"This needs a value that is only known when the kernel runs, but `{helper}` is plain Python, which runs "
            "while the kernel compiles. Put @qd.func above its `def`."
        )
    if isinstance(error, (QuadrantsCompilationError, QuadrantsRuntimeError)):
        return type(error), str(error)
    if isinstance(error, RecursionError):
        return QuadrantsUnsupportedError, "This is nested too deeply, or a Python function recurses without end."
    kind = next(ours for theirs, ours in _ERROR_CLASSES.items() if isinstance(error, theirs))
    if isinstance(error, AttributeError) and error.name:
        return kind, _missing_attribute(error, error.name)
    text = _CLASS_NAME.sub(lambda match: _PLAIN_NAMES[match[0]], str(error)[:_LONGEST_CAUSE])
    advice = next((advice for sign, advice in _ADVICE.items() if sign in text and kind is QuadrantsTypeError), None)
    return kind, f"{type(error).__name__}: {text}{f'. {advice}' if advice else ''}"


def _missing_attribute(error: AttributeError, name: str) -> str:
    """Returns the text for a missing attribute, with advice for a scalar or an array, or else a similar name."""
    owner = error.obj
    if isinstance(owner, Scalar):
        advice = " To convert it, use qd.cast." if name in ("astype", "cast", "to") else ""
        return f"This is {describe(owner)}, which is one number, and has no `{name}`.{advice}"
    # Python's default message starts with the quoted class name. Any other is our own, and is kept.
    if is_array(owner) and str(error).startswith("'"):
        return f"This is {describe(owner)} as a whole, which has no `{name}`. Index it, or loop over it with `for`."
    known = [each for each in (vars(owner) if isinstance(owner, ModuleType) else dir(type(owner))) if each[0] != "_"]
    return f"AttributeError: {str(error)[:_LONGEST_CAUSE].rstrip('.')}.{suggestion(name, known)}"


def _plain_calls(trail: TracebackType | None) -> list[Position]:
    """Returns the positions in the user's plain functions that lie beyond the last frontend frame, innermost first."""
    found: list[Position] = []
    while trail:
        module = str(trail.tb_frame.f_globals.get("__name__"))
        if trail.tb_frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
            found.clear()
        elif not is_library_name(module):
            found.insert(0, _position(trail.tb_frame, trail.tb_lasti, trail.tb_lineno))
        trail = trail.tb_next
    return found


def _position(frame: FrameType, instruction: int, line: int) -> Position:
    """Returns the source span of a bytecode instruction.

    Python 3.10 records no columns, so there it is the whole line.
    """
    code = frame.f_code
    # `instruction` is an offset in bytes, and there is one span for every two bytes.
    spans = itertools.islice(getattr(code, "co_positions", tuple)(), instruction // 2, None)
    _, end_line, column, end_column = next(spans, (None,) * 4)
    return Position(code.co_filename, code.co_name, line, column or 0, end_line or line + 1, end_column or 0)
