"""The exceptions that users see, and how they point at the user's source."""

import functools
import linecache
import sys
from collections.abc import Iterable, Sequence

from quadrants_codegen.ir.attributes import Position


class QuadrantsCompilationError(Exception):
    """A kernel could not be compiled."""


class QuadrantsSyntaxError(QuadrantsCompilationError, SyntaxError):
    """A kernel uses Python that the language does not have, or is called with the wrong parameters."""


class QuadrantsNameError(QuadrantsCompilationError, NameError):
    """A kernel uses a name that is not defined where it stands."""


class QuadrantsTypeError(QuadrantsCompilationError, TypeError):
    """A kernel uses a value in a way that its type does not allow."""


class QuadrantsIndexError(QuadrantsCompilationError, IndexError):
    """A kernel has the wrong number of indices, or a constant one that is out of range."""


class QuadrantsUnsupportedError(QuadrantsCompilationError, NotImplementedError):
    """The program is right, but this implementation or the chosen backend lacks something that it uses."""


class QuadrantsRuntimeError(RuntimeError):
    """A launch, an allocation or the runtime itself failed."""


class QuadrantsAssertionError(QuadrantsRuntimeError, AssertionError):
    """An `assert`, or one of debug mode's checks, failed inside a kernel."""


class QuadrantsRuntimeTypeError(QuadrantsRuntimeError, TypeError):
    """An argument does not have the type that its parameter asks for."""


for _error in (QuadrantsCompilationError, QuadrantsRuntimeError):
    for _class in (_error, *_error.__subclasses__()):
        _class.__module__ = "quadrants"


class NotConstant(QuadrantsTypeError):
    """Python has asked a runtime value for its number. The frontend makes a `QuadrantsTypeError` of it."""


_LONGEST_QUOTE = 200
_SHOWN_CALLS = 8


@functools.cache
def also(ours: type[Exception], *theirs: type[Exception]) -> type[Exception]:
    """An error that reads as `ours`, and that handlers written for upstream's classes catch too."""
    members = {"__module__": ours.__module__, "__reduce__": lambda self: (ours, self.args)}
    if SyntaxError in (base for kind in theirs for base in kind.__mro__):  # It keeps its message in its own way.
        members["__init__"] = SyntaxError.__init__
    return type(ours.__name__, (ours, *theirs), members)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest name, if any is close."""
    import difflib  # Only a mistake needs it.

    return "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, list(known), 1, 0.7))


def counted(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"


def wrong_index_count(subject: str, dimensions: int, indices: int) -> str:
    has, got = counted(dimensions, "dimension", "dimensions"), counted(indices, "index", "indices")
    return f"{subject} has {has}, but got {got}."


def describe_file(file: str) -> str:
    """Returns `file`, or for a notebook's temporary file the cell's name as IPython shows it, such as "Cell In[3]"."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(shell and shell.compile, "format_code_name", None)  # Older releases of IPython lack it.
    cell = name_cell and name_cell(file)
    return " ".join(cell) if cell else file


def describe_line(file: str, line: int | None) -> str:
    """Returns a source line for a message, as "sim.py:14" or, in a notebook, as "Cell In[3], line 14"."""
    name = describe_file(file)
    return f"{name}, line {line}" if name.startswith(("Cell In", "Input In")) else f"{name}:{line}"


def describe_calls(calls: Sequence[Position]) -> list[str]:
    return [
        f"  called from {describe_line(call.file, call.line)}, in `{call.function}`" for call in calls[:_SHOWN_CALLS]
    ]


def locate(position: Position | None, cause: str) -> str:
    """The place, the source with the span underlined, the cause, and the calls that led there."""
    if position is None:
        return cause
    calls, call = [], position.caller
    while call:
        calls.append(call)
        call = call.caller
    cause = "\n".join([cause, *describe_calls(calls)])
    line = linecache.getline(position.file, position.line).rstrip().encode()
    end = position.end_column if position.end_line == position.line else len(line)
    before, span = (part.decode(errors="replace") for part in (line[: position.column], line[position.column : end]))
    place = f"{describe_line(position.file, position.line)}, in `{position.function}`"
    if not span:
        return f"{place}\n{cause}"
    source = line.decode().strip()[:_LONGEST_QUOTE]
    underline = (" " * len(before.lstrip()) + "^" * len(span))[:_LONGEST_QUOTE]
    return f"{place}\n    {source}\n    {underline}\n{cause}"
