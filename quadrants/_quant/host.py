"""The elements of quantised fields in Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.matrix import MatrixPlace, broadcast
from quadrants._lang.matrix_parts import Shape, indices_of
from quadrants._lang.trace import check_changeable
from quadrants._lang.values import NUMBERS, Place, describe
from quadrants._quant.members import PackedMember, read, write
from quadrants._quant.packing import Packing
from quadrants._quant.terms import HostTerm
from quadrants_codegen.ir.types import Type


def _values(term: Any) -> NDArray[Any]:
    return term.values  # type: ignore[no-any-return]


def number_for(member: PackedMember, value: Any) -> NDArray[Any]:
    """One number, converted to the compute type from the full precision of Python's."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if not isinstance(value, NUMBERS):
        raise QuadrantsTypeError(f"This field holds {member.format}, and cannot be given {describe(value)}.")
    return member.format.compute.convert(value)  # type: ignore[no-any-return]


@np.errstate(all="ignore")
def converted(values: NDArray[Any], type: Type) -> NDArray[Any]:
    if values.dtype.kind == "f" and type.is_integer:  # A negative float wraps only by way of a signed integer.
        values = np.where(values < 0, values.astype(np.int64).astype(np.uint64), values.astype(np.uint64))
    return values.astype(type.dtype, copy=False)


@np.errstate(all="ignore")
def read_all(packing: Packing, member: PackedMember) -> NDArray[Any]:
    return _values(read(HostTerm(packing.spread(packing.words.to_numpy())), member))


@np.errstate(all="ignore")
def write_all(packing: Packing, values: Mapping[PackedMember, NDArray[Any]]) -> None:
    """Each array has the compute type. It has the field's shape, or is one number for every element."""
    words, terms = packing.words, {member: HostTerm(array) for member, array in values.items()}
    is_whole = len(values) == len(packing.members)
    old = HostTerm(words._type.convert(0) if is_whole else words.to_numpy())
    new = _values(write(old, packing.members, terms))
    if new.ndim:
        words.from_numpy(packing.gather(new))
    else:
        words.fill(
            sum(int(new) << position * packing.members[0].format.bits for position in range(packing.elements_per_word))
        )


@dataclass(eq=False)
class HostCell(Place):
    """One scalar of an element, so that `x[i].y = 1` in Python writes through."""

    packing: Packing
    stored_as: PackedMember
    indices: Sequence[int]

    @np.errstate(all="ignore")
    def load(self) -> Any:
        index, start = self.packing.locate(self.indices)
        words = self.packing.words
        word = HostTerm(words._type.convert(words[tuple(index)] >> start))
        return _values(read(word, self.stored_as)).item()

    def store(self, value: Any) -> None:
        _store([self], [value])

    def check(self, value: Any) -> None:
        number_for(self.stored_as, value)


class HostQuantMatrix(MatrixPlace):
    def __init__(self, shape: Shape, cells: list[HostCell]) -> None:
        entries = dict(zip(indices_of(shape), cells))
        super().__init__(shape, entries.__getitem__, type=cells[0].stored_as.format.compute)
        self.entries = cells

    def store(self, value: Any) -> None:
        _store(self.entries, broadcast(value, self.shape))


@np.errstate(all="ignore")
def _store(cells: Sequence[HostCell], values: Sequence[Any]) -> None:
    """The cells of one word are stored together, so that a shared exponent suits their new values alone."""
    check_changeable(None)
    terms = [HostTerm(number_for(cell.stored_as, value)) for cell, value in zip(cells, values)]
    for packing in dict.fromkeys(cell.packing for cell in cells):
        words, (index, start) = packing.words, packing.locate(cells[0].indices)
        given = {cell.stored_as: term for cell, term in zip(cells, terms) if cell.packing is packing}
        moved = {replace(member, start=start) if start else member: term for member, term in given.items()}
        old = HostTerm(words._type.convert(words[tuple(index)]))
        words[tuple(index)] = _values(write(old, packing.members, moved)).item()
