"""What the runtime needs from a device's streams and events.

These classes serve a device that runs all its work in the order of the calls, and CUDA overrides them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class DeviceStream:
    """It is released with the last reference. Work that it still holds then is not lost."""

    handle = 0

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.synchronize = synchronize


class DeviceEvent:
    """In each method, None stands for the default stream."""

    handle = 0

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.synchronize = synchronize

    def record(self, stream: DeviceStream | None) -> None:
        """Marks the work that the stream holds now."""

    def wait(self, stream: DeviceStream | None) -> None:
        """Makes the stream's later work wait for the marked work."""


# The stream on which this thread's launches are queued. It has no value while that is the default stream.
current_stream: ContextVar[DeviceStream] = ContextVar("current_stream")


@contextmanager
def launching_on(stream: DeviceStream) -> Iterator[None]:
    token = current_stream.set(stream)
    try:
        yield
    finally:
        current_stream.reset(token)
