"""The lexer, which splits one line of the IR's text into tokens for the parser."""

import re
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

_T = TypeVar("_T")

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<comment>\#.*)
      | (?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
      | (?P<number>-?(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)(?!\w))
      | (?P<name>[%@^&$][\w.]+(?:'\d+)?)
      | (?P<word>\w+)
      | (?P<sign>->|\S)
    )""",
    re.VERBOSE,
)


class ParseError(Exception):
    """Raised for text that does not follow the IR's grammar."""

    def __init__(self, line: int, text: str, cause: str) -> None:
        super().__init__(f"line {line}: {cause}\n    {text.strip()}".rstrip())
        self.line = line


class TokenLine:
    """The tokens of one line, which the parser consumes from the left."""

    def __init__(self, number: int, text: str) -> None:
        self.number, self.text, self.indent = number, text, len(text) - len(text.lstrip())
        # Each token is a pair of its kind and its text.
        self.tokens = [(str(match.lastgroup), match[0].strip()) for match in _TOKEN.finditer(text)]
        self.comment = self.tokens.pop()[1] if self.tokens and self.tokens[-1][0] == "comment" else ""
        # The next token is the last, so that taking it is cheap.
        self.tokens.reverse()

    def fail(self, cause: str) -> NoReturn:
        raise ParseError(self.number, self.text, cause)

    def expected(self, what: str) -> NoReturn:
        """Raises an error that says that the next token should have been `what`."""
        self.fail(f"expected {what}, but {f'found `{self.next}`' if self.tokens else 'the line ends'}")

    @property
    def next(self) -> str:
        """The text of the next token, or "" at the end of the line."""
        return self.tokens[-1][1] if self.tokens else ""

    @property
    def kind(self) -> str:
        """The kind of the next token, which is the name of its group in `_TOKEN`, or "" at the end of the line."""
        return self.tokens[-1][0] if self.tokens else ""

    def take(self) -> str:
        return self.tokens.pop()[1]

    def accept(self, token: str) -> bool:
        """Consumes the next token if it is `token`, and returns whether it was."""
        if self.next != token:
            return False
        self.take()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.expected(f"`{token}`")

    def end(self) -> None:
        """Raises an error unless all tokens have been consumed."""
        if self.tokens:
            self.expected("the end of the line")

    def one_of(self, table: Mapping[str, _T], what: str) -> _T:
        """Consumes a token that is a key of `table`, and returns its value. `what` describes it in an error."""
        return table[self.take()] if self.next in table else self.expected(what)

    def name(self, sigil: str, what: str) -> str:
        """Consumes a name that begins with `sigil`, and returns it. `what` describes it in an error."""
        return self.take() if self.kind == "name" and self.next[0] == sigil else self.expected(what)

    def integer(self) -> int:
        if not re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", self.next):
            self.expected("an integer")
        return int(self.take(), 16) if "x" in self.next else int(self.take())

    def items(self, brackets: str, item: Callable[[], _T]) -> list[_T]:
        """Parses a comma-separated list within a pair of brackets, such as "()". It calls `item` to parse each item."""
        self.expect(brackets[0])
        found = []
        while not self.accept(brackets[1]):
            found.append(item())
            if self.next != brackets[1] and not self.accept(","):
                self.expected(f"`,` or `{brackets[1]}`")
        return found
