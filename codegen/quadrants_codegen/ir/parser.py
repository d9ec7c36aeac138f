"""A recursive-descent parser for the text that `printer` writes. The page "The IR" in the docs has the grammar.

The parser checks only what it needs in order to build nodes, and leaves the rest to `verifier`. Tests can therefore
write malformed IR as text.
"""

import ast
import dataclasses
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

from quadrants_codegen.ir import ops, types
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Label, Message, Position, Space, Word
from quadrants_codegen.ir.nodes import (
    FIRST_MESSAGE,
    SEED,
    WORD_TYPES,
    Hint,
    Kernel,
    Node,
    Property,
    Region,
    const,
    scalar,
    word_of,
)
from quadrants_codegen.ir.tokens import TokenLine
from quadrants_codegen.ir.types import Type, void

_T = TypeVar("_T")

_POSITION = re.compile(r"# (\S+):(\d+)")
_TYPES = {**types.BY_NAME, "void": void}
_VECTOR_TYPE = re.compile(rf"({'|'.join(types.BY_NAME)})x([1-9]\d*)")
_SPACES = {space.value: space for space in Space}
_PROPERTIES = {each.name.lower(): each for each in Property}
_HINTS = {each.name.lower(): each for each in Hint}
_LITERALS = {"None": None, "True": True, "False": False, "fast": True}
_PLAIN_WORDS = {"seed": SEED, "first_message": FIRST_MESSAGE}


def parse(text: str, known: Iterable[Buffer] = ()) -> Kernel:
    """Parses one kernel. A target's own ops and attributes are recognised once its modules have been imported.

    Passes recognise some buffers by identity, such as `abi.STATUS`. A declaration that matches a buffer of `known`, in
    its name and in every detail, stands for that buffer.
    """
    first, *others = _split(text)
    if others:
        others[0][0].fail("a second kernel begins here, but one was expected")
    return _Parser(known).kernel(first)


def parse_all(text: str, known: Iterable[Buffer] = ()) -> list[Kernel]:
    """Parses several kernels, such as the tasks of one module. Each has its own declarations."""
    known = list(known)
    return [_Parser(known).kernel(lines) for lines in _split(text)]


def _split(text: str) -> list[list[TokenLine]]:
    """Groups the lines by kernel. A group has the declarations, the kernel itself, and the kernel's functions."""
    kernels: list[list[TokenLine]] = [[]]
    has_header = False
    texts = text.split("\n")
    for line in (TokenLine(number, each) for number, each in enumerate(texts, 1)):
        # A declaration or a header begins a new group if the current group has its kernel's header already.
        if line.tokens and not line.indent and line.next != "function":
            if has_header:
                kernels.append([])
            has_header = line.next == "kernel"
        if line.tokens:
            kernels[-1].append(line)
    if not has_header:
        last = kernels[-1][0] if kernels[-1] else TokenLine(len(texts), "")
        if last.tokens and last.next not in (*_SPACES, "function"):
            last.expected("a declaration, `kernel` or `function`")
        last.fail("no `kernel` follows")
    return kernels


def _source_name(name: str) -> str:
    """Returns a name without its sigil, and without the number that the printer added to make it unique."""
    return "" if name[1:].isdecimal() else name[1:].partition("'")[0]


def _attribute_classes() -> Iterator[type]:
    """Yields the dataclasses that some op accepts as its attribute, with their subclasses."""
    pending = [kind for op in ops.BY_NAME.values() for kind in op.attribute if kind is not object]
    for kind in pending:  # The list grows.
        if kind.__module__ != "builtins":
            pending += kind.__subclasses__()
            if dataclasses.is_dataclass(kind):
                yield kind


