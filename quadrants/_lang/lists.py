"""Indexing of a list or a tuple with a runtime index.

Each item is a variable of its own, so the item is chosen by comparing the index with each position. That keeps a short
list in registers. A long list is better made with `qd.local_array`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.choice import common_type
from quadrants._lang.matrix import MatrixPlace
from quadrants._lang.matrix_parts import subscript
from quadrants._lang.places import Cell, ListPlace, declare_scalar, load
from quadrants._lang.promotion import promote, to_node, to_scalar
from quadrants._lang.struct import Struct, StructPlace
from quadrants._lang.trace import tracing
from quadrants._lang.values import SCALARS, Place, Scalar, describe
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node


def needs_choosing(whole: Any, key: Any) -> bool:
    """Returns whether `whole[key]` indexes a list or a tuple with a runtime index."""
    return type(whole) in (ListPlace, list, tuple) and isinstance(key, Scalar) and key.node.op is not ops.CONST


def item_at(whole: ListPlace | Sequence[Any], key: Scalar) -> Any:
    """Returns the item at a runtime index: a place if the list is in a variable, and otherwise a value."""
    items = whole.items if isinstance(whole, ListPlace) else whole
    if not items:
        raise QuadrantsTypeError("This list is empty, so it has no item at any index.")
    # The index is checked and clamped as a vector's is, so exactly one position matches.
    (index,) = subscript((len(items),), key).locate(())
    return _among([tracing().b(ops.EQ, to_node(index), position) for position in range(len(items))], items)


def _among(conditions: list[Node], items: Sequence[Any]) -> Any:
    """Returns the item whose condition holds, as a place or a value. Exactly one of the conditions must hold."""
    first = items[0]
    if all(isinstance(item, (Cell, _OneOf)) for item in items):
        return _OneOf([pair for condition, item in zip(conditions, items) for pair in _cells_under(condition, item)])
    if all(isinstance(item, MatrixPlace) and item.shape == first.shape for item in items):
        return MatrixPlace(first.shape, lambda index: _among(conditions, [item.at(index) for item in items]))
    if all(isinstance(item, StructPlace) and _kind_of(item) == _kind_of(first) for item in items):
        members = {name: _among(conditions, [item.members[name] for item in items]) for name in first.members}
        return StructPlace(members, first.type)
    if all(isinstance(item, ListPlace) and len(item.items) == len(first.items) for item in items):
        return ListPlace(first.kind, [_among(conditions, column) for column in zip(*(item.items for item in items))])
    values = list(map(load, items))
    type = None if isinstance(first, Place) else common_type(values)
    if type is None or len({value._struct_type for value in values if isinstance(value, Struct)}) > 1:
        raise QuadrantsTypeError(
            "A list takes a runtime index only if its items are numbers, vectors, matrices, structs or lists, all of "
            f"one shape or struct type. This one has {' and '.join(dict.fromkeys(map(describe, values)))}. "
            "Unroll the loop with qd.static."
        )
    flattened = [type._flatten(type._convert(value)) for value in values]
    return type._assemble(_select(conditions, leaves) for leaves in zip(*flattened))


def _kind_of(struct: StructPlace) -> tuple[Any, ...]:
    return struct.type, struct.members.keys()


def _cells_under(condition: Node, place: "Cell | _OneOf") -> list[tuple[Node, Cell]]:
    """Returns each cell of `place` with the condition under which it is chosen, which includes `condition`."""
    if isinstance(place, Cell):
        return [(condition, place)]
    return [(tracing().b(ops.AND, condition, inner), cell) for inner, cell in place.cells]


def _select(conditions: Sequence[Node], values: Sequence[Any]) -> Scalar:
    """Emits a chain of selects that gives the value whose condition holds."""
    b, type = tracing().b, promote(*values)
    chosen = to_node(values[0], type)
    for condition, value in zip(conditions[1:], values[1:]):
        chosen = b(ops.SELECT, condition, to_node(value, type), chosen)
    return Scalar(chosen)


class _OneOf(Place):
    """A place that stands for one of several cells: the cell whose condition holds at run time."""

    def __init__(self, cells: list[tuple[Node, Cell]]) -> None:
        self.cells = cells

    def load(self) -> Scalar:
        b = tracing().b
        conditions = [condition for condition, _ in self.cells]
        return _select(conditions, [Scalar(b.load(cell.buffer, cell.indices)) for _, cell in self.cells])

    def store(self, value: Any) -> None:
        b = tracing().b
        for condition, cell in self.cells:
            if cell.is_private and isinstance(value, SCALARS):
                cell.store(Scalar(b(ops.SELECT, condition, cell.converted(value), b.load(cell.buffer, cell.indices))))
            else:  # Another iteration may be writing one of the other cells.
                with b.when(condition):
                    cell.store(value)

    def update(self, change: Callable[..., Any], *operands: Any) -> Any:
        b, type = tracing().b, self.cells[0][1].buffer.type
        # Private cells need no atomic, so a copy is updated and stored back, without a branch.
        if all(cell.is_private and cell.buffer.type is type for _, cell in self.cells):
            copy = declare_scalar(self.load(), self.cells[0][1].buffer.name)
            old = copy.update(change, *operands)
            self.store(copy.load())
            return old
        widest = promote(*(to_scalar(0, cell.buffer.type) for _, cell in self.cells))
        result = declare_scalar(to_scalar(0, widest), "old")
        for condition, cell in self.cells:
            with b.when(condition):
                old = cell.update(change, *operands)
                if isinstance(old, Scalar):
                    result.store(to_scalar(old, widest))
        return Scalar(result.load().node) if isinstance(old, Scalar) else old
