"""The public streams and events, which wrap the device's, and the rate of the device's clock."""

from typing import Generic, TypeVar

from quadrants import _session
from quadrants._devices.streams import DeviceEvent, DeviceStream
from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError, QuadrantsUnsupportedError
from quadrants._lang.values import describe

_Inner = TypeVar("_Inner", DeviceStream, DeviceEvent)
_Self = TypeVar("_Self")
_DEFAULT_STREAMS = (0, 1)  # CUDA has two handles for its default stream.


class _Owned(Generic[_Inner]):
    """A wrapper of a device's stream or event, which lasts until it is destroyed or the session ends."""

    def __init__(self, inner: _Inner | None) -> None:
        self._inner: _Inner | None = inner
        self._has_expired = False
        _session.current().own(self)

    @property
    def handle(self) -> int:
        """The CUDA driver's handle. On other backends it is 0 unless one was given. It is 0 after `destroy`."""
        return self._inner.handle if self._inner else 0

    def destroy(self) -> None:
        """Releases the object, unless it belongs to another library. Work that has been queued still runs."""
        self._inner = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.destroy()

    def _release(self) -> None:
        self._inner, self._has_expired = None, True

    def _live(self) -> _Inner | None:
        """Returns the device's object, or None after `destroy`. Raises an error if the session has ended."""
        if self._has_expired:
            kind = type(self).__name__
            raise QuadrantsRuntimeError(f"This {kind} has been destroyed by qd.reset() or qd.init(). Create a new one.")
        return self._inner


class Stream(_Owned[DeviceStream]):
    """A queue of launches, which may run at the same time as those of other streams.

    Given the `handle` of another library's CUDA stream, it stands for that stream, which must outlive it. After
    `destroy`, it stands for the default stream.
    """

    def __init__(self, handle: int | None = None) -> None:
        inner = None if _checked(handle) in _DEFAULT_STREAMS else _session.current().device.create_stream(handle)
        super().__init__(inner)
        self._is_foreign = handle is not None

    def destroy(self) -> None:
        """Waits for the stream's work, and releases the stream. Another library's stream is only forgotten."""
        inner, self._inner = self._inner, None
        if inner and not self._is_foreign:
            inner.synchronize()

    def synchronize(self) -> None:
        """Waits for the work that has been queued on this stream."""
        inner = self._live()
        if inner:
            inner.synchronize()
        else:
            _session.current().device.sync()


class Event(_Owned[DeviceEvent]):
    """A point in one stream's work, for which other streams and the host can wait.

    Given the `handle` of another library's CUDA event, it stands for that event, which must outlive it.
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
    """Returns the device's stream for a `qd_stream` argument, or None for the default stream."""
    if isinstance(qd_stream, Stream):
        return qd_stream._live()
    if qd_stream is not None:
        raise QuadrantsRuntimeTypeError(f"qd_stream must be a qd.Stream or None, not {describe(qd_stream)}.")
    return None


def create_stream() -> Stream:
    """Returns a new stream. To launch a kernel on it, pass it as `qd_stream=`."""
    return Stream()


def create_event() -> Event:
    """Returns a new event, which marks no work yet."""
    return Event()


def clock_freq_hz() -> float:
    """Returns the nominal number of ticks of `qd.clock_counter` in a second. Only CUDA knows this rate."""
    session = _session.current()
    if (rate := session.device.clock_hz) is None:
        raise QuadrantsUnsupportedError(
            f"qd.clock_freq_hz is not implemented for {session.config.arch.name}, whose clock has no known rate. "
            "For seconds, use qd.profiler."
        )
    return rate
