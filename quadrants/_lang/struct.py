"""Structs, as values (`Struct`), places (`StructPlace`) and types (`StructType`).

A struct has named members, each of which is a scalar, a vector, a matrix or another struct. Structs never reach the IR.
"""

import copyreg
import dataclasses
import functools
import inspect
import types
import typing
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from quadrants import _hooks, _missing_dtypes
from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError, also, suggestion
from quadrants._lang.annotations import annotations_of
from quadrants._lang.dtypes import ValueType, value_type
from quadrants._lang.matrix import Matrix
from quadrants._lang.places import declare, load
from quadrants._lang.promotion import type_of
from quadrants._lang.trace import check_changeable, current_region, state
from quadrants._lang.values import NUMBERS, Place, Scalar, Value, describe
from quadrants._services import Services
from quadrants_codegen.ir.types import Type

# `Struct.to_dict` may add these keys, which are not members.
_EXTRAS = ("__struct_methods", "__matrix_ndim")
_WrongMembers = also(QuadrantsTypeError, QuadrantsSyntaxError)


class Struct(Value):
    """A value with named members, made from keywords or from a dict."""

    _members: dict[str, Any]
    _struct_type: "StructType | None"

    def __init__(self, *args: Any, **members: Any) -> None:
        if len(args) == 1 and not members and isinstance(args[0], dict):
            members = args[0]
        elif args:
            raise QuadrantsSyntaxError("qd.Struct takes keywords, or one dict.")
        members = {name: _member(value) for name, value in members.items() if name not in _EXTRAS}
        vars(self).update(_members=members, _struct_type=None, _place=None, _region=current_region())

    @staticmethod
    def field(members: dict[str, Any], methods: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Returns a field of structs with these members. The other arguments are those of a struct type's `field`."""
        return StructType(members, methods or {}).field(*args, **kwargs)

    @property
    def entries(self) -> dict[str, Any]:
        return self._members

    @property
    def keys(self) -> list[str]:
        return list(self._members)

    @property
    def items(self) -> Any:
        return self._members.items()

    @property
    def methods(self) -> dict[str, Any]:
        return self._struct_type.methods if self._struct_type else {}

    def to_dict(self, include_methods: bool = False, include_ndim: bool = False) -> dict[str, Any]:
        """Returns the members as plain numbers, lists and dicts.

        The options add `__struct_methods` and `__matrix_ndim`.
        """
        made = dict(self._members)
        for name, value in made.items():
            if isinstance(value, Matrix):
                made[name] = value.to_list()
            elif isinstance(value, Struct):
                made[name] = value.to_dict(include_methods, include_ndim)
        if include_methods:
            made["__struct_methods"] = self._struct_type.methods if self._struct_type else {}
        if include_ndim:
            made["__matrix_ndim"] = {name: m.ndim for name, m in self._members.items() if isinstance(m, Matrix)}
        return made

    def __repr__(self) -> str:
        return str(self.to_dict())

    def _describe(self) -> str:
        return f"a struct of {', '.join(self._members)}"

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members.values())

    def __getitem__(self, name: str) -> Any:
        if _hooks.intercepting and not state.trace:
            _hooks.before_read(self, name)
        return self._members[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._set_member(name, value)

    def _set_member(self, name: str, value: Any) -> None:
        """Assigns to a member. If the struct was loaded from a place, the assignment goes to that place."""
        if name not in self._members:
            raise AttributeError(f"{self._describe()} has no member `{name}`")
        if self._place:
            place = self._place.member(name)
            if _hooks.intercepting and not state.trace:
                _hooks.assign(self, name, lambda: place.store(value))
            else:
                place.store(value)
            value = place.load()
        else:
            check_changeable(vars(self).get("_region"))
            value = _to_member(self._struct_type.members[name], value) if self._struct_type else value
        self._members[name] = _member(value)

    def __getattribute__(self, name: str) -> Any:
        """Looks among the members first, so that a member may be called `items` or `field`."""
        if name[:2] != "__" and name in (members := object.__getattribute__(self, "__dict__").get("_members", ())):
            if _hooks.intercepting and not state.trace:
                _hooks.before_read(self, name)
            return members[name]
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name[:2] == "__" or "_members" not in vars(self):
            raise AttributeError(name)
        return _method_of(self._struct_type, name, self, self._members)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name not in self._members
            and self._struct_type
            and isinstance(self._struct_type.methods.get(name), property)
        ):
            object.__setattr__(self, name, value)
        else:
            self._set_member(name, value)

    @property
    def _is_from_host(self) -> bool:
        return vars(self).get("_region") is None

    def _typed(self) -> "Struct":
        return self._struct_type._convert(self) if self._struct_type and self._is_from_host else self

    def _declare(self, name: str) -> "StructPlace":
        members = {member: declare(f"{name}.{member}", value) for member, value in self._typed()._members.items()}
        return StructPlace(members, self._struct_type)


