"""Text that holds runtime values, for `print` and `assert`.

The device records the values, and the host formats them.
"""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from typing import Any

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang.matrix import Matrix
from quadrants._lang.promotion import to_node, type_of
from quadrants._lang.struct import Struct
from quadrants._lang.trace import tracing
from quadrants._lang.values import NUMBERS, Container, Scalar, Value, noun
from quadrants_codegen.abi import MESSAGE_FIELDS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Message
from quadrants_codegen.ir.formats import format_number
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Op

Part = str | tuple[Node, str]  # A value comes with its format specification.

# The groups are the flags, the width with the precision, and the kind. C's length modifiers are skipped.
_PERCENT_FIELD = re.compile(r"%([-+ #0]*)(\d*(?:\.\d*)?)(?:hh?|ll?|[jztL])?([a-zA-Z%])")


class Text(str):
    """A string that may hold runtime values, such as the result of an f-string in a kernel.

    `parts` holds the constant text and the values. As a `str`, it is what Python would make of them, so that constant
    text can be used wherever a string can.
    """

    parts: list[Part]

    @staticmethod
    def of(pieces: Iterable[tuple[Any, str]]) -> "Text":
        """Returns the text for a sequence of values, each with its format specification."""
        pieces = list(pieces)
        text = Text(
            "".join(_stand_in(value) if isinstance(value, Value) else _plain(value, spec) for value, spec in pieces)
        )
        text.parts = [part for value, spec in pieces for part in _parts(value, spec)]
        return text

    def __add__(self, other: str) -> "Text":
        return Text.of([(self, ""), (other, "")])

    def __radd__(self, other: str) -> "Text":
        return Text.of([(other, ""), (self, "")])


def _stand_in(value: Value) -> str:
    """Returns a string for a value. It avoids a struct's own `__repr__`, which cannot format runtime values."""
    return Struct.__repr__(value) if isinstance(value, Struct) else str(value)


def _plain(value: Any, spec: str) -> str:
    """Formats a compile-time object."""
    if isinstance(value, str):
        return format(value, spec)
    if not spec or not isinstance(value, NUMBERS):
        return str(value)
    return format_number(float(value) if type_of(value).is_float else int(value), _specification(value, spec))


def _specification(value: Any, spec: str) -> str:
    """Returns `spec` after checking it, since the host formats a runtime value only after the launch."""
    try:
        format_number(0.0 if type_of(value).is_float else 0, spec)
    except ValueError:
        raise QuadrantsTypeError(f"`{spec}` is not a format for a value of type {noun(type_of(value))}.") from None
    return spec


def _parts(value: Any, spec: str) -> list[Part]:
    """Returns the parts of the text of one value. A container gives those of its items, with brackets and commas."""
    if isinstance(value, Text) and not all(isinstance(part, str) for part in value.parts):
        if spec:
            raise QuadrantsSyntaxError("Text that holds runtime values cannot be formatted again.")
        return value.parts
    if isinstance(value, Scalar) or (isinstance(value, NUMBERS) and type_of(value).is_float):
        return [(to_node(value), _specification(value, spec))]
    if isinstance(value, NUMBERS):
        return [_plain(int(value), spec)]
    if isinstance(value, Container):
        value = value.to_list()
    if isinstance(value, (list, tuple, Matrix)):
        return _joined("[", [_parts(item, spec) for item in value], "]")
    members = value._members if isinstance(value, Struct) else value
    if isinstance(members, dict):
        return _joined("{", [[f"{name!r}: ", *_parts(item, spec)] for name, item in members.items()], "}")
    return [_plain(value, spec)]


def _joined(opening: str, items: list[list[Part]], closing: str) -> list[Part]:
    return [opening, *[part for item in items for part in (", ", *item)][1:], closing]


def format_braces(template: str, *args: Any, **kwargs: Any) -> Text:
    """Implements `template.format(...)`.

    Unlike in Python, numbered fields may be mixed with `{}`, which counts from 0.
    """
    formatter, automatic = string.Formatter(), itertools.count()
    used: set[int | str] = set()

    def pieces_of(text: str) -> Iterator[tuple[Any, str]]:
        for literal, name, spec, conversion in formatter.parse(text):
            yield literal, ""
            if name is None:
                continue
            name = f"{next(automatic)}{name}" if name[:1] in ("", ".", "[") else name
            try:
                value, key = formatter.get_field(name, args, kwargs)
            except (IndexError, KeyError):
                raise QuadrantsSyntaxError(f"This format has no value for the field `{name}`.") from None
            used.add(key)
            value = repr(value) if conversion == "r" and type(value) is str else value
            yield value, str(Text.of(pieces_of(spec or "")))

    pieces = list(pieces_of(template))
    # Spare arguments are an error only if the format has a `{}`. `count` is the number of those.
    if (count := next(automatic)) and len(args) > max(key for key in used if isinstance(key, int)) + 1:
        raise QuadrantsSyntaxError(f"This format has {count} fields, but is given {len(args)} values.")
    return Text.of(pieces)


def format_percent(template: str, values: Any) -> Text:
    """Implements `template % values`."""
    remaining = list(values) if isinstance(values, tuple) else [values]
    pieces: list[tuple[Any, str]] = []
    end = 0
    for field in _PERCENT_FIELD.finditer(template):
        pieces.append((template[end : field.start()], ""))
        end = field.end()
        flags, size, kind = field.groups()
        if kind == "%":
            pieces.append(("%", ""))
        elif not remaining:
            raise QuadrantsTypeError("This format has more fields than values.")
        else:
            value = remaining.pop(0)
            if isinstance(value, str) and size:  # `%` aligns text to the right, and `format` to the left.
                flags = "<" if "-" in flags else ">"
            pieces.append((value, flags + size + ("" if kind in "sr" else kind)))
    if remaining:
        raise QuadrantsTypeError("This format has fewer fields than values.")
    return Text.of([*pieces, (template[end:], "")])


def message_of(text: Text) -> tuple[tuple[Node, ...], Message]:
    """Returns the operands and the attribute for a `print`, `fail` or `note` node that shows `text`."""
    fields = tuple(part[0] for part in text.parts if not isinstance(part, str))
    parts = tuple(str(part) if isinstance(part, str) else (part[0].type, part[1]) for part in text.parts)
    return fields, Message(parts, tracing().b.position)


def emit_message(op: Op, text: Text) -> None:
    """Emits a `print` or a `fail` node that shows `text`."""
    trace = tracing()
    fields, message = message_of(text)
    if op is ops.FAIL and len(fields) > MESSAGE_FIELDS:
        raise QuadrantsSyntaxError(f"An assert's message can show at most {MESSAGE_FIELDS} values.")
    trace.can_fail |= op is ops.FAIL
    trace.b.emit(op, args=fields, attr=message)


def join(separator: str, items: Iterable[Any]) -> Text:
    return Text.of((piece, "") for piece in [x for item in items for x in (separator, item)][1:])


def print_values(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False, file: Any = None) -> None:
    """Implements `print` inside a kernel."""
    if file is not None:
        raise QuadrantsSyntaxError("In a kernel, `print` takes no `file`: it writes to sys.stdout.")
    emit_message(ops.PRINT, join(sep, values) + end)
