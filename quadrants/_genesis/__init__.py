"""The internal names of upstream that the Genesis physics engine uses.

Only `quadrants.lang` and `quadrants._logging` import this package. Importing it connects these names to the runtime, by
installing a listener in `quadrants._hooks`.
"""

import sys
from types import ModuleType

from quadrants import _hooks
from quadrants._genesis import impl, logging


class _GenesisListener:
    """Forwards the runtime's events to the functions that Genesis replaces with its own."""

    def before_use(self) -> None:
        impl.get_runtime().materialize()

    def after_reset(self) -> None:
        impl.get_runtime().clear()

    def log(self, level: str, text: str) -> bool:
        logger = getattr(logging, level)
        # The program has not replaced this logger, so a warning stays a Python warning.
        if logger is logging._get_logging(level):
            return False
        logger(text)
        return True


_hooks.listener = _GenesisListener()

# Genesis sets `__builtins__["__debug__"]` in this module. The module has a dict of its own under that name, so that
# Python's real built-ins stay unchanged.
template_mapper = ModuleType("quadrants.lang._template_mapper")
vars(template_mapper)["__builtins__"] = {}

sys.modules.update({"quadrants.lang.impl": impl, template_mapper.__name__: template_mapper})
