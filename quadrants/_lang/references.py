"""Says which parameters of a function are references. The frontend passes those as places, without loading them."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_taking_places: set[Callable[..., Any]] = set()


class TakesReferences:
    """The base class of funcs, whose annotations say which parameters are references."""

    def by_reference(self, parameter: int | str) -> bool:
        """Returns whether the parameter with this position or name is a reference."""
        raise NotImplementedError


def takes_place(function: _Function) -> _Function:
    """Decorates a built-in function whose first parameter is a reference."""
    _taking_places.add(function)
    return function


def reference_test(callee: Any) -> Callable[[int | str], bool] | None:
    """Returns a function that says whether a parameter of `callee` is a reference, or None if no parameter is."""
    if type(callee) is FunctionType:
        return (lambda parameter: parameter == 0) if callee in _taking_places else None
    return callee.by_reference if isinstance(callee, TakesReferences) else None
