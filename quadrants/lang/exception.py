"""Another path to the exceptions in `quadrants`, under both our names and Taichi's."""

from quadrants._errors import (
    QuadrantsAssertionError,
    QuadrantsCompilationError,
    QuadrantsIndexError,
    QuadrantsNameError,
    QuadrantsRuntimeError,
    QuadrantsRuntimeTypeError,
    QuadrantsSyntaxError,
    QuadrantsTypeError,
    QuadrantsUnsupportedError,
)

TaichiAssertionError = QuadrantsAssertionError
TaichiCompilationError = QuadrantsCompilationError
TaichiIndexError = QuadrantsIndexError
TaichiNameError = QuadrantsNameError
TaichiRuntimeError = QuadrantsRuntimeError
TaichiRuntimeTypeError = QuadrantsRuntimeTypeError
TaichiSyntaxError = QuadrantsSyntaxError
TaichiTypeError = QuadrantsTypeError

__all__ = [
    "QuadrantsAssertionError",
    "QuadrantsCompilationError",
    "QuadrantsIndexError",
    "QuadrantsNameError",
    "QuadrantsRuntimeError",
    "QuadrantsRuntimeTypeError",
    "QuadrantsSyntaxError",
    "QuadrantsTypeError",
    "QuadrantsUnsupportedError",
    "TaichiAssertionError",
    "TaichiCompilationError",
    "TaichiIndexError",
    "TaichiNameError",
    "TaichiRuntimeError",
    "TaichiRuntimeTypeError",
    "TaichiSyntaxError",
    "TaichiTypeError",
]
