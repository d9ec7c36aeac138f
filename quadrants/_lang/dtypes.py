"""The public scalar types, such as `qd.f32`, and `ValueType`, the base of all the types that a value can have."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Union

import numpy as np

from quadrants import _missing_dtypes, _session
from quadrants._errors import QuadrantsTypeError, also
from quadrants._lang.arithmetic import convert
from quadrants._lang.promotion import to_scalar, type_of
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import NUMBERS, Container, Scalar, advice_for, describe
from quadrants_codegen.ir import types
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import Type


class ValueType:
    """A scalar, matrix, struct or tuple type.

    A value of such a type flattens to a fixed list of scalars, its leaves.
    """

    @abstractmethod
    def _leaves(self) -> list[Type]:
        """Returns the type of each leaf."""

    @abstractmethod
    def _flatten(self, value: Any) -> list[Any]:
        """Returns the leaves of `value`, without converting them.

        Raises `QuadrantsTypeError` if it has another shape.
        """

    @abstractmethod
    def _assemble(self, leaves: Iterator[Any]) -> Any:
        """Returns a value of this type that is made of the next items of `leaves`. It undoes `_flatten`."""

    def _convert(self, value: Any) -> Any:
        """Returns a copy of `value` that has this type."""
        return self._assemble(map(convert_scalar, self._flatten(value), self._leaves()))

    def _filled(self, value: Any) -> Any:
        """Returns a value of this type in which every leaf is the scalar `value`."""
        return self._assemble(convert_scalar(value, type) for type in self._leaves())

    def __or__(self, other: Any) -> Any:
        return Union[self, other]  # noqa: UP007


class PackedType(ValueType):
    """A quantised type, or a vector or matrix of one. Only a field can hold it, and a load gives its compute type."""

    @abstractmethod
    def _matrix(self, shape: tuple[Any, ...], dtype: Any) -> "PackedType":
        """Returns a vector or matrix type. `dtype` is this type, or nested lists of entry types that include it."""

    @abstractmethod
    def _field(self, name: str, companions: tuple[str, ...], shape: Any) -> Any:
        """Returns a field of this type that is not placed yet. The arguments are those of `qd.field`."""


def convert_scalar(value: Any, type: Type) -> Any:
    """Converts a scalar to `type`: to a runtime scalar inside a kernel, and to a Python number outside one."""
    if state.trace:
        return to_scalar(value, type)
    # This raises unless the value is a number.
    type_of(value)
    return float(value) if type.is_float else type.convert(value).item()


class DataType(ValueType):
    """A scalar type. In a kernel, calling it makes an exact literal, or casts a runtime value."""

    def __init__(self, type: Type) -> None:
        self._type = type

    def __repr__(self) -> str:
        return self._type.name

    def to_string(self) -> str:
        return self._type.name

    def element_type(self) -> "DataType":
        """Returns this type itself, so that code can treat it like a vector or matrix type."""
        return self

    def shape(self) -> list[int]:
        """Returns an empty list, since a scalar has no axes."""
        return []

    def __call__(self, value: Any) -> Any:
        type = self._type
        tracing(f"qd.{type}(...)")
        if not isinstance(value, NUMBERS):
            return convert(value, type)
        if not type.is_float and (type_of(value).is_float or not type.holds(int(value))):
            raise QuadrantsTypeError(f"The literal {value} is not a value of {type}. To convert it, use qd.cast.")
        return Scalar(const(type, value))

    def _leaves(self) -> list[Type]:
        return [self._type]

    def _flatten(self, value: Any) -> list[Any]:
        if not isinstance(value, (Scalar, *NUMBERS)):
            raise QuadrantsTypeError(f"Expected a scalar of type {self}, but got {describe(value)}.{advice_for(value)}")
        return [value]

    def _assemble(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)


# The public type for each of the IR's scalar types.
PUBLIC = {type: DataType(type) for type in types.ALL}
u1, i8, u8, i16, u16, i32, u32, i64, u64, f16, f32, f64 = PUBLIC.values()


def scalar_type(dtype: Any) -> Type:
    """Returns the IR's type for a dtype that the user wrote. `int` and `float` mean the default types."""
    if isinstance(dtype, DataType):
        return dtype._type
    if isinstance(dtype, Type):
        return dtype
    if dtype is float or dtype is int or dtype is bool:
        return type_of(dtype())
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        if np.dtype(dtype) in types.BY_DTYPE:
            return types.BY_DTYPE[np.dtype(dtype)]
    cause = f"{dtype!r} is not a scalar type. Use qd.f32, qd.i32 and their kin, float, int or bool."
    if advice := _missing_dtypes.for_type(dtype):
        cause = f"{dtype!r} is not a scalar type.{advice}"
    if isinstance(dtype, PackedType):
        cause = f"{dtype!r} is a quantised type, which only a field can hold. Use its compute type here."
    raise also(QuadrantsTypeError, ValueError)(cause)


class TupleType(ValueType):
    """The type of a tuple of values, such as the results of one function."""

    def __init__(self, items: list[ValueType]) -> None:
        self.items = items

    def _leaves(self) -> list[Type]:
        return [leaf for item in self.items for leaf in item._leaves()]

    def _parts(self, value: Any) -> Iterator[tuple[ValueType, Any]]:
        if not isinstance(value, (tuple, list, Container)) or len(items := list(value)) != len(self.items):  # type: ignore[arg-type]
            got = len(value) if isinstance(value, (tuple, list)) else describe(value)
            raise QuadrantsTypeError(f"Expected a tuple of {len(self.items)} values, but got {got}.")
        return zip(self.items, items)

    def _flatten(self, value: Any) -> list[Any]:
        return [leaf for type, item in self._parts(value) for leaf in type._flatten(item)]

    def _convert(self, value: Any) -> Any:
        return tuple(type._convert(item) for type, item in self._parts(value))

    def _assemble(self, leaves: Iterator[Any]) -> Any:
        return tuple(item._assemble(leaves) for item in self.items)


def value_type(annotation: Any) -> ValueType | None:
    """Returns the value type that an annotation names, or None if it names none."""
    if isinstance(annotation, ValueType):
        return annotation
    if annotation is float or annotation is int or annotation is bool:
        return PUBLIC[scalar_type(annotation)]
    if getattr(annotation, "__origin__", None) is tuple:
        annotation = annotation.__args__
    if isinstance(annotation, tuple):
        items = [type for item in annotation if (type := value_type(item))]
        return TupleType(items) if len(items) == len(annotation) else None
    return None


def default_float() -> Type:
    return _session.config().default_fp
