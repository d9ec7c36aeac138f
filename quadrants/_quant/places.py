"""The places of quantised elements inside kernels.

A load shifts, masks and decodes a word. A store or an atomic is a compare-and-swap loop on the word, unless the store
replaces the whole word.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.atomics import AtomicUpdate
from quadrants._lang.matrix import Matrix, MatrixPlace, broadcast, make
from quadrants._lang.matrix_parts import Index, Shape
from quadrants._lang.places import declare_scalar
from quadrants._lang.promotion import to_assigned, to_node, type_of
from quadrants._lang.trace import tracing
from quadrants._lang.values import SCALARS, Place, Scalar, constant, describe
from quadrants._quant import accesses, store_merging
from quadrants._quant.formats import FixedFormat
from quadrants._quant.members import PackedMember, read, write
from quadrants._quant.packing import Packing
from quadrants._quant.words import update_atomically
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import signed


@dataclass(eq=False)
class QuantCell(Place):
    """The place of one quantised scalar. Its `indices` have been checked, and include the field's offset."""

    packing: Packing
    stored_as: PackedMember
    indices: list[Scalar]
    name: str
    is_in_array = True

    def locate(self) -> tuple[Place, Callable[[PackedMember], PackedMember]]:
        """Returns the place of the element's word, and a function that moves a member to this element's bits in it."""
        words = self.packing.words
        indices, start = self.packing.locate(self.indices)
        tracing().storage_names.setdefault(id(words), f"{self.name}.words")
        word = words._subscript(indices)
        if not self.packing.word_shape:
            return word, lambda member: member
        moved = Term(tracing().b, to_node(start, words._type))
        return word, lambda member: replace(member, start=moved)

    def load(self) -> Scalar:
        with accesses.recording(self.packing, self.indices) as access:
            word, move = self.locate()
            access.loaded = read(Term(tracing().b, word.load().node), move(self.stored_as)).node
        return Scalar(access.loaded, self)

    def store(self, value: Any) -> None:
        _store([self], [value])

    def update(self, change: Callable[..., Any], *operands: Any) -> Any:
        return _update([self], change, [operands])[0]

    def check(self, value: Any) -> Any:
        if not isinstance(value, SCALARS):
            format = self.stored_as.format
            raise QuadrantsTypeError(f"`{self.name}` holds {format}, and cannot be given {describe(value)}.")
        return value

    def converted(self, value: Any) -> Term:
        """Returns a value that is being stored, converted to the compute type."""
        b, format = tracing().b, self.stored_as.format
        type = format.compute
        if type_of(self.check(value)).is_float and type.is_integer and (format.is_signed or format.bits < 64):
            # A negative float wraps only by way of a signed integer.
            return Term(b, to_assigned(value, signed(32 if format.bits < 32 else 64))).cast(type)
        return Term(b, to_assigned(value, type))


def _store(cells: Sequence[QuantCell], values: Sequence[Any]) -> None:
    """Emits one store of values to cells that all lie in one word."""
    b, first = tracing().b, cells[0]
    packing, indices = first.packing, first.indices
    given = {cell.stored_as: cell.converted(value) for cell, value in zip(cells, values)}
    stored = given[first.stored_as].node
    with (
        store_merging.with_earlier_values(packing, indices, given) as given,
        accesses.recording(packing, indices, stored),
    ):
        word, move = first.locate()
        moved = {move(member): value for member, value in given.items()}
        if packing.elements_per_word == 1 and len(given) == len(packing.members):
            word.store(Scalar(write(Term(b, const(packing.words._type, 0)), packing.members, moved).node))
        else:
            update_atomically(word, lambda old: write(old, packing.members, moved))


def _update(cells: Sequence[QuantCell], change: Any, shares: Sequence[Sequence[Any]]) -> list[Scalar]:
    """Emits one atomic on cells of one word, and returns their old values. `shares` has each cell's operands."""
    assert isinstance(change, AtomicUpdate)
    b = tracing().b
    word, move = cells[0].locate()
    steps = [
        _member_update(cell, move(cell.stored_as), change, [*map(cell.check, share)])
        for cell, share in zip(cells, shares)
    ]

    def updated(old: Term) -> Term:
        before = {member: read(old, member) for member, _ in steps}
        after = {member: step(before[member]) for member, step in steps}
        new = write(old, cells[0].packing.members, after)
        if change.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB):
            return new
        # A fixed-point number may have more digits than its compute type. An atomic without effect must keep them.
        return functools.reduce(Term.__and__, (after[each].eq(before[each]) for each in after)).select(old, new)

    old = Term(b, word.update(change).node) if change.op is ops.VOLATILE_LOAD else update_atomically(word, updated)
    return [Scalar(read(old, move(cell.stored_as)).node) for cell in cells]


