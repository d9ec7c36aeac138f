"""The inner names of upstream that the Genesis physics engine uses. Nothing else in this package depends on them.

Importing this package connects them to the runtime, through `quadrants._hooks`.
"""

import sys
from types import ModuleType

from quadrants import _hooks
from quadrants._genesis import impl, logging


class _GenesisListener:
    def before_use(self) -> None:
        impl.get_runtime().materialize()

    def after_reset(self) -> None:
        impl.get_runtime().clear()

    def log(self, level: str, text: str) -> bool:
        logger = getattr(logging, level)
        if logger is logging._get_logging(level):  # Nobody has replaced it, so a warning stays a Python warning.
            return False
        logger(text)
        return True


_hooks.listener = _GenesisListener()

# Genesis sets `__builtins__["__debug__"]` in this module. With a dict of its own, that leaves Python's built-ins alone.
template_mapper = ModuleType("quadrants.lang._template_mapper")
vars(template_mapper)["__builtins__"] = {}

sys.modules.update({"quadrants.lang.impl": impl, template_mapper.__name__: template_mapper})