def make_struct(members: dict[str, Any], type: "StructType | None", place: Place | None = None) -> Struct:
    """Returns a struct of members that already have their types, without the constructor's conversions."""
    struct = object.__new__(type._value_class if type else Struct)
    vars(struct).update(_members=members, _struct_type=type, _place=place, _region=current_region())
    return struct


def _member(value: Any) -> Any:
    """Returns a value as a struct holds it: a list or an array becomes a matrix, and a dict becomes a struct."""
    if isinstance(value, (list, tuple, np.ndarray)):
        return Matrix(value)
    return Struct(value) if isinstance(value, dict) else value


def _method_of(type: "StructType | None", name: str, receiver: Any, members: dict[str, Any]) -> Any:
    """Returns the method or the property `name` of a struct type, bound to `receiver`: a struct or its place."""
    if not type or name not in type.methods:
        raise AttributeError(f"a struct of {', '.join(members)} has no member `{name}`")
    method = type.methods[name]
    if isinstance(method, classmethod):
        return getattr(type, name)
    function = method.func if isinstance(method, functools.cached_property) else getattr(method, "fget", method)
    if isinstance(receiver, Place) and isinstance(function, types.FunctionType):
        receiver = receiver.load()  # Plain Python works on values.
    return method.__get__(receiver, Struct) if hasattr(method, "__get__") else method


# The classes that can stand for a vector, a matrix, a struct or a tuple. If a conversion refuses one of these, then the
# length or an item is at fault, so a message must not blame the class.
COLLECTIONS = (list, tuple, dict, np.ndarray, Struct)


def members_of(value: Any, names: dict[str, Any]) -> list[Any]:
    """Returns the members of a struct, a dict or a NumPy record in the order of `names`.

    Raises if it has other members.
    """
    members = value._members if isinstance(value, Struct) else value
    if isinstance(value, np.void) and value.dtype.names:  # One element of a record array.
        members = {name: value[name] for name in value.dtype.names}
    if not isinstance(members, dict) or members.keys() != names.keys():
        got = f"a dict with the keys {list(value)}" if isinstance(value, dict) else describe(value)
        raise _WrongMembers(f"Expected a struct of {', '.join(names)}, but got {got}.")
    return [members[name] for name in names]


def _to_member(type: ValueType, value: Any) -> Any:
    """Converts a value to a member's type.

    A single number fills a vector or a matrix, or is the first member of a struct.
    """
    if not isinstance(value, (Scalar, *NUMBERS)):
        return type._convert(value)
    return type(value) if isinstance(type, StructType) and type._annotations else type._filled(value)


def _omitted(type: ValueType) -> Any:
    """Returns the value of a member that was left out and has no default: zero, or a nested struct's own defaults."""
    return type() if isinstance(type, StructType) else type._filled(0)


class StructPlace(Place):
    """A place that holds a struct, which is made of a place for each member."""

    def __init__(self, members: dict[str, Any], type: "StructType | None") -> None:
        self.members, self.type = members, type

    def load(self) -> Struct:
        return make_struct({name: load(member) for name, member in self.members.items()}, self.type, self)

    def store(self, value: Any) -> None:
        for (name, place), member in zip(self.members.items(), members_of(value, self.members)):
            if isinstance(place, Place):
                place.store(member)
            elif member is not place:
                raise QuadrantsSyntaxError(f"The member `{name}` holds {describe(place)}, which cannot be replaced.")

    def subscript(self, key: Any) -> Any:
        return self.member(key) if isinstance(key, str) else super().subscript(key)

    def member(self, name: str) -> Any:
        if name in self.members:
            return self.members[name]
        is_builtin = hasattr(Struct, name) and not (self.type and name in self.type.methods)
        return super().member(name) if is_builtin else _method_of(self.type, name, self, self.members)


