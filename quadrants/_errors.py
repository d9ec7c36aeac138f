"""The exceptions that users see, and the functions that word their messages and point at the user's source."""

import functools
import linecache
import re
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


# Tracebacks and pickles then name these classes by their public path.
for _error in (QuadrantsCompilationError, QuadrantsRuntimeError):
    for _class in (_error, *_error.__subclasses__()):
        _class.__module__ = "quadrants"


def show_as_base(private: type[Exception]) -> None:
    """Makes tracebacks and pickles show a private exception class as its base class, which is public."""
    base = private.__bases__[0]
    private.__module__, private.__name__, private.__qualname__ = base.__module__, base.__name__, base.__qualname__
    private.__reduce__ = lambda self: (base, self.args)  # type: ignore[method-assign, attr-defined]


class NotConstant(QuadrantsTypeError):
    """Python code has asked a runtime value for its number. The frontend turns this into a `QuadrantsTypeError`."""


show_as_base(NotConstant)

# The starts of words that are spoken with a vowel first, such as "int", "ndarray", "f32", "SNode" and "8x8".
_VOWEL_SOUND = re.compile(r"(?i:[aeio]|u(?!\d|int|ni|se|func)|nd|[fhlmnrsx]\d)|[FHLMNRSX][A-Z]|8|1[18](?!\d)")
_LONGEST_QUOTE = 200  # An error quotes at most this many characters of a source line.
_SHOWN_CALLS = 8


@functools.cache
def also(ours: type[Exception], *theirs: type[Exception], pickles_whole: bool = False) -> type[Exception]:
    """Returns an exception class that has the name of `ours`, and is a subclass of `theirs` too.

    A handler that was written for the exception that upstream raises then catches ours. An instance comes out of a
    pickle as a plain `ours`, unless `pickles_whole` is set. Released programs may rely on either.
    """

    def reduce(self: Exception) -> tuple[object, ...]:
        return (_unpickle, (ours, theirs, self.args)) if pickles_whole else (ours, self.args)

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    # `SyntaxError` stores its message in a field of its own, which only its `__init__` sets.
    if SyntaxError in (base for kind in theirs for base in kind.__mro__):
        members["__init__"] = SyntaxError.__init__
    return type(ours.__name__, (ours, *theirs), members)


def _unpickle(ours: type, theirs: tuple[type, ...], args: tuple[object, ...]) -> Exception:
    """Rebuilds an exception of a class that `also` made, so that the same handlers catch it in another process.

    Pickles name this function, so it must keep its name and its module.
    """
    return also(ours, *theirs, pickles_whole=True)(*args)


def with_article(noun: str) -> str:
    """Returns a noun or a type's name after "a" or "an", such as "a uint8" or "an ndarray"."""
    return f"{'an' if _VOWEL_SOUND.match(noun.lstrip('_')) else 'a'} {noun}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean `x`?" for the known name that is closest to `name`, or "" if none is close."""
    import difflib  # Only an error needs this module, so it is not imported at the start.

    return "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, list(known), 1, 0.7))


def counted(number: int, one: str, several: str) -> str:
    """Returns a number with the singular or the plural noun, such as "1 index" or "2 indices"."""
    return f"{number} {one if number == 1 else several}"


def wrong_index_count(subject: str, dimensions: int, indices: int) -> str:
    has, got = counted(dimensions, "dimension", "dimensions"), counted(indices, "index", "indices")
    return f"{subject} has {has}, but got {got}."


def describe_file(file: str) -> str:
    """Returns `file`, or for a notebook's temporary file the cell's name as IPython shows it, such as "Cell In[3]"."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # Older releases of IPython lack this method.
    name_cell = getattr(shell and shell.compile, "format_code_name", None)
    cell = name_cell and name_cell(file)
    return " ".join(cell) if cell else file


def describe_line(file: str, line: int | None) -> str:
    """Returns a source line for a message, as "sim.py:14" or, in a notebook, as "Cell In[3], line 14"."""
    name = describe_file(file)
    return f"{name}, line {line}" if name.startswith(("Cell In", "Input In")) else f"{name}:{line}"


def describe_calls(calls: Sequence[Position]) -> list[str]:
    """Returns a line of an error message for each of the first few calls."""
    return [
        f"  called from {describe_line(call.file, call.line)}, in `{call.function}`" for call in calls[:_SHOWN_CALLS]
    ]


def locate(position: Position | None, cause: str) -> str:
    """Returns an error message: the file and line, the source with the span underlined, the cause, and the callers."""
    if position is None:
        return cause
    calls, call = [], position.caller
    while call:
        calls.append(call)
        call = call.caller
    cause = "\n".join([cause, *describe_calls(calls)])
    # The syntax tree's columns count bytes of UTF-8, so the line is cut as bytes.
    line = linecache.getline(position.file, position.line).rstrip().encode()
    end = position.end_column if position.end_line == position.line else len(line)
    before, span = (part.decode(errors="replace") for part in (line[: position.column], line[position.column : end]))
    place = f"{describe_line(position.file, position.line)}, in `{position.function}`"
    if not span:
        return f"{place}\n{cause}"
    source = line.decode().strip()[:_LONGEST_QUOTE]
    underline = (" " * len(before.lstrip()) + "^" * len(span))[:_LONGEST_QUOTE]
    return f"{place}\n    {source}\n    {underline}\n{cause}"