def _member_update(
    cell: QuantCell, member: PackedMember, change: AtomicUpdate, operands: list[Any]
) -> tuple[PackedMember, Callable[..., Term]]:
    """Returns the member that an atomic changes, and a function that gives that member's new value from its old one.

    For a sum on a fixed-point number, the member is the same bits read as an integer.
    """
    b, format = tracing().b, member.format
    if isinstance(format, FixedFormat) and change.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB):
        # Adding whole steps is exact, so the sum does not depend on the order of the threads.
        count = format.count_format
        operands = [Scalar(format.encode(cell.converted(operands[0])).cast(count.compute).node)]
        member = replace(member, format=count)

    def step(old: Term) -> Term:
        variable = declare_scalar(Scalar(old.node), cell.name)
        change(variable, *operands)
        return Term(b, variable.load().node)

    return member, step


class _RuntimeIndexedCell(Place):
    """The entry of a quantised vector or matrix that a runtime index names.

    Each entry has bits and a format of its own, so a load selects among all entries, and a write branches.
    """

    is_in_array = True

    def __init__(self, cells: list[QuantCell], number: Scalar) -> None:
        self.cells, self.number = cells, number

    def load(self) -> Scalar:
        value = self.cells[0].load()
        for number, cell in enumerate(self.cells[1:], 1):
            value = arithmetic.select(self.number == number, cell.load(), value)
        return Scalar(value.node, self)

    def _for_chosen(self, act: Callable[[QuantCell], object]) -> None:
        """Emits `act` for each entry, under an `if` that tests whether the index names that entry."""
        trace = tracing()
        for number, cell in enumerate(self.cells):
            with trace.b.when((self.number == number).node), trace.inside(trace.b.region):
                act(cell)

    def store(self, value: Any) -> None:
        self._for_chosen(lambda cell: cell.store(value))

    def update(self, change: Callable[..., Any], *operands: Any) -> Scalar:
        b = tracing().b
        old = b.variable("old", const(self.cells[0].stored_as.format.compute, 0))
        self._for_chosen(lambda cell: b.store(old, cell.update(change, *operands).node))
        return Scalar(b.load(old))


class QuantMatrixPlace(MatrixPlace):
    """The place of a quantised vector or matrix. Entries that share a word are stored, or updated, in one step."""

    def __init__(self, shape: Shape, entries: list[QuantCell]) -> None:
        super().__init__(shape, functools.partial(_entry, shape, entries))
        self.entries = entries

    def _by_word(self) -> list[list[int]]:
        """Returns the numbers of the entries, grouped by the word that holds them."""
        numbers: dict[Packing, list[int]] = {}
        for number, cell in enumerate(self.entries):
            numbers.setdefault(cell.packing, []).append(number)
        return list(numbers.values())

    def store(self, value: Any) -> None:
        values = broadcast(value, self.shape)
        for group in self._by_word():
            _store([self.entries[k] for k in group], [values[k] for k in group])

    def update(self, change: Callable[..., Any], *operands: Any) -> Matrix:
        columns = [broadcast(operand, self.shape) for operand in operands]
        old: dict[int, Scalar] = {}
        for group in self._by_word():
            shares = [[column[k] for column in columns] for k in group]
            old.update(zip(group, _update([self.entries[k] for k in group], change, shares)))
        return make([old[k] for k in sorted(old)], self.shape)


def _entry(shape: Shape, entries: list[QuantCell], index: Index) -> Place:
    """Returns the place of one entry of a vector or matrix, at a constant or a runtime index."""
    number = constant(index[0] if len(shape) == 1 else index[0] * shape[1] + index[1])
    return _RuntimeIndexedCell(entries, number) if isinstance(number, Scalar) else entries[number]
