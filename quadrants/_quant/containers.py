"""The two ways to give quantised fields their bits: `qd.BitpackedFields` and `SNode.quant_array`."""

import math
from collections.abc import Sequence
from typing import Any

from quadrants._errors import QuadrantsRuntimeError, QuadrantsSyntaxError, also
from quadrants._lang.values import describe
from quadrants._quant.fields import QuantField, QuantScalarField
from quadrants._quant.formats import FloatFormat
from quadrants._quant.members import PackedMember
from quadrants._quant.nodes import PackedNode
from quadrants._quant.packing import Packing
from quadrants._storage.field import make_field
from quadrants._storage.memory import Shape
from quadrants._storage.struct_field import StructField
from quadrants._storage.trees import Axis, Placeable, SNode, checked_offset, flattened
from quadrants_codegen.ir.types import unsigned


def _new_words(max_num_bits: Any) -> Any:
    """Returns a hidden field of words, which has no memory yet."""
    if max_num_bits not in (8, 16, 32, 64):
        raise also(QuadrantsRuntimeError, ValueError)(f"max_num_bits must be 8, 16, 32 or 64, not {max_num_bits!r}.")
    words = make_field(unsigned(int(max_num_bits)), (), "")
    words._holds_packed_values = True
    return words


def _unplaced_scalars(args: Sequence[Any]) -> list[QuantScalarField]:
    """Returns a scalar field for each entry of the arguments of `place`, which must be quantised and unplaced."""
    scalars = []
    for arg in flattened(args):
        for field in arg._member_fields() if isinstance(arg, StructField) else [arg]:
            if not isinstance(field, QuantField):
                got = repr(field) if isinstance(field, Placeable) else describe(field)
                raise also(QuadrantsRuntimeError, TypeError)(f"Only a quantised field can be packed, not {got}.")
            scalars += field._entries
    if any(field._location for field in scalars) or len(set(map(id, scalars))) < len(scalars):
        raise QuadrantsRuntimeError("A field can be placed only once.")
    return scalars


def _check_room(needed: int, words: Any) -> None:
    if needed > words._type.bits:
        raise QuadrantsRuntimeError(f"These fields need {needed} bits, but max_num_bits is {words._type.bits}.")


class BitpackedFields(Placeable):
    """A word of `max_num_bits` bits (8, 16, 32 or 64) that holds an element of each of several quantised fields.

    Place the fields in it, and then place it in a node.
    """

    def __init__(self, max_num_bits: int) -> None:
        # `_used` counts the bits of the word that have been given to fields, from the lowest.
        self._packing, self._used = Packing(_new_words(max_num_bits), []), 0

    def place(self, *args: Any, shared_exponent: bool = False) -> None:
        """Gives fields the next free bits. With `shared_exponent`, the floats among them have one exponent."""
        packing, fields = self._packing, _unplaced_scalars(args)
        if packing.words._shape is not None:
            raise QuadrantsRuntimeError("This BitpackedFields has been placed in a node, so it takes no more fields.")
        if shared_exponent and len(fields) < 2:
            raise QuadrantsSyntaxError(f"shared_exponent needs at least 2 fields or entries, not {len(fields)}.")
        floats = [field._format for field in fields if shared_exponent and isinstance(field._format, FloatFormat)]
        if len({format.exponent_bits for format in floats}) > 1:
            raise QuadrantsRuntimeError(f"Floats that share an exponent need the same `exp`, unlike {floats}.")
        if any(not format.digits for format in floats):
            raise QuadrantsRuntimeError("A float that shares its exponent needs a bit of `frac` beside its sign.")
        members = []
        used = self._used + (floats[0].exponent_bits if floats else 0)  # A shared exponent comes before its members.
        for field in fields:
            format: Any = field._format
            members.append(PackedMember(format, used, self._used if format in floats else None))
            used += format.own_bits if format in floats else format.bits
        _check_room(used, packing.words)
        self._used = used
        packing.members += members
        for field, member in zip(fields, members):
            field._location = packing, member

    def _to_place(self, node: SNode, offset: Shape | None) -> Sequence[Any]:
        return [self._packing.words]


class QuantArray(PackedNode):
    """A node that packs neighbouring elements of one quantised field into each word. `SNode.quant_array` makes it."""

    def __init__(self, parent: SNode, axes: Sequence[Axis], dimensions: Any, max_num_bits: int) -> None:
        self._shape = parent.dense(axes, dimensions).shape
        holder = parent.dense(axes, 1)  # A node with one cell for each word.
        word_shape = tuple(elements // words for elements, words in zip(self._shape, holder.shape))
        # The words need a level of their own only for an axis that no node above them has.
        self._holder = parent if parent.shape == holder.shape else holder
        super().__init__(Packing(_new_words(max_num_bits), [], word_shape, node=parent), parent)

    @property
    def shape(self) -> Shape:
        return self._shape

    def place(self, *args: Any, offset: Any = None) -> "QuantArray":
        """Gives one field of quantised integers or fixed-point numbers an element in each cell."""
        packing, fields = self._packing, _unplaced_scalars(args)
        if len(fields) + len(packing.members) != 1:
            raise QuadrantsRuntimeError("A quant_array holds one field of scalars. Give each field one of its own.")
        if isinstance(format := fields[0]._format, FloatFormat):
            raise QuadrantsRuntimeError("A quant_array cannot hold floats. Place them in a qd.BitpackedFields.")
        offset = checked_offset(offset, self.shape)
        _check_room(math.prod(packing.word_shape) * format.bits, packing.words)
        self._holder.place(packing.words)
        packing.members = [PackedMember(format, 0)]
        packing.array_offset = offset if offset and any(offset) else None
        fields[0]._location = packing, packing.members[0]
        return self
