"""Arrays of structs inside a kernel. Each member is an array of its own, since structs never reach the IR."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.annotations import NDArray
from quadrants._lang.arrays import index_list
from quadrants._lang.dtypes import ValueType, value_type
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.loops import open_loop
from quadrants._lang.places import load
from quadrants._lang.record_dtypes import is_record_dtype, struct_type_of
from quadrants._lang.struct import StructPlace, StructType
from quadrants._lang.values import SCALARS, Described, Indexable


class LazyStructPlace(StructPlace):
    """An element of an array of structs, which finds the place of a member only when the kernel uses that member.

    An unused member therefore costs neither a parameter nor a bounds check. `array_of` returns the array of a member.
    """

    def __init__(self, type: StructType, names: Collection[str], array_of: Callable[[str], Any], key: Any) -> None:
        self.type, self.names, self.array_of, self.key = type, names, array_of, index_list(key)

    @property
    def members(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: self.member(name) for name in self.names}

    def member(self, name: str) -> Any:
        return self.array_of(name)._subscript(self.key) if name in self.names else super().member(name)


class StructArrayView(Indexable, Loopable, Described):
    """An array of structs inside a kernel. `find_member` gives the array of a member when the kernel first needs it."""

    _kind = "array of structs"

    def __init__(self, name: str, type: StructType, find_member: Callable[[str], Any], clamps: bool = False) -> None:
        self._name, self._struct_type, self._find_member, self._clamps = name, type, find_member, clamps
        self._members: dict[str, Any] = {}

    def _member(self, name: str) -> Any:
        if name not in self._members:
            self._members[name] = self._find_member(name)
        return self._members[name]

    def _any_member(self) -> Any:
        """Returns the array of some member, for its extents. It prefers a member that the launch passes anyway."""
        return self._member(next(iter(self._members or self._struct_type._annotations)))

    def __getattribute__(self, name: str) -> Any:
        """Looks among the members first, so that a member may be called `shape` or `size`."""
        if name[0] != "_" and name in self._struct_type._annotations:
            return self._member(name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name not in (names := self._struct_type._annotations):
            raise AttributeError(f"`{self._name}` holds structs of {', '.join(names)}, and has no member `{name}`")
        return self._member(name)

    @property
    def _shape(self) -> tuple[Any, ...]:
        return self._first_leaf().shape  # type: ignore[no-any-return]

    def _first_leaf(self) -> Any:
        """Returns the array of some member that is not a struct."""
        member = self._any_member()
        return member._first_leaf() if isinstance(member, StructArrayView) else member

    # The compiler reads `_shape`, since a member that is called `shape` hides this property.
    shape = _shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return self._first_leaf().size

    @property
    def _is_wide(self) -> bool:
        return self._first_leaf()._is_wide  # type: ignore[no-any-return]

    @property
    def dtype(self) -> StructType:
        return self._struct_type

    element_type = dtype

    @property
    def grad(self) -> "StructArrayView":
        return self._companion("grad")

    @property
    def dual(self) -> "StructArrayView":
        return self._companion("dual")

    def _companion(self, name: str) -> "StructArrayView":
        if (type := float_members(self._struct_type)) is None:
            raise QuadrantsTypeError(f"`{self._name}` has no `{name}`, since none of its members holds floats.")
        return StructArrayView(
            f"{self._name}.{name}", type, lambda key: self._member(key)._companion(name), self._clamps
        )

    def _as(self, type: StructType, clamps: bool) -> "StructArrayView":
        """Returns a view of this array whose elements have the methods of `type`, a type with the same members.

        If `clamps`, the view clamps its indices.
        """
        if type is self._struct_type and (self._clamps or not clamps):
            return self

        def find_member(name: str) -> Any:
            member, wanted = self._member(name), type.members[name]
            return member._as(wanted, clamps) if isinstance(wanted, StructType) else member._clamped(clamps)

        return self.__class__(self._name, type, find_member, clamps or self._clamps)

    def fill(self, val: Any) -> None:
        """Sets every element to a struct, or every scalar to one number."""
        with open_loop(self._index_space()) as indices:
            self._subscript(indices).store(self._struct_type._filled(val) if isinstance(val, SCALARS) else val)

    def __repr__(self) -> str:
        return f"<array {self._name}>"

    def __getitem__(self, key: Any) -> Any:
        return load(self._subscript(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._subscript(key).store(value)

    def __iter__(self) -> NoReturn:
        raise QuadrantsTypeError(f"The array `{self._name}` cannot be unpacked or unrolled. Loop over it with `for`.")

    def _subscript(self, key: Any) -> Any:
        if isinstance(key, str):  # As NumPy names a member.
            return self.__getattr__(key)
        return LazyStructPlace(self._struct_type, self._struct_type._annotations, self._member, key)

    def _index_space(self) -> IndexSpace:
        return self._any_member()._index_space()  # type: ignore[no-any-return]


def float_members(type: StructType) -> StructType | None:
    """Returns the type of a struct's derivatives, which has only its float members, or None if it has none."""
    members: dict[str, ValueType] = {}
    for name, member in type.members.items():
        if isinstance(member, StructType):
            if inner := float_members(member):
                members[name] = inner
        elif member._leaves()[0].is_float:
            members[name] = member
    return StructType(members, {}) if members else None


def checked_type(name: str, annotation: NDArray, got: StructType, ndim: int, error: type[Exception]) -> StructType:
    """Checks an array of `got` structs against its annotation, and returns the type of its elements in the kernel.

    That is the annotation's type if it has one, so that the elements have that type's methods.
    """
    if is_record_dtype(wanted := annotation.dtype):
        wanted = struct_type_of(wanted, f"the annotation of `{name}`")
    if wanted is not None:
        if not isinstance(wanted, StructType):
            raise error(f"`{name}` must hold {value_type(wanted) or wanted}, but this array holds {got}.")
        if found := _difference(wanted, got):
            raise error(f"`{name}` must hold {wanted}, but {found}.")
    if annotation.ndim not in (None, ndim):
        raise error(f"`{name}` must have {annotation.ndim} dimensions (ndim), but this array has {ndim}.")
    return wanted or got


def _difference(wanted: StructType, got: StructType, prefix: str = "") -> str | None:
    """Describes the first member in which `got` differs from `wanted`, or returns None.

    The members' order does not matter.
    """
    ours, theirs = wanted.members, got.members
    for name, type in ours.items():
        if name not in theirs:
            return f"this array lacks the member `{prefix}{name}`, and has {', '.join(prefix + n for n in theirs)}"
        other = theirs[name]
        if isinstance(type, StructType) and isinstance(other, StructType):
            if found := _difference(type, other, f"{prefix}{name}."):
                return found
        elif type != other:
            return f"the member `{prefix}{name}` of this array is {other}, not {type}. Arrays are never converted"
    extra = next((name for name in theirs if name not in ours), None)
    return extra and f"this array has the extra member `{prefix}{extra}`"
