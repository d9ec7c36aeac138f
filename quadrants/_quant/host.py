"""Reads and writes the elements of quantised fields from Python, by running the formats' formulas with NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.matrix import MatrixPlace, broadcast
from quadrants._lang.matrix_parts import Shape, indices_of
from quadrants._lang.trace import check_changeable
from quadrants._lang.values import NUMBERS, describe
from quadrants._quant.members import PackedMember, read, write
from quadrants._quant.packing import Location, Packing
from quadrants._quant.terms import HostTerm
from quadrants._storage.base import HostCell
from quadrants_codegen.ir.types import Type


def _values(term: Any) -> NDArray[Any]:
    return term.values  # type: ignore[no-any-return]


def number_for(member: PackedMember, value: Any) -> NDArray[Any]:
    """Returns one number in a member's compute type, converted from the full precision of Python's numbers."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if not isinstance(value, NUMBERS):
        raise QuadrantsTypeError(f"This field holds {member.format}, and cannot be given {describe(value)}.")
    return member.format.compute.convert(value)  # type: ignore[no-any-return]


@np.errstate(all="ignore")
def converted(values: NDArray[Any], type: Type) -> NDArray[Any]:
    """Returns an array in a compute type, converted as a kernel's store would convert it."""
    if values.dtype.kind == "f" and type.is_integer:  # A negative float wraps only by way of a signed integer.
        values = np.where(values < 0, values.astype(np.int64).astype(np.uint64), values.astype(np.uint64))
    return values.astype(type.dtype, copy=False)


@np.errstate(all="ignore")
def read_all(packing: Packing, member: PackedMember) -> NDArray[Any]:
    """Returns every element of one member, in its compute type."""
    return _values(read(HostTerm(packing.spread(packing.words.to_numpy())), member))


@np.errstate(all="ignore")
def write_all(packing: Packing, values: Mapping[PackedMember, NDArray[Any]]) -> None:
    """Writes every element of some members, and keeps the other members.

    Each array has its member's compute type. It has the field's shape, or is one number for every element.
    """
    words, terms = packing.words, {member: HostTerm(array) for member, array in values.items()}
    is_whole = len(values) == len(packing.members)
    old = HostTerm(words._type.convert(0) if is_whole else words.to_numpy())
    new = _values(write(old, packing.members, terms))
    # If `new` is one number, it is repeated for each element of a word, and every word gets that pattern.
    if new.ndim:
        words.from_numpy(packing.gather(new))
    else:
        bits = packing.members[0].format.bits
        words.fill(sum(int(new) << (position * bits) for position in range(packing.elements_per_word)))


@np.errstate(all="ignore")
def load(location: Location, indices: Sequence[int]) -> Any:
    """Returns one element of a member, as a Python number."""
    packing, member = location
    index, start = packing.locate(indices)
    word = HostTerm(packing.words._type.convert(packing.words[tuple(index)] >> start))
    return _values(read(word, member)).item()


class HostQuantMatrix(MatrixPlace):
    """The place of a quantised vector or matrix in Python. A store of the whole rounds its entries together."""

    def __init__(self, field: Any, indices: Shape) -> None:
        shape = field._element_shape
        cells = {entry: HostCell(scalars, indices) for entry, scalars in zip(indices_of(shape), field._entries)}
        super().__init__(shape, cells.__getitem__, type=field._type)
        self.field, self.indices = field, indices

    def store(self, value: Any) -> None:
        values = broadcast(value, self.shape)
        check_changeable(None)
        store(self.field._locations(), self.indices, values)


@np.errstate(all="ignore")
def store(locations: Sequence[Location], indices: Sequence[int], values: Sequence[Any]) -> None:
    """Stores one value to each member at `indices`.

    The members of one word are stored together, so that a shared exponent depends on their new values alone.
    """
    by_packing: dict[Packing, dict[PackedMember, HostTerm]] = {}
    for (packing, member), value in zip(locations, values):
        by_packing.setdefault(packing, {})[member] = HostTerm(number_for(member, value))
    for packing, terms in by_packing.items():
        index, start = packing.locate(indices)
        moved = {replace(member, start=start) if start else member: term for member, term in terms.items()}
        old = HostTerm(packing.words._type.convert(packing.words[tuple(index)]))
        packing.words[tuple(index)] = _values(write(old, packing.members, moved)).item()
