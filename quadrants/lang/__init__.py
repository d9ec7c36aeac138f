"""The longer import paths that upstream's guide shows, and those that Genesis uses."""

from typing import NoReturn as _NoReturn

from quadrants import _errors, _genesis
from quadrants.lang import exception, simt, stream

impl, _template_mapper = _genesis.impl, _genesis.template_mapper

__all__ = ["exception", "simt", "stream"]


def _refuse(name: str) -> _NoReturn:
    """Raises the error for any other name, such as one of the compiler's modules that Taichi has here."""
    raise _errors.also(_errors.QuadrantsUnsupportedError, AttributeError)(
        f"qd.lang.{name}: Taichi's inner modules are not supported. Whatever is public is directly under `qd`."
    )


globals()["__getattr__"] = _refuse  # A type checker that saw a plain `__getattr__` would accept any name.
