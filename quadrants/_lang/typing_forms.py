"""Reads the forms of Python's `typing` that type checkers need in an annotation: `Literal`, `Annotated` and `Any`."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.dtypes import value_type


def normalised(annotation: Any) -> Any:
    """Returns an annotation without its `Annotated` wrappers.

    `Annotated[T, X]` gives `X` if that is one of this package's types, and otherwise `T`.
    """
    origin = get_origin(annotation)
    if origin is Annotated:
        checked, *metadata = get_args(annotation)
        ours = [item for item in map(normalised, metadata) if _is_ours(item)]
        return ours[-1] if ours else normalised(checked)
    if origin in (tuple, Union, UnionType):
        given = get_args(annotation)
        parts = tuple(map(normalised, given))
        if any(part is not written for part, written in zip(parts, given)):
            return (tuple if origin is tuple else Union)[parts]
    return annotation


def _is_ours(item: Any) -> bool:
    return bool(value_type(item)) or str(getattr(item, "__module__", "")).startswith("quadrants.")


def type_arguments(item: Any) -> list[Any]:
    """Returns the arguments between the brackets of a generic class. `Literal[3]` gives 3, and `Any` gives None."""
    return [_type_argument(normalised(each)) for each in (item if isinstance(item, tuple) else (item,))]


def _type_argument(argument: Any) -> Any:
    if get_origin(argument) is not Literal:
        return None if argument is Any else argument
    if len(values := get_args(argument)) != 1:
        raise QuadrantsTypeError(f"A size is one number, not {argument}. To allow every size, write Any.")
    return values[0]
