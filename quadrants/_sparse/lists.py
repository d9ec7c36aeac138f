"""The lists of a dynamic node, as kernels use them: `x[i].append(value)`, `length()` and `deactivate()`."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from quadrants._errors import QuadrantsIndexError, QuadrantsTypeError
from quadrants._lang.arrays import ArrayView, index_list
from quadrants._lang.atomics import atomic_add
from quadrants._lang.matrix import Matrix
from quadrants._lang.struct import Struct
from quadrants._lang.values import Place, Scalar, describe
from quadrants._sparse.virtual import BufferMeaning, Role, VirtualBuffers
from quadrants._storage.sparsity import LIST_METHODS
from quadrants._storage.trees import SNode


class SparseListPlace(Place):
    """The list that `x[i]` names, if `x` lies in a dynamic node and the list's own index is left out."""

    def __init__(self, node: Any, indices: Sequence[Any], field: Any = None) -> None:
        """`indices` have no offset. If `field` is None, an element of the list consists of all fields in the node."""
        self.node, self.indices, self.field = node, list(indices), field

    def _length(self) -> Place:
        """Returns the place of this list's length, in a virtual buffer."""
        level = self.node._path().levels[-1]
        meaning = BufferMeaning(Role.LENGTH, level.above, level)
        lengths = VirtualBuffers.current().buffer(meaning, level.name, self.node._parent.shape)
        return ArrayView(lengths)._subscript(self.indices)

    def length(self) -> Scalar:
        return Scalar(self._length().load().node)

    def deactivate(self) -> None:
        self._length().store(0)

    def append(self, val: Any) -> Scalar:
        parts = [(self.field, val)] if self.field is not None else self._split_among_fields(val)
        position: Scalar = atomic_add(self._length(), 1)
        cell = self.indices.copy()
        cell.insert(self.node._list_axis, position)
        for field, value in parts:
            offset = field._member_fields()[0]._offset or (0,) * len(cell)
            field._subscript([index + first for index, first in zip(cell, offset)]).store(value)
        return position

    def _split_among_fields(self, value: Any) -> list[tuple[Any, Any]]:
        """Pairs each field of the node with its part of `value`: a member of a struct, or an entry of a vector."""
        fields, values = self.node._placed_fields(), list(_members(value))
        if any(field._holds_packed_values for field in fields):
            raise QuadrantsTypeError("This node holds quantised fields. To append to one, write x[i].append(value).")
        if len(values) != len(fields):
            values = [entry for each in values for entry in _entries(each)]
        if len(values) != len(fields):
            raise QuadrantsTypeError(
                f"This node holds {len(fields)} fields, and {describe(value)} has not one part for each. To give one "
                "field a value, write x[i].append(value)."
            )
        return list(zip(fields, values))

    def member(self, name: str) -> Any:
        return getattr(self, name) if name in LIST_METHODS else self.load()

    def load(self) -> NoReturn:
        rank = len(self.node.shape)
        raise QuadrantsIndexError(
            f"This field has {rank} dimensions, but got {rank - 1} indices. That names a list, which only has the "
            "methods append, length and deactivate."
        )

    def store(self, value: Any) -> None:
        self.load()


def _members(value: Any) -> Iterator[Any]:
    """Yields the members of a struct, with nested structs flattened, or else `value` alone."""
    if isinstance(value, Struct):
        yield from (part for member in value._members.values() for part in _members(member))
    else:
        yield value


def _entries(value: Any) -> Sequence[Any]:
    """Returns the entries of a vector, a matrix or a sequence, or else `value` alone."""
    if isinstance(value, Matrix):
        return value._entries
    return value if isinstance(value, (list, tuple)) else [value]


def list_at(field: Any, key: Any) -> SparseListPlace | None:
    """Returns the list that `field[key]` names, or None if it names no list. `field` may hold structs."""
    first, given = field._member_fields()[0], index_list(key)
    # A quantised field's parent stands for its word, and the node is above that.
    node: Any = first.snode._parent if isinstance(first.snode, SNode) else first.parent(2)
    if node._list_axis is None or len(given) != len(node.shape) - 1 or node.shape != first.shape:
        return None
    if offset := first._offset:
        given = [
            index - start for index, start in zip(given, offset[: node._list_axis] + offset[node._list_axis + 1 :])
        ]
    return SparseListPlace(node, given, field)
