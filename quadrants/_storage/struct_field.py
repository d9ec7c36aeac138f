"""Fields of structs. Each consists of an ordinary field for each member."""

from typing import Any

from quadrants._lang.arrays import FieldGroup
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.struct_arrays import LazyStructPlace
from quadrants._lang.trace import state
from quadrants._lang.values import Place
from quadrants._storage.field import Field
from quadrants._storage.sparsity import list_at
from quadrants._storage.struct_storage import StructStorage
from quadrants._storage.trees import Placeable, SNode


@Field.register
class StructField(StructStorage, FieldGroup, Placeable):
    """A field of structs. Each member is also a field of its own: `particles.mass[i]` is `particles[i].mass`."""

    _kind, _noun = "struct field", "field"

    @property
    def name(self) -> str:
        return self._name

    @property
    def layout(self) -> Any:
        return self._first_field().layout

    @property
    def snode(self) -> SNode:
        """The place of the first member in its tree."""
        return self._first_field().snode

    def parent(self, n: int = 1) -> SNode | None:
        return self.snode.parent(n)

    def get_member_field(self, key: str) -> Any:
        return self._members[key]

    def __str__(self) -> str:
        return repr(self) if state.trace or self._first_field()._array is None else str(self.to_numpy())

    def _to_place(self, node: SNode, offset: Any) -> list[Field]:
        return [field for leaf in self._member_fields() for field in leaf._to_place(node, offset)]

    def _first_field(self) -> Field:
        return self._member_fields()[0]  # type: ignore[no-any-return]

    def _index_space(self) -> IndexSpace:
        return self._first_field()._index_space()

    def _subscript(self, key: Any) -> Place:
        return list_at(self, key) or LazyStructPlace(self._struct_type, self._members, self._members.__getitem__, key)
