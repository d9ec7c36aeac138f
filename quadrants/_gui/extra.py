"""The message for a program that needs the extra `gui` and lacks it."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needed_for(purpose: str, package: str) -> Iterator[None]:
    """Encloses the import of one of the extra's packages."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the package {package}, which could not be imported ({error}). The extra `gui` has it: "
            'run `pip install ".[gui]"` in a clone of quadrants-jit.'
        ) from None
