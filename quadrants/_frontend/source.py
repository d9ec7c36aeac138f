"""Finds and parses the source of one function."""

import ast
import functools
import inspect
import itertools
import linecache
import operator
import os
import re
from types import CodeType
from typing import Any

from quadrants._errors import QuadrantsSyntaxError, describe_file
from quadrants._frontend.interactive_source import candidate_texts
from quadrants_codegen.ir.attributes import Position

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_typed_files = itertools.count(1)
_parsed_sources: list["Source"] = []


def is_library(file: str) -> bool:
    """Returns whether a file belongs to this package. The examples do not, since they count as user programs."""
    return file.startswith(PACKAGE_FOLDER) and not file.startswith(PACKAGE_FOLDER + "_examples")


def forget_trees() -> None:
    """Drops all syntax trees.

    A tree is thousands of objects, which cost the garbage collector more than parsing again does.
    """
    while _parsed_sources:
        vars(_parsed_sources.pop()).pop("_parsed", None)


class Source:
    """The source text of one function, and its syntax tree.

    The text is read when the function is decorated, since its file may change later. It is parsed on demand.
    """

    def __init__(self, function: Any) -> None:
        self.function = inspect.unwrap(function)
        if inspect.isfunction(function) and function is not self.function:
            raise QuadrantsSyntaxError(
                f"`{function.__name__}` is compiled from its source, so the decorator on it would be ignored. "
                "Put @qd.kernel or @qd.func directly above the `def`."
            )
        if not inspect.isfunction(self.function) or self.function.__name__ == "<lambda>":
            raise QuadrantsSyntaxError(f"Kernels and funcs are written with `def`, which {function!r} is not.")
        code = self.function.__code__
        self.name, self.file, self._first = code.co_name, code.co_filename, code.co_firstlineno
        linecache.checkcache(self.file)
        self._lines = linecache.getlines(self.file, self.function.__globals__)
        if not self._lines or self.file == "<string>":
            self._find_typed_text(code)
        else:
            self._name_after_cell()

    def _name_after_cell(self) -> None:
        """Replaces a notebook's temporary file name by the name of the cell, so that every message names the cell."""
        name = describe_file(self.file)
        if name == self.file:
            return
        linecache.cache.setdefault(name, (0, None, self._lines, name))
        if linecache.getlines(name) == self._lines:  # Cells that are run without history share one number.
            self.file = name

    def _find_typed_text(self, code: CodeType) -> None:
        """Finds the text of a function that has no file, and registers it under a made-up file name for messages."""
        header = re.compile(rf"\s*def\s+{re.escape(code.co_name)}\b")
        for lines, is_numbered in candidate_texts(self.function):
            found = [number for number, line in enumerate(lines, 1) if header.match(line)]
            if found:
                # The latest definition wins. It begins at its first decorator.
                first = found[-1]
                while first > 1 and lines[first - 2].lstrip().startswith("@"):
                    first -= 1
                self._lines = lines
                self._first = code.co_firstlineno if is_numbered else first
                self.file = f"<typed-{next(_typed_files)}>"
                linecache.cache[self.file] = (0, None, lines, self.file)
                return
        self._lines = []

    @functools.cached_property
    def _parsed(self) -> tuple[ast.FunctionDef, int]:
        """The function's syntax tree, and the offset from the tree's line numbers to the file's.

        Only the function's own lines are parsed. They end before the first line that is indented no further than the
        `def`, provided that the text up to there parses.
        """
        code = self.function.__code__
        length = _last_line(code) - code.co_firstlineno + 1
        lines = self._lines[self._first - 1 :]
        indent = _indent(lines[0]) if lines else 0
        prefix = ["if True:\n"] if indent else []  # This parses an indented `def` without changing its columns.
        for end in range(length, len(lines) + 1):
            if end < len(lines) and (_indent(lines[end]) > indent or lines[end].lstrip()[:1] in ("", "#")):
                continue
            try:
                tree: Any = ast.parse("".join(prefix + lines[:end])).body[0]
            except SyntaxError:  # The unindented line is inside a string or brackets.
                continue
            tree = tree.body[0] if prefix else tree
            if isinstance(tree, ast.FunctionDef) and tree.name == self.name:
                _mangle_private_names(tree, self.function.__qualname__, lines[:end])
                _parsed_sources.append(self)
                return tree, self._first - 1 - len(prefix)
            break
        raise QuadrantsSyntaxError(
            f"The source of `{self.name}` cannot be found, and kernels are compiled from their source. "
            "Define it in a file, a notebook or an interactive terminal."
        )

    @property
    def tree(self) -> ast.FunctionDef:
        return self._parsed[0]

    def position(self, node: Any) -> Position:
        """Returns the source position of an AST node, and caches it on the node."""
        if (position := node.__dict__.get("position")) is None:
            shift = self._parsed[1]
            span = node.lineno + shift, node.col_offset, node.end_lineno + shift, node.end_col_offset
            # This skips the named tuple's slow constructor.
            position = node.position = tuple.__new__(Position, (self.file, self.name, *span, None))
        return position  # type: ignore[no-any-return]

    @property
    def header(self) -> Position:
        """The position of the `def` line."""
        start = self.position(self.tree)
        return start._replace(end_line=start.line + 1)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _last_line(code: CodeType) -> int:
    """Returns the last line that has bytecode in a function, or in the functions nested in it."""
    inner = [_last_line(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return max([code.co_firstlineno, *inner, *filter(None, map(operator.itemgetter(2), code.co_lines()))])


def _mangle_private_names(tree: ast.FunctionDef, qualified_name: str, lines: list[str]) -> None:
    """Applies Python's name mangling to the attributes in a method: `self.__x` becomes `self._Class__x`."""
    owner = ["", *qualified_name.split(".")][-2].lstrip("_")
    if owner.isidentifier() and any(".__" in line for line in lines):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr.startswith("__") and not node.attr.endswith("__"):
                node.attr = f"_{owner}{node.attr}"
