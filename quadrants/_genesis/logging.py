"""`quadrants._logging`, which has a function for each logging level.

If a program replaces one of these functions, the replacement gets the runtime's messages of that level.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from quadrants._config import LOG_LEVELS
from quadrants._errors import QuadrantsRuntimeError
from quadrants._runtime.lifecycle import is_logging_effective

TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL = LOG_LEVELS


@functools.cache
def _get_logging(level: str) -> Callable[..., None]:
    """Returns the default function for a level. Like upstream's, it raises an error at the two highest levels."""

    def log(message: str, *args: Any, **kwargs: Any) -> None:
        text = message.format(*args, **kwargs) if args or kwargs else message
        if level in (ERROR, CRITICAL):
            raise QuadrantsRuntimeError(text)
        if is_logging_effective(level):
            print(f"[{level}] {text}", file=sys.stderr)

    return log


trace, debug, info, warn, error, critical = map(_get_logging, LOG_LEVELS)
