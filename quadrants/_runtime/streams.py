"""Streams and events, as programs see them, and the rate of the device's clock."""

from typing import Generic, TypeVar

from quadrants import _session
from quadrants._devices.streams import DeviceEvent, DeviceStream
from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError, QuadrantsUnsupportedError
from quadrants._lang.values import describe

_Inner = TypeVar("_Inner", DeviceStream, DeviceEvent)
_Self = TypeVar("_Self")
_DEFAULT_STREAMS = (0, 1)  # CUDA has two handles for it.


class _Owned(Generic[_Inner]):
    """An object of the device, which lasts until it is destroyed or the session ends."""

    def __init__(self, inner: _Inner | None) -> None:
        self._inner: _Inner | None = inner
        self._has_expired = False
        _session.current().own(self)

    @property
    def handle(self) -> int:
        """The CUDA driver's handle. On other backends it is 0 unless one was given. It is 0 after `destroy`."""
        return self._inner.handle if self._inner else 0

    def destroy(self) -> None:
        """Releases it, unless it is another library's. Work that has been queued still runs."""
        self._inner = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.destroy()

    def _release(self) -> None:
        self._inner, self._has_expired = None, True

    def _live(self) -> _Inner | None:
        if self._has_expired:
            kind = type(self).__name__
            raise QuadrantsRuntimeError(f"This {kind} has been destroyed by qd.reset() or qd.init(). Create a new one.")
        return self._inner


class Stream(_Owned[DeviceStream]):
    """A queue of launches, which may overlap those of other streams. Once destroyed, it is the default stream.

    With the `handle` of another library's CUDA stream, it stands for that stream, which must outlive it.
    """

    def __init__(self, handle: int | None = None) -> None:
        inner = None if _checked(handle) in _DEFAULT_STREAMS else _session.current().device.create_stream(handle)
        super().__init__(inner)
        self._is_foreign = handle is not None

    def destroy(self) -> None:
        """Waits for its work, and releases it. Another library's stream is neither waited for nor destroyed."""
        inner, self._inner = self._inner, None
        if inner and not self._is_foreign:
            inner.synchronize()

    def synchronize(self) -> None:
        """Waits for the work that has been queued on this stream."""
        inner = self._live()
        inner.synchronize() if inner else _session.current().device.sync()


class Event(_Owned[DeviceEvent]):
    """A point in one stream's work, for which other streams and the host can wait.

    With the `handle` of another library's CUDA event, it stands for that event, which must outlive it.
    """

    def __init__(self, handle: int | None = None) -> None:
        super().__init__(_session.current().device.create_event(_checked(handle) or None))

    def record(self, qd_stream: Stream | None = None) -> None:
        """Marks the work that the stream holds now, in place of any earlier mark."""
        self._usable().record(device_stream(qd_stream))

    def wait(self, qd_stream: Stream | None = None) -> None:
        """Makes the stream's later work wait for the marked work. The host does not wait."""
        self._usable().wait(device_stream(qd_stream))

    def synchronize(self) -> None:
        """Waits for the marked work."""
        self._usable().synchronize()

    def _usable(self) -> DeviceEvent:
        if (inner := self._live()) is None:
            raise QuadrantsRuntimeError("This Event has been destroyed, so it can order nothing. Create a new one.")
        return inner


def _checked(handle: int | None) -> int | None:
    if handle is not None and (type(handle) is not int or not 0 <= handle < 2**64):
        raise QuadrantsRuntimeTypeError(
            f"A handle must be an address as an int, such as PyTorch's `stream.cuda_stream`, not {describe(handle)}."
        )
    return handle


def device_stream(qd_stream: object) -> DeviceStream | None:
    """None stands for the default stream."""
    if isinstance(qd_stream, Stream):
        return qd_stream._live()
    if qd_stream is not None:
        raise QuadrantsRuntimeTypeError(f"qd_stream must be a qd.Stream or None, not {describe(qd_stream)}.")
    return None


def create_stream() -> Stream:
    """A new stream. Give it to a kernel as `qd_stream=`."""
    return Stream()


def create_event() -> Event:
    """A new event, which marks no work yet."""
    return Event()


def clock_freq_hz() -> float:
    """The nominal ticks of `qd.clock_counter` in a second. Only CUDA knows them."""
    session = _session.current()
    if (rate := session.device.clock_hz) is None:
        raise QuadrantsUnsupportedError(
            f"qd.clock_freq_hz is not implemented for {session.config.arch.name}, whose clock has no known rate. "
            "For seconds, use qd.profiler."
        )
    return rate
