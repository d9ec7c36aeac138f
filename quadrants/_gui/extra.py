"""The error for a program that needs a package of the optional extra `gui`, and lacks it."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needed_for(purpose: str, package: str) -> Iterator[None]:
    """Turns an ImportError in the `with` statement into one that says what needs the package, and how to install it."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the package {package}, which could not be imported ({error}). The extra `gui` has it: "
            'run `pip install ".[gui]"` in a clone of quadrants-jit.'
        ) from None
