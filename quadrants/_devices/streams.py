"""The interface between the runtime and a device's streams and events.

These classes serve as they are for a device that runs all its work in the order of the calls. CUDA overrides them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any


class DeviceStream:
    """A device's queue of launches. It is released with the last reference, and its remaining work still runs."""

    def __init__(self, synchronize: Callable[[], None], handle: int) -> None:
        self.synchronize, self.handle = synchronize, handle

    def run(self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `launch` with this stream as the current one, so that its work is queued here."""
        token = current_stream.set(self)
        try:
            return launch(*args, **kwargs)
        finally:
            current_stream.reset(token)


class DeviceEvent:
    """A marked point in a stream's work. In each method, a `stream` of None stands for the default stream."""

    def __init__(self, synchronize: Callable[[], None], handle: int) -> None:
        self.synchronize, self.handle = synchronize, handle

    def record(self, stream: DeviceStream | None) -> None:
        """Marks the work that the stream holds now."""

    def wait(self, stream: DeviceStream | None) -> None:
        """Makes the stream's later work wait for the marked work."""


# The stream on which this thread's launches are queued. It has no value while that is the default stream.
current_stream: ContextVar[DeviceStream] = ContextVar("current_stream")