class StructType(ValueType):
    """The type of a struct.

    Calling it makes a struct, in which a member that is left out gets its default, or else zero.
    """

    _is_dataclass = False

    def __init__(self, members: dict[str, Any], methods: dict[str, Any], name: str = "struct") -> None:
        for member, annotation in members.items():
            if not value_type(annotation):
                raise also(QuadrantsSyntaxError, ValueError)(
                    f"The member `{member}` of a struct must be a scalar, vector, matrix or struct, "
                    f"not {annotation!r}."
                    + (_missing_dtypes.for_type(annotation) or " To group arrays, use dataclasses.dataclass.")
                )
        self._annotations, self.methods, self.__name__ = members, methods, name
        self._defaults: dict[str, Any] = {}

    @functools.cached_property
    def _class(self) -> type:
        """The class that `@qd.dataclass` made this type from, or a stand-in for that class."""
        return type(self.__name__, (), {"__annotations__": self._annotations, **self.methods})

    @functools.cached_property
    def _value_class(self) -> type[Struct]:
        """The class of this type's values. It extends the user's, so that Python finds operators and `super()`."""
        if not self.methods and not self._is_dataclass:
            return Struct
        namespace = {
            "__new__": lambda _, /, *args, **kwargs: self(*args, **kwargs),  # For `type(self)(...)`.
            # `__new__` has already made the whole struct.
            "__init__": lambda *args, **kwargs: None,
            # A class that defines `__eq__` alone has None here.
            "__hash__": getattr(self._class, "__hash__", None) or object.__hash__,
            "__module__": self._class.__module__,
            "__reduce_ex__": lambda value, _: copyreg.dispatch_table[Struct](value),
            **{name: getattr(Struct, name) for name in ("__getattribute__", "__setattr__")},
        }
        made: Any = types.new_class(self.__name__, (self._class, Struct), exec_body=lambda body: body.update(namespace))
        made.__abstractmethods__ = frozenset()
        return made  # type: ignore[no-any-return]

    @property
    def members(self) -> dict[str, ValueType]:
        return {name: type for name, annotation in self._annotations.items() if (type := value_type(annotation))}

    def __repr__(self) -> str:
        return f"{self.__name__}({', '.join(f'{name}={type}' for name, type in self.members.items())})"

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_defaults", ()):
            return _to_member(self.members[name], self._defaults[name])
        if name not in vars(self).get("methods", ()):
            operator: Any = getattr(vars(self).get("_class"), name, None)  # For `Base.__add__(self, other)`.
            if name[:2] == "__" and inspect.isfunction(inspect.unwrap(operator)):
                return operator
            raise AttributeError(f"this struct type has no attribute `{name}`")
        method = self.methods[name]
        if isinstance(method, classmethod):
            # `super()` needs a real class.
            uses_super = "__class__" in inspect.unwrap(method.__func__).__code__.co_freevars
            return types.MethodType(method.__func__, self._value_class if uses_super else self)
        return method.__func__ if isinstance(method, staticmethod) else method

    def __instancecheck__(self, value: Any) -> bool:
        """Returns whether the type of `value` extends this type, or has members of the same names, shapes and types.

        A struct without a type needs only floats where this type has floats, and integers elsewhere.
        """
        if isinstance(value, Struct) and isinstance(value, self._class):
            return True
        if not isinstance(value, Struct) or list(value._members) != list(self._annotations):
            return False
        try:
            leaves = zip(self._flatten(value), self._leaves())
        except QuadrantsTypeError:
            return False
        if value._struct_type:
            return value._struct_type._leaves() == self._leaves()
        return all(type_of(leaf).is_float == type.is_float for leaf, type in leaves)

    def __subclasscheck__(self, other: Any) -> bool:
        return issubclass(other._class if isinstance(other, StructType) else other, self._class)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        """Lets a `@qd.dataclass` extend another."""
        return (self._class,)

    def __call__(self, *args: Any, **kwargs: Any) -> Struct:
        members = self.members
        given = dict(zip(members, args))
        if len(args) > len(members) or not kwargs.keys() <= members.keys() - given.keys():
            faults = [f" It got {len(args)} by position."] if len(args) > len(members) else []
            faults += [f" It got `{name}` twice." for name in kwargs if name in given]
            faults += [f" It has no `{name}`.{suggestion(name, members)}" for name in kwargs if name not in members]
            raise QuadrantsSyntaxError(
                f"{self} takes each of its members at most once, and nothing else.{''.join(faults)}"
            )
        given = self._defaults | given | kwargs
        values = {
            name: _to_member(type, given[name]) if name in given else _omitted(type) for name, type in members.items()
        }
        return make_struct(values, self)

    def cast(self, struct: Any) -> Struct:
        """Returns a copy of `struct` whose members are converted to this type's."""
        return self(*members_of(struct, self._annotations))

    def filled_with_scalar(self, value: Any) -> Struct:
        """Returns a struct in which every scalar is `value`."""
        return self._filled(value)  # type: ignore[no-any-return]

    def field(self, shape: Any = None, **kwargs: Any) -> Any:
        """Returns a field of this type. See `qd.field`."""
        return Services.field(self, shape, **kwargs)

    def ndarray(self, shape: Any, needs_grad: bool = False, needs_dual: bool = False) -> Any:
        """Returns an ndarray of this type. See `qd.ndarray`."""
        return Services.ndarray(self, shape, needs_grad, needs_dual)

    def _leaves(self) -> list[Type]:
        return [leaf for type in self.members.values() for leaf in type._leaves()]

    def _flatten(self, value: Any) -> list[Any]:
        members = members_of(value, self._annotations)
        return [leaf for type, member in zip(self.members.values(), members) for leaf in type._flatten(member)]

    def _assemble(self, leaves: Iterator[Any]) -> Struct:
        return make_struct({name: type._assemble(leaves) for name, type in self.members.items()}, self)


