"""The constants of the dump format, which the writer and the reader share. Every later release must read version 1."""

from typing import Any

from quadrants._errors import QuadrantsRuntimeError

MANIFEST, BYTES = "tensor_dump.json", "tensor_dump.bin"
FORMAT, VERSION = "quadrants-tensor-dump", 1
LISTS = ("args", "tensors")
BEFORE, AFTER = STAGES = ("before_dispatch", "after_completion")
INPUT, OUTPUT, INOUT = ROLES = ("input", "output", "inout")
NO_TASK = 2**64 - 1

Record = dict[str, Any]


class DumpError(QuadrantsRuntimeError, OSError):
    """A dump cannot be written, or cannot be read. The message names the file and the cause."""

    __module__ = "quadrants.dumps"


def word(value: int) -> str:
    """Returns a 64-bit value as a string of hex digits, since JavaScript reads only 53 bits of a JSON number."""
    return f"0x{value:016x}"


def printable(text: str) -> str:
    """Returns `text` with its control characters escaped, so that it takes one line and cannot command a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
