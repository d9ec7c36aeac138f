"""The rule for tools and libraries that a developer may not have."""

import os

import pytest

IN_CI = bool(os.environ.get("CI"))

needs_posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork, signals or limits that Windows lacks")


def unavailable(reason):
    """Skips the test, except in CI, where everything must be installed."""
    if IN_CI:
        pytest.fail(reason)
    pytest.skip(reason)
