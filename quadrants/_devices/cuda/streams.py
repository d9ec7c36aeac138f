"""CUDA's streams and events.

Every stream of ours is a *blocking* one: the driver orders its work with that of the legacy default stream, in both
directions. Allocations, frees and copies all go to the default stream, so no memory is freed or read while a launch on
any stream still uses it, and nothing has to track which stream has used what. Another library's stream need not be a
blocking one, so a launch for it runs on one of ours, between two events.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver as cu

from quadrants._devices.base import Memory
from quadrants._devices.cuda.driver import DEFAULT_STREAMS, STREAM, CudaContext
from quadrants._devices.cuda.records import StreamState
from quadrants._devices.launcher.records import Handle
from quadrants._devices.streams import DeviceEvent, DeviceStream


class CudaEvent(DeviceEvent):
    """A CUDA event. Given a `handle`, it wraps another library's event, which it does not destroy."""

    def __init__(self, context: CudaContext, handle: int | None = None) -> None:
        self.context = context
        if handle is None:
            handle = context.new_event()
            context.release_with(self, context, "cuEventDestroy", handle)
        super().__init__(functools.partial(context, "cuEventSynchronize", handle), handle)

    def record(self, stream: DeviceStream | None) -> None:
        self.context("cuEventRecord", self.handle, stream.handle if stream else STREAM)

    def wait(self, stream: DeviceStream | None) -> None:
        self.context("cuStreamWaitEvent", stream.handle if stream else STREAM, self.handle, 0)


class CudaStream(DeviceStream):
    """One of our CUDA streams. Launches on two streams may run at once, so each stream has its own scratch memory."""

    def __init__(self, context: CudaContext, is_default: bool = False) -> None:
        handle = STREAM if is_default else context.new_stream(int(cu.CUstream_flags.CU_STREAM_DEFAULT))
        if not is_default:
            context.release_with(self, context.destroy_stream, handle)
        super().__init__(functools.partial(context, "cuStreamSynchronize", handle), handle)
        self.workspace: Memory | None = None  # The workspace of launches that go through Python.
        self._event = CudaEvent(context)
        self._scratch: Memory | None = None  # It keeps alive the memory whose address is in `_state`.
        self._state = StreamState(handle=self.handle, event=self._event.handle)
        self.state = Handle.of(self._state)  # The native launch stub reads this attribute.

    def give_scratch(self, memory: Memory) -> None:
        """Replaces the scratch memory of native launches."""
        self._state.scratch, self._state.scratch_bytes = memory.address, memory.nbytes
        self._scratch = memory

    def drop_scratch(self) -> None:
        """Frees the scratch memory, which threads' local arrays may have made large. The next launch allocates anew."""
        self.workspace = None
        if not self._state.is_busy:
            self._state.scratch_bytes = 0
            self._scratch = None


class ForeignStream(DeviceStream):
    """Another library's stream. Its launches run on a stream of ours, which events order with it on both sides."""

    def __init__(self, context: CudaContext, handle: int) -> None:
        super().__init__(functools.partial(context, "cuStreamSynchronize", handle), handle)
        self._context, self._own = context, CudaStream(context)

    def run(self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _within(self._context, self.handle, self._own.handle):
            return self._own.run(launch, args, kwargs)


def within_pytorchs_stream(context: CudaContext, stream: int) -> AbstractContextManager[None]:
    """Returns a context in which work on `stream` takes effect as if it were queued on PyTorch's current stream."""
    return _within(context, sys.modules["torch"].cuda.current_stream(0).cuda_stream, stream)


@contextlib.contextmanager
def _within(context: CudaContext, theirs: int, stream: int) -> Iterator[None]:
    """Makes the work that is queued on `stream` inside this context take effect as if it were queued on `theirs`."""
    if theirs in DEFAULT_STREAMS:
        yield
        return
    context.order(theirs, stream)
    try:
        yield
    finally:
        context.order(stream, theirs)
