"""Fields of structs: one field for each member."""

from collections.abc import Callable, Iterator
from typing import Any

from quadrants import _hooks
from quadrants._errors import also
from quadrants._lang.arrays import FieldGroup, index_list
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.struct import StructPlace, StructType, members_of
from quadrants._lang.trace import state
from quadrants._lang.values import NUMBERS, Described, Indexable, Place, Scalar, describe
from quadrants._storage import records
from quadrants._storage.companions import Companions
from quadrants._storage.field import Field
from quadrants._storage.sparsity import list_at
from quadrants._storage.trees import Placeable, SNode


@Field.register
class StructField(Companions, FieldGroup, Placeable, Indexable, Loopable, Described):
    """A field of structs. Each member is also a field of its own: `particles.mass[i]` is `particles[i].mass`."""

    _kind = "struct field"

    def __init__(self, members: dict[str, Any], type: StructType, name: str = "") -> None:
        self._members, self._struct_type, self._name = members, type, name

    def __getattribute__(self, name: str) -> Any:
        """Members come first, so that one may be called `shape` or `keys`."""
        if name[0] != "_" and name in (members := object.__getattribute__(self, "_members")):
            return members[name]
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name not in (members := vars(self).get("_members", {})):
            raise AttributeError(f"a field of structs of {', '.join(members)} has no member `{name}`")
        return members[name]

    @property
    def shape(self) -> Any:
        return self._member_fields()[0].shape

    @property
    def name(self) -> str:
        return self._name

    @property
    def keys(self) -> list[str]:
        """The names of the members."""
        return list(self._members)

    @property
    def dtype(self) -> StructType:
        return self._struct_type

    @property
    def layout(self) -> Any:
        return self._member_fields()[0].layout

    @property
    def snode(self) -> SNode:
        """The place of the first member."""
        return self._member_fields()[0].snode

    def parent(self, n: int = 1) -> SNode | None:
        return self.snode.parent(n)

    def _first_companion(self, name: str) -> "StructField | None":
        """It has the members that hold floats."""
        members = {key: found for key, member in self._members.items() if (found := member._companion(name))}
        type = StructType({key: self._struct_type.members[key] for key in members}, {})
        return StructField(members, type, f"{self._name}.{name}") if members else None

    def _has_companion(self, name: str) -> bool:
        return any(leaf._has_companion(name) for leaf in self._member_fields())

    def get_member_field(self, key: str) -> Any:
        return self._members[key]

    def __repr__(self) -> str:
        return f"<field of {self._struct_type}>"

    def __str__(self) -> str:
        return repr(self) if state.trace or self._member_fields()[0]._array is None else str(self.to_numpy())

    def _to_place(self, node: SNode, offset: Any) -> list[Field]:
        return [field for leaf in self._member_fields() for field in leaf._to_place(node, offset)]

    def _member_fields(self) -> list[Field]:
        return [leaf for member in self._members.values() for leaf in member._member_fields()]

    def _first_field(self) -> Field:
        return self._member_fields()[0]

    def _index_space(self) -> IndexSpace:
        return self._member_fields()[0]._index_space()

    def _place(self, place_of: Callable[[Any], Any]) -> StructPlace:
        return StructPlace({name: place_of(member) for name, member in self._members.items()}, self._struct_type)

    def _subscript(self, key: Any) -> Place:
        return list_at(self, key) or _LazyStructPlace(self, key)

    def _host_place(self, key: Any) -> StructPlace:
        return self._place(lambda member: member._host_place(key))

    def __getitem__(self, key: Any) -> Any:
        if state.trace:
            return self._subscript(key).load()
        if _hooks.intercepting:
            _hooks.before_read(self, self._first_field()._physical_index(key))
        return self._host_place(key).load()

    def __setitem__(self, key: Any, value: Any) -> None:
        if state.trace:
            self._subscript(key).store(value)
        elif _hooks.intercepting:
            _hooks.assign(self, self._first_field()._physical_index(key), lambda: self._host_place(key).store(value))
        else:
            self._host_place(key).store(value)

    def __iter__(self) -> Any:
        return iter(self._member_fields()[0])

    def fill(self, val: Any) -> None:
        """Sets every element to a struct, or every scalar to one number."""
        if not records.fill(parts := list(self._with_values(val))):
            for field, value in parts:
                field.fill(value)

    def _with_values(self, val: Any) -> Iterator[tuple[Field, Any]]:
        """Each field of scalars, vectors or matrices below this one, with its part of `val`."""
        is_number = isinstance(val, (Scalar, *NUMBERS))
        values = [val] * len(self._members) if is_number else members_of(val, self._members)
        for member, value in zip(self._members.values(), values):
            yield from member._with_values(value) if isinstance(member, StructField) else [(member, value)]

    def to_numpy(self, *, copy: bool | None = True) -> dict[str, Any]:
        """A dict with an array for each member."""
        return {name: member.to_numpy(copy=copy) for name, member in self._members.items()}

    def to_torch(self, device: Any = None, *, copy: bool | None = True) -> dict[str, Any]:
        """A dict with a PyTorch tensor for each member."""
        return {name: member.to_torch(device, copy=copy) for name, member in self._members.items()}

    def from_numpy(self, array_dict: Any) -> None:
        """Copies in a dict with an array for each member."""
        for member, array in self._paired(array_dict):
            member.from_numpy(array)

    def from_torch(self, array_dict: Any) -> None:
        """Copies in a dict with a PyTorch tensor for each member."""
        for member, tensor in self._paired(array_dict):
            member.from_torch(tensor)

    def copy_from(self, other: "StructField") -> None:
        """Copies in a field with the same members and shape."""
        if not isinstance(other, StructField) or other._members.keys() != self._members.keys():
            got = repr(other) if isinstance(other, StructField) else describe(other)
            raise also(TypeError, AssertionError)(f"{self!r} copies from a field of the same members, not from {got}.")
        is_alike = self._outline() == other._outline()
        if is_alike and records.copy(self._member_fields(), other._member_fields()):
            return
        for member, source in self._paired(other._members):
            member.copy_from(source)

    def _outline(self) -> list[Any]:
        """The names of the members, and of theirs, in order."""
        return [(name, isinstance(each, StructField) and each._outline()) for name, each in self._members.items()]

    def _paired(self, values: Any) -> list[tuple[Any, Any]]:
        """A missing member is found before anything is written."""
        return [(member, values[name]) for name, member in self._members.items()]


class _LazyStructPlace(StructPlace):
    """A member that a kernel never names costs it neither a parameter nor a bounds check."""

    def __init__(self, field: StructField, key: Any) -> None:
        self.field, self.key, self.type = field, index_list(key), field._struct_type

    @property
    def members(self) -> dict[str, Any]:  # type: ignore[override]
        return self.field._place(lambda member: member._subscript(self.key)).members

    def member(self, name: str) -> Any:
        return self.field._members[name]._subscript(self.key) if name in self.field._members else super().member(name)
