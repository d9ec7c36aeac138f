"""A deprecated path to `qd.real_func`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from quadrants import _hooks
from quadrants._frontend import func_definition as _func

__all__ = ["real_func"]

if _TYPE_CHECKING:
    real_func = _func.real_func
else:

    def __getattr__(name: str) -> object:
        if name != "real_func":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _hooks.warn("qd.experimental.real_func is deprecated; use qd.real_func instead.", DeprecationWarning, 2)
        return _func.real_func

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
