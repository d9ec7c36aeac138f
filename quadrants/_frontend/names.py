"""Name resolution: the scopes of a function that is being traced."""

import builtins
from types import FunctionType
from typing import Any

from quadrants._errors import QuadrantsNameError, suggestion
from quadrants._frontend.source import is_library
from quadrants._lang.trace import Trace
from quadrants._services import Services

UNBOUND: Any = object()


class Names:
    """The symbol table of one function. It looks in the locals, the closure, the globals and the built-ins, in order.

    Unlike in Python, the body of each branch and loop is a scope. A local name refers to a place, to a value that
    cannot change, or to a Python object.
    """

    def __init__(self, function: FunctionType, trace: Trace) -> None:
        self._trace = trace
        self.locals: dict[str, Any] = {}
        self._shadowed: list[tuple[str, Any]] = []  # An undo log: each definition's name, with its earlier meaning.
        self._innermost: set[str] = set()  # The names that the innermost scope has defined.
        self._outer: list[tuple[int, set[str]]] = []  # For each outer scope, the length of the log and its names.
        self._ended: set[str] = set()  # The names whose scopes have ended, for better messages.
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        self._globals, self._is_library = function.__globals__, is_library(function.__code__.co_filename)

    def define(self, name: str, thing: Any) -> None:
        """Makes `name` refer to `thing` until the innermost scope ends."""
        self._shadowed.append((name, self.locals.get(name, UNBOUND)))
        self.locals[name] = thing
        self._innermost.add(name)

    def is_in_innermost_scope(self, name: str) -> bool:
        return name in self._innermost

    def scope(self) -> "Names":
        """Returns a context manager that opens a scope. The names that are defined inside it end with it."""
        return self

    def __enter__(self) -> None:
        self._outer.append((len(self._shadowed), self._innermost))
        self._innermost = set()

    def __exit__(self, *error: object) -> None:
        mark, self._innermost = self._outer.pop()
        while len(self._shadowed) > mark:
            name, earlier = self._shadowed.pop()
            if earlier is UNBOUND:
                del self.locals[name]
                self._ended.add(name)
            else:
                self.locals[name] = earlier

    def find(self, name: str) -> Any:
        """Returns what a name refers to, or `UNBOUND`. The trace is told of each global that is read."""
        if name in self.locals:
            return self.locals[name]
        home: Any = self._cells.get(name, self._globals)
        try:
            thing = home[name] if home is self._globals else home.cell_contents
        except KeyError:
            return getattr(builtins, name, UNBOUND)
        except ValueError:  # The enclosing function has not assigned the variable yet.
            return UNBOUND
        self._trace.note_global(home, name, thing, self._is_library)
        return thing

    def has_ended(self, name: str) -> bool:
        """Returns whether `name` was a local whose scope has ended."""
        return name in self._ended and name not in self.locals

    def missing(self, name: str) -> QuadrantsNameError:
        """Returns the error for an undefined name, with a hint at the likely cause."""
        hint = " It was set inside a branch or a loop, and ended with it. Give it a value before that block."
        if name not in self._ended:
            is_ours = len(name) > 2 and name in Services.package.__all__
            hint = f" Did you mean `qd.{name}`?" if is_ours else suggestion(name, [*self.locals, *self._globals])
        return QuadrantsNameError(f'Name "{name}" is not defined.{hint}')
