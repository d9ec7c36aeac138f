"""Reads and replaces the bit fields of a word. The same code serves kernels and the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quadrants._quant.formats import QuantFormat, code_type, encode_shared
from quadrants_codegen.ir.term import Term


@dataclass(frozen=True)
class PackedMember:
    """A bit field of a word, which holds one quantised value. Positions count bits from the lowest."""

    format: QuantFormat
    start: int | Term  # The first bit. In a quant array it depends on an index, and is a term of the word's type.
    exponent_start: int | None = None  # The first bit of the exponent, if that is shared.


def _extract(word: Term, start: int | Term, bits: int) -> Term:
    return (word >> start).cast(code_type(bits)) & (1 << bits) - 1


def _insert(word: Term, start: int | Term, bits: int, code: Term) -> Term:
    mask = word.constant((1 << bits) - 1)
    return (word & ~(mask << start)) | ((code.cast(word.type) & mask) << start)


def read(word: Term, member: PackedMember) -> Term:
    """Returns the decoded value of a member of a word."""
    format: Any = member.format
    if member.exponent_start is None:
        return member.format.decode(_extract(word, member.start, format.bits))
    exponent = _extract(word, member.exponent_start, format.exponent_bits)
    return format.decode_shared(_extract(word, member.start, format.own_bits), exponent)  # type: ignore[no-any-return]


def write(word: Term, members: Sequence[PackedMember], values: Mapping[PackedMember, Term]) -> Term:
    """Returns the word with new `values` for some of its `members`.

    A member that shares its exponent with one of those is rounded again.
    """
    for member, value in values.items():
        if member.exponent_start is None:
            word = _insert(word, member.start, member.format.bits, member.format.encode(value))
    for start in dict.fromkeys(member.exponent_start for member in values if member.exponent_start is not None):
        group: list[Any] = [member for member in members if member.exponent_start == start]
        formats = [member.format for member in group]
        exponent, codes = encode_shared(formats, [values.get(member) or read(word, member) for member in group])
        word = _insert(word, start, formats[0].exponent_bits, exponent)
        for member, code in zip(group, codes):
            word = _insert(word, member.start, member.format.own_bits, code)
    return word