def struct(**members: Any) -> StructType:
    """Returns the type of structs with these members."""
    return StructType(members, {})


def _is_class_variable(annotation: Any) -> bool:
    return ClassVar in (annotation, typing.get_origin(annotation))


def _check_default(owner: StructType, name: str, value: Any) -> None:
    type, subject = owner.members[name], f"The default of `{owner.__name__}.{name}`"
    if isinstance(value, dataclasses.Field):
        raise _WrongMembers(f"{subject} cannot be a dataclasses.field(...). Write the value itself after the `=`.")
    try:
        _to_member(type, value)
    except QuadrantsTypeError as error:
        if isinstance(value, COLLECTIONS):
            raise _WrongMembers(f"{subject} does not fit its annotation. {error}") from None
        raise _WrongMembers(f"{subject} must be a value of {type}, not {describe(value)}.") from None


def dataclass(cls: type) -> Any:
    """Makes a struct type from a class.

    The class's annotations become the members, which may have defaults, and its funcs become the methods.
    """
    members: dict[str, Any] = {}
    methods: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        members |= {name: kind for name, kind in annotations_of(base).items() if not _is_class_variable(kind)}
        methods |= {name: value for name, value in vars(base).items() if name[:2] != "__"}
    defaults = {name: methods.pop(name) for name in members if name in methods}
    for name in ("__init__", "__post_init__"):
        if name in vars(cls) and not hasattr(cls, "__dataclass_fields__"):
            cause = f"A struct is made from its members, so `{cls.__name__}.{name}` is never called. Use a classmethod."
            warnings.warn(cause, stacklevel=2)
    made = StructType(members, methods, cls.__name__)
    made._class, made._is_dataclass, made.__module__, made.__doc__ = cls, True, cls.__module__, cls.__doc__
    for name, value in defaults.items():
        _check_default(made, name, value)
    made._defaults = defaults  # Each call converts them, since `qd.init` may change what `int` and `float` mean.
    return made
