"""The longer import paths that upstream's guide shows, and those that Genesis uses."""

from quadrants import _genesis, _unsupported
from quadrants.lang import exception, simt, stream

impl, _template_mapper = _genesis.impl, _genesis.template_mapper

__all__ = ["exception", "simt", "stream"]

# A type checker that saw a plain `__getattr__` would accept any name.
globals()["__getattr__"] = _unsupported.refuse_in_lang