class _Parser:
    """Parses one kernel. Each method consumes one part of the grammar from `line`, the current line."""

    line: TokenLine

    def __init__(self, known: Iterable[Buffer]) -> None:
        self.known = {buffer.name: buffer for buffer in known}
        self.names: dict[str, Any] = {}  # All that has been defined so far, by its name with the sigil.
        self.classes = {kind.__name__: kind for kind in _attribute_classes()} | {"Word": Word}

    def kernel(self, lines: list[TokenLine]) -> Kernel:
        """Parses all the headers and then all the bodies, since a call comes before the header of its function."""
        bodies: list[tuple[Region, list[TokenLine]]] = []
        for line in lines:
            self.line = line
            if line.indent:
                if not bodies:
                    line.fail("this line is indented, but no `kernel` comes before it")
                bodies[-1][1].append(line)
                continue
            if line.accept("kernel"):
                kernel = self.kernel_header()
                bodies.append((kernel.body, []))
            elif line.accept("function"):
                bodies.append((self.function_header().body, []))
            else:
                self.declaration()
            line.end()
        for body, statements in bodies:
            self.body(body, statements)
        return kernel

    def define(self, name: str, thing: _T) -> _T:
        if name in self.names:
            self.line.fail(f"{name} is defined twice")
        self.names[name] = thing
        return thing

    def find(self, sigil: str, what: str) -> Any:
        """Consumes a name that has the sigil, and returns what it stands for. `what` describes it in an error."""
        name = self.line.name(sigil, what)
        return self.names[name] if name in self.names else self.line.fail(f"{name} is not defined")

    def value_type(self) -> Type:
        if found := _VECTOR_TYPE.fullmatch(self.line.next):
            self.line.take()
            return types.vector(types.BY_NAME[found[1]], int(found[2]))
        return self.line.one_of(_TYPES, "a type")

    def buffer(self) -> Buffer:
        return self.find("@", "a buffer")  # type: ignore[no-any-return]

    # ------------------------------------------------------------ headers

    def declaration(self) -> None:
        line = self.line
        space = line.one_of(_SPACES, "a declaration, `kernel` or `function`")
        name = line.name("@", "a buffer's name")
        line.expect(":")
        type = self.value_type()
        shape = tuple(line.items("[]", lambda: None if line.accept("?") else line.integer()))
        strides = tuple(line.items("[]", line.integer)) if line.accept("strides") else None
        if strides is not None and len(strides) != len(shape):
            line.fail(f"{name} needs as many strides as extents")
        pitch = line.integer() if line.accept("pitch") else None
        of = self.buffer() if line.accept("of") else None
        buffer = Buffer(_source_name(name), type, space, shape, strides, of, pitch)
        known = self.known.get(name[1:])
        form = attrgetter("type", "space", "shape", "strides", "pitch")
        self.define(name, known if known and form(known) == form(buffer) else buffer)

    def kernel_header(self) -> Kernel:
        line = self.line
        kernel = Kernel(line.take() if line.kind in ("word", "number") else line.expected("the kernel's name"), [])

        def parameter() -> None:
            if not line.next.startswith("$"):
                return kernel.buffers.append(self.buffer())
            name = line.name("$", "a scalar's name")
            line.expect(":")
            kernel.scalars.append(self.define(name, scalar(len(kernel.scalars), self.value_type())))

        line.items("()", parameter)
        line.expect("->")
        kernel.results = line.items("()", self.buffer)
        kernel.properties = frozenset(line.items("[]", lambda: line.one_of(_PROPERTIES, "a property")))
        return kernel

    def function_header(self) -> Function:
        line = self.line
        name = line.name("&", "a function's name")
        given = line.items("()", lambda: self.buffer() if line.kind == "name" else self.value_type())
        line.expect("->")
        parameters = tuple(each for each in given if isinstance(each, Type))
        references = tuple(each for each in given if isinstance(each, Buffer))
        results = tuple(line.items("()", self.value_type))
        return self.define(name, Function(_source_name(name), parameters, results, references, []))

    # ------------------------------------------------------------ statements

    def body(self, body: Region, lines: list[TokenLine]) -> None:
        """Parses indented lines into `body`, and into the regions of its nodes."""
        # The open regions with their indents, outermost first.
        levels = [(lines[0].indent, body)] if lines else []
        offered: Region | None = None  # The region that the previous line has begun, which a deeper indent enters.
        for line in lines:
            self.line = line
            if offered is not None and line.indent > levels[-1][0]:
                levels.append((line.indent, offered))
            while len(levels) > 1 and line.indent < levels[-1][0]:
                levels.pop()
            indent, region = levels[-1]
            if line.indent != indent:
                line.fail("the indent matches no region that is open")
            if line.accept("else"):
                if not region or len(region[-1].regions) != 2 or region[-1].regions[1]:
                    line.fail("this `else` follows no `if`")
                offered = region[-1].regions[1]
            else:
                node = self.statement(region[-1].position if region else None)
                region.append(node)
                offered = node.regions[0] if node.regions else None
            line.end()

    def statement(self, position: Position | None) -> Node:
        """Parses one node. Unless its comment gives a position, it gets `position`, which is the previous node's."""
        line = self.line
        name, type = "", void
        if line.kind == "name":
            name = line.name("%", "a value's name or an op")
            line.expect(":")
            type = self.value_type()
            line.expect("=")
        op = line.one_of(ops.BY_NAME, "an op")
        args, attr = self.access(op) if op.effect in ops.ACCESSES else self.operands(op)
        hints = []
        while line.accept("!"):
            hints.append(line.one_of(_HINTS, "a hint"))
        if place := _POSITION.fullmatch(line.comment):
            position = Position("", place[1], int(place[2]), 0, int(place[2]), 0)
        node = Node(op, type, tuple(args), attr, tuple([] for _ in range(op.regions)), position, tuple(hints))
        return self.define(name, node) if name else node

    def access(self, op: ops.Op) -> tuple[list[Node], Buffer]:
        buffer = self.buffer()
        args = self.line.items("[]", self.operand)
        for _ in range(op.arity or 0):
            self.line.expect(",")
            args.append(self.operand())
        return args, buffer

    def operands(self, op: ops.Op) -> tuple[list[Node], Any]:
        """Parses the operands and the attribute of an op that is not a memory access."""
        line = self.line
        args = [] if line.next in ("", "{", "!") else [self.operand()]
        while args and line.accept(","):
            args.append(self.operand())
        if not line.accept("{"):
            return args, None
        attr = self.attribute()
        if isinstance(attr, Function):
            attr = Call(attr)
            while line.accept(","):
                attr = Call(attr.function, (*attr.references, self.buffer()))
        if isinstance(attr, Message) and not attr.parts:  # The canonical form leaves the text out.
            attr.parts = tuple((arg.type, "") for arg in args)
        line.expect("}")
        return args, attr

    def operand(self) -> Node:
        line = self.line
        if line.kind == "name":
            return self.find("$" if line.next[0] == "$" else "%", "an operand")  # type: ignore[no-any-return]
        is_constant = line.next in types.BY_NAME or _VECTOR_TYPE.fullmatch(line.next)
        if not is_constant and line.next not in WORD_TYPES:
            line.expected("an operand")
        word = self.value_type() if is_constant else line.take()
        line.expect("(")
        if isinstance(word, Type):
            node = self.constant(word)
        elif word in _PLAIN_WORDS:
            node = _PLAIN_WORDS[word]
        else:
            buffer = self.buffer()
            line.expect(",")
            node = word_of(word, buffer, line.integer())
        line.expect(")")
        return node

    def constant(self, type: Type) -> Node:
        line = self.line
        if type.bits == 1:
            return const(type, line.one_of({"True": True, "False": False}, "True or False"))
        if not type.is_float:
            value = line.integer()
            return const(type, value) if type.holds(value) else line.fail(f"{type} cannot hold {value}")
        if line.accept("nan"):
            bits = line.integer()
            nan = type.from_bits(bits)
            if nan == nan or bits >> type.bits:
                line.fail(f"{bits:#x} is no {type} NaN")
            return const(type, nan)
        return const(type, self.number())

    def number(self) -> float:
        line = self.line
        if line.kind != "number":
            line.expected("a number")
        return line.integer() if re.fullmatch(r"-?[1-9]\d*|0|-?0x.*", line.next) else float(line.take())

    # ------------------------------------------------------------ attributes

    def attribute(self) -> Any:
        """Parses an attribute, or one item within an attribute. The next token tells which kind it is."""
        line = self.line
        if line.kind == "number":
            return self.number()
        if line.kind == "string":
            try:
                return ast.literal_eval(line.take())
            except SyntaxError:
                line.fail("a string has a bad escape")
        if line.next == "(":
            return tuple(line.items("()", self.attribute))
        if line.kind == "name":
            if line.next[0] == "^":  # The verifier checks that some `labelled` has this label.
                return self.names.setdefault(line.take(), Label())
            return self.find("&", "a function") if line.next[0] == "&" else self.buffer()
        if re.fullmatch(r"message\d+", line.next):
            return self.message(line.take())
        if line.next in self.classes:
            return self.record(self.classes[line.take()])
        return line.one_of({**ops.BY_NAME, **_TYPES, **_LITERALS}, "an attribute")

    def message(self, name: str) -> Message:
        """Parses a use of a message. Only the first use gives its text."""
        line = self.line
        if line.next != "(":
            return self.names.setdefault(name, Message(()))  # type: ignore[no-any-return]
        parts = tuple(line.items("()", self.attribute))
        for part in parts:
            if not isinstance(part, str) and (not isinstance(part, tuple) or [*map(type, part)] != [Type, str]):
                line.fail("each part of a message is a string, or a pair of a type and a format")
        return self.define(name, Message(parts))

    def record(self, kind: type) -> Any:
        """Parses the members of a class such as `ParallelOptions`, which are written as in a Python call."""
        line = self.line
        args, keywords = [], {}

        def member() -> None:
            is_keyword = len(line.tokens) >= 2 and line.tokens[-2][1] == "="  # That is the token after the next.
            if is_keyword:
                name = line.take()
                line.expect("=")
                keywords[name] = self.attribute()
            else:
                args.append(self.attribute())

        line.items("()", member)
        try:
            return kind(*args, **keywords)
        except TypeError as error:
            line.fail(f"these are not the members of a {kind.__name__}: {error}")
