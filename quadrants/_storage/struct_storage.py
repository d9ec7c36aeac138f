"""`StructStorage`, the base class of fields and ndarrays of structs."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from quadrants import _hooks
from quadrants._errors import QuadrantsRuntimeTypeError, QuadrantsTypeError, also
from quadrants._lang.iteration import Loopable
from quadrants._lang.struct import StructPlace, StructType, members_of
from quadrants._lang.trace import state
from quadrants._lang.values import NUMBERS, SCALARS, Described, Indexable, describe
from quadrants._storage import records
from quadrants._storage.base import checked_array
from quadrants._storage.companions import Companions
from quadrants._storage.exchange import numpy_of_tensor

_Self = TypeVar("_Self", bound="StructStorage")


class _UnquotedKeyError(KeyError):
    """A `KeyError` that shows its message as a sentence, without quotes."""

    __str__ = Exception.__str__


# Handlers catch it as they would the error of a dict, or of a record array, that lacks a name.
_MissingMember = also(QuadrantsRuntimeTypeError, _UnquotedKeyError, ValueError)


class _HostStructPlace(StructPlace):
    """The place of a struct element in Python. A store changes no member unless all members fit."""

    def store(self, value: Any) -> None:
        self.check(value)
        super().store(value)

    def check(self, value: Any) -> None:
        for place, member in zip(self.members.values(), members_of(value, self.members)):
            place.check(member)


class StructStorage(Companions, Indexable, Loopable, Described):
    """An array of structs, which consists of a field or an ndarray for each member and passes its work on to those."""

    __slots__ = ("_members",)  # A launch reads a slot without calling `__getattribute__`.

    _noun: str  # What messages call the storage of one member.

    def __init__(self, members: dict[str, Any], type: StructType, name: str = "") -> None:
        self._members, self._struct_type, self._name = members, type, name

    def __getattribute__(self, name: str) -> Any:
        """Looks among the members first, so that a member may be called `shape` or `keys`."""
        if name[0] != "_" and name in (members := object.__getattribute__(self, "_members")):
            return members[name]
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        members = {} if name == "_members" else getattr(self, "_members", {})  # It is unset while an object is copied.
        if name not in members:
            raise AttributeError(f"a {self._noun} of structs of {', '.join(members)} has no member `{name}`")
        return members[name]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._member_fields()[0].shape  # type: ignore[no-any-return]

    @property
    def keys(self) -> list[str]:
        """The names of the members."""
        return list(self._members)

    @property
    def dtype(self) -> StructType:
        return self._struct_type

    def _first_companion(self: _Self, name: str) -> _Self | None:
        """Returns storage of structs that consists of the members' companions, or None if no member has one."""
        members = {key: found for key, member in self._members.items() if (found := member._companion(name))}
        nested = {key: each._struct_type for key, each in members.items() if isinstance(each, StructStorage)}
        types = {key: self._struct_type.members[key] for key in members} | nested
        return type(self)(members, StructType(types, {}), f"{self._name}.{name}") if members else None

    def _has_companion(self, name: str) -> bool:
        return any(leaf._has_companion(name) for leaf in self._member_fields())

    def __repr__(self) -> str:
        return f"<{self._noun} of {self._struct_type}>"

    def _member_fields(self) -> list[Any]:
        """Returns the storage of each *leaf*: each member, at any depth, that is no struct."""
        return [leaf for member in self._members.values() for leaf in member._member_fields()]

    def _host_place(self, key: Any) -> StructPlace:
        return _HostStructPlace(
            {name: each._host_place(key) for name, each in self._members.items()}, self._struct_type
        )

    def __getitem__(self, key: Any) -> Any:
        if state.trace:
            return self._subscript(key).load()
        if _hooks.intercepting:
            _hooks.before_read(self, self._member_fields()[0]._physical_index(key))
        return self._host_place(key).load()

    def __setitem__(self, key: Any, value: Any) -> None:
        if state.trace:
            self._subscript(key).store(value)
        elif _hooks.intercepting:
            index = self._member_fields()[0]._physical_index(key)
            _hooks.assign(self, index, lambda: self._host_place(key).store(value))
        else:
            self._host_place(key).store(value)

    def __iter__(self) -> Any:
        return iter(self._member_fields()[0])

    def fill(self, val: Any) -> None:
        """Sets every element to a struct, or every scalar to one number."""
        parts = list(self._with_values(val))
        if not (state.trace or isinstance(val, NUMBERS)):  # A member that does not fit is found before any is written.
            for leaf, value in parts:
                leaf._converted(value, leaf._element_shape)
        if not records.fill(parts):
            for leaf, value in parts:
                leaf.fill(value)

    def _with_values(self, val: Any) -> Iterator[tuple[Any, Any]]:
        """Yields each of `_member_fields` with its part of `val`, which is a struct or one number for all members."""
        values = [val] * len(self._members) if isinstance(val, SCALARS) else members_of(val, self._members)
        for member, value in zip(self._members.values(), values):
            if isinstance(member, StructStorage):
                yield from member._with_values(value)
            else:
                yield member, value

    def to_numpy(self, *, copy: bool | None = True) -> dict[str, Any]:
        """Returns a dict with a NumPy array for each member."""
        return {name: each.to_numpy(copy=copy) for name, each in self._members.items()}

    def to_torch(self, device: Any = None, *, copy: bool | None = True) -> dict[str, Any]:
        """Returns a dict with a PyTorch tensor for each member."""
        return {name: each.to_torch(device, copy=copy) for name, each in self._members.items()}

    def from_numpy(self, array_dict: dict[str, Any] | NDArray[np.void]) -> None:
        """Copies in a dict with an array for each member, or a record array that has these members."""
        self._copy_in(list(self._paired(array_dict)))

    def from_torch(self, array_dict: dict[str, Any]) -> None:
        """Copies in a dict with a PyTorch tensor for each member."""
        self._copy_in([(name, leaf, numpy_of_tensor(tensor)) for name, leaf, tensor in self._paired(array_dict)])

    def _copy_in(self, parts: list[tuple[str, Any, Any]]) -> None:
        """Copies in the arrays of (name, leaf, array) triples. All are checked before any is written."""
        for name, leaf, array in parts:
            try:
                checked_array(array, self._noun, leaf.shape, leaf._element_shape)
            except (TypeError, ValueError) as error:
                raise type(error)(f"For the member `{name}`: {error}") from None
        # An array may be a view of a member that is written before it is read.
        own = [leaf._array for _, leaf, _ in parts if isinstance(getattr(leaf, "_array", None), np.ndarray)]
        arrays = [np.copy(array) if any(np.may_share_memory(array, x) for x in own) else array for *_, array in parts]
        for (_, leaf, _), array in zip(parts, arrays):
            leaf.from_numpy(array)

    def _paired(self, values: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
        """Yields a (dotted name, leaf, part) triple for each leaf, where the part is the leaf's item of `values`."""
        for name, member in self._members.items():
            try:
                part = values._members[name] if isinstance(values, StructStorage) else values[name]
            except (LookupError, TypeError, ValueError):
                cause = f"{self!r} needs an array for the member `{prefix}{name}`, which {describe(values)} lacks."
                if isinstance(values, (list, tuple)):
                    cause += " Pass a dict with an array for each member, or assign the elements one by one."
                raise _MissingMember(cause) from None
            if isinstance(member, StructStorage):
                yield from member._paired(part, f"{prefix}{name}.")
            else:
                yield prefix + name, member, part

    def copy_from(self: _Self, other: _Self) -> None:
        """Copies in storage of the same kind, with the same members and shape."""
        is_same_kind = isinstance(other, StructStorage) and other._noun == self._noun
        if not is_same_kind or other._members.keys() != self._members.keys():
            got = repr(other) if isinstance(other, StructStorage) else describe(other)
            cause = f"{self!r} copies from a {self._noun} of the same members, not from {got}."
            raise also(TypeError, AssertionError)(cause)
        if self._outline() == other._outline() and records.copy(self._member_fields(), other._member_fields()):
            return
        parts = list(self._paired(other))
        for name, leaf, source in parts:
            if getattr(source, "_element_shape", None) != leaf._element_shape:
                raise also(QuadrantsTypeError, AssertionError)(
                    f"The member `{name}` of {other!r} does not fit {self!r}."
                )
        for _, leaf, source in parts:
            leaf.copy_from(source)

    def _outline(self) -> list[Any]:
        """Returns the members' names in order, each with the member's own outline, or False if it is no struct."""
        return [(name, isinstance(each, StructStorage) and each._outline()) for name, each in self._members.items()]
