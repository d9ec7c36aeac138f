"""CUDA's streams and events.

Every stream of ours is a *blocking* one: the driver orders its work with that of the legacy default stream, in both
directions. Allocations, frees and copies all go to the default stream, so no memory is freed or read while a launch on
any stream still uses it, and nothing has to track which stream has used what.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator

from cuda.bindings import driver as cu

from quadrants._devices.base import Memory
from quadrants._devices.cuda.driver import DEFAULT_STREAMS, STREAM, Context
from quadrants._devices.cuda.records import StreamState
from quadrants._devices.launcher.records import Handle
from quadrants._devices.streams import DeviceEvent, DeviceStream


class CudaEvent(DeviceEvent):
    def __init__(self, context: Context) -> None:
        self.context, self.handle = context, context.new_event()
        context.release_with(self, context, "cuEventDestroy", self.handle)
        super().__init__(functools.partial(context, "cuEventSynchronize", self.handle))

    def record(self, stream: DeviceStream | None) -> None:
        self.context("cuEventRecord", self.handle, stream.handle if stream else STREAM)

    def wait(self, stream: DeviceStream | None) -> None:
        self.context("cuStreamWaitEvent", stream.handle if stream else STREAM, self.handle, 0)


class CudaStream(DeviceStream):
    """Launches on two streams may run at once, so each stream has scratch memory of its own."""

    def __init__(self, context: Context, is_default: bool = False) -> None:
        self.handle = STREAM if is_default else context.new_stream(int(cu.CUstream_flags.CU_STREAM_DEFAULT))
        if not is_default:
            context.release_with(self, context.destroy_stream, self.handle)
        super().__init__(functools.partial(context, "cuStreamSynchronize", self.handle))
        self.workspace: Memory | None = None  # For launches through Python.
        self._event, self._scratch = CudaEvent(context), list[Memory]()
        self._state = StreamState(handle=self.handle, event=self._event.handle)
        self.state = Handle.of(self._state)  # The native ending reads this attribute.

    def give_scratch(self, memory: Memory) -> None:
        """Replaces the scratch memory of native launches."""
        self._state.scratch, self._state.scratch_bytes, self._scratch[:] = memory.address, memory.nbytes, [memory]


@contextlib.contextmanager
def within_pytorchs_stream(context: Context, stream: int) -> Iterator[None]:
    """What is queued on `stream` meanwhile takes effect as if it had been queued on PyTorch's current stream."""
    theirs = sys.modules["torch"].cuda.current_stream(0).cuda_stream
    if theirs in DEFAULT_STREAMS:
        yield
        return
    context.order(theirs, stream)
    try:
        yield
    finally:
        context.order(stream, theirs)
